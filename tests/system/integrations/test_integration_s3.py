"""The framework integrations, with their checkpoints in a bucket."""

import json
import os
import threading

import accelerate_runs
import dcpd
import lightning
import lightning_runs
import pytest
import torch
import torch.distributed as dist
import torchtitan_runs
import trainer_runs
import transformers
from cluster import spread_over
from dcpd.integrations import lightning as dcpd_lightning
from dcpd.integrations.accelerate import Accelerator
from dcpd.integrations.transformers import Trainer
from harness import Ranks, dcpctl, die, long, on_ranks, raises
from hugging_face import build, die_together, launched, weights
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from waiting import wait_until


@pytest.fixture(autouse=True)
def no_folder_named_after_the_url(tmp_path_factory, monkeypatch):
    """Code that takes a URL for a path makes a folder named "s3:" in the working folder."""
    folder = tmp_path_factory.mktemp("working")
    monkeypatch.chdir(folder)
    yield
    assert not os.listdir(folder)


def download(bucket, prefix, folder):
    for key in bucket.objects(f"{prefix}/"):
        path = folder / key.removeprefix(f"{prefix}/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bucket.get(key))
    return folder


def upload(bucket, prefix, folder):
    for path in folder.rglob("*"):
        if path.is_file():
            bucket.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())


# ---- Lightning ----


@pytest.mark.parametrize(("kind", "ranks"), [("one", 1), long("ddp", 2), long("fsdp2", 2)])
def test_lightning_resumes_the_last_and_keeps_the_best(daemon, bucket, tmp_path, kind, ranks):
    url, saving = f"{bucket.url}/run", {"save_last": True, "monitor": "score", "save_top_k": 2}
    kill = lightning_runs.at_start_of(2, die_together)
    Ranks(ranks, lambda _: lightning_runs.fit(kind, url, 4, kill, **saving), killed=True).results()

    @on_ranks(ranks)
    def results(rank):
        epochs = []
        note = LambdaCallback(on_train_epoch_start=lambda t, _: epochs.append(t.current_epoch))
        resumed = lightning_runs.fit(kind, url, 4, note, seed=1, start="last", **saving)
        assert epochs == [2, 3]
        best = dcpd_lightning.load_from_checkpoint(lightning_runs.Model, f"{url}/epoch=1.ckpt")
        assert best.batches_seen == 12 // ranks
        return resumed, lightning_runs.fit(kind, tmp_path, 4, **saving)

    assert results[0][0] == results[0][1]
    assert bucket.names("run") == lightning_runs.names_in(tmp_path)
    assert "run/last.ckpt/manifest.dcpd" in bucket.objects() and not bucket.uploads()


@pytest.mark.long
def test_lightning_rotates_and_replaces_its_own_objects(daemon, bucket, tmp_path):
    url = f"{bucket.url}/run"
    on_ranks(1)(lambda _: lightning_runs.fit("plain", url, 1, save_last=True))
    assert bucket.objects() == ["run/epoch=0.ckpt", "run/last.ckpt"]

    @on_ranks(1)
    def _(rank):
        resumed = lightning_runs.fit("one", url, 3, seed=1, start="last", save_last=True)
        assert resumed == lightning_runs.fit("plain", tmp_path, 3)
        assert dcpd.read(f"{url}/last.ckpt", "epoch") == {"epoch": 2}

    assert bucket.names("run") == ["epoch=2.ckpt", "last.ckpt"]
    assert "run/last.ckpt" not in bucket.objects()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*last")
