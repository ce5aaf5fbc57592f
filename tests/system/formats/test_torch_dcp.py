"""Moving over from torch.distributed.checkpoint."""

import argparse
import collections
import os
import pickle
import random

import dcpd
import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import assert_same, inspect, numbered, on_ranks, raises, sharded
from safetensors.torch import load_file
from torch.distributed.checkpoint import _version
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType


def tensors():
    return {
        "rows": numbered(7, 5),
        "turned": numbered(400, 300).T,
        "image": numbered(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "slice": numbered(10)[3:6],
        "fp8": numbered(3).to(torch.float8_e4m3fn),
        "wide": numbered(2).to(torch.complex128),
        "scalar": torch.tensor(True),
        "none": numbered(0, 2),
    }


VALUES = {
    "step": 7,
    "config": {"name": "é", "rates": [0.1, -(2**40)], "deep": {"on": True, "off": None}},
    "groups": [{"betas": (0.9, 0.99)}],
    "pair": (numbered(2, 2).T, "x"),
    "mixed": [numbered(1), [33, numbered(2), [44, 55]], [66, 77]],
    "python": random.Random(1).getstate(),
    "kinds": (b"\xff", 2**70, {1}, torch.Size([2]), torch.half, collections.OrderedDict(a=1)),
}


def in_order(found, like):
    if isinstance(like, dict) and type(found) is dict:
        assert found.keys() == like.keys()
        return {key: in_order(found[key], item) for key, item in like.items()}
    return found


@pytest.mark.parametrize("rule", ["2_3", None], ids=["old traversal", "new traversal"])
def test_torch_dcp_checkpoints_load(daemon, tmp_path, rule):
    @on_ranks(2)
    def _(rank):
        _version._derived_version = rule
        model = tensors() | {"rows": sharded(tensors()["rows"])}
        state = {"model": model, "numpy": numpy.random.RandomState(1).get_state()} | VALUES
        dcp.save(state, checkpoint_id=tmp_path / "step-5")

    @on_ranks(3)
    def _(rank):
        expected = {"model": tensors()} | VALUES
        found = dcpd.read(tmp_path / "step-5")
        assert (found.pop("numpy")[1] == numpy.random.RandomState(1).get_state()[1]).all()
        assert_same(in_order(found, expected), expected)
        assert dcpd.read(tmp_path / "step-5", "config.deep.on") == {
            "config": {"deep": {"on": True}}
        }

        whole = {name: tensors()[name] for name in ("rows", "turned", "image")}
        model = {name: sharded(tensor.contiguous() * 0, 1) for name, tensor in whole.items()}
        state = {"model": model | {"fp8": torch.zeros(3)}, "pair": (numbered(2, 2) * 0, "")}
        dcpd.load(state, tmp_path / "step-5", strict=False)
        assert_same(model, {name: sharded(tensor, 1) for name, tensor in whole.items()})
        assert_same([state["model"]["fp8"], state["pair"]], [numbered(3).float(), VALUES["pair"]])

        assert dcpd.steps(tmp_path) == [5]
        with dcpd.Checkpointer(tmp_path, state := {"step": 0}) as checkpointer:
            assert (checkpointer.resume(), state) == (5, {"step": 7})

    assert inspect(tmp_path / "step-5")["format"] == "torch.distributed.checkpoint"


def trainer(seed, steps):
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1 + seed, 30])
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optim": optimizer, "lr": scheduler}


def test_objects_that_pytorch_saved_by_number_load(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        saved, state = trainer(0, 2), trainer(1, 0)
        dcp.save(saved, checkpoint_id=tmp_path)
        assert dcpd.load(state, tmp_path) == dcpd.LoadResult([], [])
        for key in saved:
            assert_same(state[key].state_dict(), saved[key].state_dict())


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_from_a_torch_dcp_checkpoint_runs(daemon, tmp_path):
    sign, folder = tmp_path / "ran", tmp_path / "torch_dcp"

    @on_ranks(1)
    def _(rank):
        state = {"w": numbered(2), "bad": Command(str(sign)), "args": argparse.Namespace(a=1)}
        dcp.save(state, checkpoint_id=folder)
        assert_same(dcpd.read(folder, "w"), {"w": numbered(2)})
        for key in ("bad", "args"):
            with raises(f"cannot load '{key}': it is pickled with .* allow_pickle=True"):
                dcpd.read(folder, key)
        assert dcpd.read(folder, "args", allow_pickle=True)["args"].a == 1

        metadata = pickle.loads((folder / ".metadata").read_bytes())
        metadata.planner_data = Command(str(sign))
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))
        with raises(r"\.metadata: it refers to posix.mkdir"):
            dcpd.read(folder)
        assert not sign.exists()


