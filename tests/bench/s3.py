"""Times saves to S3 and loads from it, beside s5cmd and AWS's connector for PyTorch, and checks
every byte. The server is a MinIO on loopback, behind a relay that limits each connection's rate and
adds a delay. Exits with 1 if a target is missed."""

import argparse
import collections
import contextlib
import fcntl
import functools
import itertools
import multiprocessing
import os
import pathlib
import select
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import contestants
import dcpd
import measure
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import workloads
from processes import ROOT, run_ranks
from report import print_ratios

sys.path.append(str(ROOT / "tests/system/support"))
from buckets import Server

PIECE = 1 << 20


def note(timeline, connection, source):
    """Logs the first line of a request or of a response."""
    start = source.recv(400, socket.MSG_PEEK).partition(b"\r\n")[0]
    if b"HTTP/1.1" in start or start.startswith(b"PUT /"):
        line = f"{time.monotonic():.3f} {connection} {start.decode(errors='replace')}"
        print(line, file=timeline, flush=True)


def carry(source, target, rate, delay, total, log):
    """Forwards one direction of a connection. Bytes that follow a pause count as a new request, and
    are delayed."""
    pipe_out, pipe_in = os.pipe()
    fcntl.fcntl(pipe_in, fcntl.F_SETPIPE_SZ, PIECE)
    with contextlib.suppress(OSError):
        while True:
            is_new = not select.select([source], [], [], 0.0005)[0]
            if log:
                log(source)
            size = left = os.splice(source.fileno(), pipe_in, PIECE)
            if not size:
                break
            time.sleep(delay * is_new + size / rate)
            while left:
                left -= os.splice(pipe_out, target.fileno(), left)
            with total.get_lock():
                total.value += size
        target.shutdown(socket.SHUT_WR)
    os.close(pipe_out)
    os.close(pipe_in)


def relay(listener, port, options, sent, received):
    timeline = options.timeline and options.timeline.open("w")
    for connection in itertools.count():
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        log = timeline and functools.partial(note, timeline, connection)
        for ends, delay, total in (
            ((client, server), options.delay / 1e3, sent),
            ((server, client), 0, received),
        ):
            ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            arguments = (*ends, options.rate * 1e6, delay, total, log)
            threading.Thread(target=carry, args=arguments).start()


def s5cmd(*arguments):
    if dist.get_rank() == 0:
        endpoint = ("--endpoint-url", os.environ["AWS_ENDPOINT_URL"])
        subprocess.run(["s5cmd", *endpoint, *arguments], check=True, stdout=subprocess.DEVNULL)


def connector():
    """Returns the functions that save and load through AWS's connector."""
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    options = {"s3client_config": S3ClientConfig(force_path_style=True)}
    writing = {"thread_count": 4, **options}
    return (
        lambda state, url: dcp.save(
            state, storage_writer=S3StorageWriter("us-east-1", url, **writing)
        ),
        lambda state, url: dcp.load(
            state, storage_reader=S3StorageReader("us-east-1", url, **options)
        ),
    )


def warm_free_memory(run, folder):
    """The server stores objects in memory, and a virtual machine hands out pages that were just
    freed much faster than others. So every contestant's save starts with such pages."""
    if dist.get_rank() == 0:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, 2 * workloads.bytes_of("dense", run.scale))
            for offset in range(0, os.fstat(file.fileno()).st_size, PIECE):
                os.pwrite(file.fileno(), bytes(PIECE), offset)
    dist.barrier()


