"""Every way in which a tensor can be spread over ranks."""

import itertools
import random

import dcpd
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import assert_same, inspect, numbered, on_ranks, raises, sharded
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.distributed.tensor.placement_types import _StridedShard

WHOLES = [numbered(8, 4), numbered(7, 5), numbered(2, 3), numbered(1, 1)]


def spread(whole, mesh, placements):
    return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)


def every_layout(*shapes):
    choices = (Replicate(), Shard(0), Shard(1))
    meshes = [init_device_mesh("cpu", shape) for shape in shapes]
    return [(m, ps) for m in meshes for ps in itertools.product(choices, repeat=m.ndim)]


def load_as_each(folder, saved_count, layouts):
    for mesh, placements in layouts:
        target = [[spread(w * 0, mesh, placements) for w in WHOLES] for _ in range(saved_count)]
        dcpd.load({"all": target}, folder)
        assert_same(target, [[spread(w, mesh, placements) for w in WHOLES]] * saved_count)


@pytest.mark.parametrize("shapes", [[(4,), (2, 2)], [(8,), (2, 2, 2)]], ids=["2d", "3d"])
def test_every_placement_loads_as_every_other(daemon, tmp_path, shapes):
    @on_ranks(shapes[0][0])
    def _(rank):
        layouts = every_layout(*shapes)
        dcpd.save({"all": [[spread(w, *layout) for w in WHOLES] for layout in layouts]}, tmp_path)
        load_as_each(tmp_path, len(layouts), layouts)


def test_empty_shards_at_the_offsets_of_real_ones(daemon, tmp_path):
    wholes = {"two": numbered(2, 3), "seven": numbered(7, 3), "one": numbered(1, start=5)}

    @on_ranks(4)
    def _(rank):
        state = {name: sharded(whole) for name, whole in wholes.items()}
        state["two"] = spread(wholes["two"], init_device_mesh("cpu", (2, 2)), [Shard(0), Shard(0)])
        dcpd.save(state, tmp_path)

    for count in (1, 3):

        @on_ranks(count)
        def _(rank):
            state = {name: sharded(whole * 0) for name, whole in wholes.items()}
            dcpd.load(state, tmp_path)
            assert_same(state, {name: sharded(whole) for name, whole in wholes.items()})


def test_interleaved_rows_land_at_their_indices(daemon, tmp_path):
    @on_ranks(4)
    def _(rank):
        line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
        layouts = [
            (line, [_StridedShard(0, split_factor=3)]),
            (line, [_StridedShard(1, split_factor=2)]),
            (square, [_StridedShard(0, split_factor=2), Shard(0)]),
            (square, [_StridedShard(0, split_factor=3), _StridedShard(1, split_factor=2)]),
            (line, [Shard(1)]),
        ]
        for whole in (numbered(24, 8), numbered(26, 7)):
            dcpd.save({"all": [spread(whole, *layout) for layout in layouts]}, tmp_path)
            assert_same(dcpd.read(tmp_path), {"all": [whole] * len(layouts)})
            for layout in layouts:
                target = [spread(whole * 0, *layout) for _ in layouts]
                dcpd.load({"all": target}, tmp_path)
                assert_same(target, [spread(whole, *layout)] * len(layouts))


def test_a_mesh_of_the_even_ranks(daemon, tmp_path):
    @on_ranks(4)
    def _(rank):
        even, whole = DeviceMesh("cpu", [0, 2]), numbered(5, 4)
        for saved, loaded in itertools.product([Shard(0), Replicate()], repeat=2):
            dcpd.save({"w": distribute_tensor(whole, even, [saved])}, tmp_path)
            state = {"w": distribute_tensor(whole * 0, even, [loaded])}
            dcpd.load(state, tmp_path)
            assert_same(state, {"w": distribute_tensor(whole, even, [loaded])})
            assert (state["w"].to_local().numel() == 0) == (rank % 2 == 1)
        assert {shard["rank"] for shard in inspect(tmp_path)["tensors"][0]["shards"]} <= {0, 2}


def test_partial_is_refused_by_name(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        partial = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()])
        dcpd.save({"w": torch.ones(2)}, tmp_path)
        for call in (dcpd.save, dcpd.load):
            with raises("'w' has a Partial placement"):
                call({"w": partial}, tmp_path)


