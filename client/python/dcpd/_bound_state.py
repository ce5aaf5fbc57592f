"""Builds libdcp's state from a flat list of leaves, and points it at the tensors' memory."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import _native
from ._errors import CheckpointError
from ._extension import WalkCache
from ._lazy import Cloner, Versions
from ._paths import Path, dotted
from ._scan import LayoutSignature, TensorScan
from ._shards import LocalShards, ShardedLeaf, ShardFinder
from ._values import dtype_name

# A path, with a tensor or with an encoded value.
Leaf = tuple[Path, torch.Tensor | ShardedLeaf | bytes]

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class BoundState:
    """A state of libdcp's that points at tensors. This object keeps those tensors alive, and
    through the cloner the storages of a lazy save."""

    state: _native.State

    def __init__(
        self, scanned: list[Any], signature: LayoutSignature, cloner: Cloner | None
    ) -> None:
        self._scanned, self.signature, self._cloner = scanned, signature, cloner
        self.extra_tensors: list[torch.Tensor] = []
        # The positions of the leaves that are not simply one shard in the leaf's own memory.
        self.irregular: list[int] = []
        # In a load: each tensor that libdcp cannot write to, with the temporary that is loaded
        # instead.
        self.temporaries: list[tuple[torch.Tensor, torch.Tensor]] = []

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor in self._scanned if tensor is not None] + self.extra_tensors

    def versions(self, leaves: list[Leaf]) -> Versions:
        """Records the version counters of the leaves that libdcp copies from their own memory."""
        others = set(self.irregular)
        return Versions([leaf for number, leaf in enumerate(leaves) if number not in others])


class _PreviousCall(NamedTuple):
    """What a StateBinder remembers of its previous call."""

    signature: LayoutSignature
    streams: dict[int, int]
    layout: list[Any]
    irregular: list[int]
    state: _native.State


class StateBinder:
    """Binds the leaves of one save or load after another. It reuses libdcp's state for as long as
    the layout stays the same, which spares planning. Addresses and values are read anew at each
    call."""

    def __init__(self, for_load: bool) -> None:
        self._for_load = for_load
        self._last: _PreviousCall | None = None
        self._finder: ShardFinder | None = None
        self.walk_cache = WalkCache()

    def scan(self, leaves: list[Leaf]) -> TensorScan:
        return TensorScan(leaves, self._last.signature if self._last else None)

    def bind(
        self, leaves: list[Leaf], cloner: Cloner | None = None, scan: TensorScan | None = None
    ) -> BoundState:
        """Raises NotDeferrable if `cloner` cannot clone all that it must. A caller that has just
        scanned these very leaves passes the `scan`."""
        scan = scan or self.scan(leaves)
        signature, last = scan.signature, self._last
        bound = BoundState(scan.tensors, signature, cloner)
        self._finder = finder = ShardFinder(self._for_load, self._finder)
        streams = {device: _current_stream(device) for device in (last.streams if last else ())}
        to_describe: Sequence[int] = range(len(leaves))
        to_clone = cloner.find_to_clone(scan.tensors) if cloner else ()
        if last and last.signature is signature and last.streams == streams:
            to_describe = sorted({*last.irregular, *to_clone})
        else:
            streams = {}

        entries, irregular, values = [], bound.irregular, []
        addresses, copied = array("Q"), 0
        for number in to_describe:
            path, leaf = leaves[number]
            shards: list[torch.Tensor] = []
            if isinstance(leaf, bytes):
                values.append((number, leaf))
                entries.append((path, None, None, None))
            else:
                entry, shards = self._describe(path, leaf, finder, bound, cloner, streams)
                entries.append(entry)
            if not scan.has_found(number, shards):
                irregular.append(number)
                bound.extra_tensors += shards
                addresses += scan.addresses[copied:number]
                addresses.extend(shard.data_ptr() for shard in shards)
                copied = number + 1
        addresses += scan.addresses[copied:]

        layout, bound.state = _update_layout(last, len(leaves), to_describe, entries)
        self._last = _PreviousCall(signature, streams, layout, irregular, bound.state)
        bound.state.set_packed_addresses(addresses.tobytes())
        for number, encoded in values:
            bound.state.set_value(number, encoded)
        return bound

    def _describe(
        self,
        path: Path,
        leaf: torch.Tensor | ShardedLeaf,
        finder: ShardFinder,
        bound: BoundState,
        cloner: Cloner | None,
        streams: dict[int, int],
    ) -> tuple[Any, list[torch.Tensor]]:
        """Returns a tensor's entry in the layout, and the local tensor of each of its shards."""
        try:
            if type(leaf) in _PLAIN and not leaf.__dict__:
                held: LocalShards = leaf.shape, ((leaf, None),)  # type: ignore[assignment]
            else:
                held = finder.find(path, leaf)
            shards, tensors = [], []
            for local, offset in held[1]:
                on_host = local.is_cpu
                if not (on_host or local.is_cuda) or local.is_conj() or local.is_neg():
                    local, on_host = self._host_copy(path, local, bound), True
                elif cloner:
                    local = cloner.capture(local)
                stream = None
                if not on_host:
                    local, stream = (
                        self._with_contiguous_rows(local, bound),
                        _stream_of(local, streams),
                    )
                shards.append((offset, local.shape, local.stride(), stream))
                # data_ptr() raises for a tensor without plain memory.
                local.data_ptr()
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

    def _with_contiguous_rows(self, tensor: torch.Tensor, bound: BoundState) -> torch.Tensor:
        """Returns a GPU tensor with contiguous rows, by copying it if necessary. A GPU's copy
        engines move rows, and would move a transposed tensor element by element."""
        steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        if not steps or steps[-1] == 1 or (self._for_load and 0 in steps):
            return tensor
        try:
            copy = tensor.detach().contiguous()
        except torch.OutOfMemoryError:
            return tensor
        if self._for_load:
            bound.temporaries.append((tensor, copy))
        return copy

    def _host_copy(self, path: Path, tensor: torch.Tensor, bound: BoundState) -> torch.Tensor:
        """Returns a plain copy on the host of a tensor that libdcp cannot access directly."""
        if tensor.is_meta:
            raise CheckpointError(
                f"'{dotted(path)}' is on the meta device and has no data; give it memory first, as "
                "with to_empty()"
            )
        copy = tensor.detach().cpu().resolve_conj().resolve_neg()
        if self._for_load:
            bound.temporaries.append((tensor, copy))
        return copy


def _is_out_of_memory(error: RuntimeError) -> bool:
    """The host's allocator raises a plain RuntimeError, so only its message identifies it."""
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _update_layout(
    last: _PreviousCall | None, count: int, numbers: Sequence[int], entries: list[Any]
) -> tuple[list[Any], _native.State]:
    """Returns the previous layout with `entries` at the positions `numbers`, and libdcp's state for
    that layout. The previous state is reused if no entry has changed."""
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
