"""Real modules, optimizers and schedulers."""

import dcpd
import pytest
import torch
from harness import assert_same, on_ranks, raises
from small_model import build, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

pytestmark = pytest.mark.usefixtures("daemon")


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
