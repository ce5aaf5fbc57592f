"""Lightning's Trainer and Fabric, with dcpd's plugin and strategies."""

import argparse
import collections
import contextlib
import errno
import fractions
import os
import pickle
import subprocess
import sys

import dcpd
import lightning
import pytest
import torch
import torch.distributed as dist
from cluster import free_port, spread_over
from dcpd.integrations import lightning as ours
from harness import ROOT, Ranks, assert_same, die, on_ranks, raises
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import LambdaCallback
from lightning_runs import (
    FABRICS,
    Model,
    at_start_of,
    batches,
    devices,
    fabric_run,
    fit,
    layers,
    names_in,
    new_trainer,
)
from torch import nn
from waiting import once_blocked, wait_until

long = pytest.mark.long


def stall_after_saves(daemon):
    ours.wait_for_saves()
    if dist.is_initialized():
        dist.barrier()
    if not dist.is_initialized() or dist.get_rank() == 0:
        daemon.stall()


@pytest.mark.parametrize(("kind", "ranks"), [("one", 1), ("ddp", 2), ("fsdp1", 2), ("fsdp2", 2)])
def test_a_run_that_is_killed_during_a_write_ends_as_one_that_went_on(
    daemon, tmp_path, kind, ranks
):
    stall, kill = at_start_of(1, lambda: stall_after_saves(daemon)), at_start_of(2, die)
    killed = Ranks(
        ranks, lambda _: fit(kind, tmp_path / "run", 4, stall, kill, save_last=True), killed=True
    )
    assert killed.results() == [None] * ranks
    assert (tmp_path / "run/epoch=0.ckpt/manifest.dcpd").exists()
    assert not (tmp_path / "run/epoch=1.ckpt/manifest.dcpd").exists()
    daemon.mend()

    @on_ranks(ranks)
    def results(rank):
        epochs = []
        note = LambdaCallback(on_train_epoch_start=lambda t, _: epochs.append(t.current_epoch))
        resumed = fit(kind, tmp_path / "run", 4, note, seed=1, start="last", save_last=True)
        assert epochs == [2, 3]
        return resumed, fit(kind, tmp_path / "undisturbed", 4)

    assert results[0][0] == results[0][1]
    # The killed run did not get to delete the first.
    assert names_in(tmp_path / "run") == ["epoch=0.ckpt", "epoch=3.ckpt", "last.ckpt"]


@pytest.mark.parametrize(
    ("saver", "savers", "loader", "loaders"),
    [
        ("fsdp2", 2, "fsdp2", 3),
        ("plain", 1, "one", 1),
        pytest.param("fsdp1", 2, "fsdp1", 3, marks=long),
        pytest.param("fsdp2", 2, "one", 1, marks=long),
        pytest.param("plain-fsdp2", 2, "fsdp2", 2, marks=long),
        pytest.param("fsdp1", 2, "one", 1, marks=long),
        pytest.param("fsdp1", 2, "fsdp2", 3, marks=long),
        pytest.param("tensor", 2, "fsdp2", 3, marks=long),
        pytest.param("fsdp2", 3, "tensor", 2, marks=long),
        pytest.param("ddp", 2, "fsdp2", 3, marks=long),
        pytest.param("one", 1, "fsdp1", 2, marks=long),
        pytest.param("plain-fsdp1", 2, "fsdp1", 2, marks=long),
        pytest.param("whole-fsdp2", 2, "fsdp2", 2, marks=long),
    ],
)
def test_other_ranks_and_strategies_go_on(daemon, tmp_path, saver, savers, loader, loaders):
    saved = Ranks(savers, lambda _: fit(saver, tmp_path, 1, save_last=True)).results()[0]
    assert (tmp_path / "last.ckpt").is_file() == (saver in ("plain", "plain-fsdp1", "whole-fsdp2"))
    if saver.startswith("plain-"):
        # Lightning's own sharded strategies do not give rank 0 all that it had.
        saved = Ranks(savers, lambda _: fit(saver, tmp_path, 1, start="last")).results()[0]

    @on_ranks(loaders)
    def loaded(rank):
        found = fit(loader, tmp_path, 1, seed=1, start="last", save_last=True)
        fit(loader, tmp_path, 2, seed=1, start="last", save_last=True)
        assert dcpd.read(tmp_path / "last.ckpt", "epoch") == {"epoch": 1}
        return found

    assert loaded[0] == saved
    assert names_in(tmp_path) == ["epoch=1.ckpt", "last.ckpt"]


