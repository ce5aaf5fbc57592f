"""What test_chaos.py runs under torchrun: each rank stands for a node, with a daemon of its own."""

import os
import pathlib
import sys
import time

import dcpd
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

WORDS, BATCHES = 101, 13


class Batches:
    """A data loader that shuffles each epoch, and knows its place."""

    def __init__(self, rank):
        self.rank = rank
        self.data = TensorDataset(torch.randint(WORDS, (4 * BATCHES, 9), generator=seeded(rank)))
        self.load_state_dict({"taken": 0})

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken, self.epoch = state["taken"], iter(())

    def __next__(self):
        if (batch := next(self.epoch, None)) is None:
            order = seeded(1000 * self.rank + self.taken // BATCHES)
            self.epoch = iter(DataLoader(self.data, 4, shuffle=True, generator=order))
            for _ in range(self.taken % BATCHES + 1):
                batch = next(self.epoch)
        self.taken += 1
        return batch[0]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def build(rank):
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(64, 2, 256, dropout=0.1) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(WORDS, 64), *blocks, nn.Linear(64, WORDS))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    torch.manual_seed(rank)
    return model, optimizer, scheduler, Batches(rank)


class TorchDcpSaver:
    """PyTorch's async_save of every tenth step."""

    def __init__(self, root, model, optimizer, scheduler, batches):
        self.root, self.model, self.optimizer = root, model, optimizer
        self.objects = {"lr": scheduler, f"data{dist.get_rank()}": batches}
        self.group, self.pending = dist.new_group(backend="gloo"), None

    def state(self):
        model, optim = get_state_dict(self.model, self.optimizer)
        rng = {f"rng{dist.get_rank()}": torch.get_rng_state()}
        return {"model": model, "optim": optim} | rng | self.objects

    def resume(self):
        if not (steps := dcpd.steps(self.root)):
            return 0
        state = self.state()
        dcp.load(state, checkpoint_id=self.root / f"step-{steps[-1]}")
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )
        torch.set_rng_state(state[f"rng{dist.get_rank()}"])
        return steps[-1]

    def step(self, step):
        if step % 10 == 0:
            self.close()
            folder = self.root / f"step-{step}"
            self.pending = dcp.async_save(
                self.state(), checkpoint_id=folder, process_group=self.group
            )

    def close(self):
        if self.pending:
            self.pending.result()


def main(library, folder, last, *daemons):
    folder, rank = pathlib.Path(folder), int(os.environ["RANK"])
    os.environ.update(DCPD_ADDRESS=daemons[rank], LOCAL_WORLD_SIZE="1")
    # The launcher's store outlives an attempt, and gloo would read the last one's addresses.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(daemons))
    model, optimizer, scheduler, batches = build(rank)
    if library == "dcpd":
        state = {"model": model, "optim": optimizer, "lr": scheduler}
        state |= {"data": dcpd.RankLocal(batches), "rng": dcpd.RNG()}
        saver = dcpd.Checkpointer(folder / "root", state, every=50, memory_every=1, keep=2)
    else:
        saver = TorchDcpSaver(folder / "root", model, optimizer, scheduler, batches)

    with (folder / "events").open("a", buffering=1) as events:
        resumed = saver.resume()
        events.write(f"resumed {rank} {resumed} {os.getpid()}\n")
        for step in range(resumed + 1, int(last) + 1):
            events.write(f"began {rank} {step} {os.getpid()}\n")
            tokens = next(batches)
            nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            saver.step(step)
    while not (folder / "may-end").exists():
        time.sleep(0.05)
    weights = {name: weight.to_local() for name, weight in model.state_dict().items()}
    torch.save(weights, folder / f"weights-{rank}")
    saver.close()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
