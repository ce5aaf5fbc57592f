"""Encodes and decodes values, in the encoding that docs/format.md describes."""

import collections
import contextlib
import io
import pathlib
import pickle
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import _arrays
from ._classes import AllowedClasses, ObjectParts, to_parts
from ._errors import CheckpointError
from ._extension import encode_plain
from ._paths import MAX_DEPTH, Path, dotted
from ._shards import is_sharded

_COUNT, _INT, _FLOAT = struct.Struct("<cQ"), struct.Struct("<cq"), struct.Struct("<cd")


class _Typed(NamedTuple):
    """A type that is stored as its name and a plainer value."""

    name: str
    kind: type
    reduce: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"torch {torch.__version__} has no dtype {name}; upgrade it")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_TYPED = (
    _Typed("int", int, hex, lambda text: int(text, 16)),
    _Typed("complex", complex, lambda z: (z.real, z.imag), lambda parts: complex(*parts)),
    _Typed("bytearray", bytearray, bytes, lambda data: bytearray(memoryview(data))),
    _Typed("set", set, list, set),
    _Typed("frozenset", frozenset, list, frozenset),
    _Typed("range", range, lambda r: (r.start, r.stop, r.step), lambda parts: range(*parts)),
    _Typed("OrderedDict", collections.OrderedDict, dict, collections.OrderedDict),
    _Typed("Counter", collections.Counter, dict, collections.Counter),
    _Typed(
        "deque",
        collections.deque,
        lambda queue: (list(queue), queue.maxlen),
        lambda parts: collections.deque(*parts),
    ),
    _Typed("BytesIO", io.BytesIO, io.BytesIO.getvalue, io.BytesIO),
    _Typed("path", pathlib.PosixPath, str, pathlib.Path),
    _Typed("torch.Size", torch.Size, list, torch.Size),
    _Typed("torch.device", torch.device, str, torch.device),
    _Typed("torch.dtype", torch.dtype, dtype_name, torch_dtype),
)
_BY_KIND = {typed.kind: typed for typed in _TYPED}
_BY_NAME = {typed.name: typed for typed in _TYPED}


