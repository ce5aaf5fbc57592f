"""libdcp for the rest of the package. This module adds to the compiled extension what is easier
in Python: checks of the user's arguments, waits that signals can interrupt, and logging."""

import contextlib
import logging
import os
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import _extension
from ._errors import CheckpointError
from ._extension import ASSUME_COMPLETE as ASSUME_COMPLETE
from ._extension import COPIED as COPIED
from ._extension import DISCARD_SOURCE as DISCARD_SOURCE
from ._extension import DONE as DONE
from ._extension import DRY_RUN as DRY_RUN
from ._extension import KEEP_WRAPPERS as KEEP_WRAPPERS
from ._extension import PREPARE as PREPARE
from ._extension import REPLICAS_IF_ROOM as REPLICAS_IF_ROOM
from ._extension import STAGED as STAGED
from ._extension import STEP_SAVE as STEP_SAVE
from ._extension import STEP_STOP as STEP_STOP
from ._extension import TO_MEMORY as TO_MEMORY
from ._extension import dtype_number as dtype_number
from ._messages import tell
from ._paths import Path, Position

# A wait returns to the interpreter this often, so that Ctrl-C and signal handlers can run.
_SIGNAL_CHECK_MS = 50

Folder = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def parse_time(text: str, setting: str) -> float:
    """Returns seconds. `setting` is the name that an error gives."""
    return _extension.parse_milliseconds(text.encode(errors="replace"), setting) / 1000


def parse_size(text: str, setting: str) -> int:
    return _extension.parse_bytes(text.encode(errors="replace"), setting)


def float_dtype(dtype: torch.dtype | None) -> int:
    """Returns libdcp's number for a dtype to cast to, or 0 for None."""
    if dtype is None:
        return 0
    number = dtype_number(str(dtype).removeprefix("torch."))
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or not number:
        raise CheckpointError(f"cannot cast to {dtype!r}; give a floating-point torch.dtype")
    return number


def encode_folder(folder: Folder) -> bytes:
    try:
        encoded = os.fsencode(folder)
    except TypeError:
        raise CheckpointError(
            f"checkpoint_id must be the path of a folder, not {type(folder).__name__}"
        ) from None
    if b"\0" in encoded:
        raise CheckpointError(f"the path {folder!r} contains a NUL character")
    return os.path.expanduser(encoded) if encoded.startswith(b"~") else encoded


def is_url(folder: bytes) -> bool:
    return folder[:4].lower() == b"s3:/"


def _encode_pin(pin: str | None) -> bytes | None:
    return None if pin is None else pin.encode(errors="replace").replace(b"\0", b"\\0")


def root_steps(root: bytes, pin: str | None) -> list[int]:
    return _extension.root_steps(root, _encode_pin(pin))


class ExportOptions(NamedTuple):
    """The fields of struct dcp_export. The extension reads them in this order."""

    out: bytes
    key: bytes | None
    dtype: int
    max_file_size: int
    renames: tuple[tuple[bytes, bytes], ...]
    indexes: tuple[tuple[bytes, int], ...]
    copy_from: bytes | None
    flags: int


def _encode_tensor_name(name: str) -> bytes:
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
    return ExportOptions(
        out,
        None if key is None else _encode_tensor_name(key),
        dtype,
        max_file_size,
        tuple((_encode_tensor_name(old), _encode_tensor_name(new)) for old, new in renames.items()),
        tuple((_encode_tensor_name(name), index) for name, index in indexes.items()),
        copy_from,
        flags,
    )


class Source(NamedTuple):
    """The checkpoint that a load reads, with the load's options."""

    folder: bytes
    strict: bool = True
    dequantize: bool = True
    block_size: int = 0
    through_dtype: int = 0
    allow_pickle: bool = False


class RootOptions(NamedTuple):
    """The fields of struct dcp_root_options."""

    snapshots: bool
    replicas: int
    replica_rate: int
    keep: int
    keep_every: int
    reader: bool = False


class RootStep(NamedTuple):
    """The destination of a save within the root that the client has open."""

    step: int
    flags: int = 0
    pin: str | None = None


class Offer(NamedTuple):
    """A step that a resume is to try to load."""

    step: int
    in_memory: bool
    folder: bytes

    def describe(self) -> str:
        return f"{'the snapshot of ' if self.in_memory else ''}{os.fsdecode(self.folder)}"


class SavedTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class State(_extension.State):
    def set_data(self, addresses: Iterable[int]) -> None:
        """Gives every shard its address, in the order in which the shards were added."""
        self.set_packed_addresses(array("Q", addresses).tobytes())

    def leaves(self) -> list[tuple[Path, SavedTensor | bytes]]:
        """Returns each leaf's path, with its dtype and shape or with its encoded value."""
        return self.read_leaves(Position, SavedTensor)


# Returns the name of a tensor that has changed since a lazy save was called, or None.
ChangeFinder = Callable[[], str | None]


