"""The programs of tests/rig, as the tests steer them, and other builds of the project."""

import ctypes
import fcntl
import mmap
import os
import pathlib
import subprocess

from harness import BUILD, MOUNTS, ROOT, SANITIZER_OPTIONS

RIGGED = BUILD / "bin" / "dcpd-rigged"


class Trap(ctypes.Structure):
    """As in tests/rig/trap.h."""

    _fields_ = (
        ("countdown", ctypes.c_int64),
        ("code", ctypes.c_int32),
        ("after_doing", ctypes.c_int32),
        ("calls", ctypes.c_char * 240),
        ("struck", ctypes.c_char * 32),
    )

    @classmethod
    def make(cls, folder):
        """For the programs that start later with this folder as DCPD_TEST_FAULTS."""
        with (folder / "trap").open("w+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def set(self, nth, calls, code=0, after_doing=False):
        self.calls, self.code, self.after_doing = f" {calls} ".encode(), code, after_doing
        self.struck = b""
        self.countdown = nth

    def clear(self):
        """Returns the call that it has struck, or nothing."""
        self.countdown = 0
        return self.struck.decode()


class Workout:
    """A running tests/rig/workout.c."""

    def __init__(self, root, daemon, variables=None, *, build=BUILD, **settings):
        environment = os.environ | SANITIZER_OPTIONS | {"DCPD_ADDRESS": daemon.address}
        if mount := MOUNTS.get(daemon.address):
            root = mount.path / root.relative_to(mount.shared)
        self._output = open(os.memfd_create("workout"), "a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [build / "bin" / "workout", root, *(f"{k}={v}" for k, v in settings.items())],
            env=environment | (variables or {}),
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self._output.close()

    def output(self):
        return os.pread(self._output.fileno(), 1 << 24, 0).decode()

    def steps(self, what):
        lines = (line.split() for line in self.output().split("\n")[:-1])
        return [int(words[1]) for words in lines if words[:1] == [what]]

    def result(self, seconds=120):
        """Its exit code. It must have met no wrong byte, and no sanitizer."""
        code = self.process.wait(seconds)
        assert code in (0, 1, -9) and "Sanitizer" not in self.output(), self.output()[-6000:]
        return code

    def finish(self, seconds=120):
        assert self.result(seconds) == 0, self.output()[-3000:]


def descriptors_of(pid):
    links = []
    for descriptor in pathlib.Path(f"/proc/{pid}/fd").iterdir():
        try:
            links.append(os.readlink(descriptor))
        except FileNotFoundError:
            continue
    return links


def status_of(pid, name):
    lines = pathlib.Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def build_with(name, targets, *options):
    """The project's build with these CMake options, in build/NAME."""
    folder = ROOT / "build" / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        configure = ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "-DDCPD_TESTS=ON"]
        subprocess.run([*configure, "--log-level=WARNING", *options], check=True)
        subprocess.run(["ninja", "--quiet", "-C", folder, *targets], check=True)
    return folder
