"""The daemons and ranks of a benchmark."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import tempfile
import threading
import time

import torch

ROOT = pathlib.Path(__file__).parents[2]


def cores_each(ranks):
    return max(1, len(os.sched_getaffinity(0)) // ranks)


def memory_available():
    lines = pathlib.Path("/proc/meminfo").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("MemAvailable:"))


class Daemon:
    """A daemon of the benchmark's own, whose memory is watched, in and beyond staging buffers."""

    def __init__(self, prefix, *flags):
        os.environ["DCPD_ADDRESS"] = self.address = f"unix:{prefix}-socket"
        command = ["dcpd", "--listen", self.address, *flags]
        log = pathlib.Path(f"{prefix}-log")
        with log.open("w") as file:
            self.process = subprocess.Popen([*command, "--config", os.devnull], stderr=file)
        while "listening" not in log.read_text():
            assert self.process.poll() is None, log.read_text()
            time.sleep(0.01)
        os.environ["BENCH_DAEMON"] = str(self.process.pid)
        self.peak, self.staging_peak, self.stopping = 0, 0, threading.Event()
        self.watcher = threading.Thread(target=self.watch)
        self.watcher.start()

    def watch(self):
        while not self.stopping.wait(0.1):
            lines = pathlib.Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
            own = (
                line.split()[1]
                for line in lines
                if line.startswith(("RssAnon", "RssFile", "VmPTE"))
            )
            self.peak = max(self.peak, 1024 * sum(map(int, own)))
            self.staging_peak = max(self.staging_peak, self.staging_bytes())

    def staging_bytes(self):
        total = 0
        for descriptor in pathlib.Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if "dcpd-staging" in os.readlink(descriptor):
                    total += 512 * descriptor.stat().st_blocks
        return total

    def close(self):
        self.stopping.set()
        self.watcher.join()
        self.process.terminate()
        self.process.wait()
        os.environ.pop("BENCH_DAEMON", None)


def root_status():
    status = subprocess.run(["dcpctl", "status", "--json"], capture_output=True, check=True)
    return json.loads(status.stdout)["roots"][0]


def await_root(name, value):
    """Polls seldom, since each poll takes a core from what is being timed."""
    while (status := root_status())[name] != value:
        time.sleep(0.5)
    return status


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def spawn_ranks(rank_main, options, *arguments):
    """Returns what rank 0 reports."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(
        rank_main, (options, free_port(), results, *arguments), options.ranks
    )
    return results.get()


def run_ranks(rank_main, options, *arguments):
    """Runs ranks with a daemon. Also returns the daemon's peak memory beyond staging buffers."""
    with (
        tempfile.TemporaryDirectory(prefix="dcpd-bench-") as runtime,
        contextlib.closing(Daemon(f"{runtime}/only")) as daemon,
    ):
        return spawn_ranks(rank_main, options, *arguments), daemon.peak
