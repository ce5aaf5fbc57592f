"""dcpd's Trainer, with an undisturbed run of the Trainer of Transformers as the reference."""

import itertools
import os
import pickle
import random
import shutil
import subprocess
import sys
import threading

import dcpd
import pytest
import torch
import transformers
from dcpd.integrations.transformers import Trainer, TrainerMixin
from harness import BUILD, ROOT, dcpctl, die, raises
from hugging_face import (
    LLAMA,
    build,
    launched,
    names_in,
    scaler,
    weights,
)
from trainer_runs import (
    PLAIN,
    At,
    lora,
    opened,
    opened_adapter,
    progress,
    train,
    trainer_for,
)
from waiting import wait_until

LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("ranks", "fsdp", "adapted"),
    [
        pytest.param(1, False, False, marks=LONG),
        (1, False, True),
        (2, False, False),
        (2, True, False),
        pytest.param(2, False, True, marks=LONG),
        pytest.param(2, True, True, marks=LONG),
    ],
)
def test_a_killed_run_loses_no_step(daemon, tmp_path, ranks, fsdp, adapted):
    run = {"ranks": ranks, "fsdp": fsdp, "make": (lambda: lora(build())) if adapted else None}
    expected, _ = train(PLAIN, tmp_path / "plain", save_strategy="no", **run)
    out = tmp_path / "out"
    train(Trainer, out, memory_every=1, killed_after=5, **run)
    actual, steps = train(Trainer, out, memory_every=1, resume=True, **run)
    assert steps == [6, 7, 8, 9, 10] and actual == expected
    assert names_in(out) == ["checkpoint-10", "checkpoint-3", "checkpoint-6", "checkpoint-9"]
    assert (opened_adapter if adapted else opened)(out / "checkpoint-10") == expected
    if adapted:
        stored = dcpd.steps(out / "_dcpd"), dcpctl("inspect", out / "checkpoint-10/dcpd").stdout
        assert stored[0] == [3, 6, 9, 10] and "lora_A" in stored[1] and "mlp" not in stored[1]


def test_a_checkpoint_has_the_usual_files_and_resumes_from_anywhere(daemon, tmp_path):
    expected, _ = train(PLAIN, tmp_path / "plain")
    train(Trainer, tmp_path / "out")
    ours, theirs = (tmp_path / name / "checkpoint-6" for name in ("out", "plain"))
    assert set(os.listdir(ours)) == set(os.listdir(theirs)) - {"rng_state.pth"} | {"dcpd"}

    @launched(1)
    def _(rank):
        with pytest.raises(pickle.UnpicklingError, match=r"use dcpd\.integrations\.transformers"):
            trainer_for(PLAIN, tmp_path / "stock").train(resume_from_checkpoint=ours)

    assert opened(ours) == opened(theirs) and progress(ours) == progress(theirs)
    shutil.copytree(ours, tmp_path / "copy")
    shutil.rmtree(tmp_path / "out")
    assert train(Trainer, tmp_path / "new", resume=tmp_path / "copy") == (expected, [7, 8, 9, 10])


@LONG
def test_a_gradient_scaler_is_resumed(daemon, tmp_path):
    def scaled(kind):
        def make(*args, **kwargs):
            trainer = kind(*args, **kwargs)
            trainer.accelerator.scaler = scaler()
            return trainer

        return make

    expected, _ = train(scaled(PLAIN), tmp_path / "plain", save_strategy="no")
    train(scaled(Trainer), tmp_path, memory_every=1, killed_after=5)
    assert train(scaled(Trainer), tmp_path, resume=True) == (expected, [6, 7, 8, 9, 10])


def test_the_plain_trainers_checkpoints_resume_and_rotate(daemon, tmp_path):
    expected, _ = train(PLAIN, tmp_path / "plain", save_strategy="no")
    out = tmp_path / "out"
    train(PLAIN, out, killed_after=7)
    actual = train(Trainer, out, resume=True, memory_every=1, save_total_limit=3)
    assert actual == (expected, [7, 8, 9, 10])
    assert names_in(out) == ["checkpoint-10", "checkpoint-6", "checkpoint-9"]


