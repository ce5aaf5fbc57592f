"""A relay in front of an S3 server, which injects faults on demand and logs each request. It also
issues short-lived credentials, as a container's endpoint does. Any process can give it rules."""

import collections
import contextlib
import http.client
import http.server
import json
import re
import socket
import threading
import time
import urllib.parse
import uuid

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from harness import FORK

KEY, SECRET = "test-key", "test-secret"
TEMPORARY_SECRET, CREDENTIAL_SECONDS = "temporary-secret", 3
REFUSALS = {
    "throttle": (503, "SlowDown"),
    "too many": (429, "TooManyRequests"),
    "internal": (500, "InternalError"),
    "error in 200": (200, "InternalError"),
    "expired": (400, "ExpiredToken"),
    "denied": (403, "AccessDenied"),
    "not implemented": (501, "NotImplemented"),
}
EMPTY_PAGE = (
    b"<ListBucketResult><IsTruncated>true</IsTruncated>"
    b"<NextContinuationToken>after an/empty+page=</NextContinuationToken></ListBucketResult>"
)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def relay(self):
        with contextlib.suppress(OSError):
            self.close_connection = True
            size = int(self.headers.get("Content-Length", 0))
            if self.path == "/credentials":
                return self.issue_credentials()
            conditional = "If-None-Match" in self.headers or "If-Match" in self.headers
            line = f"{self.command} {urllib.parse.unquote(self.path)}"
            line += " copy" * ("x-amz-copy-source" in self.headers) + " if" * conditional
            fault = self.server.choose_fault(line)
            if fault == "cut" and size:
                self.rfile.read(size // 2)
                return None
            body = self.rfile.read(size)
            if time.time() > float(self.headers.get("X-Amz-Security-Token", "inf")):
                fault = "expired"
            while fault == "hold" and self.server.rules():
                time.sleep(0.01)
            if len(body) == size:
                self.answer(line, body, fault)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = relay

    def answer(self, line, body, fault):
        if fault in REFUSALS:
            status, code = REFUSALS[fault]
            return self.reply(status, [], f"<Error><Code>{code}</Code></Error>".encode())
        if fault == "paged" and "continuation-token" not in self.path:
            return self.reply(200, [], EMPTY_PAGE)
        if fault == "slow":
            time.sleep(0.5)
        status, headers, content = self.forward(body, fault)
        self.server.note({"line": line, "status": status, "sent": len(body), "got": len(content)})
        if fault == "flip":
            content = content[:-1] + bytes([content[-1] ^ 1])
        if fault in ("cut", "stall") and content:
            self.reply(status, headers, content, len(content) // 2)
        if fault == "stall":
            self.connection.recv(1)
        if fault in ("lost reply", "cut", "stall"):
            self.close_connection = True
            return self.connection.shutdown(socket.SHUT_RDWR)
        return self.reply(status, headers, content)

    def forward(self, body, fault):
        path, headers = self.path, {name.lower(): value for name, value in self.headers.items()}
        headers.pop("expect", None)
        altered = headers.pop("x-amz-security-token", None)
        if fault == "unconditional":
            altered = [headers.pop(name, None) for name in ("if-none-match", "if-match")]
        if fault == "paged":
            altered = path = re.sub("continuation-token=after[^&]*&", "", path) + "&max-keys=2"
        if altered:
            request = AWSRequest(self.command, f"http://{headers['host']}{path}", headers, body)
            S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
            headers = dict(request.headers)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as real:
            real.request(self.command, path, body or None, headers)
            response = real.getresponse()
            return response.status, response.getheaders(), response.read()

    def reply(self, status, headers, content, sent=None):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        sizes = [value for name, value in headers if name.lower() == "content-length"]
        self.send_header("Content-Length", sizes[0] if sizes else len(content))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content[:sent])
        self.close_connection = False

    def issue_credentials(self):
        expiry = int(time.time()) + CREDENTIAL_SECONDS
        self.server.note({"line": "credentials"})
        credentials = {
            "AccessKeyId": "temporary-key",
            "SecretAccessKey": TEMPORARY_SECRET,
            "Token": str(expiry),
            "Expiration": time.strftime("%FT%TZ", time.gmtime(expiry)),
        }
        self.reply(200, [], json.dumps(credentials).encode())


class Relay(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port, folder, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.port, self._rules, self._log = port, folder / "rules", folder / "requests"
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self._met, self._lock = collections.Counter(), threading.Lock()
        self.mend()
        self._process = FORK.Process(target=self.serve_forever)
        self._process.start()
        self.server_close()

    def inject(self, fault, pattern="", times=10**9, every=1):
        """Applies the fault to requests that match the pattern. It is matched against the method
        and path, followed by " copy" for a server-side copy and " if" for a conditional request."""
        self._write([*self.rules(), [uuid.uuid4().hex, fault, pattern, times, every]])

    def mend(self):
        self._write([])

    def _write(self, rules):
        self._rules.with_suffix(".new").write_text(json.dumps(rules))
        self._rules.with_suffix(".new").rename(self._rules)

    def rules(self):
        return json.loads(self._rules.read_text())

    def choose_fault(self, line):
        for name, fault, pattern, times, every in self.rules():
            if re.search(pattern, line):
                with self._lock:
                    self._met[name] += 1
                    count, rest = divmod(self._met[name] - 1, every)
                if not rest and count < times:
                    self.note({"line": f"fault {fault}"})
                    return fault
        return None

    def note(self, request):
        with self._log.open("a") as log:
            log.write(json.dumps(request) + "\n")

    def requests(self, pattern=""):
        lines = self._log.read_text().split("\n")[:-1] if self._log.exists() else []
        return [entry for entry in map(json.loads, lines) if re.search(pattern, entry["line"])]

    def forget(self):
        self._log.write_text("")

    def close(self):
        self._process.kill()
        self._process.join()
