"""Traces where a transformers conversion puts the elements of its inputs, so that the daemon can
read them directly into those places."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ._shards import Shards, narrow_to

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten._to_copy.default)


class Axis(NamedTuple):
    """One dimension of a Block."""

    start: int
    extent: int
    source_dim: int | None
    """The dimension of the input; None for a dimension that stacking has added."""
    source_start: int


class Block(NamedTuple):
    """A box of a result that is a copy of a box of the input named `source`."""

    source: str
    axes: tuple[Axis, ...]

    def with_axis(self, dim: int, axis: Axis) -> "Block":
        return Block(self.source, (*self.axes[:dim], axis, *self.axes[dim + 1 :]))

    def narrowed(self, dim: int, start: int, length: int) -> "Block | None":
        axis = self.axes[dim]
        first, end = max(axis.start, start), min(axis.start + axis.extent, start + length)
        if first >= end:
            return None
        source_start = axis.source_start + first - axis.start
        return self.with_axis(dim, Axis(first - start, end - first, axis.source_dim, source_start))

    def within(self, shards: Shards) -> Iterator[tuple[torch.Tensor, tuple[int, ...]]]:
        """Yields the views of a result's shards that this block covers, each with its offset in the
        input."""
        for local, offset in shards:
            part: Block | None = self
            for dim, length in enumerate(local.shape):
                part = part and part.narrowed(dim, offset[dim] if offset else 0, length)
            if part:
                view = narrow_to(local, [a.start for a in part.axes], [a.extent for a in part.axes])
                own = [(a.source_dim, dim) for dim, a in enumerate(part.axes)]
                added = [dim for source_dim, dim in own if source_dim is None]
                order = [dim for _, dim in sorted(p for p in own if p[0] is not None)]
                view = view.permute([*added, *order])[(0,) * len(added)]
                yield view, tuple(part.axes[dim].source_start for dim in order)


def _narrowed(blocks: list[Block], dim: int, start: int, length: int) -> list[Block]:
    return [part for block in blocks if (part := block.narrowed(dim, start, length))]


class Tracer(TorchDispatchMode):
    """Follows meta tensors through joining, splitting and transposing. The result of any other
    operation has no blocks."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._traced: dict[int, tuple[torch.Tensor, list[Block]]] = {}

    def new_input(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        axes = tuple(Axis(0, size, dim, 0) for dim, size in enumerate(shape))
        self._traced[id(tensor)] = tensor, [Block(name, axes)]
        return tensor

    def blocks_of(self, tensor: torch.Tensor) -> list[Block] | None:
        return self._traced[id(tensor)][1] if id(tensor) in self._traced else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func._schema.is_mutable:
            # An in-place operation may have changed any tensor that shares memory with its
            # argument.
            self._traced.clear()
        inputs = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
        if inputs and all(id(tensor) in self._traced for tensor in inputs):
            named = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
            outputs = result if isinstance(result, list | tuple) else [result]
            followed = self._follow(func, inputs, outputs, named | (kwargs or {}))
            for output, blocks in zip(outputs, followed, strict=False):
                self._traced[id(output)] = output, blocks
        return result

    def _follow(
        self, func: Any, inputs: Any, outputs: Any, arguments: dict[str, Any]
    ) -> Iterator[list[Block]]:
        """Yields the blocks of each output. It yields nothing for an operation that cannot be
        traced."""
        blocks = self._traced[id(inputs[0])][1]
        if not outputs or not isinstance(outputs[0], torch.Tensor):
            return
        dims = max(outputs[0].dim(), 1)
        if func in _COPIES and outputs[0].dtype == inputs[0].dtype:
            yield blocks
        elif func in (aten.cat.default, aten.stack.default):
            yield self._joined(inputs, arguments.get("dim", 0) % dims, func is aten.stack.default)
        elif func in (aten.split.Tensor, aten.split_with_sizes.default):
            dim = arguments.get("dim", 0) % dims
            lengths = [output.shape[dim] for output in outputs]
            for start, length in zip(itertools.accumulate([0, *lengths]), lengths, strict=False):
                yield _narrowed(blocks, dim, start, length)
        elif func is aten.transpose.int and inputs[0].dim():
            one, other = arguments["dim0"] % dims, arguments["dim1"] % dims
            yield [b.with_axis(one, b.axes[other]).with_axis(other, b.axes[one]) for b in blocks]

    def _joined(self, inputs: Any, dim: int, stacked: bool) -> list[Block]:
        joined, start = [], 0
        for tensor in inputs:
            for block in self._traced[id(tensor)][1] if tensor.numel() else ():
                axes = list(block.axes)
                if stacked:
                    axes.insert(dim, Axis(0, 1, None, 0))
                axes[dim] = axes[dim]._replace(start=axes[dim].start + start)
                joined.append(Block(block.source, tuple(axes)))
            start += 1 if stacked else tensor.shape[dim]
        return joined