def test_training_goes_on_while_storage_stalls_and_a_kill_loses_no_checkpoint(daemon, tmp_path):
    expected, _ = train(PLAIN, tmp_path / "plain")
    out = tmp_path / "out"
    train(Trainer, out, killed_after=5, callbacks=[At(1, lambda: daemon.stall("pwrite", "step-3"))])
    assert names_in(out) == []
    daemon.mend()
    assert train(Trainer, out, resume=True) == (expected, [4, 5, 6, 7, 8, 9, 10])
    assert opened(out / "checkpoint-3") == opened(tmp_path / "plain/checkpoint-3")


def test_completing_a_killed_runs_checkpoint_keeps_the_one_that_was_asked_for(daemon, tmp_path):
    run = {"max_steps": 8, "save_total_limit": 1}

    def stall():
        wait_until((tmp_path / "checkpoint-3").exists)
        daemon.stall("pwrite", "step-6")

    train(Trainer, tmp_path, killed_after=7, callbacks=[At(4, stall)], **run)
    daemon.mend()
    last = transformers.trainer_utils.get_last_checkpoint(tmp_path)
    assert train(Trainer, tmp_path, resume=last, **run)[1] == [4, 5, 6, 7, 8]


@LONG
@pytest.mark.parametrize("only_model", [False, True])
def test_a_kill_at_any_change_to_the_folders_loses_no_checkpoint(daemon, tmp_path, only_model):
    run = {"max_steps": 4, "save_steps": 2, "save_total_limit": 1, "save_only_model": only_model}
    train(PLAIN, tmp_path / "plain", **run | {"save_total_limit": None})

    def attempt(out, fatal):
        changes = itertools.count()

        def count(event, arguments):
            in_background = threading.current_thread() is not threading.main_thread()
            changing = event in ("os.rename", "os.symlink", "shutil.rmtree")
            if in_background and changing and next(changes) == fatal:
                die()

        sys.addaudithook(count)
        return trainer_for(Trainer, out, **run).train().global_step

    for fatal in itertools.count():
        out = tmp_path / str(fatal)
        if launched(1, may_die=True)(lambda rank, out=out, fatal=fatal: attempt(out, fatal))[0]:
            break
        # A new run completes what it finds before it trains.
        train(Trainer, out, callbacks=[At(0, die)], killed_after=-1, **run)
        for name in names_in(out):
            assert opened(out / name) == opened(tmp_path / "plain" / name)
            assert only_model or dcpctl("verify", out / name / "dcpd")
        assert names_in(out) and not [*out.glob("_dcpd/unfinished-*")]
    assert fatal >= 8


