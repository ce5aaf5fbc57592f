"""Handing a flat list of leaves to libdcp."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import _native
from ._errors import CheckpointError
from ._lazy import Clones, Versions
from ._paths import Path, dotted
from ._scan import LayoutSignature, TensorScan
from ._shards import Held, Pieces, ShardFinder
from ._values import dtype_name

# A tensor, or an encoded value.
Leaf = tuple[Path, torch.Tensor | Pieces | bytes]

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Bound:
    """A native state that points at tensors, and keeps them alive."""

    state: _native.State

    def __init__(self, scanned: list[Any], signature: LayoutSignature) -> None:
        self._scanned, self.signature = scanned, signature
        self.further: list[torch.Tensor] = []
        self.awkward: list[
            int
        ] = []  # the leaves that are anything but one shard in their own memory
        # For a load: tensors that libdcp cannot write to, each with the one that stands in for it.
        self.stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor in self._scanned if tensor is not None] + self.further

    def versions(self, leaves: list[Leaf]) -> Versions:
        """Of the leaves that are copied from their own memory."""
        others = set(self.awkward)
        return Versions([leaf for number, leaf in enumerate(leaves) if number not in others])


class _Last(NamedTuple):
    """What a Binder has made of the leaves that it was last given."""

    signature: LayoutSignature
    streams: dict[int, int]
    layout: list[Any]
    awkward: list[int]
    state: _native.State


class Binder:
    """Keeps a native state for as long as the layout stays the same. Addresses and values are read
    anew each time."""

    def __init__(self, for_load: bool) -> None:
        self._for_load = for_load
        self._last: _Last | None = None
        self._finder: ShardFinder | None = None

    def bind(self, leaves: list[Leaf], clones: Clones | None = None) -> Bound:
        """May raise the NotDeferrable of `clones`."""
        scan, last = TensorScan(leaves), self._last
        signature = scan.run_with_signature(last.signature if last else None)
        bound = Bound(scan.tensors, signature)
        self._finder = finder = ShardFinder(self._for_load, self._finder)
        streams = {device: _current_stream(device) for device in (last.streams if last else ())}
        due: Sequence[int] = range(len(leaves))
        to_clone = clones.find_due(scan.tensors) if clones else ()
        if last and last.signature is signature and last.streams == streams:
            due = sorted({*last.awkward, *to_clone})
        else:
            streams = {}

        entries, awkward, values = [], bound.awkward, []
        addresses, copied = array("Q"), 0
        for number in due:
            path, leaf = leaves[number]
            shards: list[torch.Tensor] = []
            if isinstance(leaf, bytes):
                values.append((number, leaf))
                entries.append((path, None, None, None))
            else:
                entry, shards = self._describe(path, leaf, finder, bound, clones, streams)
                entries.append(entry)
            if not scan.has_found(number, shards):
                awkward.append(number)
                bound.further += shards
                addresses += scan.addresses[copied:number]
                addresses.extend(shard.data_ptr() for shard in shards)
                copied = number + 1
        addresses += scan.addresses[copied:]

        layout, bound.state = _revised(last, len(leaves), due, entries)
        self._last = _Last(signature, streams, layout, awkward, bound.state)
        bound.state.set_data(addresses)
        for number, encoded in values:
            bound.state.set_value(number, encoded)
        return bound

    def _describe(
        self,
        path: Path,
        leaf: torch.Tensor | Pieces,
        finder: ShardFinder,
        bound: Bound,
        clones: Clones | None,
        streams: dict[int, int],
    ) -> tuple[Any, list[torch.Tensor]]:
        """A tensor's entry in the layout, and the memory of each shard."""
        try:
            if type(leaf) in _PLAIN and not leaf.__dict__:
                held: Held = leaf.shape, ((leaf, None),)  # type: ignore[assignment]
            else:
                held = finder.find(path, leaf)
            shards, tensors = [], []
            for local, offset in held[1]:
                on_host = local.is_cpu
                if not (on_host or local.is_cuda) or local.is_conj() or local.is_neg():
                    local, on_host = self._stand_in(path, local, bound), True
                elif clones:
                    local = clones.capture(local)
                stream = None
                if not on_host:
                    local, stream = self._in_rows(local, bound), _stream_of(local, streams)
                shards.append((offset, local.shape, local.stride(), stream))
                local.data_ptr()  # This fails without plain memory.
                tensors.append(local)
        except RuntimeError as error:
            if not isinstance(leaf, torch.Tensor) or _is_out_of_memory(error):
                raise
            kind = "nested" if leaf.is_nested else str(leaf.layout).removeprefix("torch.")
            raise CheckpointError(
                f"'{dotted(path)}' is a {kind} tensor without plain memory ({error}); save its "
                "parts as dense tensors"
            ) from error
        if len(shards) > 1 and len({local.dtype for local, _ in held[1]}) > 1:
            raise CheckpointError(f"the shards of '{dotted(path)}' differ in their dtype")
        return (path, (local if shards else leaf).dtype, held[0], shards), tensors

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


def _is_out_of_memory(error: RuntimeError) -> bool:
    """The host's allocator raises no class of its own."""
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _revised(
    last: _Last | None, count: int, numbers: Sequence[int], entries: list[Any]
) -> tuple[list[Any], _native.State]:
    """The layout with these entries in the place of the last ones, and a state for it."""
    if last and len(last.layout) == count and [last.layout[n] for n in numbers] == entries:
        return last.layout, last.state
    if last and len(entries) < count:
        revisions = dict(zip(numbers, entries, strict=True))
        entries = [revisions.get(number, entry) for number, entry in enumerate(last.layout)]
    return entries, _build(entries)


def _current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _stream_of(tensor: torch.Tensor, streams: dict[int, int]) -> int:
    device = tensor.get_device()
    if device not in streams:
        streams[device] = _current_stream(device)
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
