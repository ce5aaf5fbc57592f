"""Runs of a small model under Lightning's Trainer and Fabric."""

import os

import lightning
import torch
import torch.distributed as dist
from dcpd.integrations import lightning as ours
from harness import die
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

CPU = torch.device("cpu")


def layers():
    return nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.ReLU(), nn.Linear(10, 6))


class Model(lightning.LightningModule):
    def __init__(self, seed=0, rate=0.05, wrap=None):
        super().__init__()
        self.save_hyperparameters(ignore="wrap")
        torch.manual_seed(seed)
        self.net, self.wrap, self.batches_seen = layers(), wrap, 0

    def configure_model(self):
        wrap, self.wrap = self.wrap, None
        if wrap == "fsdp2":
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
        elif wrap == "tensor":
            plan = {"0": ColwiseParallel(output_layouts=Replicate())}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch, _):
        self.batches_seen += 1
        self.log("score", float((self.current_epoch - 1) ** 2))
        return nn.functional.mse_loss(self.net(batch), batch)

    def test_step(self, batch, _):
        self.log("sum", self.net(batch).sum())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["batches_seen"] = self.batches_seen

    def on_load_checkpoint(self, checkpoint):
        self.batches_seen = checkpoint["batches_seen"]


def on_cpu(strategy):
    """Lightning gives FSDP1 the index of its device, which a CPU does not have."""

    class OnCpu(strategy):
        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=CPU, use_orig_params=True)

        setup_module = _setup_model

    return OnCpu


SETTINGS = {
    "one": lambda: {"plugins": ours.CheckpointIO()},
    "ddp": lambda: {"plugins": ours.CheckpointIO(), "strategy": "ddp"},
    "fsdp1": lambda: {"strategy": on_cpu(ours.FSDPStrategy)()},
    "fsdp2": lambda: {"strategy": ours.ModelParallelStrategy(devices(), 1)},
    "tensor": lambda: {"strategy": ours.ModelParallelStrategy(1, devices())},
    "plain": lambda: {},
    "plain-fsdp2": lambda: {"strategy": strategies.ModelParallelStrategy(devices(), 1)},
    "plain-fsdp1": lambda: {"strategy": on_cpu(strategies.FSDPStrategy)(state_dict_type="full")},
    "whole-fsdp2": lambda: {
        "strategy": ours.ModelParallelStrategy(devices(), 1, save_distributed_checkpoint=False)
    },
}


def devices():
    """As if torchrun had started the ranks."""
    if not dist.is_initialized():
        return 1
    rank, count = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    return int(count)


def new_trainer(kind, folder, epochs, *callbacks, **saving):
    return lightning.Trainer(
        accelerator="cpu",
        devices=devices(),
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(folder, "{epoch}", **saving), *callbacks],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **SETTINGS[kind](),
    )


def batches():
    rows = torch.randn(24, 6, generator=torch.Generator().manual_seed(5))
    return torch.utils.data.DataLoader(rows, batch_size=4)


def as_lists(node):
    if isinstance(node, dict):
        return {key: as_lists(item) for key, item in node.items()}
    return node.tolist() if isinstance(node, torch.Tensor) else node


def whole(model, optimizer):
    """Under any sharding. Only rank 0's counts."""
    options = StateDictOptions(full_state_dict=True)
    moments = get_optimizer_state_dict(model, optimizer, options=options)
    return as_lists(
        {
            "weights": get_model_state_dict(model, options=options),
            "moments": moments.get("state"),
            "rate": optimizer.param_groups[0]["lr"],
        }
    )


def fit(kind, folder, epochs, *callbacks, seed=0, start=None, **saving):
    model = Model(seed, wrap=kind.removeprefix("plain-").removeprefix("whole-"))
    trainer = new_trainer(kind, folder, epochs, *callbacks, **saving)
    ends = []
    trainer.callbacks.append(
        LambdaCallback(
            on_train_end=lambda *_: ends.append(whole(trainer.strategy.model, *trainer.optimizers)),
        )
    )
    trainer.fit(model, batches(), ckpt_path=start)
    end = ends[0] if ends else whole(trainer.strategy.model, *trainer.optimizers)
    return end | {"step": trainer.global_step, "seen": model.batches_seen}


def at_start_of(epoch, action):
    return LambdaCallback(
        on_train_epoch_start=lambda trainer, _: action() if trainer.current_epoch == epoch else None
    )


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def shard(model, mesh):
    return fully_shard(model, mesh=mesh["data_parallel"])


FABRICS = {
    "ddp": lambda: {"strategy": "ddp", "plugins": ours.CheckpointIO()},
    "fsdp1": lambda: {"strategy": on_cpu(ours.FabricFSDPStrategy)()},
    "fsdp2": lambda: {"strategy": ours.FabricModelParallelStrategy(shard, devices(), 1)},
    "plain": lambda: {"strategy": fabric_strategies.ModelParallelStrategy(shard, devices(), 1)},
}


def fabric_run(kind, path, steps, seed, killed_after=None):
    fabric = lightning.Fabric(accelerator="cpu", devices=devices(), **FABRICS[kind]())
    fabric.launch()
    torch.manual_seed(seed)
    model = fabric.setup_module(layers())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.05))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}
    if path.exists():
        assert fabric.load(path, state) == {"note": "kept"}
    while state["step"] < steps:
        state["step"] += 1
        dice = torch.Generator().manual_seed(state["step"] * 10 + fabric.global_rank)
        batch = torch.randn(4, 6, generator=dice)
        optimizer.zero_grad()
        fabric.backward(nn.functional.mse_loss(model(batch), batch))
        optimizer.step()
        schedule.step()
        fabric.save(path, state | {"note": "kept"})
        if state["step"] == killed_after:
            die()
    return whole(model._forward_module, optimizer.optimizer) | {"step": schedule.last_epoch}
