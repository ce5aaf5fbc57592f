"""The compiled extension, whose source is in client/python/extension.

The constants and most methods are those of dcp.h, which has their contracts. A failure of libdcp
raises CheckpointError. A call that can wait releases the GIL.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar, final

from typing_extensions import Self

from ._native import ExportOptions
from ._paths import Path, Position

_Tensor = TypeVar("_Tensor")

KEY_LIST: Final[int]
KEY_TUPLE: Final[int]
KEY_RANK: Final[int]
MAX_DEPTH: Final[int]
STAGED: Final[int]
DONE: Final[int]
COPIED: Final[int]
FOREVER: Final[int]
CONFIRM: Final[int]
TO_MEMORY: Final[int]
DRY_RUN: Final[int]  # DCP_REHEARSE
PREPARE: Final[int]
ALLOW_MISSING: Final[int]
ALLOW_RESIZE: Final[int]
AS_STORED: Final[int]
KEEP_WRAPPERS: Final[int]
DISCARD_SOURCE: Final[int]
ASSUME_COMPLETE: Final[int]
KEEP_SNAPSHOTS: Final[int]
REPLICAS_IF_ROOM: Final[int]
NEWEST: Final[int]
STEP_SAVE: Final[int]
STEP_STOP: Final[int]

def version() -> str: ...
def dtype_number(name: str, /) -> int:
    """Returns 0 if dcpd has no dtype of this name."""

def parse_milliseconds(text: bytes, setting: str, /) -> int: ...
def parse_bytes(text: bytes, setting: str, /) -> int: ...
def root_steps(root: bytes, pin: bytes | None, /) -> list[int]: ...
def walk_dicts(
    node: Any,
    path: Path,
    leaves: list[Any],
    visit: Callable[[Any, Path], None],
    cache: WalkCache,
    /,
) -> bool:
    """See `walk` in _scan.py."""

def scan_leaves(
    leaves: list[Any], objects: list[Any], hints: bytearray, compare: bool, /
) -> tuple[list[Any], bytes, list[int], bytes, list[Any]] | None:
    """Returns a TensorScan's tensors, packed addresses and others, then a LayoutSignature's numbers
    and meshes. The signature's objects are appended to `objects`. With `compare` they are compared
    with `objects` instead, and the result is None if one differs. The scan updates `hints`."""

def encode_plain(value: Any, levels: int, /) -> bytes | None:
    """Encodes None, a bool, a 64-bit int, a float, a str, bytes, or lists and tuples of those that
    are nested at most `levels` deep. Returns None for anything else, subclasses included."""

@final
class WalkCache:
    """Makes a walk faster if the state is like that of the last one. It cannot change a result."""

    def rewind(self) -> None:
        """Call this before each walk over a whole state."""

class State:
    def __new__(cls) -> Self: ...
    def add_tensor(self, path: Path, dtype: int, shape: Sequence[int], /) -> int: ...
    def add_value(self, path: Path, /) -> int: ...
    def add_shard(
        self,
        leaf: int,
        offset: Sequence[int] | None,
        extent: Sequence[int],
        strides: Sequence[int],
        stream: int | None,
        /,
    ) -> None:
        """`stream` is None for host memory. The shard gets its address later."""

    def set_frozen(self, leaf: int, /) -> None: ...
    def compare_all_bytes(self, leaf: int, /) -> None: ...
    def set_packed_addresses(self, addresses: bytes, /) -> None:
        """Takes an array of pointers, one for each shard in the order of their adding."""

    def set_value(self, leaf: int, encoded: bytes, /) -> None: ...
    def set_scaling(self, block_size: int, through_dtype: int, /) -> None: ...
    def read_leaves(
        self,
        position: Callable[[int, int], Position],
        tensor: Callable[[str, tuple[int, ...]], _Tensor],
        /,
    ) -> list[tuple[Path, _Tensor | bytes]]:
        """Returns each leaf's path, with `tensor(dtype, shape)` or with its encoded value."""

    def saved_world_size(self) -> int: ...
    def shapes_inferred(self) -> bool: ...
    def missing(self) -> tuple[int, ...]: ...

@final
class Request:
    def close(self) -> None:
        """Cancels the request unless it is staged. No other thread may be using it."""

    def wait(self, milestone: int, timeout_ms: int, /) -> bool:
        """Returns whether the milestone was reached in time. A signal does not end the wait."""

    def confirm(self, changed: bytes | None, /) -> None: ...
    def progress(self) -> tuple[int, int]: ...
    def names(self) -> list[str]: ...
    def notices(self) -> list[str]: ...
    def warnings(self) -> list[str]: ...
    def report(self) -> dict[str, Any]:
        """Returns the fields of struct dcp_report, which are 0 unless a save has succeeded."""

    def skipped(self) -> bool: ...
    def step(self) -> int: ...

class Connection:
    def __new__(
        cls,
        job: bytes,
        attempt: str | None,
        rank: int,
        world_size: int,
        coordinator: str | None,
        many_nodes: bool,
        /,
    ) -> Self: ...
    def close(self) -> None: ...
    def is_open(self) -> bool: ...
    def ticket(self) -> str: ...
    def start_save(
        self, state: State, folder: bytes, flags: int, export: ExportOptions | None, /
    ) -> Request: ...
    def start_load(
        self, state: State, folder: bytes, flags: int, described: State | None, /
    ) -> Request: ...
    def send_refusal(self, reason: bytes, /) -> None: ...
    def start_describe(
        self, state: State, folder: bytes, keys: tuple[bytes, ...] | None, dtype: int, /
    ) -> Request: ...
    def start_list(self, folder: bytes, /) -> Request: ...
    def start_export(self, folder: bytes, options: ExportOptions, /) -> Request: ...
    def root_open(
        self,
        root: bytes,
        snapshots: bool,
        replicas: int,
        replica_rate: int,
        keep: int,
        keep_every: int,
        reader: bool,
        /,
    ) -> None: ...
    def start_root_save(
        self, state: State, step: int, flags: int, pin: bytes | None, /
    ) -> Request: ...
    def start_root_close(self, flags: int, /) -> Request: ...
    def start_resume_begin(self, step: int, /) -> Request: ...
    def resume_next(self) -> tuple[int, bool, bytes] | None: ...
    def count_damaged(self) -> int: ...
    def start_resume_end(self) -> Request: ...
    def begin_steps(self) -> None: ...
    def end_steps(self) -> None: ...
    def step(self, step: int, /) -> int: ...
    def ask_save(self) -> None: ...
    def request_save(self, flags: int, /) -> int:
        """Returns 0 or a negative errno, and raises no CheckpointError."""
