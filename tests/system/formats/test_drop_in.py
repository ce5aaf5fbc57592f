"""`import dcpd as dcp` in programs that were written for PyTorch's package."""

import importlib
import pkgutil
import subprocess
import sys
import types
from concurrent.futures import Future

import dcpd as dcp
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as theirs
from harness import assert_same, numbered, on_ranks, raises, sharded
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def test_every_public_name_and_submodule_is_there():
    own = {"save", "async_save", "load", "save_state_dict", "load_state_dict", "FileSystemReader"}
    own |= {"load_sharded_optimizer_state_dict", "dcp_to_torch_save", "torch_save_to_dcp"}
    submodules = [m.name for m in pkgutil.iter_modules(theirs.__path__) if m.name[0] != "_"]
    assert "state_dict" in submodules
    for suffix in ("", *(f".{name}" for name in submodules)):
        ours = importlib.import_module(f"dcpd{suffix}")
        for name, item in vars(importlib.import_module(theirs.__name__ + suffix)).items():
            if name[0] == "_" or isinstance(item, types.ModuleType):
                continue
            if name in own or (not suffix and name in ("StorageReader", "StorageWriter")):
                assert getattr(ours, name).__module__.startswith("dcpd"), (suffix, name)
            else:
                assert getattr(ours, name) is item, (suffix, name)
    with pytest.raises(ImportError):
        importlib.import_module("dcpd.nothing")
    assert not hasattr(dcp, "nothing") and not hasattr(dcp.state_dict, "nothing")


def test_pytorchs_package_is_imported_only_when_a_name_of_it_is_used(daemon, tmp_path):
    program = """if True:
        import sys
        import dcpd as dcp
        def load():
            try:
                dcp.load({"a": 1}, sys.argv[1])
            finally:
                assert "torch.distributed.checkpoint" not in sys.modules
        try:
            load()
        except dcp.CheckpointException as error:
            print(error.failures[0][0])
    """
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert "there is no checkpoint" in done.stdout, done.stderr


def test_the_recipe_with_a_stateful_wrapper(daemon, tmp_path):
    from dcpd.format_utils import dcp_to_torch_save, torch_save_to_dcp
    from dcpd.staging import BlockingAsyncStager, DefaultStager, StagingOptions
    from dcpd.state_dict import get_state_dict, set_state_dict
    from dcpd.state_dict_saver import AsyncSaveResponse
    from dcpd.stateful import Stateful

    class Training(Stateful):
        def __init__(self, seed):
            torch.manual_seed(seed)
            self.model = torch.nn.Linear(4, 3)
            fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))
            self.optimizer = torch.optim.Adam(self.model.parameters())

        def state_dict(self):
            return dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))

        def load_state_dict(self, state):
            set_state_dict(
                self.model, self.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )

    @on_ranks(2)
    def _(rank):
        trained = Training(0)
        trained.model(torch.ones(4)).sum().backward()
        trained.optimizer.step()
        writer = dcp.FileSystemWriter(cache_staged_state_dict=True, path=tmp_path / "ours")
        stagers = [None, BlockingAsyncStager()]
        stagers += [DefaultStager(StagingOptions(False, False, on, False)) for on in (False, True)]
        for stager in stagers:
            options = {"async_stager": stager}
            ours = dcp.async_save({"app": trained}, storage_writer=writer, **options)
            oracle = theirs.async_save({"w": numbered(1)}, checkpoint_id=tmp_path / "x", **options)
            assert isinstance(ours, Future)
            assert isinstance(ours, AsyncSaveResponse) == isinstance(oracle, AsyncSaveResponse)
            getattr(oracle, "upload_completion", oracle).result()
            ours.staging_completion.result()
            ours.upload_completion.result()

        theirs.save({"app": trained}, checkpoint_id=tmp_path / "theirs")
        if rank == 0:
            dcp_to_torch_save(tmp_path / "ours", tmp_path / "ours.pt")
            importlib.import_module("torch.distributed.checkpoint.format_utils").dcp_to_torch_save(
                tmp_path / "theirs", tmp_path / "theirs.pt"
            )
            ours, oracle = (torch.load(tmp_path / name)["app"] for name in ("ours.pt", "theirs.pt"))
            assert ours["o"].pop("param_groups") == oracle["o"].pop("param_groups")
            torch.testing.assert_close(ours, oracle, rtol=0, atol=0)
            torch_save_to_dcp(tmp_path / "theirs.pt", tmp_path / "back")
        dist.barrier()
        from_file = {
            "storage_reader": dcp.format_utils.BroadcastingTorchSaveReader(),
            "planner": dcp.format_utils.DynamicMetaLoadPlanner(),
        }
        for name, options in (("ours", {}), ("back", {}), ("ours.pt", from_file)):
            fresh = Training(1)
            dcp.load(state_dict={"app": fresh}, checkpoint_id=tmp_path / name, **options)
            assert_same(fresh.state_dict(), trained.state_dict())


def test_the_older_calls_and_a_reader_of_ones_own(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        state = {"w": sharded(numbered(5)), "n": 1}
        for save, load in ((dcp.save, dcp.load), (dcp.save_state_dict, dcp.load_state_dict)):
            save(state, dcp.FileSystemWriter(folder := tmp_path / save.__name__))
            load(target := {"w": sharded(numbered(5) * 0), "n": 0}, dcp.FileSystemReader(folder))
            assert_same(target, state)

        theirs.save(state, checkpoint_id=tmp_path / "theirs")
        for place in (folder, tmp_path / "theirs"):
            entries = dcp.FileSystemReader(place).read_metadata().state_dict_metadata
            assert entries.keys() == {"w", "n"} and entries["w"].size == (5,)
            target = {"w": sharded(numbered(5) * 0), "n": 0}
            theirs.load(target, storage_reader=dcp.FileSystemReader(place))
            assert_same(target, state)

        for kind in (dcp.CheckpointException, theirs.CheckpointException, Exception):
            with pytest.raises(kind, match="has no 'other'"):
                dcp.load({"other": numbered(1)}, folder)

        fsspec = importlib.import_module("torch.distributed.checkpoint._fsspec_filesystem")
        dcp.save(state, fsspec.FsspecWriter(tmp_path / "local"))
        assert dcp.read(tmp_path / "local", "n") == {"n": 1}
        with raises("memory://.* is a URL"):
            dcp.save(state, fsspec.FsspecWriter("memory://bucket/a"))
