"""Times the replication of the dense state's snapshots, beside the machine's floors. Exits with 1
if a target is missed."""

import argparse
import concurrent.futures
import contextlib
import os
import pathlib
import socket
import statistics
import sys
import tempfile

import dcpd
import measure
import torch.distributed as dist
from processes import Daemon, await_root, free_port, spawn_ranks
from report import print_ratios

# After so many snapshots, every staging buffer has been touched.
WARM_UP = 4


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
    parser.add_argument("--folder", default="/var/tmp", help="where flushes go")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="the share of the tensors to use")
    options = parser.parse_args()
    options.ranks = 2

    rows, ratios = {}, []
    with (
        tempfile.TemporaryDirectory(prefix="dcpd-bench-", dir=options.folder) as folder,
        tempfile.TemporaryDirectory(prefix="dcpd-bench-") as runtime,
    ):
        options.folder = pathlib.Path(folder)

        def ratio(over, under):
            return statistics.median(rows[over]) / statistics.median(rows[under])

        for link in ("TCP", "TLS"):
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
