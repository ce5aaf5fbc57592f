"""dcpd's manager among torchtitan's own components. Its Trainer needs a GPU, so `Run` makes the
calls that the Trainer's engine makes."""

import errno
import json
import signal
import types

import dcpd
import pytest
import torch
import torch.distributed as dist
from dcpd.integrations.torchtitan import CheckpointManager
from harness import Ranks, die, on_ranks, raises
from safetensors.torch import load_file
from torch import nn
from torchtitan.components import checkpointer as titan
from torchtitan.config import Function
from torchtitan_runs import STEPS, Run

long = pytest.mark.long


def saved_steps(folder):
    return dcpd.steps(folder / "checkpoint")


@pytest.mark.parametrize(
    ("config", "resumed"),
    [
        ({"memory_every": 1}, 5),
        pytest.param({}, 4, marks=long),
        pytest.param({"async_mode": "async"}, 4, marks=long),
        pytest.param({"async_mode": "disabled"}, 4, marks=long),
    ],
)
def test_a_run_that_is_killed_ends_as_one_that_went_on(daemon, tmp_path, config, resumed):
    def killed(rank):
        run = Run(tmp_path, **config).train(5)
        run.manager.maybe_wait_for_staging()
        dist.barrier()
        die()

    assert Ranks(2, killed, killed=True).results() == [None] * 2

    @on_ranks(2)
    def _(rank):
        run = Run(tmp_path, seed=1, **config)
        assert run.loaded and run.step == resumed
        assert (
            run.train().end() == Run(tmp_path / "other", kind=titan.CheckpointManager).train().end()
        )


@pytest.mark.parametrize(
    "kind", [CheckpointManager, pytest.param(titan.CheckpointManager, marks=long)]
)
def test_other_ranks_go_on_and_rotate_the_old_steps_away(daemon, tmp_path, kind):
    saved = Ranks(2, lambda _: Run(tmp_path, kind=kind, interval=1).train(3).end()).results()[0]

    @on_ranks(3)
    def loaded(rank):
        found = Run(tmp_path, seed=1, load_only=True).end()
        exempt = Function.Config(fn=lambda step: step == 2)
        Run(tmp_path, seed=1, keep_latest_k=2, purge_exempt=exempt).train().end()
        return found

    # Each rank has its own statistics of batches, and PyTorch saves any one rank's.
    assert all(loaded[0][key] == saved[key] for key in saved if "running" not in key)
    assert sorted(path.name for path in tmp_path.glob("checkpoint/step-*")) == [
        f"step-{step}" for step in (2, 6, 8)
    ]


