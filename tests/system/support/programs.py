"""The C programs that exist for the tests, and other builds of the project."""

import ctypes
import fcntl
import mmap
import os
import pathlib
import signal
import subprocess

from harness import BUILD, MOUNTS, ROOT, SANITIZER_OPTIONS

# A daemon that obeys a Trap, and can record its storage calls and the messages that it receives.
INSTRUMENTED = BUILD / "bin" / "dcpd-rigged"


class Trap(ctypes.Structure):
    """Makes the nth call of an instrumented program fail. It mirrors `struct trap` in trap.h."""

    _fields_ = (
        ("countdown", ctypes.c_int64),
        ("code", ctypes.c_int32),
        ("after_doing", ctypes.c_int32),
        ("calls", ctypes.c_char * 240),
        ("failed_call", ctypes.c_char * 32),
    )

    @classmethod
    def make(cls, folder):
        """Makes the trap of the programs that start later with this folder as DCPD_TEST_FAULTS."""
        with (folder / "trap").open("w+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def set(self, nth, calls, code=0, after_doing=False):
        self.calls, self.code, self.after_doing = f" {calls} ".encode(), code, after_doing
        self.failed_call = b""
        self.countdown = nth

    def clear(self):
        """Returns the name of the call that has failed, or an empty string."""
        self.countdown = 0
        return self.failed_call.decode()


class Workout:
    """A running trainer in C, which checks every byte that it loads."""

    def __init__(self, root, daemon, variables=None, *, build=BUILD, **settings):
        environment = os.environ | SANITIZER_OPTIONS | {"DCPD_ADDRESS": daemon.address}
        if mount := MOUNTS.get(daemon.address):
            root = mount.path / root.relative_to(mount.shared)
        self._killed = False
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

    def kill(self):
        if self.process.poll() is None:
            self._killed = True
            self.process.kill()

    def result(self, seconds=120):
        """Returns the exit code, which is 1 after a failed call. A wrong byte, a sanitizer's report
        and a death that kill() has not caused all fail the test."""
        code, output = self.process.wait(seconds), self.output()
        killed = code == -signal.SIGKILL and self._killed
        assert (code in (0, 1) or killed) and "Sanitizer" not in output, (
            f"the trainer ended with the code {code}\n{output[-6000:]}"
        )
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
