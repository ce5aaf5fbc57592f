"""libdcp's states, clients and requests as Python objects."""

import ctypes
import logging
import os
import threading
from array import array
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_uint32, c_void_p
from typing import Any, NamedTuple

import torch

from ._errors import CheckpointError
from ._library import (
    CExport,
    CFileIndex,
    CKey,
    CKeyRead,
    CLeaf,
    COffer,
    COptions,
    CRename,
    CReport,
    CRootOptions,
    CShard,
    CValue,
)
from ._library import lib as _lib
from ._messages import tell
from ._paths import NAME, NUMBER, Key, Path, Position, dotted

STAGED, DONE, COPIED = 0, 1, 2
STEP_SAVE, STEP_STOP = 1, 2
TO_MEMORY, REHEARSE, PREPARE = 1, 2, 16
_CONFIRM = 8
_KEEP_SNAPSHOTS = 1
_PENDING, _FOREVER = 1, -1
_ENCODED = 6
_ALLOW_MISSING, _ALLOW_RESIZE, _AS_STORED = 1, 2, 4
KEEP_WRAPPERS, DISCARD_SOURCE = 1, 2
# How soon a wait notices Ctrl-C.
_SLICE_MS = 50

Folder = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def _check(result: int) -> int:
    if result < 0:
        raise CheckpointError(_lib.dcp_last_error().decode(errors="replace"), -result)
    return result


def version() -> str:
    return str(_lib.dcp_version().decode())


def dtype_number(name: str) -> int:
    """0 if dcpd has no such dtype."""
    return int(_lib.dcp_dtype_by_name(name.encode()))


def parse_time(text: str, setting: str) -> float:
    """In seconds."""
    milliseconds = ctypes.c_uint64()
    if _lib.dcp_parse_time(text.encode(errors="replace"), byref(milliseconds)) < 0:
        raise CheckpointError(f"{setting}: {_lib.dcp_last_error().decode()}")
    return milliseconds.value / 1000


def parse_size(text: str, setting: str) -> int:
    size = ctypes.c_uint64()
    if _lib.dcp_parse_size(text.encode(errors="replace"), byref(size)) < 0:
        raise CheckpointError(f"{setting}: {_lib.dcp_last_error().decode()}")
    return size.value


def float_dtype(dtype: torch.dtype | None) -> int:
    """The number of a dtype to cast to, or 0 for None."""
    if dtype is None:
        return 0
    number = dtype_number(str(dtype).removeprefix("torch."))
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or not number:
        raise CheckpointError(f"cannot cast to {dtype!r}; give a floating-point torch.dtype")
    return number


ExportOptions = CExport


def _text(name: str) -> bytes:
    if not isinstance(name, str) or "\0" in name:
        raise CheckpointError(f"{name!r} is no name of a tensor; give a string without NUL")
    return name.encode(errors="surrogatepass")


def export_options(
    out: bytes,
    key: str | None,
    dtype: int,
    max_file_size: int,
    renames: Mapping[str, str],
    indexes: Mapping[str, int],
    copy_from: bytes | None,
    flags: int,
) -> ExportOptions:
    for name, index in indexes.items():
        if not isinstance(index, int) or not 0 < index < 2**32:
            raise CheckpointError(f"'{name}' is mapped to file {index!r}, but files count from 1")
    pairs = [CRename(_text(old), _text(new)) for old, new in renames.items()]
    return CExport(
        ctypes.sizeof(CExport),
        out,
        None if key is None else _text(key),
        dtype,
        max_file_size,
        (CRename * len(pairs))(*pairs),
        len(pairs),
        (CFileIndex * len(indexes))(
            *(CFileIndex(_text(name), index) for name, index in indexes.items())
        ),
        len(indexes),
        copy_from,
        flags,
    )


class Source(NamedTuple):
    """What to load, and how."""

    folder: bytes
    strict: bool = True
    dequantize: bool = True
    block_size: int = 0
    through_dtype: int = 0
    allow_pickle: bool = False


class RootOptions(NamedTuple):
    snapshots: bool
    replicas: int
    replica_rate: int
    keep: int
    keep_every: int
    reader: bool = False


class RootStep(NamedTuple):
    """A save to the root that the client has open."""

    step: int
    flags: int = 0
    pin: str | None = None


class Offer(NamedTuple):
    step: int
    in_memory: bool
    folder: bytes

    def describe(self) -> str:
        return f"{'the snapshot of ' if self.in_memory else ''}{os.fsdecode(self.folder)}"


