"""Finds the shards of a tensor that this rank holds."""

import copy
import dataclasses
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ._errors import CheckpointError
from ._paths import Path, dotted
from ._placements import Numbers, Placed, place

# Local tensors, each with its offset in the global tensor. None means an offset of zeros.
Shards = Sequence[tuple[torch.Tensor, Numbers | None]]
# A tensor's global shape, and this rank's shards of it.
LocalShards = tuple[Sequence[int], Shards]


class ShardedLeaf(NamedTuple):
    """A tensor that is given as a list of shards, where no tensor object holds them."""

    dtype: torch.dtype
    shape: Sequence[int]
    shards: Shards


def loaded_class(module: str, name: str) -> Any:
    """Returns a class whose module is slow to import, or None if the program has not imported it.
    In that case no object of the class exists."""
    return getattr(sys.modules.get(module), name, None)


def _is_sharded_tensor(tensor: Any) -> bool:
    kind = loaded_class("torch.distributed._shard.sharded_tensor.api", "ShardedTensor")
    return bool(kind) and isinstance(tensor, kind)


def is_dtensor(tensor: Any) -> bool:
    kind = loaded_class("torch.distributed.tensor", "DTensor")
    return bool(kind) and isinstance(tensor, kind)


def is_sharded(tensor: Any) -> bool:
    """Whether the object is a tensor of which this rank may hold only a part."""
    if not isinstance(tensor, torch.Tensor):
        return False
    if is_dtensor(tensor):
        return not all(placement.is_replicate() for placement in tensor._spec.placements)  # type: ignore[attr-defined]
    return _is_sharded_tensor(tensor)


def narrow_to(tensor: torch.Tensor, offset: Sequence[int], extent: Sequence[int]) -> torch.Tensor:
    tensor = tensor.detach()
    for dim, (start, length) in enumerate(zip(offset, extent, strict=True)):
        tensor = tensor.narrow(dim, start, length)
    return tensor


class _CachedPlacement(NamedTuple):
    """This rank's boxes under a DTensor's spec, with the spec's attributes at the time when they
    were computed."""

    meta: Any
    placements: Any
    mesh: weakref.ref[Any]
    order: Any
    placed: Placed | None


class ShardFinder:
    """Finds shards for one save or load. It caches boxes, since many tensors are sharded alike, and
    most are sharded as they were in the `last` call."""

    def __init__(self, for_load: bool, last: "ShardFinder | None") -> None:
        self._for_load = for_load
        self._dtensor = loaded_class("torch.distributed.tensor", "DTensor")
        self._placed: dict[Any, Placed | None] = {}
        # The keys are the ids of specs.
        self._specs: dict[int, _CachedPlacement] = {}
        self._last_specs = last._specs if last else {}

    def find(self, path: Path, tensor: Any) -> LocalShards:
        if type(tensor) is self._dtensor and type(tensor._local_tensor) is torch.Tensor:
            return self._find_distributed(path, tensor, tensor._local_tensor)
        if isinstance(tensor, ShardedLeaf):
            return tensor.shape, tensor.shards
        if self._dtensor and isinstance(tensor, self._dtensor):
            if not hasattr(tensor._local_tensor, "__create_write_items__"):
                return self._find_distributed(path, tensor, _plain(path, tensor._local_tensor))
            return self._find_by_hooks(path, tensor)
        if hasattr(tensor, "__create_write_items__"):
            return self._find_by_hooks(path, tensor)
        if _is_sharded_tensor(tensor):
            return tensor.size(), [
                (local, _moved(offset, shard.metadata.shard_offsets))
                for shard in tensor.local_shards()
                for local, offset in self.find(path, shard.tensor)[1]
            ]
        plain: Any = _plain(path, tensor)
        if not (hasattr(plain, "global_shape") and hasattr(plain, "local_sizes")):
            return plain.shape, ((plain, None),)
        # These attributes are PyTorch's CheckpointableTensor protocol.
        boxes = zip(plain.global_offsets, plain.local_offsets, plain.local_sizes, strict=True)
        return tuple(plain.global_shape), [
            (narrow_to(plain, start, extent), tuple(offset)) for offset, start, extent in boxes
        ]

    def _find_distributed(self, path: Path, tensor: Any, local: torch.Tensor) -> LocalShards:
        # This reads private attributes, since to_local() alone would cost more than the rest of a
        # save.
        spec = tensor._spec
        meta, placements, mesh = spec.tensor_meta, spec.placements, spec.mesh
        shape, order = meta.shape, getattr(spec, "shard_order", None)
        known = self._last_specs.get(id(spec))
        if (
            not known
            or known.meta is not meta
            or known.placements is not placements
            or known.mesh() is not mesh
            or known.order is not order
        ):
            key = (id(mesh), placements, shape, order)
            if key not in self._placed:
                self._placed[key] = place(path, spec)
            known = _CachedPlacement(meta, placements, weakref.ref(mesh), order, self._placed[key])
        self._specs[id(spec)] = known
        placed = known.placed
        if placed is None:
            return shape, ()
        local_shape, boxes = placed
        if local.shape != local_shape:
            if 0 in local_shape and not local.numel():
                return shape, ()
            raise CheckpointError(
                f"'{dotted(path)}' has a local shard of shape {list(local.shape)}, but its shape "
                f"{list(shape)} and placements {spec.placements} call for {list(local_shape)}"
            )
        if len(boxes) == 1:
            return shape, ((local, boxes[0].offset),)
        if not boxes:
            return shape, ((local, None),)
        return shape, [
            (narrow_to(local, box.local_offset, box.extent), box.offset) for box in boxes
        ]

    def _find_by_hooks(self, path: Path, tensor: Any) -> LocalShards:
        from torch.distributed.checkpoint.metadata import MetadataIndex

        name = dotted(path)
        if self._for_load:
            shape = tensor.size()
            boxes = [
                (MetadataIndex(name, chunk.offsets), chunk)
                for chunk in tensor.__create_chunk_list__()
            ]
        else:
            items = tensor.__create_write_items__(name, tensor)
            shape = items[0].tensor_data.size if items else tensor.size()
            boxes = [(item.index, item.tensor_data.chunk) for item in items]
        shards = []
        for index, chunk in boxes:
            if 0 not in chunk.sizes:
                local = _plain(path, tensor.__get_tensor_shard__(index))
                origin = [0] * len(chunk.sizes)
                shards.append((narrow_to(local, origin, chunk.sizes), tuple(chunk.offsets)))
        return tuple(shape), shards


