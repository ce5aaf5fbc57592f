"""Shards over several ranks, and loading them under another sharding."""

import itertools
import random

import dcpd
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import assert_same, inspect, numbered, on_ranks, raises, sharded
from safetensors import safe_open
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

pytestmark = pytest.mark.usefixtures("daemon")

SHAPES = [(7, 5), (1, 9), (2, 2), (0, 3), (300, 700)]
PLACEMENTS = [Replicate(), Shard(0), Shard(1)]


def spread(mesh, choose, scale=1):
    return {
        f"{shape}-{n}": distribute_tensor(
            numbered(*shape, start=n) * scale, mesh, choose(n), src_data_rank=None
        )
        for shape in SHAPES
        for n in range(9)
    }


@pytest.mark.parametrize("loaders", [(1,), (3,), (2, 2)])
def test_any_placement_loads_as_any_other(tmp_path, loaders):
    @on_ranks(4)
    def _(rank):
        pairs = list(itertools.product(PLACEMENTS, repeat=2))
        dcpd.save(spread(init_device_mesh("cpu", (2, 2)), pairs.__getitem__), tmp_path)

    @on_ranks(torch.Size(loaders).numel())
    def _(rank):
        if not dist.is_initialized():
            for name, whole in dcpd.read(tmp_path).items():
                assert_same(whole, numbered(*whole.shape, start=int(name[-1])))
            return
        mesh = init_device_mesh("cpu", loaders)
        for seed in range(4):

            def choose(n, seed=seed):
                return random.Random(100 * seed + n).choices(PLACEMENTS, k=len(loaders))

            state = spread(mesh, choose, scale=0)
            dcpd.load(state, tmp_path)
            assert_same(state, spread(mesh, choose))


def test_replicas_are_written_once_and_shared_out(tmp_path):
    @on_ranks(3)
    def _(rank):
        dcpd.save({f"w{n}": numbered(200, 200) for n in range(9)} | {"rank": rank}, tmp_path)
        assert dcpd.read(tmp_path, "rank") == {"rank": 0}

    writers = [
        shard["rank"] for tensor in inspect(tmp_path)["tensors"] for shard in tensor["shards"]
    ]
    assert sorted(writers) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_ranks_may_hold_different_keys(tmp_path):
    @on_ranks(3)
    def _(rank):
        own = {f"stage{rank}": numbered(3, start=rank), "loader": {f"rank{rank}": rank}}
        dcpd.save(own if rank else {"loader": {}}, tmp_path)
        expected = {"stage1": numbered(3, start=1), "stage2": numbered(3, start=2)}
        found = dcpd.read(tmp_path)
        assert found.pop("loader") == {"rank1": 1, "rank2": 2}
        assert_same(found, expected)


def test_subgroups_and_meshes_of_some_ranks(tmp_path):
    @on_ranks(3)
    def _(rank):
        mesh = DeviceMesh("cpu", [0, 2])
        tensor = distribute_tensor(numbered(5, 2), mesh, [Shard(0)], src_data_rank=None)
        dcpd.save({"w": tensor}, tmp_path / "all")
        if rank != 1:
            dcpd.save({"w": tensor}, tmp_path / "some", process_group=mesh.get_group())
            assert_same(dcpd.read(tmp_path / "some"), {"w": numbered(5, 2)})
        dcpd.save({"rank": rank}, tmp_path / str(rank), no_dist=True)
        assert dcpd.read(tmp_path / str(rank)) == {"rank": rank}
        assert_same(dcpd.read(tmp_path / "all"), {"w": numbered(5, 2)})


def test_ranks_that_disagree_all_get_the_cause(tmp_path):
    @on_ranks(2)
    def _(rank):
        mesh = init_device_mesh("cpu", (2,))
        with raises(r"'w' is a tensor of int32 with shape \[3\] on rank 0 but .* \[4\] on rank 1"):
            dcpd.save({"w": numbered(3 + rank)}, tmp_path)
        with raises("'w' has a Partial placement"):
            dcpd.save({"w": DTensor.from_local(numbered(2), mesh, [Partial()])}, tmp_path)
        with raises(r"'w' leave a gap .* no rank holds element \[2\]"):
            dcpd.save(
                {"w": sharded(numbered(4))} if rank == 0 else {"v": sharded(numbered(0))}, tmp_path
            )
        with raises("'bad' holds a builtins.object"):
            dcpd.save({"bad": object()} if rank else {}, tmp_path)
        with raises("every rank must make the same calls"):
            dcpd.save({}, tmp_path / str(rank))
        assert not (tmp_path / "manifest.dcpd").exists()
        dist.barrier()
        dcpd.save({"w": sharded(numbered(4))}, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": numbered(4)})


@pytest.mark.parametrize("overwritten", [False, True])
def test_the_readers_of_torch_dcp_and_safetensors_open_a_checkpoint(tmp_path, overwritten):
    def tensors(scale):
        return {
            "model": {
                "rows": sharded(numbered(7, 300) * scale),
                "columns": sharded(numbered(5, 9).bfloat16() * scale, dim=1),
                'a "quoted\\ näme': numbered(3).double() * scale,
            },
            "step": torch.tensor(7.0) * scale,
            "odd": numbered(3).to(torch.uint8) * scale,
        }

    @on_ranks(3)
    def _(rank):
        private = {"lr": 0.1, "wide": torch.ones(2, dtype=torch.complex128)}
        if overwritten:
            dcpd.save(tensors(2) | private, tmp_path)
        dcpd.save(tensors(1) | private, tmp_path)

    @on_ranks(2)
    def _(rank):
        state = tensors(0)
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)))
        assert_same(state, tensors(1))

    files = sorted(tmp_path.glob("*.safetensors"))
    assert len(files) == 3
    assert files[1].match("shard-00002-model-00001-of-00001.*.safetensors")
    with safe_open(files[1], "pt") as file:
        assert_same(file.get_tensor("model.rows"), numbered(7, 300)[3:6])
