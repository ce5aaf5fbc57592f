"""A real S3 server on loopback, and its buckets."""

import contextlib
import os
import subprocess
import urllib.request
import uuid

import boto3
from cluster import free_port
from s3_relay import KEY, SECRET, Relay
from waiting import wait_until

# With these, no AWS library looks for an account or leaves this machine.
NO_ACCOUNT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


class Server:
    """A MinIO process, and a client for it."""

    def __init__(self, folder, **variables):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        variables |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
        # Without MINIO_CI_CD, MinIO refuses a folder on the system's own disk.
        variables |= {"MINIO_CI_CD": "1", "PATH": os.environ["PATH"]}
        self.process = subprocess.Popen(
            ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}", folder / "data"],
            env=variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(self._is_ready, 60)
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name=variables.get("MINIO_SITE_REGION", "us-east-1"),
        )

    def _is_ready(self):
        assert self.process.poll() is None
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"{self.url}/minio/health/cluster").close() is None

    def close(self):
        self.process.kill()
        self.process.wait()


class Url(str):
    """Supports `/` like a path, so that helpers written for folders accept it."""

    def __truediv__(self, name):
        return Url(f"{self}/{name}")


class Bucket:
    def __init__(self, server, folder):
        self.name, self._server = f"test-{uuid.uuid4().hex[:12]}", server
        self.url = Url(f"s3://{self.name}")
        self._call("create_bucket")
        self._earlier_uploads = []
        self._earlier_uploads = [upload["UploadId"] for upload in self.uploads()]
        self.relay = Relay(server.port, folder)

    def _call(self, operation, **arguments):
        try:
            return getattr(self._server.client, operation)(Bucket=self.name, **arguments)
        finally:
            self._server.client.close()  # A forked rank must not share a connection.

    def objects(self, prefix=""):
        found, after = [], ""
        while page := self._call("list_objects_v2", Prefix=prefix, StartAfter=after).get(
            "Contents"
        ):
            found += [entry["Key"] for entry in page]
            after = found[-1]
        return found

    def names(self, prefix):
        """Returns the names directly under the prefix, like the listing of a folder."""
        return sorted({key[len(prefix) + 1 :].split("/")[0] for key in self.objects(f"{prefix}/")})

    def uploads(self):
        """Returns the unfinished multipart uploads. MinIO lists those of all its buckets, so the
        ones from before this bucket are left out."""
        listed = self._call("list_multipart_uploads").get("Uploads", [])
        return [upload for upload in listed if upload["UploadId"] not in self._earlier_uploads]

    def get(self, key):
        return self._call("get_object", Key=key)["Body"].read()

    def put(self, key, content):
        self._call("put_object", Key=key, Body=content)

    def put_folder(self, prefix, folder):
        for file in folder.iterdir():
            self.put(f"{prefix}/{file.name}", file.read_bytes())

    def get_folder(self, prefix, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name in self.names(prefix):
            (folder / name).write_bytes(self.get(f"{prefix}/{name}"))
        return folder

    def close(self):
        self.relay.close()
        keys = [{"Key": key} for key in self.objects()]
        for first in range(0, len(keys), 1000):
            self._call("delete_objects", Delete={"Objects": keys[first : first + 1000]})
