"""The simulated driver, as the tests steer and watch it."""

import collections
import pathlib

from driver import Gpu
from harness import BUILD

NCCL = BUILD / "simulator" / "libnccl.so.2"


def simulated_gpu(ordinal=0):
    return Gpu(BUILD / "simulator" / "libcuda.so.1", ordinal)


class Simulator:
    def __init__(self, folder):
        self.folder = folder

    def set(self, marker, number=""):
        (self.folder / marker).write_text(str(number))

    def clear(self, marker):
        (self.folder / marker).unlink()

    def calls_of(self, pid):
        trace = self.folder / "trace"
        lines = (
            line.split() for line in (trace.read_text() if trace.exists() else "").splitlines()
        )
        return collections.Counter(call for caller, call in lines if int(caller) == pid)

    def check(self):
        violations = self.folder / "violations"
        assert not violations.exists(), violations.read_text()


def real_driver_is_loaded():
    return "libcuda.so" in pathlib.Path("/proc/self/maps").read_text()