def unpickle_archive(archive: bytes, classes: AllowedClasses) -> Any:
    """Loads a torch.save archive, in which torch DCP stores a value that is more than plain
    containers. Without allow_pickle, only harmless classes are allowed."""
    if classes.allow_pickle:
        return torch.load(io.BytesIO(archive), weights_only=False)
    allowed: list[Any] = [io.BytesIO, range, frozenset, collections.deque, pathlib.PosixPath]
    allowed += classes.for_unpickling()
    with contextlib.suppress(ImportError):
        import numpy

        makers = (numpy.zeros(1).__reduce__()[0], numpy.float64().__reduce__()[0])
        allowed += (*makers, numpy.ndarray, numpy.dtype)
        allowed += {type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"}
    # On exit, safe_globals() removes all that it was given, so it must not be given what the user
    # has already allowed.
    theirs = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([kind for kind in allowed if kind not in theirs]):
            return torch.load(io.BytesIO(archive), weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"it is pickled with {named[1] if named else 'something that is not allowed'}, and "
            "unpickling can run any code; pass allow_pickle=True if you trust this checkpoint"
        ) from None


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> None:
        if is_sharded(value):
            raise pickle.PicklingError(
                "it holds a sharded tensor, of which a pickle would keep one rank's shard; give it "
                "state_dict() and load_state_dict()"
            )


class _Encoder:
    def __init__(self, path: Path, allow_pickle: bool) -> None:
        self.path, self.allow_pickle = path, allow_pickle
        self.parts: list[bytes] = []

    def add_bytes(self, tag: bytes, data: bytes) -> None:
        self.parts += (_COUNT.pack(tag, len(data)), data)

    def add(self, value: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise CheckpointError(
                f"'{dotted(self.path)}' contains itself, or is nested more than {MAX_DEPTH} deep"
            )
        kind = type(value)
        if encoded := encode_plain(value, MAX_DEPTH - depth):
            self.parts.append(encoded)
        elif kind is torch.torch_version.TorchVersion:
            self.add_bytes(b"s", value.encode())
        elif kind is list or kind is tuple:
            self.parts.append(_COUNT.pack(b"l" if kind is list else b"t", len(value)))
            for item in value:
                self.add(item, depth + 1)
        elif kind is dict:
            self.parts.append(_COUNT.pack(b"d", len(value)))
            for key, item in value.items():
                self.add(key, depth + 1)
                self.add(item, depth + 1)
        else:
            name, plain = self.reduce(value)
            self.add_bytes(b"x", name.encode())
            self.add(plain, depth + 1)

    def reduce(self, value: Any) -> tuple[str, Any]:
        if typed := _BY_KIND.get(type(value)):
            return typed.name, typed.reduce(value)
        if reduced := _arrays.reduce(value):
            return reduced
        if parts := to_parts(value):
            return "instance", (parts.name, parts.content, parts.detail)
        what = f"'{dotted(self.path)}' holds a {type(value).__module__}.{type(value).__qualname__}"
        if not self.allow_pickle:
            raise CheckpointError(
                f"{what}, which dcpd cannot store without pickle; convert it to plain values, give "
                "it state_dict() and load_state_dict(), or pass allow_pickle=True"
            )
        try:
            _Pickler(stream := io.BytesIO(), protocol=5).dump(value)
            return "pickle", stream.getvalue()
        except Exception as error:
            raise CheckpointError(f"{what}, which cannot be pickled: {error}") from error


def encode(value: Any, path: Path, allow_pickle: bool) -> bytes:
    encoder = _Encoder(path, allow_pickle)
    encoder.add(value, 0)
    return b"".join(encoder.parts)


class _Decoder:
    """Decodes one value. libdcp has checked that the bytes are well formed."""

    def __init__(self, data: bytes, classes: AllowedClasses) -> None:
        self.data, self.at, self.classes = data, 0, classes

    def take(self, build: bool) -> Any:
        """Decodes the next value. Without `build`, an object of a user's class is returned as its
        parts."""
        tag = bytes([self.data[self.at]])
        if tag in b"NTF":
            self.at += 1
            return None if tag == b"N" else tag == b"T"
        form = _INT if tag == b"i" else _FLOAT if tag == b"f" else _COUNT
        word = form.unpack_from(self.data, self.at)[1]
        self.at += form.size
        if tag in b"if":
            return word
        if tag in b"lt":
            items = [self.take(build) for _ in range(word)]
            return items if tag == b"l" else tuple(items)
        if tag == b"d":
            return dict((self.take(True), self.take(build)) for _ in range(word))
        data = self.data[self.at : self.at + word]
        self.at += word
        if tag == b"b":
            return data
        text = data.decode(errors="surrogatepass")
        if tag == b"s":
            return text
        plain = self.take(build or text in ("set", "frozenset"))
        if text != "instance":
            return self.rebuild(text, plain)
        name, content, detail = plain
        if not isinstance(name, str) or not isinstance(detail, dict):
            raise ValueError("an object in it is malformed")
        parts = ObjectParts(name, content, detail)
        return self.classes.builder(parts)(content) if build else parts

    def rebuild(self, name: str, plain: Any) -> Any:
        if name in _BY_NAME:
            return _BY_NAME[name].rebuild(plain)
        if name in ("numpy.ndarray", "numpy.scalar"):
            return _arrays.rebuild(name, plain)
        if name == "torch.save":
            return unpickle_archive(plain, self.classes)
        if name == "unreadable":
            raise ValueError(plain.decode(errors="replace"))
        if name != "pickle":
            raise ValueError(f"it has the unknown type {name!r}; upgrade dcpd")
        if not self.classes.allow_pickle:
            raise ValueError(
                "it is pickled, and unpickling can run any code; pass allow_pickle=True if you "
                "trust this checkpoint"
            )
        return pickle.loads(plain)


def decode_with(data: bytes, path: Path, classes: AllowedClasses, build: bool = True) -> Any:
    try:
        return _Decoder(data, classes).take(build)
    except Exception as error:
        raise CheckpointError(f"cannot load '{dotted(path)}': {error}") from error


def decode(data: bytes, path: Path, allow_pickle: bool) -> Any:
    return decode_with(data, path, AllowedClasses(allow_pickle))
