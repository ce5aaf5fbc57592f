"""A small transformer with tied weights, its optimizer and its scheduler."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def build(seed):
    torch.manual_seed(seed)
    blocks = [nn.TransformerEncoderLayer(16, 2, 33, dropout=0.1) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(51, 16), *blocks, nn.Linear(16, 51))
    model[3].weight = model[0].weight
    model[3].bias.requires_grad_(False)
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2 * (1 + seed))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], gamma=0.5)
    return {"model": model, "optim": optimizer, "lr": scheduler}


def train(state, steps):
    losses = []
    for _ in range(steps):
        tokens = torch.randint(51, (9, 4))
        loss = nn.functional.cross_entropy(state["model"](tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
        state["lr"].step()
        losses.append(loss.item())
    return losses
