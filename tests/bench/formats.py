"""Times an export of the dense state and a load of FP8 weights into BF16, beside PyTorch and the
machine's floors, and checks every byte. Exits with 1 if a target is missed."""

import argparse
import collections
import contextlib
import json
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time

import dcpd
import measure
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import workloads
from floors import Floors
from processes import run_ranks
from report import print_ratios
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.checkpoint._consolidate_hf_safetensors import (
    consolidate_safetensors_files_on_every_rank,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

# The shape of an expert's projection in DeepSeek-V3.
WEIGHTS, SHAPE = 32, (2048, 7168)


def export_with_dcpd(source, out, peaks):
    if dist.get_rank() != 0:
        return
    with subprocess.Popen(["dcpctl", "export", source, out], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError):
                status = pathlib.Path(f"/proc/{process.pid}/status").read_text()
                peaks += (int(size) / 1024 for size in re.findall(r"VmHWM:\s*(\d+)", status))
            time.sleep(0.02)
    assert process.returncode == 0


def export_with_pytorch(source, out, names):
    """Every rank joins a file, which is its quickest way."""
    mapping = {name: 1 + number % dist.get_world_size() for number, name in enumerate(names)}
    consolidate_safetensors_files_on_every_rank(str(source), str(out), mapping, num_threads=2)
    for path in out.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def check_export(out, tensors):
    places = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert places.keys() == tensors.keys()
    for name, tensor in tensors.items():
        with safe_open(out / places[name], "pt") as file:
            whole = file.get_tensor(name)
        own = whole.chunk(dist.get_world_size())[dist.get_rank()] if whole.dim() else whole
        assert torch.equal(own, workloads.local(tensor)), name


def time_exports(run, rounds, times):
    source, out = run.root / "source", run.root / "out"
    tensors = {f"model.{name}": tensor for name, tensor in run.state["model"].items()}
    for name, entry in run.state["optim"].items():
        tensors |= {f"optim.{name}.{key}": tensor for key, tensor in entry.items()}
    dcpd.save(tensors, source)
    for _ in range(rounds):
        run.measure_floors()
        times["export", "disk floor"].append(
            run.times["floor", "durable"][-1] + run.times["floor", "load"][-1]
        )
        for name, export, extra in (
            ("dcpd", export_with_dcpd, times["export", "MiB"]),
            ("PyTorch", export_with_pytorch, list(tensors)),
        ):
            out.mkdir(exist_ok=True)
            run.drop_cached(source)
            times["export", name].append(run.timed(export, source, out, extra))
            if name == "dcpd":
                check_export(out, tensors)
            dist.barrier()
            run.remove(out)
    run.remove(source)


def write_quantized(folder, names):
    grid = [-(-size // 128) for size in SHAPE]
    weight = torch.randn(SHAPE).to(torch.float8_e4m3fn)
    tensors = {name: weight.roll(number) for number, name in enumerate(names)}
    tensors |= {f"{name}_scale_inv": torch.rand(grid) for name in names}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    os.sync()


def load_with_pytorch(state, folder):
    reader = dcp.QuantizedHuggingFaceStorageReader(str(folder), target_dtype=torch.bfloat16)
    dcp.load(state, storage_reader=reader)


def time_quantized(run, rounds, times):
    folder, names = run.root / "fp8", [f"experts.{number}.weight" for number in range(WEIGHTS)]
    if dist.get_rank() == 0:
        write_quantized(folder, names)
    sharding = {
        "device_mesh": init_device_mesh("cpu", (dist.get_world_size(),)),
        "placements": [Shard(0)],
    }
    loads = {"PyTorch": load_with_pytorch, "dcpd": dcpd.load}
    states = {
        who: {name: zeros(SHAPE, dtype=torch.bfloat16, **sharding) for name in names}
        for who in loads
    }
    ours, theirs = (workloads.local_tensors(states[who]) for who in ("dcpd", "PyTorch"))
    floors = Floors(ours)
    for _ in range(rounds):
        for what in ("FP8, cold", "FP8, cached"):
            for who, load in loads.items():
                for tensor in workloads.local_tensors(states[who]):
                    tensor.zero_()
                dist.barrier()
                if what == "FP8, cold":
                    run.drop_cached(folder)
                times[what, who].append(run.timed(load, states[who], folder))
            assert all(map(torch.equal, ours, theirs)), "dcpd and PyTorch differ"
        times["FP8, cached", "copy floor"].append(
            min(run.timed(floors.copy, k) for k in run.kernels)
        )


def rank_main(rank, options, port, results):
    measure.join(rank, options, port)
    run, times = measure.Run(options, "dense"), collections.defaultdict(list)
    time_quantized(run, options.rounds, times)
    time_exports(run, options.rounds, times)
    if rank == 0:
        results.put(dict(times))
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(prog="tests/bench/run formats", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the storage to measure")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.scale = 1
    with tempfile.TemporaryDirectory(prefix="dcpd-bench-", dir=options.folder) as folder:
        options.folder = pathlib.Path(folder)
        times, _ = run_ranks(rank_main, options)

    peak = max(times.pop(("export", "MiB")))
    medians = {key: statistics.median(seconds) for key, seconds in times.items()}
    print(f"{options.ranks} ranks; seconds: median (range)")
    for (what, who), seconds in sorted(times.items()):
        print(
            f"  {what:14}{who:12}{medians[what, who]:8.3f} ({min(seconds):.3f}-{max(seconds):.3f})"
        )

    def ratios(what, floor, lead):
        """One of the two targets will do."""
        to_floor = medians[what, "dcpd"] / medians[what, floor]
        to_pytorch = medians[what, "dcpd"] / medians[what, "PyTorch"]
        ahead = to_pytorch <= 1 / lead
        yield f"{what} / PyTorch's", to_pytorch, 1 / lead if ahead or to_floor > 1.25 else None
        yield f"{what} / {floor}", to_floor, None if ahead else 1.25

    cold = medians["FP8, cold", "dcpd"] / medians["FP8, cold", "PyTorch"]
    rows = [*ratios("export", "disk floor", 5), ("export, MiB", peak, 512)]
    rows += [*ratios("FP8, cached", "copy floor", 8), ("FP8, cold / PyTorch's", cold, None)]
    sys.exit(print_ratios(rows))


if __name__ == "__main__":
    main()