def _moved(offset: Numbers | None, by: Sequence[int]) -> Numbers:
    return tuple(by) if offset is None else tuple(map(sum, zip(offset, by, strict=True)))


def _plain(path: Path, tensor: Any) -> torch.Tensor:
    """Returns the tensor, after checking that its own memory holds its elements."""
    kind = type(tensor)
    if kind is loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return _plain(path, tensor.wait())
    if torch.nn.parameter.is_lazy(tensor):
        raise CheckpointError(f"'{dotted(path)}' is not initialized; run the lazy module once")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise CheckpointError(
            f"'{dotted(path)}' is a {kind.__name__}, a tensor subclass that dcpd cannot look into; "
            "give it __tensor_flatten__, or save its inner tensors"
        )
    plain: torch.Tensor = tensor
    return plain


def with_local(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor that is sharded like `dtensor`, around another local tensor."""
    meta = dtensor._spec.tensor_meta._replace(dtype=local.dtype)
    spec = dataclasses.replace(dtensor._spec, tensor_meta=meta)
    made: torch.Tensor = type(dtensor)(local, spec, requires_grad=False)
    return made


def sharded_like(tensor: Any, dtype: torch.dtype) -> torch.Tensor:
    """Returns an empty tensor with the same shape and sharding, whose local tensors are plain."""
    local = getattr(tensor, "_local_tensor", tensor)
    if hasattr(local, "__tensor_flatten__") and not hasattr(local, "__create_write_items__"):
        plain = torch.empty(local.shape, dtype=dtype, device=local.device)
        return plain if local is tensor else with_local(tensor, plain)
    if not _is_sharded_tensor(tensor):
        return torch.empty_like(tensor, dtype=dtype, requires_grad=False)
    metadata = copy.deepcopy(tensor.metadata())
    metadata.tensor_properties.dtype, metadata.tensor_properties.requires_grad = dtype, False
    shards = [
        type(shard)(sharded_like(shard.tensor, dtype), copy.deepcopy(shard.metadata))
        for shard in tensor.local_shards()
    ]
    like: torch.Tensor = type(tensor)._init_from_local_shards_and_global_metadata(
        shards, metadata, process_group=tensor._process_group
    )
    return like