@LONG
@pytest.mark.timeout(900)
def test_kills_at_random_times_change_nothing(daemon, tmp_path):
    run = {"max_steps": 150, "save_steps": 2, "save_total_limit": 2}
    expected, _ = train(PLAIN, tmp_path / "plain", **run | {"save_strategy": "no"})
    log, out, delays = tmp_path / "log", tmp_path / "out", random.Random(1)

    class Logger(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            with log.open("a") as file:
                print(state.global_step, file=file)

    def attempt(delay):
        class Killer(transformers.TrainerCallback):
            def on_train_begin(self, args, state, control, **kwargs):
                threading.Timer(delay, lambda: state.global_step < 140 and die()).start()

        trainer = trainer_for(Trainer, out, None, [Logger(), Killer()], memory_every=1, **run)
        trainer.train("auto")
        return weights(trainer.model)

    actual = None
    while not actual:
        delay = delays.uniform(0, 0.5)
        actual = launched(1, may_die=True)(lambda rank, delay=delay: attempt(delay))[0]
    steps = [*map(int, log.read_text().split())]
    assert actual == expected and {b - a for a, b in itertools.pairwise(steps)} <= {0, 1}
    assert names_in(out) == ["checkpoint-148", "checkpoint-150"]


def test_only_auto_starts_anew_without_a_checkpoint(daemon, tmp_path):
    @launched(1)
    def _(rank):
        with pytest.raises(ValueError, match="no checkpoint to resume from"):
            trainer_for(Trainer, tmp_path).train(True)

    run = {"resume": "auto", "memory_every": 1, "save_strategy": "no", "max_steps": 3}
    train(Trainer, tmp_path, killed_after=1, **run)
    assert train(Trainer, tmp_path, **run)[1] == [2, 3]
    assert dcpd.steps(tmp_path / "_dcpd") == [1, 3] and names_in(tmp_path) == []


def test_a_failed_save_stops_the_run_and_rotates_nothing(daemon, tmp_path):
    @launched(1)
    def _(rank):
        fail = At(4, lambda: daemon.fail("pwrite", 28, "step-6"))
        trainer = trainer_for(Trainer, tmp_path, callbacks=[fail], max_steps=6, save_total_limit=1)
        with raises("No space"):
            trainer.train()

    assert names_in(tmp_path) == ["checkpoint-3"]


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), pytest.param(2, True, marks=LONG)])
def test_the_best_model_is_kept_and_loaded(daemon, tmp_path, ranks, fsdp):
    # The loss falls, so the greatest is that of an early checkpoint.
    run = {"eval_strategy": "epoch", "save_strategy": "epoch", "max_steps": 16}
    run |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    run |= {"greater_is_better": True, "save_total_limit": 2, "ranks": ranks, "fsdp": fsdp}
    expected, _ = train(PLAIN, tmp_path / "plain", **run)
    out = tmp_path / "out"
    train(Trainer, out, memory_every=1, killed_after=8, **run)
    actual, steps = train(Trainer, out, memory_every=1, resume=True, **run)
    assert steps[0] == 9 and actual == expected == opened(out / "checkpoint-4")
    assert names_in(out) == names_in(tmp_path / "plain") == ["checkpoint-16", "checkpoint-4"]
    for name in names_in(out):
        assert progress(out / name)["best_model_checkpoint"] == str(out / "checkpoint-4")