def test_an_entry_that_cannot_be_read_does_not_block_the_others(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        expanded = numbered(3).expand(2, 3)
        state = {"w": numbered(3), "deep": torch.ones([1] * 65), "pair": (expanded, 1)}
        odd = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
        dcp.save(state | {"odd": odd}, checkpoint_id=tmp_path / "in")
        target = {"w": numbered(3) * 0, "pair": None}
        assert dcpd.load(target, tmp_path / "in").unused_keys == ["deep", "odd"]
        assert_same(target, {"w": numbered(3), "pair": (expanded, 1)})
        for key, cause in (("odd", "tensor of qint8"), ("deep", "dimensions")):
            with raises(f"cannot load '{key}': .*{cause}"):
                dcpd.read(tmp_path / "in", key)
            with raises(f"cannot load '{key}': .*{cause}"):
                dcpd.load({key: torch.ones(2)}, tmp_path / "in", strict=False)
        with raises("cannot load 'deep'"):
            dcpd.export(tmp_path / "in", tmp_path / "out")
        dcpd.export(tmp_path / "in", tmp_path / "out", key="w")

        dcp.save({"deep": state["deep"]}, checkpoint_id=tmp_path / "alone")
        assert len(inspect(tmp_path / "alone")["values"]) == 1


def test_float8_training_weights_load_as_plain_tensors(daemon, tmp_path):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = torch.nn.Sequential(torch.nn.Linear(16, 16, bias=False))
    expected = {"0.weight": model[0].weight.detach().clone()}
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    convert_to_float8_training(model, config=config)
    assert type(model.state_dict()["0.weight"]) is not torch.Tensor

    @on_ranks(1)
    def _(rank):
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        assert_same(dcpd.read(tmp_path), expected)


def test_a_damaged_torch_dcp_checkpoint_is_named(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        dcp.save({"w": numbered(99)}, checkpoint_id=tmp_path)
        metadata, data = tmp_path / ".metadata", tmp_path / "__0_0.distcp"
        outside = metadata.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp")
        for file, damaged, cause in [
            (metadata, metadata.read_bytes()[:-9], r"\.metadata: its pickle is truncated"),
            (metadata, outside, r"\.metadata: it is malformed at 'w'"),
            (data, data.read_bytes()[:-9], "__0_0.distcp: 'w': the file is truncated"),
            (data, data.read_bytes()[::-1], "__0_0.distcp: 'w': its archive is damaged"),
        ]:
            good = file.read_bytes()
            file.write_bytes(damaged)
            with raises(cause):
                dcpd.read(tmp_path)
            file.write_bytes(good)

        dcpd.save({"w": numbered(1)}, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": numbered(1)})
        dcp.save({"w": numbered(99)}, checkpoint_id=tmp_path)
        os.utime(tmp_path / "manifest.dcpd", (1, 1))
        with raises("a later one of PyTorch's"):
            dcpd.read(tmp_path)
        assert_same(dcpd.read(metadata), {"w": numbered(99)})


def test_writers_readers_and_planners_describe_the_call(daemon, tmp_path):
    class Mine(dcp.DefaultSavePlanner):
        pass

    @on_ranks(2)
    def _(rank):
        state = {"w": sharded(numbered(5)), "n": 1}
        writer = dcpd.FileSystemWriter(tmp_path, thread_count=2, overwrite=False)
        pending = dcpd.async_save(
            state,
            storage_writer=writer,
            planner=dcpd.DefaultSavePlanner(enable_plan_caching=True),
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        )
        pending.staging_completion.result()
        pending.upload_completion.result()
        target = {"w": sharded(numbered(5) * 0), "n": 0, "new": 5}
        planner = dcpd.DefaultLoadPlanner(allow_partial_load=True)
        dcpd.load(target, storage_reader=dcpd.FileSystemReader(tmp_path), planner=planner)
        assert_same(target, state | {"new": 5})

        for options, cause in [
            ({"storage_writer": writer}, "overwrite=False"),
            ({"checkpoint_id": tmp_path, "planner": Mine()}, "planner is a .*Mine"),
            ({"storage_writer": object()}, "storage_writer is a builtins.object"),
            ({}, "give a checkpoint_id or a storage_writer"),
        ]:
            with raises(cause):
                dcpd.save(state, **options)


def test_the_hugging_face_writer_gives_its_files(daemon, tmp_path):
    whole = {"a": numbered(5, 2).float(), "b._orig_mod.c": numbered(3).float()}

    def files(folder):
        return {file.name: list(load_file(file)) for file in folder.glob("*.safetensors")}

    @on_ranks(2)
    def _(rank):
        def save(name, call=dcpd.save, **options):
            writer = dcp.HuggingFaceStorageWriter(str(tmp_path / name), **options)
            call(whole | {"a": sharded(whole["a"])}, storage_writer=writer)
            for load in (dcpd.load, dcp.load):
                state = {key: torch.zeros_like(tensor) for key, tensor in whole.items()}
                load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / name), 2))
                assert_same(state, whole)
            dist.barrier()
            return files(tmp_path / name)

        for call in (dcpd.save, dcpd.async_save):
            assert save("plain", call) == {"model-00001-of-00001.safetensors": list(whole)}
            assert len(os.listdir(tmp_path / "plain")) == 2
            dist.barrier()
        mapping = {"a": 2, "b._orig_mod.c": 1}
        split = {f"model-0000{n}-of-00002.safetensors": [key] for key, n in mapping.items()}
        assert save("mapped", fqn_to_index_mapping=mapping) == split
        assert len(save("shards", save_distributed=True)) == 2
        options = {"save_distributed": True, "enable_consolidation": True}
        assert save("both", fqn_to_index_mapping=mapping, **options) == split
        assert len(files(tmp_path / "both" / "sharded")) == 2
        with raises("'step' would be lost"):
            dcpd.save({"step": 1}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))


