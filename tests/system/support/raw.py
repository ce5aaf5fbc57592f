"""A client that speaks the daemon's protocol by hand, and so can say what libdcp never would."""

import functools
import hashlib
import importlib
import os
import socket
import struct
import subprocess
import sys
import tempfile

from harness import ROOT

UINT8 = 2
PROTOCOL = 5


@functools.cache
def schema():
    """Compiles proto/client.proto. Only ranks may call this, since the test's process forks."""
    with tempfile.TemporaryDirectory() as folder:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}", f"--python_out={folder}"]
        subprocess.run([*protoc, *(ROOT / "proto").glob("*.proto")], check=True)
        sys.path.insert(0, folder)
        return importlib.import_module("proto.client_pb2")


def layout_of(size):
    """One tensor of so many bytes, held whole."""
    path = b"\x01" + struct.pack("<I", 1) + b"w"
    tree = {"paths": {"bytes": path, "ends": [len(path)]}, "types": bytes([UINT8]), "dims": b"\x01"}
    shards = {"leaves": [0], "ranks": [0], "boxes": [0, size]}
    return pack_layout(tree | {"shapes": [size]}, shards)


def pack_layout(tree, shards):
    schema()
    return sys.modules["proto.layout_pb2"].Layout(tree=tree, shards=shards).SerializeToString()


def frame(**fields):
    body = schema().ToDaemon(**fields).SerializeToString()
    return struct.pack("<I", len(body)) + body


class Client:
    def __init__(self, daemon, ranks=1, timeout_ms=60000):
        self.socket, self.descriptors, self.calls = socket.socket(socket.AF_UNIX), [], 0
        self.socket.settimeout(30)
        self.socket.connect(daemon.address.removeprefix("unix:"))
        hello = {"protocol": PROTOCOL, "timeout_ms": timeout_ms}
        self.send(hello=hello | {"job": b"raw", "attempt": os.urandom(8), "world_size": ranks})

    def send(self, descriptors=(), **fields):
        """Returns False if the daemon has hung up."""
        packed = frame(**fields)
        try:
            self.socket.sendall(packed[socket.send_fds(self.socket, [packed[:1]], descriptors) :])
        except (BrokenPipeError, ConnectionResetError):
            return False
        return True

    def save(self, folder, layout, more=(), **fields):
        descriptor = os.open(folder, os.O_RDONLY)
        status = os.fstat(descriptor)
        place = {"path": bytes(folder), "device": status.st_dev, "inode": status.st_ino}
        call = {"layout": layout, "layout_hash": hashlib.sha256(layout).digest()[:16]}
        call |= {"sequence": self.calls, "folder": place | {"file_mode": 0o600}, "save": {}}
        call |= fields
        self.calls += 1
        sent = self.send([descriptor, *more], request=self.calls, call=call)
        os.close(descriptor)
        return sent

    def _read(self, size):
        data = b""
        while len(data) < size:
            more, descriptors, *_ = socket.recv_fds(self.socket, size - len(data), 4)
            assert more, "the daemon has hung up"
            data += more
            self.descriptors += descriptors
        return data

    def expect(self, kind):
        """Returns the next message of this kind, and fails if an outcome comes first."""
        while True:
            (size,) = struct.unpack("<I", self._read(4))
            message = schema().FromDaemon.FromString(self._read(size))
            if (body := message.WhichOneof("body")) in (kind, "outcome"):
                assert body == kind, message
                return getattr(message, kind)

    def error_message(self):
        return self.expect("outcome").failure.message.decode()
