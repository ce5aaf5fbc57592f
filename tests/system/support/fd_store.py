"""The fd store of a service manager, as sd_notify(3) and sd_listen_fds(3) describe it."""

import os
import random
import secrets
import select
import socket
import subprocess
import sys
import threading

# This script moves the descriptors to 3 and up, and then becomes the service.
EXECUTE = """
import fcntl, os, sys
given = [int(number) for number in sys.argv[1].split()]
moved = [fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 3 + len(given)) for number in given]
for number in given:
    os.close(number)
for place, number in enumerate(moved, 3):
    os.dup2(number, place)
os.execvpe(sys.argv[2], sys.argv[2:], os.environ | {"LISTEN_PID": str(os.getpid())})
"""


class FdStore:
    def __init__(self):
        self.entries = []
        self._name = f"dcpd-test-{secrets.token_hex(8)}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{self._name}")
        self._lock, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._listen)
        self._thread.start()

    def _listen(self):
        while not self._closed:
            select.select([self._socket], [], [], 0.1)
            with self._lock:
                self._drain()

    def _drain(self):
        while select.select([self._socket], [], [], 0)[0]:
            text, descriptors, _, _ = socket.recv_fds(self._socket, 4096, 253)
            fields = dict(line.split("=", 1) for line in text.decode().splitlines())
            if fields.get("FDSTORE") == "1":
                self.entries += [(fields["FDNAME"], number) for number in descriptors]
            elif fields.get("FDSTOREREMOVE") == "1":
                self._remove([entry for entry in self.entries if entry[0] == fields["FDNAME"]])

    def _remove(self, entries):
        for entry in entries:
            self.entries.remove(entry)
            os.close(entry[1])

    def lose(self, prefix):
        with self._lock:
            self._drain()
            self._remove([next(entry for entry in self.entries if entry[0].startswith(prefix))])

    def launch(self, command, env, **options):
        with self._lock:
            self._drain()
            # No order is promised.
            entries = random.Random(len(self.entries)).sample(self.entries, len(self.entries))
            numbers = [number for _, number in entries]
            env = env | {"NOTIFY_SOCKET": f"@{self._name}"}
            if entries:
                env["LISTEN_FDS"] = str(len(entries))
                env["LISTEN_FDNAMES"] = ":".join(name for name, _ in entries)
            wrapper = [sys.executable, "-IS", "-c", EXECUTE, " ".join(map(str, numbers))]
            return subprocess.Popen([*wrapper, *command], env=env, pass_fds=numbers, **options)

    def close(self):
        self._closed = True
        self._thread.join()
        self._socket.close()
        self._remove(list(self.entries))
