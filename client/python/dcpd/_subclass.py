"""Tensor subclasses that wrap other tensors, which are found through __tensor_flatten__."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ._annotations import sharding_of
from ._classes import AllowedClasses, class_name
from ._errors import CheckpointError
from ._paths import Path, dotted
from ._placements import Box, Numbers, place
from ._shards import ShardedLeaf, is_dtensor, narrow_to, with_local
from ._values import decode_with, encode

SUBCLASS = "torch:Tensor"
"""The class name in the annotation of a mapping that holds a subclass's inner tensors."""

# For each inner tensor, maps a dimension of the outer tensor to the inner axis that is cut along
# with it.
Axes = dict[str, dict[int, int]]


def is_wrapper(tensor: Any) -> bool:
    """Whether the object is a subclass that wraps other tensors, or a DTensor around one."""
    kind = type(tensor._local_tensor if is_dtensor(tensor) else tensor)
    return (
        hasattr(kind, "__tensor_flatten__")
        and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        and not hasattr(kind, "__create_write_items__")
        and kind.__name__ not in ("AsyncCollectiveTensor", "NestedTensor")
    )


def plain_tensors_of(tensor: Any) -> Iterator[torch.Tensor]:
    """Yields the plain tensors that hold a leaf's elements on this rank."""
    if isinstance(tensor, ShardedLeaf):
        yield from (shard for shard, _ in tensor.shards)
    elif is_dtensor(tensor):
        yield from plain_tensors_of(tensor._local_tensor)
    elif is_wrapper(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from plain_tensors_of(getattr(tensor, name))
    elif isinstance(tensor, torch.Tensor):
        yield tensor


class Region(NamedTuple):
    """The boxes of a global tensor that one local tensor holds."""

    shape: Numbers
    local_shape: Numbers
    boxes: Sequence[Box]
    dtensor: Any = None

    def cut_dims(self) -> list[int]:
        return [dim for dim, size in enumerate(self.shape) if size != self.local_shape[dim]]


def region_of(tensor: Any, path: Path) -> Region | None:
    """Returns this rank's region of a DTensor, and None for any other tensor."""
    if not is_dtensor(tensor):
        return None
    placed = place(path, tensor._spec)
    local_shape, boxes = placed or ((0,) * tensor.ndim, [])
    return Region(tuple(tensor.shape), local_shape, boxes, tensor)


def _inner_tensors(wrapper: Any) -> dict[str, Any]:
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


_probed: dict[Any, dict[str, int] | None] = {}


def _probe(wrapper: Any, dim: int) -> dict[str, int] | None:
    """Slices the subclass, to learn which axis of each inner tensor shrinks with `dim`. The result
    is cached by class, and so also serves for shards that are too small to slice."""
    inner, size = _inner_tensors(wrapper), wrapper.shape[dim]
    alike = type(wrapper), dim, *((name, *(n == 1 for n in t.shape)) for name, t in inner.items())
    exact = alike, wrapper.shape, *(tensor.shape for tensor in inner.values())
    if alike in _probed or exact in _probed:
        return _probed.get(alike)
    _probed[exact] = None
    # A subclass that stores blocks accepts only a slice that ends on a block's boundary.
    lengths = (size // 2, size & -size, *(1 << n for n in range(size.bit_length())))
    for length in dict.fromkeys(n for n in lengths if 0 < n < size):
        with contextlib.suppress(Exception), torch.no_grad():
            part = _inner_tensors(torch.ops.aten.slice.Tensor(wrapper, dim, 0, length))
            _probed[alike] = {
                name: axis
                for name, tensor in inner.items()
                for axis, (whole, cut) in enumerate(
                    zip(tensor.shape, part[name].shape, strict=True)
                )
                if whole * length == cut * size
            }
            return _probed[alike]
    return None


def axes_of(wrapper: Any, dims: Sequence[int]) -> Axes:
    """Returns how the inner tensors are cut when `dims` are sharded. An inner tensor that the
    result lacks cannot be sharded, and is saved whole."""
    inner = _inner_tensors(wrapper)
    found: Axes = {name: {} for name in inner}
    for dim in dims:
        probed = _probe(wrapper, dim)
        for name, tensor in inner.items():
            same_dims = tensor.ndim == wrapper.ndim
            if probed is None and same_dims and tensor.shape[dim] == wrapper.shape[dim]:
                found[name][dim] = dim
            # A flattened inner tensor can only be cut by rows, since only whole rows are contiguous
            # in it.
            elif probed and name in probed and (same_dims or list(dims) == [0]):
                found[name][dim] = probed[name]
    return {name: axes for name, axes in found.items() if axes}


def _scaled(number: int, by: int, over: int, path: Path) -> int:
    if number * by % over:
        raise CheckpointError(
            f"the shards of '{dotted(path[:-1])}' do not end where the blocks of its inner tensor "
            f"'{path[-1]}' do; shard it into sizes that its blocks divide"
        )
    return number * by // over


def _inner_region(outer: Region, local_shape: Numbers, axes: dict[int, int], path: Path) -> Region:
    def follow(numbers: Numbers, otherwise: Sequence[int]) -> Numbers:
        found = list(otherwise)
        for dim, axis in axes.items():
            found[axis] = _scaled(numbers[dim], local_shape[axis], outer.local_shape[dim], path)
        return tuple(found)

    zeros = [0] * len(local_shape)
    boxes = (
        Box(follow(b.offset, zeros), follow(b.extent, local_shape), follow(b.local_offset, zeros))
        for b in outer.boxes
    )
    return Region(follow(outer.shape, local_shape), local_shape, list(dict.fromkeys(boxes)))


def _replace_in(context: Any, old: Numbers, new: Numbers) -> Any:
    """Returns a subclass's context with the shape `old` replaced by `new`, and without device
    indexes. Both change with the sharding."""
    is_shape = type(context) in (torch.Size, tuple) and all(type(n) is int for n in context)
    if is_shape and tuple(context) == old:
        return type(context)(new)
    if type(context) in (list, tuple):
        return type(context)(_replace_in(item, old, new) for item in context)
    if type(context) is dict:
        return {key: _replace_in(item, old, new) for key, item in context.items()}
    return torch.device(context.type) if isinstance(context, torch.device) else context


def _has_floats(context: Any) -> bool:
    if isinstance(context, Mapping | list | tuple):
        return any(map(_has_floats, context.values() if isinstance(context, Mapping) else context))
    return isinstance(context, float)


class Wrapper:
    """A tensor subclass as a node of a state. If it is a shard, `region` says where it lies in the
    global tensor."""

    def __init__(self, tensor: Any, path: Path, region: Region | None = None) -> None:
        self._path, self.region = path, region or region_of(tensor, path)
        self.local = tensor._local_tensor if is_dtensor(tensor) else tensor
        self.shape = self.region.shape if self.region else tuple(self.local.shape)
        self._inner = _inner_tensors(self.local)
        self._context = self.local.__tensor_flatten__()[1]

    def elements(self) -> Any:
        """Returns the inner tensor if the subclass merely wraps its elements, as for a float8
        all-gather. Otherwise it returns None."""
        tensor, *others = self._inner.values() or [None]
        same = (self.local.shape, self.local.dtype)
        if others or tensor is None or (tensor.shape, tensor.dtype) != same:
            return None
        # A float in the context may be a scale, in which case the inner tensor does not have the
        # true elements.
        return None if _has_floats(self._context) else _placed(tensor, self._path, self.region)

    def _axes(self) -> Axes:
        dims = self.region.cut_dims() if self.region else []
        if self.elements() is not None:
            return {name: {dim: dim for dim in dims} for name in self._inner}
        return axes_of(self.local, dims)

    def parts(self) -> dict[str, Any]:
        """Returns each inner tensor by its name: as a tensor, as a ShardedLeaf, or as another
        Wrapper."""
        region, axes, parts = self.region, self._axes(), {}
        for name, tensor in self._inner.items():
            path = (*self._path, name)
            if region and not region.boxes and math.prod(region.shape):
                if tensor.shape == self.local.shape:
                    parts[name] = _placed(tensor, path, region)
            elif region and name in axes:
                inner = _inner_region(region, tuple(tensor.shape), axes[name], path)
                parts[name] = _placed(tensor, path, inner)
            else:
                parts[name] = _placed(tensor, path, None)
        return parts

    def detail(self) -> dict[str, Any]:
        """Returns what is needed to build the subclass again. The result is the same on all
        ranks."""
        context, dtensor = None, self.region.dtensor if self.region else None
        with contextlib.suppress(CheckpointError):
            whole = _replace_in(self._context, tuple(self.local.shape), self.shape)
            context = encode(whole, self._path, False)
        return {
            "class": class_name(type(self.local)),
            "shape": self.shape,
            "context": context,
            "cut": self.region.cut_dims() if self.region else [],
            "axes": self._axes(),
            "inner": list(self._inner),
            "sharding": None if dtensor is None else tuple(sharding_of(dtensor)),
        }

    def check_fits(self, saved: Mapping[str, Any]) -> None:
        """Raises unless the class, shape and context equal the saved ones. Only then does filling
        the inner tensors restore the subclass."""
        own = self.detail()
        for aspect in ("class", "shape", "context"):
            theirs, ours = saved[aspect], own[aspect]
            if aspect == "class":
                theirs, ours = theirs.rpartition(":")[2], ours.rpartition(":")[2]
            if theirs != ours:
                if aspect == "context":
                    plain = AllowedClasses(False, or_plain=True)
                    theirs, ours = (c and decode_with(c, self._path, plain) for c in (theirs, ours))
                raise CheckpointError(
                    f"'{dotted(self._path)}' was saved as a tensor subclass with the {aspect} "
                    f"{theirs}, and the state's has {ours}; make it as it was made then"
                )


def _placed(tensor: Any, path: Path, region: Region | None) -> Any:
    if is_wrapper(tensor):
        return Wrapper(tensor, path, region)
    if region is None:
        return tensor
    if region.dtensor is not None:
        return with_local(region.dtensor, tensor)
    shards = [(narrow_to(tensor, b.local_offset, b.extent), b.offset) for b in region.boxes]
    return ShardedLeaf(tensor.dtype, region.shape, shards)


def unwrap(node: Any) -> Any:
    """Replaces a Wrapper that merely wraps its elements by its inner tensor. Any other node is
    returned unchanged."""
    while isinstance(node, Wrapper) and (elements := node.elements()) is not None:
        node = elements
    return node


def build_wrapper(
    detail: Mapping[str, Any],
    saved: Mapping[str, torch.Tensor],
    like: Any,
    classes: AllowedClasses,
    path: Path,
) -> torch.Tensor | None:
    """Builds an empty subclass like the saved one, with the sharding and device of `like` if that
    is given. `saved` has the whole inner tensors, on the meta device. Returns None if the class or
    its context is not available."""
    kind: Any = classes.find(detail["class"])
    if kind is None or detail["context"] is None:
        return None
    shape = tuple(detail["shape"])
    context = decode_with(detail["context"], path, classes)

    def unflatten(inner: Mapping[str, torch.Tensor], size: Numbers) -> Any:
        strides = torch.empty(size, device="meta").stride()
        own = _replace_in(context, shape, size)
        return kind.__tensor_unflatten__(dict(inner), own, torch.Size(size), strides)

    region = region_of(like, path)
    local_shape, dims = (region.local_shape, region.cut_dims()) if region else (shape, [])
    if dims and dims != detail["cut"]:
        axes = axes_of(unflatten(saved, shape), dims)
    else:
        axes = detail["axes"]
    device = "cpu" if like is None else getattr(like, "_local_tensor", like).device
    inner = {}
    for name, tensor in saved.items():
        size = list(tensor.shape)
        for dim, axis in axes.get(name, {}).items():
            size[axis] = _scaled(size[axis], local_shape[dim], shape[dim], (*path, name))
        inner[name] = torch.empty(size, dtype=tensor.dtype, device=device)
    local: torch.Tensor = unflatten(inner, local_shape)
    return with_local(like, local) if region else local