def test_lightning_finds_its_checkpoints_under_a_default_root_dir(daemon, bucket):
    def fit(epochs, *callbacks, start=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            default_root_dir=bucket.url / "run",
            plugins=dcpd_lightning.CheckpointIO(),
            callbacks=list(callbacks),
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(lightning_runs.Model(), lightning_runs.batches(), ckpt_path=start)
        return trainer

    @on_ranks(1)
    def _(rank):
        last = lightning.pytorch.callbacks.ModelCheckpoint
        assert fit(1, last(save_last=True), start="last").ckpt_path is None
        trainer = fit(2, last(save_last=True), start="last")
        assert trainer.ckpt_path == bucket.url / "run/checkpoints/last.ckpt"
        trainer.test(trainer.model, lightning_runs.batches(), ckpt_path="best", verbose=False)
        trainer.save_checkpoint(bucket.url / "run/hpc_ckpt_1.ckpt")
        assert "run/hpc_ckpt_1.ckpt/manifest.dcpd" in bucket.objects()
        assert fit(3, start="hpc").ckpt_path == bucket.url / "run/hpc_ckpt_1.ckpt"

        rescue = bucket.url / "rescue"
        with pytest.raises(ZeroDivisionError):
            fit(2, OnExceptionCheckpoint(rescue), lightning_runs.at_start_of(1, lambda: 1 / 0))
        assert fit(2, OnExceptionCheckpoint(rescue)).ckpt_path == rescue / "on_exception.ckpt"


@pytest.mark.long
def test_lightning_skips_a_last_checkpoint_that_was_never_committed(daemon, bucket, monkeypatch):
    monkeypatch.setenv("DCPD_SILENCE", "1s")
    url = f"{bucket.url}/run"
    bucket.relay.inject("hold", "POST .*last.ckpt/manifest.dcpd.uploadId")
    kill = lightning_runs.at_start_of(1, die)
    Ranks(
        1, lambda _: lightning_runs.fit("one", url, 2, kill, save_last=True), killed=True
    ).results()
    wait_until(lambda: bucket.relay.requests("fault hold"))
    wait_until(lambda: "run/epoch=0.ckpt/.metadata" in bucket.objects())
    daemon.kill()
    daemon.start()

    @on_ranks(1)
    def _(rank):
        with raises("cut short"):
            dcpd_lightning.load_from_checkpoint(lightning_runs.Model, f"{url}/last.ckpt")
        with pytest.warns(UserWarning, match="no last checkpoint"):
            lightning_runs.fit("one", url, 1, start="last")
        plugin = dcpd_lightning.CheckpointIO()
        plugin.remove_checkpoint(f"{url}/last.ckpt")
        plugin.teardown()

    # The dead daemon's commit arrives only after the removal.
    bucket.relay.mend()
    (late,) = wait_until(lambda: bucket.relay.requests("POST .*last.ckpt/manifest.dcpd.uploadId"))
    assert late["status"] == 404 and not bucket.objects("run/last.ckpt") and not bucket.uploads()


@pytest.mark.long
def test_fabric_resumes_and_other_nodes_wait_for_the_write(nodes, bucket):
    @on_ranks(2, spread_over(nodes))
    def _(rank):
        settings = lightning_runs.FABRICS["ddp"]()
        fabric = lightning.Fabric(accelerator="cpu", devices=lightning_runs.devices(), **settings)
        fabric.launch()
        fabric.save(bucket.url / "state", {"w": torch.zeros(3)})
        dcpd_lightning.wait_for_saves()
        if rank == 0:
            bucket.relay.inject("hold", "partNumber")
            threading.Timer(2, bucket.relay.mend).start()
        fabric.save(bucket.url / "state", {"w": torch.ones(3)})
        assert fabric.load(bucket.url / "state")["w"].tolist() == [1, 1, 1]


@pytest.mark.long
def test_fabric_saves_and_loads_shards(daemon, bucket):
    class Saved(str):
        def exists(self):
            return bool(bucket.objects("run/"))

    url = Saved(bucket.url / "run")
    saved = Ranks(2, lambda _: lightning_runs.fabric_run("fsdp2", url, 2, 0)).results()[0]
    assert Ranks(3, lambda _: lightning_runs.fabric_run("fsdp2", url, 2, 1)).results()[0] == saved


# ---- torchtitan ----


@pytest.mark.parametrize("ranks", [1, long(2)])
def test_torchtitan_resumes_and_rotates(daemon, bucket, tmp_path, ranks):
    settings = {"memory_every": 1, "keep_latest_k": 2, "last_save_model_only": False}

    def killed(rank):
        run = torchtitan_runs.Run(bucket.url, **settings)
        assert not run.loaded
        run.train(3).manager.maybe_wait_for_staging()
        run.manager._root._job.await_staging()
        die_together()

    assert Ranks(ranks, killed, killed=True).results() == [None] * ranks

    @on_ranks(ranks)
    def _(rank):
        run = torchtitan_runs.Run(bucket.url, seed=1, **settings)
        assert run.step == 3
        ended = run.train().end()
        assert ended == torchtitan_runs.Run(tmp_path).train().end()
        if dist.is_initialized():
            dist.barrier()
        initial = {"initial_load_path": bucket.url / "checkpoint/step-8"}
        tuned = torchtitan_runs.Run(tmp_path / "tuned", seed=2, **initial)
        assert tuned.weights()["0.weight"] == ended["0.weight"]
        tuned.end()

    assert [name for name in bucket.names("checkpoint") if "step" in name] == ["step-6", "step-8"]


# ---- Accelerate ----


@pytest.mark.parametrize(("ranks", "options"), [(1, {}), long(2, {"fsdp": True})])
def test_accelerate_resumes_and_rotates(daemon, bucket, ranks, options):
    @launched(ranks, killed=True)
    def _(rank):
        accelerate_runs.Training(Accelerator, bucket.url, limit=2, **options).run(4, save_every=2)
        die_together()

    wait_until(lambda: bucket.objects("checkpoints/checkpoint_1/"))

    @launched(ranks)
    def results(rank):
        training = accelerate_runs.Training(Accelerator, bucket.url, limit=2, **options)
        training.accelerator.load_state()
        assert training.progress.step == 4
        actual = training.run(8, save_every=2)
        training.accelerator.end_training()
        return actual

    assert results[0] == accelerate_runs.undisturbed(ranks, **options)
    assert bucket.names("checkpoints") == ["checkpoint_2", "checkpoint_3"]


@pytest.mark.long
def test_accelerate_runs_hooks_and_loads_its_own_checkpoints(daemon, bucket, tmp_path):
    @launched(1)
    def _(rank):
        first = accelerate_runs.Training(accelerate_runs.PLAIN, "")
        expected = first.run(2)
        first.accelerator.save_state(tmp_path)
        upload(bucket, "own", tmp_path)
        second = accelerate_runs.Training(Accelerator, "", seed=1)
        accelerator, notes = second.accelerator, []
        accelerator.load_state(bucket.url / "own")
        assert second.run(2) == expected

        accelerator.register_save_state_pre_hook(lambda _, __, at: torch.save(7, f"{at}/note"))
        accelerator.register_load_state_pre_hook(
            lambda _, at: notes.append(torch.load(f"{at}/note"))
        )
        assert accelerator.save_state(bucket.url / "new/") == bucket.url / "new"
        second.run(4)
        accelerator.load_state(bucket.url / "new")
        assert second.run(2) == expected and notes == [7]
        with raises("holds no checkpoint"):
            accelerator.load_state(bucket.url / "absent")


# ---- The Trainer ----


def trainer_with(url):
    return lambda *arguments, **options: Trainer(*arguments, checkpoint_url=url, **options)


def checkpoints_in(bucket):
    return [name for name in bucket.names("run") if name != "_dcpd"]


@pytest.mark.parametrize(
    ("run", "open_model"),
    [
        ({}, trainer_runs.opened),
        long({"ranks": 2, "fsdp": True}, trainer_runs.opened),
        long({"make": lambda: trainer_runs.lora(build())}, trainer_runs.opened_adapter),
    ],
)
def test_the_trainer_loses_no_step_and_rotates(daemon, bucket, tmp_path, run, open_model):
    train, kind = trainer_runs.train, trainer_with(bucket.url / "run")
    expected, _ = train(trainer_runs.PLAIN, tmp_path / "plain", save_strategy="no", **run)
    run = run | {"memory_every": 1, "save_total_limit": 2, "resume": "auto"}
    train(kind, tmp_path / "lost", killed_after=5, **run)
    assert train(kind, tmp_path / "out", **run) == (expected, [6, 7, 8, 9, 10])
    assert checkpoints_in(bucket) == ["checkpoint-10", "checkpoint-9"]
    assert open_model(download(bucket, "run/checkpoint-10", tmp_path / "copy")) == expected
    assert not bucket.objects("run/_dcpd/step-") and not bucket.uploads()
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


@pytest.mark.long
@pytest.mark.parametrize("only_model", [False, True])
def test_the_trainer_keeps_and_loads_the_best_model(daemon, bucket, tmp_path, only_model):
    # The loss falls, so the greatest is that of an early checkpoint.
    run = {"eval_strategy": "epoch", "save_strategy": "epoch", "max_steps": 12}
    run |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    run |= {"greater_is_better": True, "save_total_limit": 1, "save_only_model": only_model}
    expected, _ = trainer_runs.train(trainer_runs.PLAIN, tmp_path, **run)
    assert trainer_runs.train(trainer_with(bucket.url / "run"), tmp_path, **run)[0] == expected
    assert checkpoints_in(bucket) == ["checkpoint-4"]
    state = json.loads(bucket.get("run/checkpoint-4/trainer_state.json"))
    assert state["best_model_checkpoint"] == bucket.url / "run/checkpoint-4"
    files = set(os.listdir(tmp_path / "checkpoint-4")) - {"rng_state.pth"}
    assert set(bucket.names("run/checkpoint-4")) == (files if only_model else files | {"dcpd"})


@pytest.mark.long
@pytest.mark.parametrize("restart_in", ["out", "another"])
def test_the_trainer_resumes_a_save_that_outlived_it(daemon, bucket, tmp_path, restart_in):
    train, kind = trainer_runs.train, trainer_with(bucket.url / "run")
    expected, _ = train(trainer_runs.PLAIN, tmp_path / "plain")
    bucket.relay.inject("hold", "checkpoint-3/dcpd/shard.*partNumber")
    train(kind, tmp_path / "out", killed_after=5)
    wait_until(lambda: bucket.relay.requests("fault hold"))
    bucket.relay.mend()
    assert train(kind, tmp_path / restart_in, resume=True) == (expected, [4, 5, 6, 7, 8, 9, 10])
    # The Trainer's own files of that step were in the first run's output_dir.
    published = "run/checkpoint-3/trainer_state.json" in bucket.objects()
    assert published == (restart_in == "out")


@pytest.mark.long
def test_the_trainer_skips_damage_and_resumes_from_any_url(daemon, bucket, tmp_path):
    train, kind = trainer_runs.train, trainer_with(bucket.url / "run")
    expected, _ = train(trainer_runs.PLAIN, tmp_path / "plain")
    upload(bucket, "run/checkpoint-3", tmp_path / "plain/checkpoint-3")
    assert train(kind, tmp_path, resume=True) == (expected, [4, 5, 6, 7, 8, 9, 10])

    for key in bucket.objects("run/checkpoint-10/dcpd/shard"):
        bucket.put(key, bucket.get(key)[:-4096] + b"\xff" * 4096)
    assert train(kind, tmp_path, resume=True) == (expected, [10])
    dcpctl("verify", bucket.url / "run/checkpoint-10/dcpd")
    assert train(Trainer, tmp_path, resume=bucket.url / "run/checkpoint-9") == (expected, [10])

    run = {"memory_every": 1, "save_strategy": "no", "save_steps": 100}
    kind = trainer_with(bucket.url / "other")
    train(kind, tmp_path / "other", killed_after=5, **run)
    assert train(kind, tmp_path / "other", killed_after=1, **run) is None
    aside = bucket.url / "other/_dcpd/set-aside-1"
    assert train(kind, tmp_path / "other", resume=aside, **run) == (expected, [6, 7, 8, 9, 10])


@pytest.mark.long
def test_the_trainers_callbacks_get_a_local_copy(daemon, bucket, tmp_path):
    class Reader(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            folder = tmp_path / f"checkpoint-{state.global_step}"
            assert trainer_runs.opened(folder) == weights(model)
            (folder / "extra").touch()

    trainer_runs.train(trainer_with(bucket.url / "run"), tmp_path, callbacks=[Reader()])
    assert len([key for key in bucket.objects() if key.endswith("/extra")]) == 4
    assert os.listdir(tmp_path) == ["_dcpd"]


def test_the_trainer_refuses_a_url_as_its_output_dir(tmp_path):
    args = transformers.TrainingArguments("s3://bucket/run", use_cpu=True)
    with raises("needs a local output_dir.*checkpoint_url='s3://bucket/run'"):
        Trainer(build(), args)
    with raises("must start with s3://"):
        Trainer(build(), checkpoint_url=str(tmp_path))
