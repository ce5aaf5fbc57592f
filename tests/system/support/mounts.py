"""A cluster's file system on one machine: each node has its own FUSE mount of one folder, and so
its own locks and caches."""

import contextlib
import ctypes
import os
import pathlib
import signal
import subprocess
import tempfile
import uuid

from waiting import wait_until

CACHES = "negative_timeout=5,entry_timeout=5,attr_timeout=5"
CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000


class Mount:
    def __init__(self, shared):
        self._temporary = tempfile.TemporaryDirectory(prefix="dcpd-mount-")
        self.shared, self.path = shared, pathlib.Path(self._temporary.name, "mount")
        self.path.mkdir()
        self._boot_id = self.path.with_name("boot_id")
        self._boot_id.write_text(f"{uuid.uuid4()}\n")
        self.server = subprocess.Popen(["bindfs", "-f", "-o", CACHES, shared, self.path])
        wait_until(lambda: self.path.is_mount() or self.server.poll() is not None)
        assert self.server.poll() is None, "bindfs needs /dev/fuse and the right to mount"

    def as_own_machine(self):
        """A prefix for a daemon, which then cannot tell whether another node's has died."""
        bind = f'mount --bind {self._boot_id} /proc/sys/kernel/random/boot_id && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", bind, "sh"]

    def enter(self):
        """From here this process sees the shared folder through the mount, at the same path."""
        libc = ctypes.CDLL(None, use_errno=True)
        assert not (
            libc.unshare(CLONE_NEWNS)
            or libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None)
            or libc.mount(bytes(self.path), bytes(self.shared), None, MS_BIND, None)
        ), os.strerror(ctypes.get_errno())

    @contextlib.contextmanager
    def hanging(self):
        self.server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.server.send_signal(signal.SIGCONT)

    def close(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
        self.server.kill()
        self.server.wait()
        self._temporary.cleanup()
