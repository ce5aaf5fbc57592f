"""dcpd's Accelerator, with an undisturbed run of Accelerate's own as the reference."""

import pickle
import subprocess
import sys

import accelerate
import pytest
import torch
from accelerate.utils import ProjectConfiguration
from accelerate_runs import PLAIN, Progress, Training, undisturbed
from dcpd.integrations.accelerate import Accelerator
from harness import ROOT, die, raises
from hugging_face import (
    die_together,
    launched,
    names_in,
)
from waiting import once_blocked, wait_until

LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"scaled": True}),
        (1, {"stateful": True}),
        (2, {"fsdp": True}),
        pytest.param(2, {}, marks=LONG),
        pytest.param(2, {"stateful": True}, marks=LONG),
    ],
)
def test_a_killed_run_ends_the_same(daemon, tmp_path, ranks, options):
    @launched(ranks, killed=True)
    def _(rank):
        Training(Accelerator, tmp_path, limit=2, **options).run(4, save_every=2)
        die_together()

    @launched(ranks)
    def results(rank):
        training = Training(Accelerator, tmp_path, limit=2, **options)
        training.accelerator.load_state()
        assert training.progress.step == 4
        actual = training.run(8, save_every=2)
        training.accelerator.end_training()
        return actual

    assert results[0] == undisturbed(ranks, **options)
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_2", "checkpoint_3"]


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=LONG)])
def test_shards_load_under_another_world_size(daemon, tmp_path, ranks):
    def state_of(training):
        moments = (state["exp_avg"] for state in training.optimizer.state.values())
        whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in moments)
        return training.run(3), sorted(tensor.numpy().tobytes() for tensor in whole)

    @launched(2)
    def saved(rank):
        training = Training(Accelerator, "", fsdp=True)
        training.run(3)
        assert training.accelerator.save_state(tmp_path) == tmp_path
        return state_of(training)

    @launched(ranks)
    def loaded(rank):
        training = Training(Accelerator, "", fsdp=ranks > 1, seed=1)
        training.accelerator.load_state(tmp_path)
        return state_of(training)

    assert loaded[0] == saved[0]


def test_accelerates_own_checkpoints_load_and_rotate(daemon, tmp_path):
    launched(1)(lambda rank: Training(PLAIN, tmp_path).run(4, save_every=2))

    @launched(1)
    def results(rank):
        training = Training(Accelerator, tmp_path, limit=2, seed=1)
        with pytest.raises(ValueError, match="checkpoint_0 holds a checkpoint"):
            training.accelerator.save_state()
        training.accelerator.load_state()
        return training.run(8, save_every=8)

    assert results[0] == undisturbed(1)
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_1", "checkpoint_2"]


def test_a_resume_waits_for_the_save_of_a_killed_run(daemon, tmp_path):
    @launched(1, killed=True)
    def _(rank):
        training = Training(Accelerator, tmp_path, limit=1)
        training.run(2, save_every=2)
        training.accelerator.wait_for_saves()
        daemon.stall()
        training.run(4, save_every=2)
        die()

    assert names_in(tmp_path / "checkpoints") == ["checkpoint_0", "checkpoint_1"]

    @launched(1)
    def _(rank):
        training = Training(Accelerator, tmp_path)
        with once_blocked(daemon.mend):
            training.accelerator.load_state()
        assert training.progress.step == 4


def test_rotation_spares_an_earlier_save_that_is_still_under_way(daemon, tmp_path):
    @launched(1)
    def _(rank):
        training = Training(Accelerator, tmp_path, limit=1)
        training.run(1, save_every=1)
        daemon.stall("pwrite", "checkpoint_1")
        training.run(3, save_every=1)
        wait_until(lambda: "checkpoint_0" not in names_in(tmp_path / "checkpoints"))
        daemon.mend()
        training.accelerator.wait_for_saves()
        assert pickle.loads(pickle.dumps(Accelerator(cpu=True))).wait_for_saves() is None

    assert names_in(tmp_path / "checkpoints") == ["checkpoint_2"]


def test_a_failed_save_is_raised_and_costs_no_earlier_checkpoint(daemon, tmp_path):
    @launched(1)
    def _(rank):
        training = Training(Accelerator, tmp_path, limit=1)
        training.run(2, save_every=2)
        daemon.fail("pwrite", 28, "checkpoint_1")
        with raises("No space"):
            training.run(4, save_every=2)
            training.accelerator.end_training()

    daemon.mend()
    (tmp_path / "checkpoints/checkpoint_1").mkdir(exist_ok=True)

    @launched(1)
    def _(rank):
        training = Training(Accelerator, tmp_path, limit=1)
        training.accelerator.load_state()
        assert training.progress.step == 2
        training.run(4, save_every=2)

    assert names_in(tmp_path / "checkpoints") == ["checkpoint_1"]


@pytest.mark.parametrize("takes_model", [True, pytest.param(False, marks=LONG)])
def test_hooks_may_save_the_model_themselves(daemon, tmp_path, takes_model):
    def hooked(**options):
        training = Training(Accelerator, "", **options)
        accelerator = training.accelerator

        def save(models, weights, folder):
            if accelerator.is_main_process and takes_model:
                weights.pop()
                torch.save(accelerator.unwrap_model(models[0]).state_dict(), f"{folder}/own.pt")

        def load(models, folder):
            if takes_model:
                model = accelerator.unwrap_model(models.pop())
                model.load_state_dict(torch.load(f"{folder}/own.pt"))

        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
        return training

    @launched(2)
    def results(rank):
        first = hooked()
        first.run(4)
        first.accelerator.save_state(tmp_path)
        expected = first.run(8)
        first.accelerator.wait_for_saves()
        second = hooked(seed=1)
        second.accelerator.load_state(tmp_path)
        return second.run(8) == expected

    assert results == [True, True] and (tmp_path / "own.pt").exists() == takes_model


def test_what_does_not_fit_is_refused(daemon, tmp_path):
    @launched(1)
    def _(rank):
        with raises("save_on_each_node"):
            Accelerator(project_config=ProjectConfiguration(save_on_each_node=True))
        accelerator = Training(Accelerator, "").accelerator
        with raises("holds no checkpoint"):
            accelerator.load_state(tmp_path)
        accelerator.save_state(tmp_path)
        accelerator.register_for_checkpointing(Progress())
        with raises("has 1 registered objects, but this Accelerator has 2"):
            accelerator.load_state(tmp_path)


def test_a_moved_attribute_is_an_error_at_the_start(monkeypatch):
    monkeypatch.setattr(PLAIN, "save_state", lambda self, output_dir=None: self._modules)
    with raises(f"does not work with accelerate {accelerate.__version__}.*does not use _models"):
        Accelerator()


@LONG
def test_the_example_runs_twice(daemon, tmp_path):
    command = [sys.executable, ROOT / "deploy/examples/accelerate_loop.py", tmp_path]
    subprocess.run([*command, "20"], check=True)
    done = subprocess.run([*command, "30"], check=True, capture_output=True, text=True)
    assert "from step 20" in done.stdout
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_1", "checkpoint_2"]
