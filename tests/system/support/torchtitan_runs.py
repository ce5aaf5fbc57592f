"""Runs of a small model with torchtitan's components."""

import torch
import torch.distributed as dist
from dcpd.integrations.torchtitan import CheckpointManager
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torchtitan.components.optim import EMA, AdamW, LRSchedulersContainer, OptimizersContainer

STEPS = 8


def layers():
    return nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.ReLU(), nn.Linear(10, 6))


def as_list(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).tolist()


class Run:
    def __init__(
        self,
        folder,
        seed=0,
        kind=CheckpointManager,
        build=layers,
        adapter=None,
        extra=None,
        **config,
    ):
        torch.manual_seed(seed)
        self.step, self.model = 0, build()
        if dist.is_initialized():
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            # torchtitan shards a stack of matrices by their rows.
            fully_shard(self.model, mesh=mesh, shard_placement_fn=lambda p: Shard(int(p.ndim == 3)))
        parts = [self.model]
        adam = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=0.05)])
        self.optimizers = adam.build(model_parts=parts)
        self.schedulers = LRSchedulersContainer.Config(warmup_steps=3).build(
            optimizers=self.optimizers, training_steps=STEPS
        )
        self.ema = EMA.Config(decays=[0.9]).build(model_parts=parts)
        self.manager = kind.Config(**{"interval": 2} | config).build(
            model_parts=parts,
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=self.ema,
            extra_states={"train_state": self, **(extra or {})},
            sd_adapter=adapter,
            base_folder=str(folder),
        )
        self.loaded = self.manager.load(step=config.get("load_step", -1))

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def train(self, until=STEPS, after=lambda step: None):
        rank = dist.get_rank() if dist.is_initialized() else 0
        while self.step < until:
            dice = torch.Generator().manual_seed(self.step * 10 + rank)
            batch = torch.randn(4, 6, generator=dice)
            self.optimizers.zero_grad()
            nn.functional.mse_loss(self.model(batch), batch).backward()
            self.manager.maybe_wait_for_staging()
            self.optimizers.step()
            self.schedulers.step()
            self.step += 1
            self.ema.step(self.step)
            self.manager.save(self.step, last_step=self.step == STEPS)
            after(self.step)
        return self

    def weights(self):
        return {name: as_list(tensor) for name, tensor in self.model.state_dict().items()}

    def end(self):
        self.manager.close()
        entries = [*self.optimizers.state_dict().items(), *self.ema.state_dict().items()]
        rest = {key: as_list(item) if torch.is_tensor(item) else item for key, item in entries}
        return self.weights() | rest | {"step": self.step} | self.schedulers.state_dict()
