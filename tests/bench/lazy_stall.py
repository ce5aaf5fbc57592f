"""Times the lazy stall of a Checkpointer on an FSDP2 model and its optimizer, state_dict()
included, against a plain copy of the same tensors. Exits with 1 if the target is missed."""

import argparse
import pathlib
import statistics
import sys
import tempfile
import time

import dcpd
import torch
import torch.distributed as dist
import workloads
from floors import Floors
from measure import WARM_UP, join, leave
from processes import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

TARGET = 0.03
WIDTH, INNER, WORDS = 1024, 2816, 32000


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x):
        normed = self.attention_norm(x)
        inputs = (self.q(normed), self.k(normed), self.v(normed))
        x = x + self.o(nn.functional.scaled_dot_product_attention(*inputs, is_causal=True))
        normed = self.mlp_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def build_model(layers):
    """With 12 layers, it has the shapes of the workload "dense"."""
    blocks = [Block() for _ in range(layers)]
    head = nn.Linear(WIDTH, WORDS, bias=False)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.RMSNorm(WIDTH), head)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def local_tensors(model, optimizer):
    moments = (tensor for entry in optimizer.state.values() for tensor in entry.values())
    return [workloads.local(tensor).detach() for tensor in (*model.parameters(), *moments)]


def checksums(tensors):
    return [int(tensor.view(torch.int32).sum(dtype=torch.int32)) for tensor in tensors]


def timed(function, *arguments):
    """Returns the result, and the slowest rank's seconds on the clock and of this thread's CPU."""
    dist.barrier()
    start, cpu = time.perf_counter(), time.thread_time()
    result = function(*arguments)
    cpu, seconds = time.thread_time() - cpu, time.perf_counter() - start
    slowest = torch.tensor([seconds, cpu], dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return result, slowest.tolist()


def rank_main(rank, options, port, results):
    join(rank, options, port)
    model = build_model(options.layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    model(torch.randint(WORDS, (1, 4))).square().mean().backward()
    optimizer.step()
    floors = Floors(local_tensors(model, optimizer))
    kernels = floors.kernels()
    times = {"stall": [], "floor": [], "state_dict": []}
    steps = WARM_UP + options.rounds
    with dcpd.Checkpointer(options.folder, state, memory_every=1, lazy=True) as checkpointer:
        for step in range(1, steps + 1):
            times["state_dict"].append(timed(lambda: [o.state_dict() for o in state.values()])[1])
            times["floor"].append(min(timed(floors.copy, kernel)[1] for kernel in kernels))
            # As in training, the step changes every tensor and leaves the CPU's caches cold.
            optimizer.step()
            scheduler.step()
            times["stall"].append(timed(checkpointer.step, step)[1])
            saved = checksums(local_tensors(model, optimizer))
            checkpointer._pending[-1].result()
        assert not checkpointer.skipped
        optimizer.step()
        assert checkpointer.resume() == steps
        assert checksums(local_tensors(model, optimizer)) == saved, "wrong bytes were loaded"
    medians = {
        name: [statistics.median(column) for column in zip(*rows[WARM_UP:], strict=True)]
        for name, rows in times.items()
    }
    leave(results, medians)


def main():
    parser = argparse.ArgumentParser(prog="tests/bench/run lazy_stall", description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the storage to measure")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5, help="after two to warm up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dcpd-bench-", dir=options.folder) as folder:
        options.folder = pathlib.Path(folder)
        medians, _ = run_ranks(rank_main, options)
    labels = {
        "stall": "Checkpointer.step(), lazy",
        "state_dict": "the objects' own state_dict() calls",
        "floor": "the floor, a plain copy",
    }
    for name, label in labels.items():
        seconds, cpu = medians[name]
        print(f"{label:38}{seconds:8.4f} s, with {cpu:.4f} s of the calling thread's CPU")
    ratio = medians["stall"][0] / medians["floor"][0]
    print(f"The stall is {ratio:.1%} of the floor. The target is at most {TARGET:.0%}.")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