def test_dcpd_as_the_storage_of_pytorchs_calls(daemon, tmp_path):
    def state(dim, factor):
        return {
            "model": {
                "w": sharded(numbered(5, 4) * factor, dim),
                "b": numbered(2).float() * factor,
            },
            "groups": [{"lr": factor, "pair": (numbered(1) * factor, "x")}],
            "by_number": {3: factor},
        }

    @on_ranks(3)
    def _(rank):
        dcp.save(state(0, 1), storage_writer=dcpd.StorageWriter(tmp_path / "1"))
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        for factor in (2, 3):
            writer = dcpd.StorageWriter(tmp_path / str(factor))
            dcp.async_save(state(0, factor), storage_writer=writer, planner=planner).result()
        group = dist.new_group([0, 2])
        if rank != 1:
            writer = dcpd.StorageWriter(tmp_path / "some")
            dcp.save({f"r{rank}": numbered(2)}, storage_writer=writer, process_group=group)
            assert list(dcpd.read(tmp_path / "some")) == ["r0", "r2"]
        dcp.save(
            {"r": rank}, storage_writer=dcpd.StorageWriter(tmp_path / f"r{rank}"), no_dist=True
        )
        assert dcpd.read(tmp_path / f"r{rank}") == {"r": rank}
        dcpd.save(state(0, 4), tmp_path / "4")

    @on_ranks(2)
    def _(rank):
        for factor in (1, 2, 3, 4):
            target = state(1, 0)
            dcp.load(target, storage_reader=dcpd.StorageReader(tmp_path / str(factor)))
            # PyTorch's own load leaves a value under an integer key beside the old one.
            assert target.pop("by_number")["3"] == factor
            assert_same(target | {"by_number": {3: factor}}, state(1, factor))
            target = state(1, 0)
            dcpd.load(target, tmp_path / str(factor))
            assert_same(target, state(1, factor))


def test_random_damage_to_a_torch_dcp_checkpoint_harms_no_daemon(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        dcp.save({"w": numbered(3, 2).T, "pair": (numbered(1), {"a": 1.5})}, checkpoint_id=tmp_path)
        draw, refused = random.Random(0), 0
        for file in (tmp_path / ".metadata", tmp_path / "__0_0.distcp"):
            good = file.read_bytes()
            for _ in range(300):
                damaged = bytearray(good)
                for _ in range(3):
                    damaged[draw.randrange(len(good))] = draw.choice((0, 1, 255, draw.choice(good)))
                file.write_bytes(damaged)
                os.utime(tmp_path / ".metadata", ns=(0, draw.getrandbits(50)))
                try:
                    dcpd.load(
                        {"w": numbered(2, 3), "pair": (numbered(1), {})}, tmp_path, strict=False
                    )
                except dcpd.CheckpointError:
                    refused += 1
            file.write_bytes(good)
        assert 300 < refused < 600
        assert_same(dcpd.read(tmp_path, "w"), {"w": numbered(3, 2).T})
