"""Handing a flat list of leaves to libdcp."""

from collections.abc import Container, Sequence
from typing import Any

import torch

from . import _native
from ._errors import CheckpointError
from ._fence import memory_of
from ._paths import Path, dotted
from ._shards import Held, Pieces, ShardFinder
from ._values import dtype_name

# A tensor, or an encoded value.
Leaf = tuple[Path, torch.Tensor | Pieces | bytes]

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Bound:
    """A native state that points at tensors, and keeps them alive."""

    state: _native.State

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        # For a load: tensors that libdcp cannot write to, each with the one that stands in for it.
        self.stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []


class Binder:
    """Keeps a native state for as long as the layout stays the same. Addresses and values are read
    anew each time."""

    def __init__(self, for_load: bool) -> None:
        self._for_load = for_load
        self._layout: list[Any] | None = None
        self._state = _native.State()
        self._finder: ShardFinder | None = None

    def bind(self, leaves: Sequence[Leaf], guarded: Container[int] | None = None) -> Bound:
        """With `guarded`, shards in any other memory are captured now."""
        bound = Bound()
        self._finder = finder = ShardFinder(self._for_load, self._finder)
        layout: list[Any] = []
        addresses: list[int] = []
        values: list[tuple[int, bytes]] = []
        streams: dict[int, int] = {}
        for path, leaf in leaves:
            if isinstance(leaf, bytes):
                values.append((len(layout), leaf))
                layout.append((path, None, None, None))
                continue
            try:
                if type(leaf) in _PLAIN and not leaf.__dict__:
                    held: Held = leaf.shape, ((leaf, None),)  # type: ignore[assignment]
                else:
                    held = finder.find(path, leaf)
                shards = []
                for local, offset in held[1]:
                    on_host = local.is_cpu
                    if not (on_host or local.is_cuda) or local.is_conj() or local.is_neg():
                        local, on_host = self._stand_in(path, local, bound), True
                    elif guarded is not None and memory_of(local) not in guarded:
                        local = local.detach().clone()
                    stream = None
                    if not on_host:
                        local, stream = self._in_rows(local, bound), _stream_of(local, streams)
                    shards.append((offset, local.shape, local.stride(), stream))
                    addresses.append(local.data_ptr())
                    bound.tensors.append(local)
            except RuntimeError as error:
                if not isinstance(leaf, torch.Tensor):
                    raise
                kind = "nested" if leaf.is_nested else str(leaf.layout).removeprefix("torch.")
                raise CheckpointError(
                    f"'{dotted(path)}' is a {kind} tensor without plain memory ({error}); save its "
                    "parts as dense tensors"
                ) from error
            if len(shards) > 1 and len({local.dtype for local, _ in held[1]}) > 1:
                raise CheckpointError(f"the shards of '{dotted(path)}' differ in their dtype")
            layout.append((path, (local if shards else leaf).dtype, held[0], shards))

        if layout != self._layout:
            self._state, self._layout = _build(layout), layout
        bound.state = self._state
        bound.state.set_data(addresses)
        for number, encoded in values:
            bound.state.set_value(number, encoded)
        return bound

    def _in_rows(self, tensor: torch.Tensor, bound: Bound) -> torch.Tensor:
        """A GPU's copy engines move rows, and would take a transposed tensor element by element."""
        steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        if not steps or steps[-1] == 1 or (self._for_load and 0 in steps):
            return tensor
        try:
            copy = tensor.detach().contiguous()
        except torch.OutOfMemoryError:
            return tensor
        if self._for_load:
            bound.stand_ins.append((tensor, copy))
        return copy

    def _stand_in(self, path: Path, tensor: torch.Tensor, bound: Bound) -> torch.Tensor:
        if tensor.is_meta:
            raise CheckpointError(
                f"'{dotted(path)}' is on the meta device and has no data; give it memory first, as "
                "with to_empty()"
            )
        copy = tensor.detach().cpu().resolve_conj().resolve_neg()
        if self._for_load:
            bound.stand_ins.append((tensor, copy))
        return copy


def _stream_of(tensor: torch.Tensor, streams: dict[int, int]) -> int:
    device = tensor.get_device()
    if device not in streams:
        streams[device] = torch.cuda.current_stream(device).cuda_stream
    return streams[device]


def _build(layout: list[Any]) -> _native.State:
    state = _native.State()
    numbers: dict[torch.dtype, int] = {}
    for path, dtype, shape, shards in layout:
        if dtype is None:
            state.add_value(path)
            continue
        if dtype not in numbers:
            numbers[dtype] = _native.dtype_number(dtype_name(dtype))
        if not numbers[dtype]:
            raise CheckpointError(
                f"'{dotted(path)}' has the dtype {dtype}, which dcpd cannot store; for a quantized "
                "tensor, save its int_repr() and scales"
            )
        leaf = state.add_tensor(path, numbers[dtype], shape)
        for shard in shards:
            if len(shard[1]) != len(shape) or len(shard[0] or shape) != len(shape):
                raise CheckpointError(
                    f"a shard of '{dotted(path)}' lacks the dimensions of its shape {list(shape)}"
                )
            state.add_shard(leaf, *shard)
    return state