class Request:
    """A call that is in flight. Dropping it cancels the call, unless that is a staged save."""

    def __init__(self, handle: _extension.Request, find_change: ChangeFinder | None = None) -> None:
        self._handle, self._find_change = handle, find_change
        self._confirm_lock = threading.Lock()
        self._notices_taken = threading.Lock()  # The thread that acquires it logs the notices.

    def close(self) -> None:
        """Cancels the call unless it is staged. No other thread may be waiting."""
        self._handle.close()

    def _confirm(self) -> None:
        """The first thread that finds a lazy save's copy done confirms it. Others wait for that."""
        with self._confirm_lock:
            if find_change := self._find_change:
                changed = find_change()
                self._handle.confirm(None if changed is None else changed.encode(errors="replace"))
                self._find_change = None

    def poll(self, milestone: int, timeout_ms: int = 0) -> bool:
        """Returns whether the milestone was reached in time, or raises the call's failure."""
        if self._find_change:
            # The wait below raises any failure.
            with contextlib.suppress(CheckpointError):
                if not self._handle.wait(COPIED, timeout_ms):
                    return False
            self._confirm()
        reached = self._handle.wait(milestone, timeout_ms)
        if reached and milestone == DONE and self._notices_taken.acquire(blocking=False):
            for notice in self._handle.notices():
                tell(notice, logging.WARNING)
        return reached

    def is_over(self) -> bool:
        try:
            return self._handle.wait(DONE, 0)
        except CheckpointError:
            return True

    def progress(self) -> tuple[int, int]:
        """Returns the bytes that are done, and the total."""
        return self._handle.progress()

    def names(self) -> list[str]:
        """Returns the leaves that a load has left unused, or that differed by rank at a save."""
        return self._handle.names()

    def warnings(self) -> list[str]:
        return self._handle.warnings()

    def report(self) -> dict[str, Any]:
        """Returns the fields of a SaveReport that the daemon knows."""
        return self._handle.report()

    def skipped(self) -> bool:
        return self._handle.skipped()

    def block(self, milestone: int) -> None:
        """Waits without taking the GIL in between, which suits a background thread."""
        self.poll(milestone, _extension.FOREVER)

    def wait(self, milestone: int) -> None:
        """Waits, and lets signal handlers run meanwhile."""
        while not self.poll(milestone, _SIGNAL_CHECK_MS):
            pass

    def wait_or_cancel(self, milestone: int) -> None:
        try:
            self.wait(milestone)
        except BaseException:
            self.close()
            raise


def _completed(handle: _extension.Request) -> _extension.Request:
    Request(handle).wait_or_cancel(DONE)
    return handle


class Client(_extension.Connection):
    """One rank's connection to its daemon."""

    def __new__(
        cls,
        job: str,
        attempt: str | None,
        rank: int,
        world_size: int,
        coordinator: str | None = None,
        many_nodes: bool = False,
    ) -> "Client":
        return super().__new__(
            cls,
            os.fsencode(job),
            attempt or None,
            rank,
            world_size,
            coordinator or None,
            many_nodes,
        )

    def save(
        self,
        state: State,
        folder: bytes,
        export: ExportOptions | None = None,
        find_change: ChangeFinder | None = None,
    ) -> Request:
        """With `find_change`, the save is lazy."""
        flags = _extension.CONFIRM if find_change else 0
        return Request(self.start_save(state, folder, flags, export), find_change)

    def open_root(self, root: bytes, options: RootOptions) -> None:
        self.root_open(root, *options)

    def save_step(
        self, state: State, to: RootStep, find_change: ChangeFinder | None = None
    ) -> Request:
        """With `find_change`, the save is lazy."""
        flags = to.flags | (_extension.CONFIRM if find_change else 0)
        return Request(
            self.start_root_save(state, to.step, flags, _encode_pin(to.pin)), find_change
        )

    def close_root(self, clean: bool) -> int:
        """Returns the newest step that is known to be durable, or -1."""
        return _completed(self.start_root_close(0 if clean else _extension.KEEP_SNAPSHOTS)).step()

    def begin_resume(self, step: int | None) -> None:
        _completed(self.start_resume_begin(_extension.NEWEST if step is None else step))

    def next_offer(self) -> Offer | None:
        offer = self.resume_next()
        return Offer(*offer) if offer else None

    def end_resume(self) -> None:
        _completed(self.start_resume_end())

    def load(self, state: State, source: Source, described: State | None) -> Request:
        """The caller must have checked the world size that rank-local leaves were saved with."""
        flags = _extension.ALLOW_RESIZE
        flags |= 0 if source.strict else _extension.ALLOW_MISSING
        flags |= 0 if source.dequantize else _extension.AS_STORED
        state.set_scaling(source.block_size, source.through_dtype)
        return Request(self.start_load(state, source.folder, flags, described))

    def export(self, folder: bytes, options: ExportOptions) -> Request:
        return Request(self.start_export(folder, options))

    def list_names(self, folder: bytes) -> list[str]:
        return _completed(self.start_list(folder)).names()

    def refuse(self, reason: str) -> None:
        """Fails the other ranks' call, which this rank cannot make."""
        self.send_refusal(reason.encode(errors="backslashreplace"))

    def describe(self, folder: bytes, keys: Sequence[str] | None, dtype: int = 0) -> State:
        """Returns at least the sub-trees with these dotted names; with None, all leaves."""
        names = None
        if keys is not None and not any("\0" in key for key in keys):
            names = tuple(key.encode(errors="surrogatepass") for key in keys)
        state = State()
        _completed(self.start_describe(state, folder, names, dtype))
        return state