def encode_folder(folder: Folder) -> bytes:
    try:
        encoded = os.fsencode(folder)
    except TypeError:
        raise CheckpointError(
            f"checkpoint_id must be the path of a folder, not {type(folder).__name__}"
        ) from None
    if b"\0" in encoded:
        raise CheckpointError(f"the path {folder!r} contains a NUL character")
    return os.path.expanduser(encoded)


def is_url(folder: bytes) -> bool:
    return folder[:4].lower() == b"s3:/"


def _encode_pin(pin: str | None) -> bytes | None:
    return None if pin is None else pin.encode(errors="replace").replace(b"\0", b"\\0")


def root_steps(root: bytes, pin: str | None) -> list[int]:
    room = 4096
    while True:
        steps = (ctypes.c_int64 * room)()
        count = _check(_lib.dcp_root_steps(root, _encode_pin(pin), steps, room))
        if count <= room:
            return steps[:count]
        room = 2 * count


def _address(numbers: "array[int]") -> int:
    return numbers.buffer_info()[0]


def _keys(path: Path) -> "ctypes.Array[CKey]":
    keys: list[tuple[int, bytes | None, int]] = []
    for key in path:
        if isinstance(key, str):
            name = key.encode(errors="surrogatepass")
            keys.append((NAME, name, len(name)))
        elif isinstance(key, Position):
            keys.append((key.kind, None, key.number))
        elif -(2**63) <= key < 2**63:
            keys.append((NUMBER, None, key))
        else:
            raise CheckpointError(f"the key of '{dotted(path)}' does not fit in 64 bits")
    return (CKey * len(keys))(*keys)  # type: ignore[misc]


def _key(key: CKeyRead) -> Key:
    if key.kind == NAME:
        return ctypes.string_at(key.name, key.number).decode()
    return int(key.number) if key.kind == NUMBER else Position(key.kind, key.number)


class SavedTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class State:
    def __init__(self) -> None:
        self.handle = c_void_p()
        self._free = _lib.dcp_state_free
        _check(_lib.dcp_state_new(byref(self.handle)))

    def __del__(self) -> None:
        self._free(self.handle)

    def add_tensor(self, path: Path, dtype: int, shape: Sequence[int]) -> int:
        numbers = array("Q", shape)
        return _check(
            _lib.dcp_state_add_tensor(
                self.handle, _keys(path), len(path), dtype, len(numbers), _address(numbers)
            )
        )

    def add_shard(
        self,
        leaf: int,
        offset: Sequence[int] | None,
        extent: Sequence[int],
        strides: Sequence[int],
        stream: int | None,
    ) -> None:
        """`stream` is None for host memory. The address comes later, through set_data()."""
        numbers = array("q", (*extent, *strides, *(offset or ())))
        start, step = _address(numbers), 8 * len(extent)
        shard = CShard(
            None,
            start + 2 * step if offset else None,
            start,
            start + step,
            stream is not None,
            stream,
        )
        _check(_lib.dcp_state_add_shard(self.handle, leaf, byref(shard)))

    def add_value(self, path: Path) -> int:
        return _check(_lib.dcp_state_add_value(self.handle, _keys(path), len(path), None))

    def set_frozen(self, leaf: int) -> None:
        _check(_lib.dcp_state_set_frozen(self.handle, leaf, True))

    def set_data(self, addresses: Sequence[int]) -> None:
        numbers = array("Q", addresses)
        _check(_lib.dcp_state_set_data(self.handle, _address(numbers), len(numbers)))

    def set_value(self, leaf: int, encoded: bytes) -> None:
        value = CValue(_ENCODED, 0, 0, ctypes.cast(c_char_p(encoded), c_void_p), len(encoded))
        _check(_lib.dcp_state_set_value(self.handle, leaf, byref(value)))

    def leaves(self) -> list[tuple[Path, SavedTensor | bytes]]:
        """Each leaf's path, with its description or its encoded value."""
        leaves: list[tuple[Path, SavedTensor | bytes]] = []
        leaf, value = CLeaf(), CValue()
        for number in range(_lib.dcp_state_leaf_count(self.handle)):
            _check(_lib.dcp_state_get_leaf(self.handle, number, byref(leaf)))
            path = tuple(map(_key, leaf.path[: leaf.depth]))
            if leaf.dtype:
                name = _lib.dcp_dtype_name(leaf.dtype).decode()
                leaves.append((path, SavedTensor(name, tuple(leaf.shape[: leaf.dims]))))
            else:
                _check(_lib.dcp_state_get_encoded(self.handle, number, byref(value)))
                leaves.append((path, ctypes.string_at(value.data, value.size)))
        return leaves

    def saved_world_size(self) -> int:
        return int(_lib.dcp_state_saved_world_size(self.handle))

    def missing(self) -> list[int]:
        leaves = POINTER(c_uint32)()
        count = _lib.dcp_state_missing(self.handle, byref(leaves))
        return list(leaves[:count])


