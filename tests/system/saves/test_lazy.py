"""Saves that return before their copy."""

import copy
import errno

import dcpd
import pytest
import torch
from cluster import spread_over
from dcpd import _lazy
from harness import FORK, assert_same, on_ranks, raises
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from waiting import once_blocked, wait_until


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


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner

    def state_dict(self):
        return {"inner": self.inner.state_dict()["state"]}


class Both:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        moments = self.state["optim"].state_dict()["state"]
        return {"model": self.state["model"].state_dict(), "optim": {"inner": moments}}


def step_in_backward(model):
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())


def test_a_checkpointer_fences_the_optimizer_and_captures_the_rest(daemon, tmp_path):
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
                with once_blocked(go.set):
                    finish(state)
        assert not _global_optimizer_pre_hooks
        dcpd.load(loaded := build(), tmp_path / "step-1")
        assert_same(contents(loaded), expected)


@pytest.mark.parametrize("form", ["wrapper", "one object", "in backward"])
def test_the_fence_holds_for_whichever_optimizer_steps(daemon, tmp_path, monkeypatch, form):
    go = FORK.Event()
    # Any weight that was cloned would make the call wait for the other rank.
    monkeypatch.setattr(_lazy, "MAX_CLONED_BYTES", 1000)

    @on_ranks(2)
    def _(rank):
        torch.manual_seed(0)
        model = nn.Linear(64, 64)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        state = {"model": model, "optim": Wrapper(optimizer)}
        if form == "one object":
            state = Both({"model": model, "optim": optimizer})
        elif form == "in backward":
            step_in_backward(model)

        def train():
            model(torch.ones(64)).sum().backward()
            if form != "in backward":
                optimizer.step()

        with dcpd.Checkpointer(tmp_path, state, every=1, lazy=True) as checkpointer:
            train()
            expected = copy.deepcopy(Both({"model": model, "optim": optimizer}).state_dict())
            assert rank == 0 or go.wait(30)
            checkpointer.step(1)
            if rank == 0:
                with once_blocked(go.set):
                    train()
        saved = dcpd.read(tmp_path / "step-1")
        assert_same(dict(saved["model"]), dict(expected["model"]))
        assert_same(saved["optim"], expected["optim"])


def swap_in_and_out(weight, copied):
    kept = weight.data.clone()
    weight.data.mul_(0.999)
    copied()
    weight.data.copy_(kept)


def clip(weight, copied):
    weight.data.clamp_(-0.01, 0.01)


def set_one_element(weight, copied):
    with torch.no_grad():
        weight[77, 3] = 5


@pytest.mark.parametrize("memory", ["1G", "2M"])
@pytest.mark.parametrize("change", [swap_in_and_out, clip, set_one_element])
def test_a_tensor_that_changes_too_soon_fails_the_save(start_daemon, tmp_path, change, memory):
    start_daemon("--memory", memory)
    go = FORK.Event()

    @on_ranks(2)
    def _(rank):
        torch.manual_seed(rank)
        model = nn.ModuleDict({f"of{rank}": nn.Linear(1000, 1000)})
        weight, optimizer = model[f"of{rank}"].weight, torch.optim.SGD(model.parameters())
        optimizer.step()
        with dcpd.Checkpointer(tmp_path, {"model": model}, lazy=True) as checkpointer:
            optimizer.step()
            assert rank == 0 or go.wait(30)
            pending = checkpointer.save(1)
            if rank == 0:
                change(weight, lambda: go.set() or wait_until(pending.done))
                go.set()
            with raises("'model.of0.weight' changed before the lazy save had copied it") as caught:
                pending.result()
            assert caught.value.errno == errno.ETXTBSY and not dcpd.steps(tmp_path)

            expected = weight.detach().clone()
            pending = checkpointer.save(2)
            assert pending._request.poll(dcpd._native.STAGED)
            weight.data.zero_()
        assert_same(dcpd.read(tmp_path / "step-2")["model"][f"of{rank}.weight"], expected)


@pytest.mark.parametrize("cause", ["frozen", "buffer", "capturable", "no memory"])
def test_what_cannot_be_deferred_is_staged_at_once(daemon, tmp_path, cause):
    @on_ranks(1)
    def _(rank):
        model = nn.Linear(8, 8)
        large = torch.ones(17 << 20 if cause != "no memory" else 1)
        if cause == "buffer":
            model.register_buffer("large", large)
        else:
            model.large = nn.Parameter(large, requires_grad=cause == "capturable")
        optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)
        optimizer.param_groups[0]["capturable"] = cause == "capturable"
        state, clones, clone = {"model": model, "optim": optimizer}, [], torch.Tensor.clone

        def watched_clone(tensor):
            if cause == "no memory":
                raise torch.OutOfMemoryError("CUDA out of memory")
            clones.append(tensor.nbytes)
            return clone(tensor)

        torch.Tensor.clone = watched_clone
        with dcpd.Checkpointer(tmp_path, state, lazy=True) as checkpointer:
            if cause == "buffer":
                pending = dcpd.async_save(state, tmp_path / "step-1", lazy=True)
            else:
                pending = checkpointer.save(1)
            assert pending._request.poll(dcpd._native.STAGED) and not clones
            large.zero_()
            pending.result()
        assert dcpd.read(tmp_path / "step-1")["model"]["large"].all()


def test_an_out_of_memory_error_keeps_its_name(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        def fail(tensor):
            raise torch.OutOfMemoryError("CUDA out of memory")

        torch.Tensor.resolve_conj = fail
        with pytest.raises(torch.OutOfMemoryError):
            dcpd.async_save({"w": torch.ones(2, dtype=torch.cfloat).conj()}, tmp_path, lazy=True)


def test_the_fence_opens_before_the_slowest_ranks_copy_is_done(start_daemon, tmp_path):
    quick, slow = start_daemon("--node", "quick"), start_daemon("--node", "slow", "--memory", "1M")
    slow.stall()

    @on_ranks(2, spread_over([quick, slow]))
    def _(rank):
        model = nn.ModuleDict({f"of{rank}": nn.Linear(1000, 1000)})
        optimizer = torch.optim.SGD(model.parameters())
        with dcpd.Checkpointer(tmp_path, {"model": model}, lazy=True) as checkpointer:
            optimizer.step()
            pending = checkpointer.save(1)
            optimizer.step()
            if rank == 0:
                assert not pending.staging_completion.done()
                slow.mend()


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
