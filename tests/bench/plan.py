"""Times the coordinator beside PyTorch's planner, and a step with nothing due. Exits with 1 if a
target is missed."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import dcpd
import torch
from processes import ROOT, Daemon
from report import print_ratios
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

RANKS, TENSORS, REPEATS = 1024, 1000, 5


def time_coordinator(sizes):
    """Medians, with the sizes interleaved."""
    runs = {ranks: [] for ranks in sizes}
    for _ in range(REPEATS):
        for ranks in sizes:
            command = [ROOT / "build/bench/bin/plan-bench", str(ranks), str(TENSORS)]
            runs[ranks].append(json.loads(subprocess.check_output(command)))
    return {
        ranks: {key: statistics.median(run[key] for run in found) for key in found[0]}
        for ranks, found in runs.items()
    }


def time_pytorch():
    """With more rows than columns: otherwise its check of overlaps is quadratic in the ranks."""
    properties = TensorProperties(dtype=torch.float32)
    names = [f"model.layers.{t // 10}.feed_forward.w{t % 10}.weight" for t in range(TENSORS)]
    plans = []
    for rank in range(RANKS):
        offsets = torch.Size([16 * rank, 0])
        layer = [
            TensorWriteData(
                ChunkStorageMetadata(offsets, torch.Size([16, columns])),
                properties,
                torch.Size([16 * RANKS, columns]),
            )
            for columns in range(1024, 11 * 1024, 1024)
        ]
        items = [
            WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=layer[t % 10])
            for t, name in enumerate(names)
        ]
        plans.append(SavePlan(items, planner_data={}))
    planner = DefaultSavePlanner()
    planner.set_up_planner({}, is_coordinator=True)
    start = time.perf_counter()
    planner.create_global_plan(plans)
    return time.perf_counter() - start


def time_step(count=200000):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="dcpd-bench-") as folder:
        daemon = Daemon(f"{folder}/daemon")
        try:
            with dcpd.Checkpointer(folder, {}, every="10h") as checkpointer:
                start = time.perf_counter()
                for step in range(count):
                    checkpointer.step(step)
                return (time.perf_counter() - start) / count
        finally:
            daemon.close()


def main():
    step = time_step()
    results = time_coordinator([RANKS, 10 * RANKS, 16 * RANKS])
    pytorch = time_pytorch()
    print(f"{TENSORS} tensors on every rank, 8 ranks a node, median of {REPEATS}")
    titles = ("ranks", "plan s", "cached ms", "memory MB", "layouts MB", "plans MB", "cached kB")
    print("".join(f"{title:>12}" for title in titles))
    units = {
        "first": 1,
        "cached": 1e-3,
        "memory": 1e6,
        "layout_bytes": 1e6,
        "plan_bytes": 1e6,
        "cached_bytes": 1e3,
    }
    for ranks, row in results.items():
        print(f"{ranks:12}" + "".join(f"{row[key] / unit:12.3f}" for key, unit in units.items()))
    small, large = results[RANKS], results[10 * RANKS]
    # Linear growth is 10; the rest is room for a run's noise and for caches that stop helping.
    missed = print_ratios(
        [
            ("PyTorch's planner, 1024 ranks, s", pytorch, None),
            ("plan, 1024 ranks, s", small["first"], 0.3),
            ("cached plan, 1024 ranks, ms", small["cached"] * 1e3, 5),
            ("time at 10x the ranks", large["first"] / small["first"], 12),
            ("memory at 10x the ranks", large["memory"] / small["memory"], 10.5),
            ("step() with nothing due, µs", step * 1e6, 5),
        ]
    )
    sys.exit(missed)


if __name__ == "__main__":
    main()
