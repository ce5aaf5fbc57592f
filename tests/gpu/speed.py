"""The benchmark of the GPU check."""

import shutil
import statistics
import time
import warnings

import dcpd
import torch
import torch.distributed.checkpoint as dcp
from stagers import stagers
from training import Trainer

WARM_UP, ROUNDS = 1, 3


def flat(node):
    if isinstance(node, dict):
        return [tensor for item in node.values() for tensor in flat(item)]
    return [node]


def run(folder, device):
    warnings.simplefilter("ignore")
    real = device == "cuda"
    # 2.4 GB, and a step of some tenths of a second.
    trainer = Trainer(device, 4096, 12, 16384) if real else Trainer(device, 128, 2, 8)
    trainer.step()
    state = trainer.tensors()
    size = sum(tensor.nbytes for tensor in flat(state))
    source = torch.zeros(size, dtype=torch.uint8, device=device)
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=real)
    staging = stagers(pinned=real)
    times = {}

    def timed(name, function, *arguments, **options):
        if real:
            torch.cuda.synchronize()
        start = time.perf_counter()
        result = function(*arguments, **options)
        if real:
            torch.cuda.synchronize()
        times.setdefault(name, []).append(time.perf_counter() - start)
        return result

    with dcpd.Checkpointer(folder / "lazy", trainer.state, lazy=True) as checkpointer:
        for _ in range(WARM_UP + ROUNDS):
            timed("pinned cudaMemcpy", pinned.copy_, source)
            timed("step", trainer.step)
            pending = timed("dcpd lazy stall", checkpointer.save, 0)
            timed("step beside a lazy copy", trainer.step)
            pending.result()
            timed("dcpd stall", dcpd.async_save, state, folder / "dcpd").result()
            timed("dcpd restore", dcpd.load, state, folder / "dcpd")
            place = {"checkpoint_id": folder / "pytorch", "no_dist": True}
            pending = timed(
                "PyTorch stall", dcp.async_save, state, async_stager=next(staging), **place
            )
            timed("step beside PyTorch's write", trainer.step)
            pending.result()
            timed("PyTorch restore, page cache warm", dcp.load, state, **place)
            shutil.rmtree(folder / "pytorch")

    median = {name: statistics.median(seconds[WARM_UP:]) for name, seconds in times.items()}
    where = torch.cuda.get_device_name() if real else "host tensors, which say nothing of a GPU"
    print(f"{size / 1e9:.2f} GB on {where}; median of {ROUNDS}, in ms")
    for name, seconds in median.items():
        print(f"  {name:34}{seconds * 1e3:10.1f}")
    if not real:
        return
    share = median["pinned cudaMemcpy"] / median["dcpd stall"]
    slowdown = median["step beside a lazy copy"] / median["step"] - 1
    lazy = median["dcpd lazy stall"] * 1e3
    targets = {
        f"staging at {share:.0%} of the pinned copy's rate; target 90%": share >= 0.9,
        f"lazy stall {lazy:.1f} ms; target 5": lazy < 5,
        f"step slowed by {slowdown:.1%}; target 2%": slowdown < 0.02,
    }
    for text, met in targets.items():
        print(f"{text}: {'met' if met else 'MISSED'}")
    assert all(targets.values()), "a target was missed"
