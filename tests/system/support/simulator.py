"""The simulated driver, which the tests configure and watch through files."""

import collections
import pathlib

import dcpd
import torch
from driver import Gpu, load, save, views
from harness import BUILD, assert_same, numbered

NCCL = BUILD / "simulator" / "libnccl.so.2"


def simulated_gpu(ordinal=0):
    return Gpu(BUILD / "simulator" / "libcuda.so.1", ordinal)


def round_trip(gpu, client, folder, kind="plain"):
    """Saves and loads views of one GPU allocation, and checks every byte."""
    block = numbered(1100, 2000, start=1)
    address = gpu.put(block, kind)
    saved = views(block) | {"expanded": block[0, :3].expand(4, 3)}
    on_host = {"step": numbered(1, start=9)}
    save(client, gpu.state(address, saved, on_host), folder)
    gpu.free(address)
    assert_same(dcpd.read(folder), saved | on_host)

    expected, step = torch.zeros_like(block), numbered(1)
    address = gpu.put(expected, kind)
    load(client, gpu.state(address, views(block), {"step": step}), folder)
    for name, view in views(expected).items():
        view.copy_(saved[name])
    assert torch.equal(gpu.get(address, block), expected) and step == 9
    gpu.free(address)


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