@pytest.mark.parametrize(("kind", "ranks"), [("ddp", 2), ("fsdp2", 2)])
def test_the_best_are_kept_and_open_on_every_rank(daemon, tmp_path, kind, ranks):
    @on_ranks(ranks)
    def _(rank):
        trainer = new_trainer(kind, tmp_path, 4, monitor="score", save_top_k=2, save_last="link")
        model = Model(rate=0.01, wrap=kind)
        trainer.fit(model, batches())
        best = trainer.checkpoint_callback.best_model_path
        opened = ours.load_from_checkpoint(Model, best, seed=3)
        assert dict(opened.hparams) == {"seed": 3, "rate": 0.01} and opened.batches_seen == 6
        assert_same(dict(opened.state_dict()), dict(dcpd.read(best)["state_dict"]))
        trainer.test(model, batches(), ckpt_path="best", verbose=False)
        weight = model.state_dict()["net.0.weight"]
        assert torch.equal(
            weight.full_tensor() if kind == "fsdp2" else weight, opened.net[0].weight
        )

    assert names_in(tmp_path) == ["epoch=0.ckpt", "epoch=1.ckpt", "last.ckpt"]


def test_a_failed_save_is_raised_and_leaves_the_one_before(daemon, tmp_path):
    def fill_disk():
        ours.wait_for_saves()
        daemon.fail("pwrite", errno.ENOSPC)

    @on_ranks(1)
    def _(rank):
        with raises("epoch=1.ckpt.*No space"):
            fit("one", tmp_path, 2, at_start_of(1, fill_disk))
        assert ours.load_from_checkpoint(Model, tmp_path / "epoch=0.ckpt").batches_seen == 6


@pytest.mark.filterwarnings("ignore:the save to")
def test_after_a_lost_node_the_link_stands_for_the_last_whole_checkpoint(daemon, tmp_path):
    stall, kill = at_start_of(1, lambda: stall_after_saves(daemon)), at_start_of(3, die)
    Ranks(
        1, lambda _: fit("one", tmp_path, 4, stall, kill, save_last="link"), killed=True
    ).results()
    daemon.kill()
    daemon.mend()
    daemon.start()
    assert (tmp_path / "last.ckpt").resolve().name == "epoch=2.ckpt"

    @on_ranks(1)
    def _(rank):
        dcpd.read(tmp_path / "epoch=0.ckpt")
        os.environ["DCPD_SILENCE"] = "200ms"
        with raises("cut short"):
            ours.load_from_checkpoint(Model, tmp_path / "epoch=2.ckpt")
        with pytest.warns(RuntimeWarning, match="stands for .*epoch=0.ckpt"):
            resumed = fit("one", tmp_path, 4, seed=1, start="last", save_last="link")
        assert resumed == fit("plain", tmp_path / "undisturbed", 4)


@pytest.mark.parametrize("name", ["last.ckpt", "hpc_ckpt_1.ckpt"])
def test_what_lightning_resumes_by_itself_is_never_there_unfinished(daemon, tmp_path, name):
    daemon.stall()
    ranks = Ranks(
        1, lambda _: ours.CheckpointIO().save_checkpoint({"n": torch.ones(9)}, tmp_path / name)
    )
    try:
        wait_until(lambda: list(tmp_path.glob("*/.dcpd-*")))
        assert not any(name[:4] in other for other in names_in(tmp_path))
        daemon.mend()
    finally:
        ranks.results()
    assert names_in(tmp_path) == [name]


