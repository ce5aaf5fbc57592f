"""libdcp, through ctypes, which releases the GIL in every call."""

import ctypes
import os
from array import array
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint32, c_void_p
from typing import Any, NamedTuple

from ._errors import CheckpointError
from ._paths import MAX_DEPTH, NAME, NUMBER, Key, Path, Position, dotted

STAGED, DONE = 0, 1
STEP_STOP = 2
_PENDING, _FOREVER = 1, -1
_ENCODED = 6
_ALLOW_MISSING = 1
# How soon a wait notices Ctrl-C.
_SLICE_MS = 50

Folder = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class _Options(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("rank", c_uint32),
        ("world_size", c_uint32),
        ("attempt", c_char_p),
        ("job", c_char_p),
        ("address", c_char_p),
        ("timeout_ms", ctypes.c_uint64),
        ("coordinator", c_char_p),
        ("many_nodes", c_int),
    )


class _Key(ctypes.Structure):
    _fields_ = (("kind", c_int), ("name", c_char_p), ("number", c_int64))


class _KeyRead(ctypes.Structure):
    _fields_ = (("kind", c_int), ("name", c_void_p), ("number", c_int64))


class _Shard(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("offset", c_void_p),
        ("extent", c_void_p),
        ("strides", c_void_p),
        ("memory", c_int),
        ("stream", c_void_p),
    )


class _Value(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("integer", c_int64),
        ("real", ctypes.c_double),
        ("data", c_void_p),
        ("size", c_size_t),
    )


class _Leaf(ctypes.Structure):
    _fields_ = (
        ("dtype", c_int),
        ("dims", c_size_t),
        ("shape", POINTER(ctypes.c_uint64)),
        ("depth", c_size_t),
        ("path", _KeyRead * MAX_DEPTH),
    )


def _open_library() -> ctypes.CDLL:
    beside = os.path.join(os.path.dirname(os.path.abspath(__file__)), "lib", "libdcp.so")
    path = os.environ.get("DCPD_LIBRARY") or beside
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(f"dcpd cannot load libdcp ({error}); install it with pip") from error
    p = c_void_p
    signatures: dict[str, tuple[Any, ...]] = {
        "version": (c_char_p,),
        "last_error": (c_char_p,),
        "connect": (c_int, p, p),
        "disconnect": (c_int, p),
        "ticket": (c_char_p, p),
        "parse_time": (c_int, c_char_p, p),
        "steps_begin": (c_int, p),
        "steps_end": (None, p),
        "step": (c_int, p, c_int64),
        "ask_save": (c_int, p),
        "dtype_by_name": (c_int, c_char_p),
        "dtype_name": (c_char_p, c_int),
        "state_new": (c_int, p),
        "state_free": (None, p),
        "state_add_tensor": (c_int, p, p, c_size_t, c_int, c_size_t, p),
        "state_add_value": (c_int, p, p, c_size_t, p),
        "state_add_shard": (c_int, p, c_int, p),
        "state_set_data": (c_int, p, p, c_size_t),
        "state_set_value": (c_int, p, c_int, p),
        "state_get_encoded": (c_int, p, c_int, p),
        "state_leaf_count": (c_size_t, p),
        "state_get_leaf": (c_int, p, c_int, p),
        "state_missing": (c_size_t, p, p),
        "save": (c_int, p, p, c_char_p, c_uint, p),
        "load": (c_int, p, p, c_char_p, c_uint, p, p),
        "refuse": (c_int, p, c_char_p),
        "describe": (c_int, p, p, c_char_p, p, c_size_t, p),
        "wait": (c_int, p, c_int, c_int64),
        "request_free": (None, p),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, f"dcp_{name}")
        function.restype, function.argtypes = result, arguments
    return library


_lib = _open_library()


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


def _address(numbers: "array[int]") -> int:
    return numbers.buffer_info()[0]


def _keys(path: Path) -> "ctypes.Array[_Key]":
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
    return (_Key * len(keys))(*keys)


def _key(key: _KeyRead) -> Key:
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
        shard = _Shard(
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

    def set_data(self, addresses: Sequence[int]) -> None:
        numbers = array("Q", addresses)
        _check(_lib.dcp_state_set_data(self.handle, _address(numbers), len(numbers)))

    def set_value(self, leaf: int, encoded: bytes) -> None:
        value = _Value(_ENCODED, 0, 0, ctypes.cast(c_char_p(encoded), c_void_p), len(encoded))
        _check(_lib.dcp_state_set_value(self.handle, leaf, byref(value)))

    def leaves(self) -> list[tuple[Path, SavedTensor | bytes]]:
        """Each leaf's path, with its description or its encoded value."""
        leaves: list[tuple[Path, SavedTensor | bytes]] = []
        leaf, value = _Leaf(), _Value()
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

    def missing(self) -> list[int]:
        leaves = POINTER(c_uint32)()
        count = _lib.dcp_state_missing(self.handle, byref(leaves))
        return list(leaves[:count])


class Request:
    def __init__(self) -> None:
        self.handle = c_void_p()
        self._free = _lib.dcp_request_free

    def close(self) -> None:
        """Cancels what is not yet staged. No other thread may be waiting."""
        handle, self.handle = self.handle, c_void_p()
        self._free(handle)

    __del__ = close

    def poll(self, milestone: int, timeout_ms: int = 0) -> bool:
        return _check(_lib.dcp_wait(self.handle, milestone, timeout_ms)) != _PENDING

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
        options = _Options(ctypes.sizeof(_Options), rank, world_size)
        options.job = os.fsencode(job)
        options.attempt = attempt.encode() if attempt else None
        options.coordinator = coordinator.encode() if coordinator else None
        options.many_nodes = many_nodes
        self.handle = c_void_p()
        _check(_lib.dcp_connect(byref(options), byref(self.handle)))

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

    def ask_save(self) -> None:
        _check(_lib.dcp_ask_save(self.handle))

    def save(self, state: State, folder: bytes) -> Request:
        request = Request()
        _check(_lib.dcp_save(self.handle, state.handle, folder, 0, byref(request.handle)))
        return request

    def load(self, state: State, folder: bytes, strict: bool, described: State | None) -> Request:
        request = Request()
        flags = 0 if strict else _ALLOW_MISSING
        pinned = described.handle if described else None
        _check(
            _lib.dcp_load(self.handle, state.handle, folder, flags, pinned, byref(request.handle))
        )
        return request

    def refuse(self, reason: str) -> None:
        _lib.dcp_refuse(self.handle, reason.encode(errors="backslashreplace"))

    def describe(self, folder: bytes, keys: Sequence[str] | None) -> State:
        """The sub-trees with these dotted names, and perhaps more; or everything."""
        names = None
        if keys is not None and not any("\0" in key for key in keys):
            names = (c_char_p * (len(keys) + 1))(*(k.encode(errors="surrogatepass") for k in keys))
        state, request = State(), Request()
        _check(
            _lib.dcp_describe(
                self.handle, state.handle, folder, names, len(keys or ()), byref(request.handle)
            )
        )
        request.wait_or_cancel(DONE)
        return state