class Rows(torch.Tensor):
    """Some rows of a tensor, told through PyTorch's hooks."""

    @staticmethod
    def __new__(cls, whole, rows):
        self = torch.Tensor._make_wrapper_subclass(cls, whole.shape, dtype=whole.dtype)
        self.rows = {row: whole[row : row + 1].clone() for row in rows}
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        raise NotImplementedError(function)

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(torch.Size([r, 0]), t.shape) for r, t in self.rows.items()]

    def __create_write_items__(self, name, tensor):
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index):
        return self.rows[index.offset[0]]


def test_subclasses_with_hooks(daemon, tmp_path):
    whole = numbered(6, 4)

    def wrapped(source, rank):
        parts = [source[row : row + 1].clone() for row in range(3 * rank, 3 * rank + 3)]
        local = LocalShardsWrapper(parts, [(row, 0) for row in range(3 * rank, 3 * rank + 3)])
        mesh = init_device_mesh("cpu", (2,))
        return DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=(4, 1)), parts

    @on_ranks(2)
    def _(rank):
        state = {"rows": Rows(whole, range(rank, 6, 2)), "wrapped": wrapped(whole, rank)[0]}
        dcpd.save(state, tmp_path / "ours")
        dcp.save(
            {"rows": state["rows"], "wrapped": sharded(whole)}, checkpoint_id=tmp_path / "torch_dcp"
        )
        for folder in ("ours", "torch_dcp"):
            assert_same(dcpd.read(tmp_path / folder), {"rows": whole, "wrapped": whole})
            rows, (tensor, parts) = Rows(whole * 0, [rank, 5]), wrapped(whole * 0, rank)
            dcpd.load({"rows": rows, "wrapped": tensor}, tmp_path / folder)
            assert_same(rows.rows, Rows(whole, [rank, 5]).rows)
            assert_same(torch.cat(parts), whole[3 * rank : 3 * rank + 3])


DTYPES = [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.complex128]


def cut(draw, offset, extent, depth):
    dim = draw.randrange(len(extent)) if extent else None
    if dim is None or not depth or draw.random() < 0.15:
        return [(offset, extent)]
    at = draw.randint(0, extent[dim])

    def changed(numbers, number):
        return (*numbers[:dim], number, *numbers[dim + 1 :])

    return cut(draw, offset, changed(extent, at), depth - 1) + cut(
        draw, changed(offset, offset[dim] + at), changed(extent, extent[dim] - at), depth - 1
    )


def tiled(draw, whole, rank):
    """This rank's boxes of a random tiling with replicas, as a CheckpointableTensor."""
    boxes = cut(draw, (0,) * whole.dim(), tuple(whole.shape), 3)
    holders = [draw.sample(range(dist.get_world_size()), draw.choice((1, 1, 2))) for _ in boxes]
    own = [box for box, ranks in zip(boxes, holders, strict=True) if rank in ranks]
    local = whole.clone()
    local.global_shape = tuple(whole.shape)
    local.global_offsets = local.local_offsets = tuple(offset for offset, _ in own)
    local.local_sizes = tuple(extent for _, extent in own)
    return local


@pytest.mark.parametrize("seed", range(2))
def test_random_tilings_and_dtypes(daemon, tmp_path, seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    wholes = {}
    for number in range(60):
        shape = [draw.choice((1, 2, 5, 9, 40)) for _ in range(draw.randint(0, 4))]
        numbers = torch.randint(1, 100, shape, generator=generator)
        wholes[f"t{number}"] = numbers.to(draw.choice(DTYPES))

    @on_ranks(3)
    def _(rank):
        dcpd.save({name: tiled(draw, whole, rank) for name, whole in wholes.items()}, tmp_path)

    @on_ranks(2)
    def _(rank):
        floats = (torch.float16, torch.float64, torch.float8_e5m2)
        cast = {
            n: w.to(draw.choice(floats)) if w.is_floating_point() else w for n, w in wholes.items()
        }
        state = {name: tiled(draw, torch.zeros_like(whole), rank) for name, whole in cast.items()}
        dcpd.load(state, tmp_path)
        for name, local in state.items():
            expected = torch.zeros_like(cast[name])
            for offset, extent in zip(local.local_offsets, local.local_sizes, strict=True):
                box = tuple(slice(at, at + size) for at, size in zip(offset, extent, strict=True))
                expected[box] = cast[name][box]
            assert_same(local, expected)
