"""Saves that return before their copy."""

import copy
import threading

import dcpd
import pytest
import torch
from harness import FORK, assert_same, on_ranks
from torch import nn


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8, max_norm=0.5), nn.BatchNorm1d(8), nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1), fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "optim": optimizer, "lr": scheduler, "average": torch.zeros(8)}


def backward(state):
    state["average"] += state["model"][2].bias.detach()
    state["model"](torch.arange(9)).square().sum().backward()


def finish(state):
    state["optim"].step()
    state["optim"].zero_grad()
    state["lr"].step()


def contents(state):
    return copy.deepcopy(
        [getattr(item, "state_dict", lambda i=item: i)() for item in state.values()]
    )


@pytest.mark.parametrize("fenced", [True, False])
def test_a_checkpointer_fences_the_optimizer_and_captures_the_rest(daemon, tmp_path, fenced):
    go = FORK.Event()

    @on_ranks(2)
    def _(rank):
        state = build()
        backward(state), finish(state)
        with dcpd.Checkpointer(tmp_path, state, every=1, lazy=True) as checkpointer:
            expected = contents(state)
            # No copy can start before the other rank calls.
            assert rank == 0 or go.wait(30)
            checkpointer.step(1)
            if rank == 0:
                backward(state)
                if fenced:
                    threading.Timer(0.3, go.set).start()
                else:
                    state["optim"]._optimizer_step_pre_hooks.clear()
                finish(state)
                assert go.is_set() == fenced
                go.set()
        assert not state["optim"]._optimizer_step_pre_hooks

        dcpd.load(loaded := build(), tmp_path / "step-1")
        assert_same(contents(loaded)[2:], expected[2:])
        assert_same(loaded["model"][0].weight.detach(), expected[0]["0.weight"])
        if fenced:
            assert_same(contents(loaded), expected)
        else:
            # Which also shows that the weights were not copied at the call.
            assert not torch.equal(loaded["model"][2].weight, expected[0]["2.weight"])


def test_a_failed_lazy_save_does_not_stop_the_optimizer(daemon, tmp_path):
    daemon.fail("pwrite", 28)

    @on_ranks(1)
    def _(rank):
        state = build()
        checkpointer = dcpd.Checkpointer(tmp_path, state, lazy=True)
        checkpointer.save(0)
        backward(state), finish(state)
        with pytest.raises(dcpd.CheckpointError, match="No space left"):
            checkpointer.close()
