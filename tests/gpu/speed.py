"""The benchmark of the GPU check. Its saves are snapshots, and PyTorch only stages, so no disk has
a part in any figure."""

import json
import os
import statistics
import time
import warnings

import dcpd
import torch
from stagers import stagers
from training import Trainer

ROUNDS = 5


def flat(node):
    if isinstance(node, dict):
        return [tensor for item in node.values() for tensor in flat(item)]
    return [node]


class Bench:
    def __init__(self, device, contestant):
        warnings.simplefilter("ignore")
        self.real, self.contestant = device == "cuda", contestant
        # With Adam's state, 399 tensors of 16 MiB that each have an allocation, as an 8B model has
        # on one of 8 GPUs. A step takes several times as long as their copy.
        self.trainer = Trainer(device, 2048, 133, 8192) if self.real else Trainer(device, 64, 2, 8)
        for _ in range(2):
            self.trainer.step()
        self.tensors = flat(self.trainer.tensors())
        size = sum(tensor.nbytes for tensor in self.tensors)
        where = torch.cuda.get_device_name() if self.real else "the host, which is no GPU"
        print(f"{size / 1e9:.2f} GB in {len(self.tensors)} tensors on {where}; medians of {ROUNDS}")

        on_device = torch.zeros(min(size, 1 << 30), dtype=torch.uint8, device=device)
        pinned = torch.empty(on_device.shape, dtype=torch.uint8, pin_memory=self.real)
        for name, to, source in (("out", pinned, on_device), ("in", on_device, pinned)):
            times = [self.time(to.copy_, source) for _ in range(ROUNDS)]
            self.note(f"pinned copy {name}", statistics.median(times) * size / on_device.nbytes)

    def time(self, function, *arguments):
        if self.real:
            torch.cuda.synchronize()
        start = time.perf_counter()
        function(*arguments)
        if self.real:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def note(self, name, seconds):
        print(f"{name:40}{seconds * 1e3:10.1f} ms")
        with open(os.environ["CHECK_FIGURES"], "a") as figures:
            print(json.dumps([f"{self.contestant}: {name}", seconds]), file=figures)

    def used_by_others(self):
        """The GPU memory that is not PyTorch's allocator's."""
        if not self.real:
            return 0
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    def fingerprint(self):
        floats = (tensor for tensor in self.tensors if tensor.dtype == torch.float32)
        return [tensor.view(torch.int32).sum().item() for tensor in floats]


def time_snapshots(bench, checkpointer, steps):
    stalls = []
    for step in steps:
        bench.trainer.step()
        stalls.append(bench.time(checkpointer.step, step))
        checkpointer._pending[-1].result()
    return stalls


def run(folder, device, describe_transport):
    """Leaves its Checkpointers open, since closing would write to the disk."""
    transport = os.environ["DCPD_GPU_TRANSPORT"]
    bench = Bench(device, transport)
    state, before = bench.trainer.state, bench.used_by_others()

    checkpointer = dcpd.Checkpointer(folder / "cold", state, memory_every=1)
    bench.note("first save", *time_snapshots(bench, checkpointer, [1]))
    print(describe_transport())
    stalls = time_snapshots(bench, checkpointer, range(2, 4 + ROUNDS))
    bench.note("second save", stalls[0])
    bench.note("steady save", statistics.median(stalls[2:]))
    print(f"dcpd takes {(bench.used_by_others() - before) / 2**20:.0f} MiB of GPU memory")

    expected, restores = bench.fingerprint(), []
    for _ in range(3):
        bench.trainer.step()
        assert bench.fingerprint() != expected
        restores.append(bench.time(checkpointer.resume))
        bench.tensors = flat(bench.trainer.tensors())
        assert checkpointer.resumed_from == "memory" and bench.fingerprint() == expected
    bench.note("restore from memory", statistics.median(restores))
    if transport != "auto":
        return

    alone = statistics.median(bench.time(bench.trainer.step) for _ in range(ROUNDS))
    bench.note("step", alone)
    lazy = dcpd.Checkpointer(folder / "lazy", state, memory_every=10, lazy=True)
    bench.note("a Checkpointer's first step()", bench.time(lazy.step, 1))
    for _ in range(20):
        bench.trainer.step()
    stalls, steps = [], []
    for step in range(10, 10 * (ROUNDS + 2), 10):
        stalls.append(bench.time(lazy.step, step))
        steps.append(stalls[-1] + bench.time(bench.trainer.step))
    bench.note("step with the first snapshot after that", steps[0])
    bench.note("lazy stall", statistics.median(stalls[1:]))
    bench.note("step with a snapshot", statistics.median(steps[1:]))
    assert not lazy.skipped, "snapshots were skipped, so those figures are too good"


def run_pytorch(device):
    """What async_save() waits for, without its planning."""
    bench = Bench(device, "PyTorch")
    state, staging = bench.trainer.tensors(), stagers(pinned=bench.real)
    stalls = [bench.time(next(staging).stage, state) for _ in range(2 + ROUNDS)]
    bench.note("first save", stalls[0])
    bench.note("steady save", statistics.median(stalls[2:]))


def check_targets():
    with open(os.environ["CHECK_FIGURES"]) as lines:
        figures = dict(map(json.loads, lines))
    own = {name.removeprefix("auto: "): value for name, value in figures.items()}
    staging = own["pinned copy out"] / own["steady save"]
    restore = own["pinned copy in"] / own["restore from memory"]
    slowdown = own["step with a snapshot"] / own["step"] - 1
    targets = {
        f"staging at {staging:.0%} of a pinned copy's rate; target 90%": staging >= 0.9,
        f"restore at {restore:.0%} of a pinned copy's rate; target 90%": restore >= 0.9,
        f"lazy stall {own['lazy stall'] * 1e3:.1f} ms; target 5": own["lazy stall"] < 0.005,
        f"step slowed by {slowdown:.1%}; target 2%": slowdown < 0.02,
    }
    for name in ("first save", "steady save"):
        lead = figures[f"PyTorch: {name}"] / own[name]
        targets[f"PyTorch's {name} takes {lead:.2f} times as long; target 1"] = lead > 1
    for text, met in targets.items():
        print(f"{text}: {'met' if met else 'MISSED'}")
    assert all(targets.values()), "a target was missed"
