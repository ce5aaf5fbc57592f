"""Real modules, optimizers and schedulers."""

import dcpd
import pytest
import torch
import torch.distributed as dist
from harness import assert_same, on_ranks, raises
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

pytestmark = pytest.mark.usefixtures("daemon")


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


def test_a_resumed_run_has_the_same_losses(tmp_path):
    @on_ranks(2)
    def went_on(rank):
        state = build(0)
        torch.manual_seed(rank)
        train(state, 3)
        pending = dcpd.async_save(state | {"rng": {rank: torch.get_rng_state()}}, tmp_path)
        losses = train(state, 5)
        pending.result()
        return losses

    @on_ranks(2)
    def resumed(rank):
        state = build(1) | {"rng": {rank: torch.get_rng_state()}}
        dcpd.load(state, tmp_path)
        torch.set_rng_state(state["rng"][rank])
        return train(state, 5)

    assert resumed == went_on and went_on[0] != went_on[1]


def test_training_state_moves_between_world_sizes(tmp_path):
    @on_ranks(2)
    def _(rank):
        state = build(0)
        train(state, 2)
        dcpd.save(state, tmp_path / "2")

    for source, ranks in ((2, 3), (3, 1)):

        @on_ranks(ranks)
        def _(rank, source=source, ranks=ranks):
            state = build(1)
            dcpd.load(state, tmp_path / str(source))
            dcpd.save(state, tmp_path / str(ranks))
            first = dcpd.read(tmp_path / "2")
            assert first["optim"]["state"]["1.linear1.weight"]["exp_avg"].any()
            assert_same(dcpd.read(tmp_path / str(ranks)), first)
            train(state, 1)


def test_the_state_dicts_of_pytorch_and_the_objects_are_interchangeable(tmp_path):
    @on_ranks(2)
    def _(rank):
        state = build(0)
        train(state, 2)
        model, optim = get_state_dict(state["model"], state["optim"])
        dcpd.save({"model": model, "optim": optim}, tmp_path / "dicts")
        objects = build(1)
        dcpd.load({key: objects[key] for key in ("model", "optim")}, tmp_path / "dicts")
        dcpd.save(objects, tmp_path / "objects")

        last = build(2)
        dicts = dict(
            zip(("model", "optim"), get_state_dict(last["model"], last["optim"]), strict=True)
        )
        dcpd.load(dicts, tmp_path / "objects")
        set_state_dict(
            last["model"],
            last["optim"],
            model_state_dict=dicts["model"],
            optim_state_dict=dicts["optim"],
        )
        assert_same(get_state_dict(last["model"], last["optim"]), (model, optim))


def test_optimizer_state_follows_names_not_order(tmp_path):
    @on_ranks(1)
    def _(rank):
        model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
        optimizer = torch.optim.Adam(model.parameters())
        model.b(model.a(torch.randn(2))).sum().backward()
        optimizer.step()
        dcpd.save({"optim": optimizer, "model": model}, tmp_path)

        backwards = torch.optim.Adam(reversed(list(model.parameters())))
        dcpd.load({"optim": backwards, "model": model}, tmp_path)
        for parameter in model.parameters():
            assert_same(backwards.state[parameter], optimizer.state[parameter])

        renamed = nn.ModuleDict({"c": model.a})
        with raises("has no 'optim.state.c.weight', 'optim.state.c.bias'"):
            dcpd.load({"optim": torch.optim.Adam(renamed.parameters()), "model": renamed}, tmp_path)