def test_the_settings_for_the_first_and_the_last_step(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        options = {"interval": 5, "enable_first_step_checkpoint": True, "export_dtype": "bfloat16"}
        run = Run(tmp_path, memory_every=1, **options).train()
        run.end()
        assert saved_steps(tmp_path) == [1, 5, 8]
        last, expected = dcpd.read(tmp_path / "checkpoint/step-8"), run.model.state_dict()
        assert last.keys() == expected.keys()
        assert torch.equal(last["0.weight"], expected["0.weight"].bfloat16())

        ended = Run(tmp_path / "full", last_save_model_only=False).train().end()
        assert Run(tmp_path / "full", seed=1).end() == ended


def test_the_settings_for_what_is_loaded(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        at_2 = Run(tmp_path).train(2).end()
        at_4 = Run(tmp_path).train(4).end()
        assert Run(tmp_path, seed=1, load_step=2, load_only=True).train(4).end() == at_4
        assert saved_steps(tmp_path) == [2, 4]

        partly = Run(tmp_path, seed=1, exclude_from_loading=["train_state"])
        assert partly.end() == at_4 | {"step": 0}

        initial = {"initial_load_path": str(tmp_path / "checkpoint/step-2")}
        tuned = Run(tmp_path / "tuned", seed=1, **initial)
        assert tuned.loaded and tuned.step == 0 and tuned.weights().items() <= at_2.items()
        tuned.end()
        continued = Run(tmp_path / "continued", seed=1, initial_load_model_only=False, **initial)
        assert continued.train(4).end() == at_4 and saved_steps(tmp_path / "continued") == [4]


def test_a_seed_checkpoint_starts_a_sharded_run(daemon, tmp_path):
    @on_ranks(1)
    def seeded(rank):
        run = Run(tmp_path, seed=7)
        assert not run.loaded and run.manager.save(0, last_step=True)
        run.manager.close()

    @on_ranks(2)
    def _(rank):
        expected = Run(tmp_path / "other", seed=7).train(3).end()
        assert Run(tmp_path, seed=1).train(3).end() == expected


def test_a_failed_save_is_raised_and_deletes_nothing(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        run = Run(tmp_path, keep_latest_k=2).train(4)
        run.manager.maybe_wait_for_saving()
        daemon.fail("pwrite", errno.ENOSPC)
        run.train(6)
        with raises("No space"):
            run.manager.close()

    assert saved_steps(tmp_path) == [2, 4]


def test_a_signal_to_one_rank_saves_and_ends_all(daemon, tmp_path):
    @on_ranks(2)
    def stopped(rank):
        def preempt(step):
            if rank == 1 and step == 2:
                signal.raise_signal(signal.SIGUSR1)

        run = Run(tmp_path, interval=100, stop_on=[signal.SIGUSR1])
        with pytest.raises(SystemExit) as caught:
            run.train(after=preempt)
        assert caught.value.code == 75
        return run.step

    assert stopped == saved_steps(tmp_path) * 2


def test_a_release_that_has_moved_a_method_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.delattr(titan.CheckpointManager, "dcp_save")
    with raises("torchtitan .* has no CheckpointManager.dcp_save"):
        CheckpointManager.Config().build()


@pytest.mark.parametrize("files", [2, pytest.param(1, marks=long)])
def test_llama_goes_to_hugging_face_and_back(daemon, tmp_path, files):
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.llama3 import build_model_config
    from torchtitan.models.llama3.state_dict_adapter import Llama3StateDictAdapter

    config = build_model_config("debugmodel", seq_len=16, parallelism=ParallelismConfig())
    del config.layers[1:]

    def build():
        model = config.build()
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        return model

    def run(folder, **options):
        adapter = Llama3StateDictAdapter(config, str(tmp_path))
        return Run(tmp_path / folder, build=build, adapter=adapter, **options)

    if files == 2:
        names = Llama3StateDictAdapter(config, None).to_hf(build().state_dict())
        places = {name: f"model-0000{1 + ('mlp' in name)}-of-00002.safetensors" for name in names}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    @on_ranks(2)
    def _(rank):
        for name, kind in (("ours", CheckpointManager), ("theirs", titan.CheckpointManager)):
            exporter = run(name, kind=kind, last_save_in_hf=True)
            exporter.manager.save(STEPS, last_step=True)
            exporter.manager.close()
        dist.barrier()
        path = str(tmp_path / "ours/checkpoint/step-8")
        importer = run("next", seed=1, initial_load_path=path, initial_load_in_hf=True)
        importer.manager.close()
        for pair in zip(importer.model.parameters(), exporter.model.parameters(), strict=True):
            assert torch.equal(*(parameter.to_local() for parameter in pair))
        restarted = run("ours", seed=1)
        restarted.manager.close()
        assert not restarted.loaded

    ours, theirs = (
        {file.name: load_file(file) for file in tmp_path.glob(f"{name}/*/step-8/*.safetensors")}
        for name in ("ours", "theirs")
    )
    assert len(ours) == files
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@long
@pytest.mark.parametrize("saver", [CheckpointManager, titan.CheckpointManager])
@pytest.mark.parametrize("packing", ["ConcatThenSplitPackingConfig", "FirstFitPackingConfig"])
@pytest.mark.parametrize("source", ["HuggingFaceStreamingSource", "HuggingFaceRandomAccessSource"])
def test_the_data_goes_on_where_it_was(daemon, tmp_path, monkeypatch, source, packing, saver):
    from torchtitan.components import data
    from torchtitan.components.data.text_datasets import TextProcessor

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    rows = (json.dumps({"text": f"row {n} " * (1 + n % 3)}) + "\n" for n in range(200))
    (tmp_path / "rows.json").write_text("".join(rows))
    files = {"data_files": str(tmp_path / "rows.json"), "cache_dir": str(tmp_path / "cache")}
    texts = data.SingleDatasetConfig(
        source=getattr(data, source).Config(path="json", split="train", load_dataset_kwargs=files),
        processor=TextProcessor.Config(),
    )
    tokenizer = types.SimpleNamespace(encode=lambda text, **_: [1, *text.encode(), 2], eos_id=2)

    def start(rank, kind):
        config = data.GrainDataLoader.Config(
            dataset=getattr(data, packing)(dataset=texts), streaming_shuffle_buffer_size=10
        )
        loader = config.build(
            dp_world_size=2,
            dp_rank=rank,
            tokenizer=tokenizer,
            max_context_length=32,
            num_tokens_per_microbatch=64,
        )
        return Run(tmp_path, kind=kind, extra={"dataloader": loader}), loader

    def take(loader):
        batches = [repr(next(iter(loader))) for _ in range(30)]
        loader.close()
        return batches

    @on_ranks(2)
    def _(rank):
        run, loader = start(rank, saver)
        for step in range(1, 5):
            next(iter(loader))
            run.train(step)
        run.end()
        expected = take(loader)
        run, loader = start(rank, CheckpointManager)
        run.end()
        assert take(loader) == expected and len(set(expected)) > 1
