"""Times resumes of the dense state from memory, beside the machine's floors."""

import collections
import contextlib
import ctypes
import mmap
import os

import dcpd
import measure
import torch.distributed as dist
import workloads
from processes import Daemon, await_root, spawn_ranks


def copy_floor(run):
    """The fastest copy back into the tensors from a memfd that has just been mapped."""
    descriptor = os.memfd_create("floor")
    for tensor in run.tensors:
        os.write(descriptor, tensor.numpy().tobytes())

    def copy(kernel, flags):
        staging = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | flags)
        mapped.append(staging)
        run.floors.copy(
            kernel, ctypes.addressof(ctypes.c_char.from_buffer(staging)), to_staging=False
        )

    times, mapped = [], []
    for kernel in run.kernels:
        for flags in (0, mmap.MAP_POPULATE):
            times.append(run.timed(copy, kernel, flags))
            mapped.pop().close()
    os.close(descriptor)
    return min(times)


def restore(rank, options, port, results):
    """The first of these processes takes the snapshot. Each ends without closing."""
    measure.join(rank, options, port)
    run = measure.Run(options, "dense")
    saver = dcpd.Checkpointer(options.folder / "restored", run.state, memory_every=1)
    times = {}

    def resume():
        for tensor in run.tensors:
            tensor.zero_()
        seconds = run.timed(saver.resume)
        assert saver.resumed_from == "memory" and workloads.holds(run.state)
        return seconds

    if dcpd.steps(options.folder / "restored"):
        times["floor"] = copy_floor(run)
        times["dcpd"] = resume()
        times["floor, again"] = min(run.timed(run.floors.copy, k, None, False) for k in run.kernels)
        times["dcpd, again"] = resume()
    else:
        saver.step(1)
    if rank == 0:
        results.put(times)
    dist.barrier()
    os._exit(0)


def time_restores(options, runtime):
    times = collections.defaultdict(list)
    with contextlib.closing(Daemon(f"{runtime}/only")):
        for _ in range(1 + options.rounds):
            for name, seconds in spawn_ranks(restore, options).items():
                times[name].append(seconds)
            await_root("in_use", False)
    return times
