"""Times dcpd, PyTorch's async_save and the machine's floors, interleaved in one run, and checks
every loaded byte. Exits with 1 if a target is missed."""

import argparse
import contextlib
import json
import os
import pathlib
import socket
import statistics
import subprocess
import sys
import tempfile
import threading

import measure
import torch
import workloads

ROOT = pathlib.Path(__file__).parents[2]
MEASURES = ("stall", "durable", "load")


class Daemon:
    """A daemon of the benchmark's own, whose memory in its images and beyond them is watched."""

    def __init__(self, prefix, *flags):
        os.environ["DCPD_ADDRESS"] = self.address = f"unix:{prefix}-socket"
        command = ["dcpd", "--listen", self.address, *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE)
        assert b"listening" in self.process.stderr.readline()
        self.peak, self.images_peak, self.stopping = 0, 0, threading.Event()
        self.watcher = threading.Thread(target=self.watch)
        self.watcher.start()

    def watch(self):
        while not self.stopping.wait(0.05):
            lines = pathlib.Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
            own = (
                line.split()[1]
                for line in lines
                if line.startswith(("RssAnon", "RssFile", "VmPTE"))
            )
            self.peak = max(self.peak, 1024 * sum(map(int, own)))
            self.images_peak = max(self.images_peak, self.image_bytes())

    def image_bytes(self):
        total = 0
        for descriptor in pathlib.Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if "dcpd-image" in os.readlink(descriptor):
                    total += 512 * descriptor.stat().st_blocks
        return total

    def close(self):
        self.stopping.set()
        self.watcher.join()
        self.process.terminate()
        self.process.communicate()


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
    """With a daemon. Also returns the most memory that it used beyond its images."""
    with (
        tempfile.TemporaryDirectory(prefix="dcpd-bench-") as runtime,
        contextlib.closing(Daemon(f"{runtime}/only")) as daemon,
    ):
        return spawn_ranks(rank_main, options, *arguments), daemon.peak


def run_workload(options, workload):
    (size, count, times), peak = run_ranks(measure.rank_main, options, workload)
    rows = {}
    for (name, what), seconds in times.items():
        steady = seconds[-options.rounds :]
        rows.setdefault(name, {})[what] = {
            "median": statistics.median(steady),
            "least": min(steady),
            "most": max(steady),
            "first": seconds[0],
        }
    return {"bytes": size, "tensors": count, "daemon_bytes": peak, "seconds": rows}


def print_table(workload, result):
    print(f"\n{workload}: {result['tensors']} tensors, {result['bytes'] / 1e9:.2f} GB")
    print(
        f"{'seconds: median (range)':24}"
        + "".join(f"{what:>24}" for what in MEASURES)
        + f"{'first stall, durable':>24}"
    )
    for name, row in result["seconds"].items():
        cells = [
            "{median:.3f} ({least:.3f}-{most:.3f})".format(**row[w]) if w in row else ""
            for w in MEASURES
        ]
        cells.append(
            "" if name == "floor" else f"{row['stall']['first']:.2f}, {row['durable']['first']:.2f}"
        )
        print(f"{name:24}" + "".join(f"{cell:>24}" for cell in cells))


def ratios(workload, result):
    """Each with its limit, or None where no target is set."""
    rows, dense = result["seconds"], workload == "dense"
    for what in MEASURES:
        own = rows["dcpd"][what]["median"]
        best = min(
            row[what]["median"] for name, row in rows.items() if "PyTorch" in name and what in row
        )
        targeted = dense and what != "load"
        yield f"{what} / floor", own / rows["floor"][what]["median"], 1.5 if targeted else None
        yield f"{what} / PyTorch's best", own / best, 1 if targeted else None
    lazy = rows["dcpd, lazy"]["stall"]["median"] / rows["floor"]["stall"]["median"]
    yield "lazy stall / floor", lazy, 0.05 if dense else None
    yield "daemon's MiB beyond its images", result["daemon_bytes"] / 2**20, 64 if dense else None


def print_ratios(rows):
    """Returns whether one is over its limit."""
    missed = False
    for name, ratio, limit in rows:
        miss = limit is not None and ratio > limit
        missed |= miss
        verdict = "" if limit is None else f"  target {limit}: {'MISSED' if miss else 'met'}"
        print(f"  {name:34}{ratio:8.3f}{verdict}")
    return missed


def main():
    parser = argparse.ArgumentParser(prog="tests/bench/run", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help="dense, many (default: both)"
    )
    parser.add_argument("--folder", default="/var/tmp", help="on the storage to measure")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="after two to warm up")
    parser.add_argument("--scale", type=float, default=1, help="the share of the tensors to use")
    parser.add_argument("--json", type=pathlib.Path, help="also write the figures here")
    parser.add_argument(
        "--floors", default=ROOT / "build/bench/lib/libfloors.so", help=argparse.SUPPRESS
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(workloads.WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")

    with tempfile.TemporaryDirectory(prefix="dcpd-bench-", dir=options.folder) as folder:
        options.folder = pathlib.Path(folder)
        results = {
            name: run_workload(options, name) for name in options.workloads or workloads.WORKLOADS
        }
    print(
        f"\n{options.ranks} ranks, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"
    )
    missed = False
    for workload, result in results.items():
        print_table(workload, result)
        missed |= print_ratios(ratios(workload, result))
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))
    sys.exit(missed)


if __name__ == "__main__":
    main()
