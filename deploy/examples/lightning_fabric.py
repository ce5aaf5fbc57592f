"""Fabric with FSDP2, and a sharded checkpoint that is written in the background.
    python lightning_fabric.py FOLDER [EPOCHS]
Kill it and run it again, on any number of ranks, and it goes on from its last epoch."""

import pathlib
import sys
from typing import Any

import lightning
import torch
from dcpd.integrations.lightning import FabricModelParallelStrategy
from torch.distributed.fsdp import fully_shard


def shard(model: Any, mesh: Any) -> Any:
    return fully_shard(model, mesh=mesh["data_parallel"])


def main() -> None:
    path, epochs = pathlib.Path(sys.argv[1], "last"), int(sys.argv[2]) if sys.argv[2:] else 10
    ranks = torch.cuda.device_count() or 2
    strategy = FabricModelParallelStrategy(shard, data_parallel_size=ranks, tensor_parallel_size=1)
    fabric = lightning.Fabric(strategy=strategy, devices=ranks)
    fabric.launch()
    model = fabric.setup_module(torch.nn.Linear(64, 64))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    assert isinstance(optimizer, torch.optim.Optimizer)

    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "epochs": 0}
    if path.exists():
        fabric.load(path, state)
    for epoch in range(state["epochs"], epochs):
        for batch in torch.randn(32, 32, 64, device=fabric.device):
            optimizer.zero_grad()
            fabric.backward(torch.nn.functional.mse_loss(model(batch), batch))
            optimizer.step()
        state["epochs"] = epoch + 1
        fabric.save(path, state)
        fabric.print(f"epoch {epoch} is done")


if __name__ == "__main__":
    main()