def test_a_rank_on_another_node_waits_for_the_write_of_rank_0(nodes, tmp_path):
    @on_ranks(2, spread_over(nodes))
    def _(rank):
        fabric = lightning.Fabric(accelerator="cpu", devices=devices(), **FABRICS["ddp"]())
        fabric.launch()
        fabric.save(tmp_path / "state", {"w": torch.zeros(3)})
        ours.wait_for_saves()
        if rank == 0:
            nodes[0].stall()
        fabric.save(tmp_path / "state", {"w": torch.ones(3)})
        with once_blocked(nodes[0].mend) if rank == 1 else contextlib.nullcontext():
            assert fabric.load(tmp_path / "state")["w"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("padding", [0, 2**20])
def test_objects_come_back_as_from_torch_load(daemon, tmp_path, padding):
    @on_ranks(1)
    def _(rank):
        plugin, weights = ours.CheckpointIO(), layers().state_dict()
        checkpoint = {
            "z": {3: (1.5, [None, b"x"], torch.ones(2).bfloat16()), "a.b": {}, "a": {"b": []}},
            "state_dict": weights,
            "odd": {(1, 2): torch.ones(1), None: torch.eye(2).to_sparse().indices()},
            "order": collections.OrderedDict(b=1, a=(nn.Parameter(torch.ones(padding + 1)), ())),
            7: [{"empty": torch.ones(0)}, {}],
        }
        plugin.save_checkpoint(checkpoint, tmp_path / "plain")
        loaded = plugin.load_checkpoint(tmp_path / "plain")
        assert_same(loaded, checkpoint)
        assert loaded["state_dict"]._metadata == weights._metadata

        hparams = {"net": nn.Linear(2, 2), "args": argparse.Namespace(x=fractions.Fraction(1, 3))}
        plugin.save_checkpoint({"hyper_parameters": hparams}, tmp_path / "objects")
        with pytest.raises(pickle.UnpicklingError, match="weights_only"):
            plugin.load_checkpoint(tmp_path / "objects")
        found = plugin.load_checkpoint(tmp_path / "objects", weights_only=False)["hyper_parameters"]
        assert found["args"] == hparams["args"]
        assert torch.equal(found["net"].weight, hparams["net"].weight)


def test_a_hook_may_leave_weights_out(daemon, tmp_path):
    class Partly(Model):
        def on_save_checkpoint(self, checkpoint):
            super().on_save_checkpoint(checkpoint)
            del checkpoint["state_dict"]["net.0.bias"]

    @on_ranks(2)
    def _(rank):
        new_trainer("fsdp2", tmp_path, 1, save_weights_only=True).fit(
            Partly(wrap="fsdp2"), batches()
        )
        path, model = tmp_path / "epoch=0.ckpt", Partly(1, wrap="fsdp2")
        with raises("net.0.bias"):
            new_trainer("fsdp2", tmp_path, 1).test(model, batches(), path, verbose=False)
        model.strict_loading = False
        new_trainer("fsdp2", tmp_path, 1).test(model, batches(), path, verbose=False)
        saved = dcpd.read(path)["state_dict"]
        assert torch.equal(model.state_dict()["net.3.weight"].full_tensor(), saved["net.3.weight"])
        with raises("only weights"):
            new_trainer("fsdp2", tmp_path, 2).fit(model, batches(), ckpt_path=path)


@pytest.mark.parametrize(
    "kind", ["fsdp2", pytest.param("fsdp1", marks=long), pytest.param("ddp", marks=long)]
)
def test_fabric_resumes_after_a_kill_and_on_other_ranks(daemon, tmp_path, kind):
    Ranks(
        2, lambda _: fabric_run(kind, tmp_path / "run", 4, 0, killed_after=2), killed=True
    ).results()

    @on_ranks(2)
    def results(rank):
        return fabric_run(kind, tmp_path / "run", 4, 1), fabric_run(kind, tmp_path / "other", 4, 0)

    assert results[0][0] == results[0][1]
    assert (
        Ranks(3, lambda _: fabric_run(kind, tmp_path / "run", 4, 2)).results()[0] == results[0][0]
    )


@long
def test_fabric_goes_on_from_its_old_checkpoint(daemon, tmp_path):
    @on_ranks(2)
    def results(rank):
        fabric_run("plain", tmp_path / "run", 2, 0)
        loaded = [fabric_run(kind, tmp_path / "run", 2, 1) for kind in ("plain", "fsdp2")]
        fabric_run("fsdp2", tmp_path / "run", 3, 1)
        assert dcpd.read(tmp_path / "run", "step") == {"step": 3}
        return loaded

    assert results[0][0] == results[0][1]
    assert names_in(tmp_path) == ["run"] and not (tmp_path / "run/meta.pt").exists()


def test_a_release_that_has_moved_a_method_is_refused_at_the_start(monkeypatch):
    for kind in (strategies.ModelParallelStrategy, strategies.Strategy):
        monkeypatch.delattr(kind, "optimizer_state")
    with raises("lightning .* has no ModelParallelStrategy.optimizer_state"):
        ours.ModelParallelStrategy()


@long
def test_spawned_ranks_hand_their_weights_back(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    script = f"""
import test_integration_lightning as test, lightning, torch
model = test.Model()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=2,
    plugins=test.ours.CheckpointIO(), default_root_dir={str(tmp_path)!r}, logger=False)
trainer.fit(model, test.batches())
best = test.ours.load_from_checkpoint(test.Model, trainer.checkpoint_callback.best_model_path)
test.assert_same(best.state_dict(), model.state_dict())
"""
    subprocess.run(
        [sys.executable, "-c", script],
        check=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )


@long
@pytest.mark.parametrize("example", ["trainer", "fabric"])
def test_the_examples_run_and_resume(daemon, tmp_path, monkeypatch, example):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    command = [sys.executable, ROOT / f"deploy/examples/lightning_{example}.py", tmp_path]
    subprocess.run([*command, "2"], check=True)
    again = subprocess.run([*command, "3"], check=True, stdout=subprocess.PIPE, text=True)
    assert "epoch 2" in again.stdout and "epoch 1" not in again.stdout
