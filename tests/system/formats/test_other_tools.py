"""What programs that know only PyTorch's checkpoints make of dcpd's."""

import dcpd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import assert_same, on_ranks, sharded


def torchtitan_run(folder, mode, seed):
    from torchtitan.components.checkpointer import dcp as module

    module.dcp = dcpd  # as `import dcpd as dcp` in that file would
    torch.manual_seed(seed)
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    config = module.CheckpointManager.Config(
        interval=100, keep_latest_k=5, last_save_model_only=False, async_mode=mode
    )
    manager = module.CheckpointManager(
        config,
        model_parts=[model],
        optimizers=optimizer,
        lr_schedulers=torch.optim.lr_scheduler.StepLR(optimizer, 10),
        ema=None,
        extra_states={},
        sd_adapter=None,
        base_folder=str(folder),
    )
    return manager, model


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_torchtitan_keeps_the_steps_and_resumes_the_last(daemon, tmp_path, mode):
    @on_ranks(2)
    def trained(rank):
        manager, model = torchtitan_run(tmp_path, mode, seed=1)
        assert not manager.load()
        for step in (100, 200, 300):
            torch.nn.init.constant_(model.bias, step)
            manager.save(step)
        manager.maybe_wait_for_saving()
        manager.close()
        return manager.folder, model.weight.tolist()

    folder, weights = trained[0]

    @on_ranks(2)
    def _(rank):
        manager, model = torchtitan_run(tmp_path, mode, seed=2)
        assert manager.load()
        manager.close()
        assert model.weight.tolist() == weights and model.bias.tolist() == [300] * 8

    assert dcpd.steps(folder) == [100, 200, 300]


def error_of_pytorch(state, folder):
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.load(state, checkpoint_id=folder)
    return str(caught.value)


@pytest.mark.parametrize("how", ["save", "flush"])
def test_the_reader_of_pytorch_fails_and_names_dcpd(daemon, tmp_path, how):
    @on_ranks(1)
    def _(rank):
        state = {"w": torch.ones(4)}
        if how == "save":
            dcpd.save(state, tmp_path / "step-1")
        else:
            with dcpd.Checkpointer(tmp_path, state, memory_every=1) as ckpt:
                ckpt.step(1)
        with pytest.raises(ImportError, match="dcpd wrote this checkpoint"):
            dcp.FileSystemReader(tmp_path / "step-1").read_metadata()
        assert "dcpd" in error_of_pytorch(state, tmp_path / "step-1")


@pytest.mark.parametrize("collectives", [True, False])
def test_a_save_over_a_checkpoint_of_pytorch_leaves_no_old_state(daemon, tmp_path, collectives):
    (tmp_path / "notes.txt").write_text("the user's")

    @on_ranks(2)
    def _(rank):
        old, new = ({"w": sharded(torch.full((4, 4), value))} for value in (1.0, 2.0))
        dcp.save(old, checkpoint_id=tmp_path, use_collectives=collectives)
        dcpd.save(new, tmp_path)
        loaded = {"w": sharded(torch.zeros(4, 4))}
        error_of_pytorch(loaded, tmp_path)
        assert not loaded["w"].to_local().any()
        dcpd.load(loaded, tmp_path)
        assert_same(loaded, new)

    others = {path.name for path in tmp_path.iterdir() if not path.name.startswith("shard-")}
    assert others == {".metadata", "manifest.dcpd", "notes.txt"}
