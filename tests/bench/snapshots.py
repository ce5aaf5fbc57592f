"""Times a restore of the dense state from memory and its replication, beside the machine's floors,
and checks every byte. Exits with 1 if a target is missed."""

import argparse
import collections
import concurrent.futures
import contextlib
import ctypes
import json
import mmap
import os
import pathlib
import socket
import statistics
import subprocess
import sys
import tempfile
import time

import dcpd
import measure
import torch.distributed as dist
import workloads
from processes import Daemon, free_port, spawn_ranks
from report import print_ratios

# After so many snapshots, every staging buffer has been touched.
WARM_UP = 4


def root_status():
    status = subprocess.run(["dcpctl", "status", "--json"], capture_output=True, check=True)
    return json.loads(status.stdout)["roots"][0]


def await_root(name, value):
    """Polls seldom, since each poll takes a core from what is being timed."""
    while (status := root_status())[name] != value:
        time.sleep(0.5)
    return status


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
    if dcpd.steps(options.folder / "restored"):
        floor = copy_floor(run)
        for tensor in run.tensors:
            tensor.zero_()
        seconds = run.timed(saver.resume)
        assert saver.resumed_from == "memory" and workloads.holds(run.state)
    else:
        floor = seconds = None
        saver.step(1)
    if rank == 0:
        results.put((floor, seconds))
    dist.barrier()
    os._exit(0)


def stream_floor(run, ends, secure):
    """Both nodes send their share at once, as they do with replicas."""

    def stream(sending):
        where = (run.floors.start, run.floors.size)
        assert run.floors.call("floor_stream", ends[sending].fileno(), secure, sending, *where) == 0

    def both():
        with concurrent.futures.ThreadPoolExecutor() as threads:
            list(threads.map(stream, (False, True)))

    return run.timed(both)


def connect_pairwise(stack):
    """A connection from the other rank, and one to it."""
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    ports = [None, None]
    dist.all_gather_object(ports, server.getsockname()[1])
    out = stack.enter_context(socket.create_connection(("127.0.0.1", ports[1 - dist.get_rank()])))
    return stack.enter_context(server.accept()[0]), out


def replicate(rank, options, port, results, addresses, secure):
    os.environ["DCPD_ADDRESS"] = addresses[rank]
    measure.join(rank, options, port)
    run = measure.Run(options, "dense")
    spent = 0
    with dcpd.Checkpointer(options.folder / f"{secure}", run.state, memory_every=1) as saver:
        for step in range(1, WARM_UP + options.rounds + 1):
            with contextlib.ExitStack() as stack:
                run.times["stream"].append(stream_floor(run, connect_pairwise(stack), secure))
            run.times["stall"].append(run.timed(saver.step, step))
            before, spent = spent, await_root("replicated", step)["replication_ms"] / 1000
            run.times["replica"] += run.slowest(spent - before)
    if rank == 0:
        results.put({name: times[WARM_UP:] for name, times in run.times.items()})
    dist.destroy_process_group()


def time_restores(options, runtime):
    times = collections.defaultdict(list)
    with contextlib.closing(Daemon(f"{runtime}/only")):
        for _ in range(1 + options.rounds):
            floor, seconds = spawn_ranks(restore, options)
            await_root("in_use", False)
            if seconds:
                times["copy floor"].append(floor)
                times["restore"].append(seconds)
    return times


def time_replicas(options, runtime, secure):
    """Also returns the highest share of a daemon's budget that staging buffers have taken."""
    service = () if secure else ("--peer-listen", f"127.0.0.1:{free_port()}")
    # The least that allows replicas: five times a node's share of all of dense.
    budget = int(5.1 * 1.32e9)
    with contextlib.ExitStack() as stack:
        daemons = [
            stack.enter_context(
                contextlib.closing(Daemon(f"{runtime}/{name}", "--memory", str(budget), *flags))
            )
            for name, flags in (("a", service), ("b", ()))
        ]
        times = spawn_ranks(replicate, options, [d.address for d in daemons], secure)
    return times, max(daemon.staging_peak for daemon in daemons) / budget


def main():
    parser = argparse.ArgumentParser(prog="tests/bench/run snapshots", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help="restore, replicas (default: both)"
    )
    parser.add_argument("--folder", default="/var/tmp", help="where flushes go")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="the share of the tensors to use")
    options = parser.parse_args()
    if unknown := set(options.parts) - {"restore", "replicas"}:
        parser.error(f"there is no part {unknown.pop()}")
    options.ranks = 2

    rows, ratios = {}, []
    with (
        tempfile.TemporaryDirectory(prefix="dcpd-bench-", dir=options.folder) as folder,
        tempfile.TemporaryDirectory(prefix="dcpd-bench-") as runtime,
    ):
        options.folder = pathlib.Path(folder)

        def ratio(over, under):
            return statistics.median(rows[over]) / statistics.median(rows[under])

        if options.parts != ["replicas"]:
            rows |= time_restores(options, runtime)
            ratios.append(("restore / floor", ratio("restore", "copy floor"), 1.5))
        for link in () if options.parts == ["restore"] else ("TCP", "TLS"):
            times, share = time_replicas(options, runtime, link == "TLS")
            rows |= {f"{name}, {link}": seconds for name, seconds in times.items()}
            slowness = ratio(f"replica, {link}", f"stream, {link}")
            ratios.append((f"replica / stream, {link}", slowness, round(1 / 0.7, 3)))
            ratios.append((f"staging buffers / --memory, {link}", share, 1))
    print("\nseconds: median (range)")
    for name, seconds in rows.items():
        print(
            f"  {name:20}{statistics.median(seconds):8.3f} ({min(seconds):.3f}-{max(seconds):.3f})"
        )
    sys.exit(print_ratios(ratios))


if __name__ == "__main__":
    main()
