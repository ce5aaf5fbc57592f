"""What each rank of the benchmark does. Every time is the slowest rank's."""

import collections
import ctypes
import functools
import itertools
import logging
import mmap
import os
import resource
import shutil
import time
import warnings
from array import array

import dcpd
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import workloads
from stagers import stagers
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

# At import, so that it holds in the process that PyTorch starts too.
logging.disable(logging.INFO)

# The first saves touch memory and fill caches, and are reported apart.
WARM_UP = 2


class Floors:
    def __init__(self, library, tensors):
        self.library = ctypes.CDLL(str(library))
        self.addresses = array("Q", (tensor.data_ptr() for tensor in tensors))
        self.offsets = array("Q", itertools.accumulate((t.nbytes for t in tensors), initial=0))
        self.size = -(-self.offsets[-1] // 4096) * 4096
        self.image = mmap.mmap(-1, self.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self.image))
        self.threads = max(1, len(os.sched_getaffinity(0)) // dist.get_world_size())

    def call(self, name, *arguments):
        words = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        return getattr(self.library, name)(*words)

    def copy(self, kernel, image=None, to_image=True):
        lists = (self.addresses.buffer_info()[0], self.offsets.buffer_info()[0])
        rest = (len(self.addresses), to_image, self.threads)
        return self.call("floor_copy", kernel, image or self.start, *lists, *rest)

    def kernels(self):
        usable = itertools.takewhile(lambda result: result >= 0, map(self.copy, itertools.count()))
        return [kernel for kernel, result in enumerate(usable) if result]

    def disk(self, folder, writing):
        path = bytes(folder / str(dist.get_rank()))
        assert self.call("floor_disk", path, writing, self.start, self.size, 4 << 20, 4) == 0


class PyTorch:
    """async_save at its best: a stager that is reused, and a cached plan."""

    def __init__(self, kind):
        self.kind = kind
        self.group = dist.new_group(backend="gloo")
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self.planner._cached_plans_key += kind.name
        self.stagers = stagers(shared=kind == AsyncCheckpointerType.PROCESS)

    def save(self, state, folder):
        return dcp.async_save(
            state,
            storage_writer=dcp.FileSystemWriter(folder, sync_files=True),
            planner=self.planner,
            process_group=self.group,
            async_checkpointer_type=self.kind,
            async_stager=next(self.stagers),
        )

    def load(self, state, folder):
        dcp.load(state, checkpoint_id=folder)


class Dcpd:
    save, load = staticmethod(dcpd.async_save), staticmethod(dcpd.load)


class LazyDcpd:
    save = staticmethod(functools.partial(dcpd.async_save, lazy=True))
    load = staticmethod(dcpd.load)


class Run:
    def __init__(self, options, workload, with_target=True):
        self.root = options.folder
        self.state = workloads.build(workload, options.scale)
        self.tensors = workloads.local_tensors(self.state)
        self.target = workloads.build(workload, options.scale) if with_target else {}
        self.loaded = workloads.local_tensors(self.target)
        self.floors = Floors(options.floors, self.tensors)
        self.kernels = self.floors.kernels()
        self.times = collections.defaultdict(list)

    def start_together(self):
        dist.barrier()
        return time.perf_counter()

    def slowest(self, *seconds):
        times = torch.tensor(seconds, dtype=torch.float64)
        dist.all_reduce(times, dist.ReduceOp.MAX)
        return times.tolist()

    def timed(self, function, *arguments):
        start = self.start_together()
        function(*arguments)
        return self.slowest(time.perf_counter() - start)[0]

    def drop_cached(self, folder):
        for path in folder.iterdir() if dist.get_rank() == 0 else ():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def remove(self, folder):
        """Synced, so that the next contestant does not pay for it."""
        if dist.get_rank() == 0:
            shutil.rmtree(folder)
            os.sync()
        dist.barrier()

    def measure_floors(self):
        folder = self.root / "floor"
        folder.mkdir(exist_ok=True)
        self.times["floor", "stall"].append(
            min(self.timed(self.floors.copy, k) for k in self.kernels)
        )
        self.times["floor", "durable"].append(self.timed(self.floors.disk, folder, True))
        self.times["floor", "load"].append(self.timed(self.floors.disk, folder, False))
        self.remove(folder)

    def measure(self, name, library, with_load):
        folder = self.root / "checkpoint"
        for tensor in self.tensors:
            tensor.view(-1)[:1] += 1
        start = self.start_together()
        pending = library.save(self.state, folder)
        stall = time.perf_counter() - start
        pending.result()
        stall, durable = self.slowest(stall, time.perf_counter() - start)
        self.times[name, "stall"].append(stall)
        self.times[name, "durable"].append(durable)
        if with_load:
            for tensor in self.loaded:
                tensor.zero_()
            self.drop_cached(folder)
            self.times[name, "load"].append(self.timed(library.load, self.target, folder))
            assert all(map(torch.equal, self.loaded, self.tensors)), f"{name} loaded wrong bytes"
        self.remove(folder)


def join(rank, options, port):
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", rank=rank, world_size=options.ranks)
    torch.manual_seed(rank)


def rank_main(rank, options, port, results, workload):
    join(rank, options, port)
    run = Run(options, workload)
    libraries = {"dcpd": Dcpd(), "dcpd, lazy": LazyDcpd()}
    kinds = list(AsyncCheckpointerType)
    # PyTorch's process mode holds a few descriptors for each tensor.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    if 4 * len(run.tensors) > files:
        kinds.remove(AsyncCheckpointerType.PROCESS)
        if rank == 0:
            print(f"{workload}: PyTorch's process mode needs more than {files} open files")
    libraries |= {f"PyTorch, {kind.value}": PyTorch(kind) for kind in kinds}
    for number in range(WARM_UP + options.rounds):
        run.measure_floors()
        for name, library in libraries.items():
            # Both of PyTorch's modes write the same files.
            run.measure(name, library, number >= WARM_UP and "process" not in name)
        if rank == 0:
            print(f"{workload}: round {number + 1} of {WARM_UP + options.rounds}", flush=True)
    size = torch.tensor(run.floors.offsets[-1])
    dist.all_reduce(size)
    if rank == 0:
        results.put((int(size), len(run.tensors), dict(run.times)))
    dist.barrier()
    dist.destroy_process_group()