def test_a_kill_at_the_end_of_an_epoch_skips_no_checkpoint(daemon, tmp_path):
    class Killer(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            die()

    run = {"save_strategy": "epoch", "memory_every": 1, "max_steps": 5}
    train(Trainer, tmp_path, callbacks=[Killer()], killed_after=-1, **run)
    assert train(Trainer, tmp_path, resume=True, **run)[1] == [4, 5]
    assert names_in(tmp_path) == ["checkpoint-4", "checkpoint-5"]


def test_callbacks_find_the_checkpoint_and_get_their_state_back(daemon, tmp_path):
    class Reader(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            folder = tmp_path / f"checkpoint-{state.global_step}"
            assert opened(folder) == weights(model)
            (folder / "extra").touch()

    # No evaluation counts as better, so the patience ends at the fifth.
    stopper = transformers.EarlyStoppingCallback(4, early_stopping_threshold=100)
    run = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    run |= {"restore_callback_states_from_checkpoint": True, "memory_every": 1}
    train(Trainer, tmp_path, callbacks=[Reader(), stopper], killed_after=4, **run)
    assert (tmp_path / "checkpoint-3/extra").exists()
    assert train(Trainer, tmp_path, callbacks=[stopper], resume=True, **run)[1] == [5]


def test_a_run_that_starts_elsewhere_leaves_the_snapshots_behind(daemon, tmp_path):
    run = {"memory_every": 1, "max_steps": 8}
    train(Trainer, tmp_path, killed_after=5, **run)
    train(Trainer, tmp_path, resume=tmp_path / "checkpoint-3", killed_after=4, **run)
    expected, steps = train(Trainer, tmp_path, resume=True, **run)
    assert steps == [5, 6, 7, 8]
    aside = tmp_path / "_dcpd/set-aside-1"
    assert train(Trainer, tmp_path / "other", resume=aside, **run) == (expected, [6, 7, 8])
    train(Trainer, tmp_path / "other", killed_after=2, **run)
    train(Trainer, tmp_path / "other", killed_after=1, **run)
    train(Trainer, tmp_path / "other", killed_after=1, **run)
    aside = tmp_path / "other/_dcpd/set-aside-1"
    assert train(Trainer, tmp_path / "other", resume=aside, **run)[1] == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    "run", [{}, *(pytest.param({"ranks": 2, "fsdp": fsdp}, marks=LONG) for fsdp in (False, True))]
)
def test_a_deleted_or_damaged_checkpoint_gives_way_to_the_one_before(daemon, tmp_path, run):
    expected, _ = train(Trainer, tmp_path, **run)
    shutil.rmtree(tmp_path / "checkpoint-10")
    largest = max((tmp_path / "checkpoint-9/dcpd").glob("*.safetensors"), key=os.path.getsize)
    with largest.open("r+b") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        file.write(b"\xff" * 4096)
    assert train(Trainer, tmp_path, resume=True, **run) == (expected, [7, 8, 9, 10])
    assert opened(tmp_path / "checkpoint-10") == expected
    dcpctl("verify", tmp_path / "checkpoint-9/dcpd")


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=LONG)])
def test_shards_resume_under_another_world_size(daemon, tmp_path, ranks):
    run = {"make": lambda: build(attention_dropout=0), "memory_every": 1}
    expected, _ = train(PLAIN, tmp_path / "plain", make=run["make"], save_strategy="no")
    train(Trainer, tmp_path / "out", ranks=2, fsdp=True, killed_after=5, **run)
    actual, steps = train(Trainer, tmp_path / "out", ranks, True, fsdp=ranks > 1, **run)
    assert steps == [6, 7, 8, 9, 10]
    # Sums over other ranks round differently.
    for name, data in expected.items():
        one, other = (
            torch.frombuffer(bytearray(b), dtype=torch.float) for b in (actual[name], data)
        )
        torch.testing.assert_close(one, other, atol=1e-4, rtol=0)


@LONG
def test_a_model_that_from_pretrained_has_sharded_resumes(daemon, tmp_path):
    build(tie_word_embeddings=True).save_pretrained(tmp_path / "base")

    def make():
        config = transformers.distributed.DistributedConfig(fsdp_size=2)
        model = LLAMA.from_pretrained(tmp_path / "base", distributed_config=config)
        assert all(hasattr(parameter, "full_tensor") for parameter in model.parameters())
        return model

    # The Trainer allows such a model no other checkpoints than those of save_only_model.
    run, out = {"ranks": 2, "make": make, "save_strategy": "no"}, tmp_path / "out"
    expected, _ = train(PLAIN, tmp_path / "plain", **run)
    train(Trainer, out, memory_every=1, killed_after=5, **run)
    assert train(Trainer, out, memory_every=1, resume=True, **run) == (expected, [6, 7, 8, 9, 10])
    train(Trainer, out, 2, make=make, save_only_model=True)
    assert opened(out / "checkpoint-10") == expected


@LONG
def test_frozen_weights_are_shared_between_checkpoints(daemon, tmp_path):
    def make():
        model = build(vocab_size=2**16)
        model.model.embed_tokens.requires_grad_(False)
        return model

    expected, _ = train(PLAIN, tmp_path / "plain", make=make, max_steps=4, save_strategy="no")
    run = {"make": make, "max_steps": 4, "save_steps": 1, "memory_every": 1}
    train(Trainer, tmp_path, killed_after=2, **run)
    assert train(Trainer, tmp_path, resume=True, **run) == (expected, [3, 4])
    assert max(file.stat().st_nlink for file in (tmp_path / "checkpoint-4/dcpd").iterdir()) > 1
    for step in range(1, 4):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    dcpctl("verify", tmp_path / "checkpoint-4/dcpd")


