"""Computes which boxes of a DTensor its placements give to this rank."""

import itertools
from typing import Any, NamedTuple

from ._errors import CheckpointError
from ._paths import Path, dotted

Numbers = tuple[int, ...]
# Ranges of one dimension, as (start, length), in the order in which the local tensor has them.
Runs = list[tuple[int, int]]


class Box(NamedTuple):
    offset: Numbers
    extent: Numbers
    local_offset: Numbers


class Placed(NamedTuple):
    local_shape: Numbers
    boxes: list[Box]


def _chunk(runs: Runs, count: int, number: int) -> Runs:
    """Returns chunk `number` of `count`, cut as torch.chunk() would cut the joined ranges."""
    size = -(-sum(length for _, length in runs) // count)
    skip, left, taken = size * number, size, []
    for start, length in runs:
        if (part := min(length - skip, left)) > 0:
            taken.append((start + skip, part))
            left -= part
        skip = max(skip - length, 0)
    return taken


def _joined(runs: Runs) -> Runs:
    joined: Runs = []
    for start, length in runs:
        if joined and sum(joined[-1]) == start:
            joined[-1] = (joined[-1][0], joined[-1][1] + length)
        else:
            joined.append((start, length))
    return joined


def _as_order(splits: list[tuple[int, int]], mesh: Any) -> list[tuple[int, int]] | None:
    """Reads split factors as an order of the mesh dimensions; returns None if they are none. FSDP2
    over tensor parallelism uses a split factor to say that later mesh dimensions cut first. With
    uneven shards, that differs from interleaving."""
    order: list[int] = []
    for mesh_dim, factor in reversed(splits):
        sizes = itertools.accumulate(map(mesh.size, order), lambda a, b: a * b, initial=1)
        place = next((place for place, size in enumerate(sizes) if size == factor), None)
        if place is None:
            return None
        order.insert(place, mesh_dim)
    return [(mesh_dim, 1) for mesh_dim in order]


def _splits(path: Path, spec: Any) -> dict[int, list[tuple[int, int]]]:
    """Returns, for each sharded dimension, the mesh dimensions that cut it in turn, with their
    split factors."""
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    splits: dict[int, list[tuple[int, int]]] = {}
    for mesh_dim, placement in enumerate(spec.placements):
        if type(placement) in (Shard, _StridedShard):
            dim = placement.dim % len(spec.tensor_meta.shape)
            splits.setdefault(dim, []).append((mesh_dim, getattr(placement, "split_factor", 1)))
        elif type(placement) is not Replicate:
            raise CheckpointError(
                f"'{dotted(path)}' has a {type(placement).__name__} placement ({placement!r}), and "
                "dcpd takes Shard and Replicate; redistribute() it first"
            )
    for entry in getattr(spec, "shard_order", None) or ():
        splits.get(entry.tensor_dim, []).sort(key=lambda split: entry.mesh_dims.index(split[0]))
    if getattr(spec, "use_strided_shard_as_shard_order", True):
        for dim, found in splits.items():
            if any(factor != 1 for _, factor in found):
                splits[dim] = _as_order(found, spec.mesh) or found
    return splits


def place(path: Path, spec: Any) -> Placed | None:
    """Returns this rank's local shape and boxes, or None on a rank outside the mesh."""
    splits = _splits(path, spec)
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return None
    dims = []
    for dim, size in enumerate(spec.tensor_meta.shape):
        runs = [(0, size)]
        for mesh_dim, factor in splits.get(dim, ()):
            parts = (_chunk(runs, factor, part) for part in range(factor))
            count, own = spec.mesh.size(mesh_dim), coordinate[mesh_dim]
            runs = _joined([run for part in parts for run in _chunk(part, count, own)])
        local = itertools.accumulate((length for _, length in runs), initial=0)
        dims.append([(*run, start) for run, start in zip(runs, local, strict=False)])
    boxes = [
        Box(*(tuple(run[field] for run in runs) for field in range(3)))
        for runs in itertools.product(*dims)
    ]
    return Placed(tuple(sum(run[1] for run in runs) for runs in dims), boxes)
