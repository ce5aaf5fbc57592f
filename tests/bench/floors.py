"""The least that a save or load must do on this machine, and fio's measurement of it."""

import ctypes
import itertools
import json
import mmap
import os
import shutil
import subprocess
from array import array

import torch.distributed as dist
from processes import ROOT, cores_each

HUGE_PAGE = 2 << 20
CHUNK = 4 << 20
# Requests in flight for each rank; a floor is the best of these.
DEPTHS = (4, 8)


class Floors:
    def __init__(self, tensors):
        self.library = ctypes.CDLL(str(ROOT / "build/bench/lib/libfloors.so"))
        self.addresses = array("Q", (tensor.data_ptr() for tensor in tensors))
        self.offsets = array("Q", itertools.accumulate((t.nbytes for t in tensors), initial=0))
        self.size = -(-self.offsets[-1] // 4096) * 4096
        # In huge pages, where the machine has them.
        self.staging = mmap.mmap(-1, self.size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
        self.staging.madvise(mmap.MADV_HUGEPAGE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.staging))
        self.start = address + -address % HUGE_PAGE
        self.threads = cores_each(dist.get_world_size())

    def call(self, name, *arguments):
        words = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        return getattr(self.library, name)(*words)

    def copy(self, kernel, staging=None, to_staging=True):
        lists = (self.addresses.buffer_info()[0], self.offsets.buffer_info()[0])
        rest = (len(self.addresses), to_staging, self.threads)
        return self.call("floor_copy", kernel, staging or self.start, *lists, *rest)

    def kernels(self):
        usable = itertools.takewhile(lambda result: result >= 0, map(self.copy, itertools.count()))
        return [kernel for kernel, result in enumerate(usable) if result]

    def disk(self, folder, writing, depth):
        path = bytes(folder / str(dist.get_rank()))
        assert self.call("floor_disk", path, writing, self.start, self.size, CHUNK, depth) == 0

    def fio(self, folder, writing):
        """The seconds that fio takes for this rank's bytes; None without it, or O_DIRECT."""
        size = self.size // CHUNK * CHUNK
        if not shutil.which("fio") or not size:
            return None
        command = ["fio", "--name=floor", "--output-format=json", "--direct=1", "--end_fsync=1"]
        command += [f"--rw={'write' if writing else 'read'}", f"--bs={CHUNK}", f"--size={size}"]
        command += ["--ioengine=libaio", f"--iodepth={DEPTHS[-1]}"]
        command += [f"--filename=fio-{dist.get_rank()}"]
        # Its buffers in huge pages, as the floor's are.
        environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        done = subprocess.run(command, cwd=folder, capture_output=True, env=environment)
        if done.returncode:
            return None
        milliseconds = json.loads(done.stdout)["jobs"][0]["job_runtime"]
        return milliseconds / 1000 * self.size / size