def test_dcpctl_saves_a_checkpoint_and_stops(daemon, tmp_path):
    @launched(1)
    def results(rank):
        asked = []

        def ask():
            command = [BUILD / "bin/dcpctl", "save", "--stop"]
            asked.append(subprocess.Popen(command))

        trainer = trainer_for(
            Trainer, tmp_path, None, [At(1, ask)], save_strategy="no", max_steps=9999
        )
        trainer.train()
        assert asked[0].wait(30) == 0
        return trainer.state.global_step, weights(trainer.model)

    step, expected = results[0]
    assert step < 9999 and opened(tmp_path / f"checkpoint-{step}") == expected


def test_the_mixin_keeps_what_a_subclass_adds(daemon, tmp_path):
    class Theirs(PLAIN):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = tmp_path / f"checkpoint-{self.state.global_step}"
            folder.mkdir(exist_ok=True)
            (folder / "card").touch()

    class Mixed(TrainerMixin, Theirs):
        pass

    actual, _ = train(Mixed, tmp_path, max_steps=3)
    assert opened(tmp_path / "checkpoint-3") == actual
    assert {"card", "dcpd"} < set(os.listdir(tmp_path / "checkpoint-3"))


def test_the_hub_gets_a_complete_checkpoint(daemon, tmp_path):
    class Uploader(PLAIN):
        def init_hf_repo(self):
            self.push_in_progress = None

        def _push_from_checkpoint(self, checkpoint_folder):
            shutil.copytree(checkpoint_folder, tmp_path / "hub")

    class Mixed(TrainerMixin, Uploader):
        pass

    actual, _ = train(Mixed, tmp_path / "out", max_steps=3, push_to_hub=True)
    assert opened(tmp_path / "hub") == actual


@LONG
def test_a_checkpoint_on_sigterm_is_complete(daemon, tmp_path):
    @launched(1)
    def _(rank):
        trainer = trainer_for(Trainer, tmp_path, enable_jit_checkpoint=True)
        (manager,) = (
            c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager")
        )
        # What its signal handler does after some seconds.
        trainer.add_callback(At(2, manager._enable_checkpoint))
        trainer.train()

    assert "checkpoint-is-incomplete.txt" not in os.listdir(tmp_path / "checkpoint-3")
    assert names_in(tmp_path) == ["checkpoint-3"]
    expected, _ = train(PLAIN, tmp_path / "plain", save_strategy="no")
    assert train(Trainer, tmp_path, resume=True)[0] == expected


def test_a_class_that_would_lose_state_is_refused(tmp_path):
    class Theirs(PLAIN):
        def _save_optimizer_and_scheduler(self, output_dir):
            pass

    with raises("put it first"):
        type("Mixed", (PLAIN, TrainerMixin), {})
    with raises("would skip Theirs._save_optimizer_and_scheduler"):
        type("Mixed", (TrainerMixin, Theirs), {})()


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("_save_checkpoint", None, "has no _save_checkpoint"),
        ("_load_rng_state", lambda self, step, folder: None, "has other parameters"),
        ("_maybe_log_save_evaluate", lambda self: None, "does not call _save_checkpoint"),
    ],
)
def test_a_moved_method_is_an_error_at_the_start(monkeypatch, name, replacement, message):
    if replacement:
        monkeypatch.setattr(PLAIN, name, replacement)
    else:
        monkeypatch.delattr(PLAIN, name)
    with raises(f"does not work with transformers {transformers.__version__}.*{message}"):
        Trainer()


@LONG
def test_the_example_runs_twice(daemon, tmp_path):
    command = [sys.executable, ROOT / "deploy/examples/transformers_trainer.py", tmp_path]
    subprocess.run([*command, "20"], check=True)
    done = subprocess.run([*command, "30"], check=True, capture_output=True, text=True)
    assert "resumed step 20" in done.stderr and "checkpoint-30" in names_in(tmp_path)