# Returns the name of a tensor that has changed since a lazy save's call, if it knows of one.
ChangeFinder = Callable[[], str | None]


class Request:
    def __init__(self, find_change: ChangeFinder | None = None) -> None:
        self._find_change, self._confirming = find_change, threading.Lock()
        self.handle = c_void_p()
        self._free = _lib.dcp_request_free
        self._untold = threading.Lock()

    def close(self) -> None:
        """Cancels what is not yet staged. No other thread may be waiting."""
        handle, self.handle = self.handle, c_void_p()
        self._free(handle)

    __del__ = close

    def _confirm(self) -> None:
        """Whichever thread first finds the copy done does this, and the others wait for it."""
        with self._confirming:
            if find_change := self._find_change:
                changed = find_change()
                _lib.dcp_request_confirm(self.handle, changed and changed.encode(errors="replace"))
                self._find_change = None

    def poll(self, milestone: int, timeout_ms: int = 0) -> bool:
        if self._find_change:
            if _lib.dcp_wait(self.handle, COPIED, timeout_ms) == _PENDING:
                return False
            self._confirm()
        reached = _check(_lib.dcp_wait(self.handle, milestone, timeout_ms)) != _PENDING
        if reached and milestone == DONE and self._untold.acquire(blocking=False):
            for notice in self._texts(_lib.dcp_request_notices):
                tell(notice, logging.WARNING)
        return reached

    def is_over(self) -> bool:
        return int(_lib.dcp_wait(self.handle, DONE, 0)) != _PENDING

    def progress(self) -> tuple[int, int]:
        done, total = ctypes.c_uint64(), ctypes.c_uint64()
        _lib.dcp_request_progress(self.handle, byref(done), byref(total))
        return done.value, total.value

    def _texts(self, function: Callable[..., int]) -> list[str]:
        texts = c_void_p()
        size = function(self.handle, byref(texts))
        return ctypes.string_at(texts, size).decode(errors="replace").split("\0")[:-1]

    def names(self) -> list[str]:
        """What a load has left unused, or what differed by rank at a save."""
        return self._texts(_lib.dcp_request_names)

    def warnings(self) -> list[str]:
        return self._texts(_lib.dcp_request_warnings)

    def report(self) -> dict[str, Any]:
        """The fields of a SaveReport that the daemon knows."""
        report = CReport(ctypes.sizeof(CReport))
        _lib.dcp_request_report(self.handle, byref(report))
        return {field[0]: getattr(report, field[0]) for field in CReport._fields_[1:]}

    def skipped(self) -> bool:
        return bool(_lib.dcp_request_skipped(self.handle))

    def block(self, milestone: int) -> None:
        """For background threads, which should not take the GIL until there is news."""
        self.poll(milestone, _FOREVER)

    def wait(self, milestone: int) -> None:
        while not self.poll(milestone, _SLICE_MS):
            pass

    def wait_or_cancel(self, milestone: int) -> None:
        try:
            self.wait(milestone)
        except BaseException:
            self.close()
            raise