def time_round(run, files, times):
    def load_and_check(who, load, url):
        for tensor in run.tensors:
            tensor.zero_()
        times["load", who].append(run.timed(load, run.state, url))
        assert workloads.holds(run.state, run.version), f"{who} loaded wrong bytes"

    run.next_version()
    for where, place in (("folder", files / "saved"), ("S3", "s3://bench/dcpd")):
        warm_free_memory(run, files)
        run.measure_save(where, contestants.Dcpd(), place)
        times["stall", where].append(run.times[where, "stall"][-1])
    times["save", "dcpd"].append(run.times["S3", "durable"][-1])
    load_and_check("dcpd", dcpd.load, "s3://bench/dcpd")

    subprocess.run(["cat", *(files / "saved").iterdir()], stdout=subprocess.DEVNULL, check=True)
    warm_free_memory(run, files)
    times["save", "s5cmd"].append(run.timed(s5cmd, "cp", f"{files}/saved/", "s3://bench/s5cmd/"))
    times["load", "s5cmd"].append(run.timed(s5cmd, "cp", "s3://bench/s5cmd/*", f"{files}/got/"))
    run.remove(files / "saved")
    run.remove(files / "got")

    save, load = connector()
    warm_free_memory(run, files)
    times["save", "connector"].append(run.timed(save, run.state, "s3://bench/connector"))
    load_and_check("connector", load, "s3://bench/connector")
    run.timed(s5cmd, "rm", "s3://bench/*")


def rank_main(rank, options, port, results):
    measure.join(rank, options, port)
    run = measure.Run(options, "dense", with_floors=False)
    times = collections.defaultdict(list)
    for _ in range(1 + options.rounds):
        time_round(run, options.files, times)
    measure.leave(results, {key: seconds[1:] for key, seconds in times.items()})


def load_into_replicas(rank, options, port, results, received):
    measure.join(rank, options, port)
    whole = torch.arange(1 << 24)
    dcpd.save({"w": whole}, "s3://bench/replicas")
    dist.barrier()
    before, state = received.value, {"w": torch.zeros_like(whole)}
    dist.barrier()
    dcpd.load(state, "s3://bench/replicas")
    assert torch.equal(state["w"], whole)
    measure.leave(results, (received.value - before) / whole.nbytes)


def measure_all(options, server):
    server.client.create_bucket(Bucket="bench")
    context = multiprocessing.get_context("spawn")
    sent, received = context.Value("q"), context.Value("q")
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        arguments = (listener, server.port, options, sent, received)
        process = context.Process(target=relay, args=arguments, daemon=True)
        process.start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        os.environ["AWS_REGION"] = "us-east-1"
        times, _ = run_ranks(rank_main, options)
        reads, _ = run_ranks(load_into_replicas, argparse.Namespace(ranks=4), received)
        process.kill()
    return times, reads


def main():
    parser = argparse.ArgumentParser(prog="tests/bench/run s3", description=__doc__)
    parser.add_argument("--folder", default="/dev/shm", help="for the server and s5cmd's files")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=0.25, help="of the dense state")
    parser.add_argument("--rate", type=float, default=20, help="MB/s for each connection")
    parser.add_argument("--delay", type=float, default=20, help="ms for each request")
    parser.add_argument("--timeline", type=pathlib.Path, help="a file to log each request in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dcpd-bench-", dir=options.folder) as folder:
        options.folder = options.files = pathlib.Path(folder)
        with contextlib.closing(Server(options.folder)) as server:
            times, reads = measure_all(options, server)

    medians = {key: statistics.median(seconds) for key, seconds in times.items()}
    size = workloads.bytes_of("dense", options.scale)
    print(f"{size / 1e6:,.0f} MB on {options.ranks} ranks; seconds: median (range)")
    for (what, who), seconds in sorted(times.items()):
        print(
            f"  {what:7}{who:12}{medians[what, who]:8.3f} ({min(seconds):.3f}-{max(seconds):.3f})"
        )
    rows = [
        (f"{what} / {peer}'s", medians[what, "dcpd"] / medians[what, peer], most)
        for what in ("save", "load")
        for peer, most in (("s5cmd", 1.1), ("connector", 1))
    ]
    rows.append(("stall / a folder's", medians["stall", "S3"] / medians["stall", "folder"], 1.25))
    rows.append(("bytes read into 4 replicas / one's", reads, 1.02))
    sys.exit(print_ratios(rows))


if __name__ == "__main__":
    main()
