"""Which boxes of a tensor this rank holds."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from ._errors import CheckpointError
from ._paths import Path, dotted

Offset = tuple[int, ...]
# A global shape, and local tensors with their offsets; None is the origin.
Held = tuple[Sequence[int], Sequence[tuple[torch.Tensor, Offset | None]]]


def _loaded_class(module: str, name: str) -> Any:
    """A class whose module is slow to import, if that has happened. Otherwise it has no objects."""
    return getattr(sys.modules.get(module), name, None)


class ShardFinder:
    """Serves one save or load, in which many tensors are sharded alike."""

    def __init__(self) -> None:
        self._dtensor = _loaded_class("torch.distributed.tensor", "DTensor")
        self._boxes: dict[Any, tuple[Offset, Offset] | None] = {}

    def find(self, path: Path, tensor: Any) -> Held:
        """For a subclass of Tensor."""
        if self._dtensor and isinstance(tensor, self._dtensor):
            return self._find_distributed(path, tensor)
        plain = _plain(path, tensor)
        return plain.shape, ((plain, None),)

    def _find_distributed(self, path: Path, tensor: Any) -> Held:
        # Attributes rather than methods: to_local() alone would cost more than the rest of a save.
        spec = tensor._spec
        shape = spec.tensor_meta.shape
        key = (id(spec.mesh), spec.placements, shape, getattr(spec, "shard_order", None))
        try:
            box = self._boxes[key]
        except KeyError:
            box = self._boxes[key] = _local_box(path, spec)
        if box is None:
            return shape, ()
        local = tensor._local_tensor
        if type(local) is not torch.Tensor:
            local = _plain(path, local)
        if local.shape != box[1]:
            if 0 in box[1] and not local.numel():
                return shape, ()
            raise CheckpointError(
                f"'{dotted(path)}' has a local shard of shape {list(local.shape)}, but its shape "
                f"{list(shape)} and placements {spec.placements} call for {list(box[1])}"
            )
        return shape, ((local, box[0]),)


def _local_box(path: Path, spec: Any) -> tuple[Offset, Offset] | None:
    """The offset and extent, or None on a rank outside the mesh."""
    from torch.distributed.tensor import Replicate, Shard

    for placement in spec.placements:
        if type(placement) not in (Shard, Replicate):
            raise CheckpointError(
                f"'{dotted(path)}' has the placement {placement!r}, and dcpd takes Shard and "
                "Replicate; redistribute() it first"
            )
    for entry in getattr(spec, "shard_order", None) or ():
        if list(entry.mesh_dims) != sorted(entry.mesh_dims):
            raise CheckpointError(
                f"'{dotted(path)}' is sharded out of its mesh's order; redistribute() it first"
            )
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return None
    extent = list(spec.tensor_meta.shape)
    offset = [0] * len(extent)
    for mesh_dim, placement in enumerate(spec.placements):
        if type(placement) is Shard:
            whole = extent[placement.dim]
            chunk = -(-whole // spec.mesh.size(mesh_dim))
            start = min(chunk * coordinate[mesh_dim], whole)
            offset[placement.dim] += start
            extent[placement.dim] = min(chunk, whole - start)
    return tuple(offset), tuple(extent)


def _plain(path: Path, tensor: Any) -> torch.Tensor:
    """The tensor, if its own memory holds its elements."""
    kind = type(tensor)
    if kind is _loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return _plain(path, tensor.wait())
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        raise CheckpointError(f"'{dotted(path)}' is not initialized; run the lazy module once")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise CheckpointError(
            f"'{dotted(path)}' is a {kind.__name__}, a tensor subclass that dcpd cannot look into; "
            "save its inner tensors"
        )
    plain: torch.Tensor = tensor
    return plain