class Client:
    def __init__(
        self,
        job: str,
        attempt: str | None,
        rank: int,
        world_size: int,
        coordinator: str | None = None,
        many_nodes: bool = False,
    ) -> None:
        options = COptions(ctypes.sizeof(COptions), rank, world_size)
        options.job = os.fsencode(job)
        options.attempt = attempt.encode() if attempt else None
        options.coordinator = coordinator.encode() if coordinator else None
        options.many_nodes = many_nodes
        self.handle = c_void_p()
        _check(_lib.dcp_connect(byref(options), byref(self.handle)))
        _lib.dcp_keep_notices(self.handle)

    def close(self) -> None:
        handle, self.handle = self.handle, c_void_p()
        _lib.dcp_disconnect(handle)

    def ticket(self) -> str:
        return str(_lib.dcp_ticket(self.handle).decode())

    def begin_steps(self) -> None:
        _check(_lib.dcp_steps_begin(self.handle))

    def end_steps(self) -> None:
        _lib.dcp_steps_end(self.handle)

    def step(self, step: int) -> int:
        try:
            return _check(_lib.dcp_step(self.handle, step))
        except ctypes.ArgumentError:
            raise CheckpointError(f"a step must be an integer, not {step!r}") from None

    def request_save(self, flags: int) -> int:
        """Returns 0 or a negative errno."""
        return int(_lib.dcp_request_save(self.handle, flags))

    def ask_save(self) -> None:
        _check(_lib.dcp_ask_save(self.handle))

    def save(
        self,
        state: State,
        folder: bytes,
        export: ExportOptions | None = None,
        find_change: ChangeFinder | None = None,
    ) -> Request:
        """With `find_change` the save is lazy, here and in save_step()."""
        request, flags = Request(find_change), _CONFIRM if find_change else 0
        options = byref(export) if export else None
        _check(
            _lib.dcp_save_and_export(
                self.handle, state.handle, folder, flags, options, byref(request.handle)
            )
        )
        return request

    def _complete(self, function: Callable[..., int], *arguments: Any) -> Request:
        request = Request()
        _check(function(self.handle, *arguments, byref(request.handle)))
        request.wait_or_cancel(DONE)
        return request

    def open_root(self, root: bytes, options: RootOptions) -> None:
        given = CRootOptions(ctypes.sizeof(CRootOptions), *options)
        _check(_lib.dcp_root_open(self.handle, root, byref(given)))

    def save_step(
        self, state: State, to: RootStep, find_change: ChangeFinder | None = None
    ) -> Request:
        request, flags = Request(find_change), to.flags | (_CONFIRM if find_change else 0)
        pin = _encode_pin(to.pin)
        _check(
            _lib.dcp_root_save(
                self.handle, state.handle, to.step, flags, pin, byref(request.handle)
            )
        )
        return request

    def close_root(self, clean: bool) -> int:
        """Returns the newest step that is known to be durable, or -1."""
        request = self._complete(_lib.dcp_root_close, 0 if clean else _KEEP_SNAPSHOTS)
        return int(_lib.dcp_request_step(request.handle))

    def begin_resume(self, step: int | None) -> None:
        self._complete(_lib.dcp_resume_begin, -1 if step is None else step)

    def next_offer(self) -> Offer | None:
        offer = COffer()
        if not _check(_lib.dcp_resume_next(self.handle, byref(offer))):
            return None
        return Offer(offer.step, bool(offer.in_memory), offer.folder)

    def count_damaged(self) -> int:
        return int(_lib.dcp_resume_damaged(self.handle))

    def end_resume(self) -> None:
        self._complete(_lib.dcp_resume_end)

    def load(self, state: State, source: Source, described: State | None) -> Request:
        """The caller sees to the world size of rank-local leaves."""
        request = Request()
        flags = _ALLOW_RESIZE
        flags |= (0 if source.strict else _ALLOW_MISSING) | (0 if source.dequantize else _AS_STORED)
        pinned = described.handle if described else None
        _check(_lib.dcp_state_set_scaling(state.handle, source.block_size, source.through_dtype))
        _check(
            _lib.dcp_load(
                self.handle, state.handle, source.folder, flags, pinned, byref(request.handle)
            )
        )
        return request

    def export(self, folder: bytes, options: ExportOptions) -> Request:
        request = Request()
        _check(_lib.dcp_export(self.handle, folder, byref(options), byref(request.handle)))
        return request

    def list_names(self, folder: bytes) -> list[str]:
        return self._complete(_lib.dcp_list, folder).names()

    def refuse(self, reason: str) -> None:
        _lib.dcp_refuse(self.handle, reason.encode(errors="backslashreplace"))

    def describe(self, folder: bytes, keys: Sequence[str] | None, dtype: int = 0) -> State:
        """The sub-trees with these dotted names, and perhaps more; or everything."""
        names = None
        if keys is not None and not any("\0" in key for key in keys):
            names = (c_char_p * (len(keys) + 1))(*(k.encode(errors="surrogatepass") for k in keys))
        state = State()
        self._complete(_lib.dcp_describe, state.handle, folder, names, len(keys or ()), dtype)
        return state
