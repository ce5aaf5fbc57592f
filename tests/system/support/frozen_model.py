"""A model of which only a small head trains."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

FROZEN_BYTES = 4 * 1000 * 1000 * 4


def build(sharded=False):
    torch.manual_seed(0)
    base = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(4)))
    model = nn.Sequential(base.requires_grad_(False), nn.Linear(1000, 4))
    if sharded:
        fully_shard(model)
    return {"model": model, "optim": torch.optim.Adam(model[1].parameters())}


def train(state):
    state["model"](torch.ones(2, 1000)).sum().backward()
    state["optim"].step()


def weights(state):
    tensors = state["model"].state_dict().items()
    return {name: getattr(t, "full_tensor", t.clone)() for name, t in tensors}
