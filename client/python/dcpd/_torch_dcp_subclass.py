"""Reads tensor subclasses from torch DCP checkpoints, where each chunk is a pickle of the
subclass."""

import io
import os
import pickle
import zipfile
from collections.abc import Iterator
from typing import Any

import torch

from ._checkpoint_index import Entry
from ._classes import AllowedClasses, ObjectParts
from ._errors import CheckpointError
from ._paths import Path, dotted
from ._placements import Box
from ._shards import ShardedLeaf
from ._subclass import SUBCLASS, Region, Wrapper, is_wrapper, region_of, unwrap
from ._values import unpickle_archive

_METADATA = b".metadata"


class _Placeholder(dict[Any, Any]):
    """Replaces every class and function that the metadata's pickle names, so that none of them
    runs."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _MetadataReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else _Placeholder


class _FileRange(io.RawIOBase):
    """A range of a file, as a file object. Through it, zipfile reads only what it needs."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self._descriptor, self._start, self._size, self._at = descriptor, start, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._at, 0)
        wanted, parts = left if size < 0 else min(size, left), []
        while wanted and (part := os.pread(self._descriptor, wanted, self._start + self._at)):
            parts.append(part)
            self._at, wanted = self._at + len(part), wanted - len(part)
        return b"".join(parts)

    def seekable(self) -> bool:
        return True


class TorchDcpSubclassReader:
    """Reads the chunks of subclasses in this process, with torch.load(weights_only=True)."""

    def __init__(self, folder: bytes, classes: AllowedClasses) -> None:
        self._folder = os.path.dirname(folder) if folder.endswith(b"/" + _METADATA) else folder
        self._classes = classes
        self._chunks: dict[str, dict[tuple[int, ...], Any]] = {}
        self._tensors: dict[str, Any] = {}
        try:
            with open(os.path.join(self._folder, _METADATA), "rb") as file:
                metadata = _MetadataReader(file).load().state
        except (FileNotFoundError, NotADirectoryError):
            return
        self._tensors = metadata["state_dict_metadata"]
        for index, place in metadata["storage_data"].items():
            offset = tuple(index.state.get("offset") or ())
            self._chunks.setdefault(index.state["fqn"], {})[offset] = place.state

    def _open(self, place: Any) -> Iterator[_FileRange]:
        name = os.path.basename(os.fsencode(place["relative_path"]))
        with open(os.path.join(self._folder, name), "rb") as file:
            yield _FileRange(file.fileno(), place["offset"], place["length"])

    def _is_subclass(self, place: Any) -> bool:
        for file_range in self._open(place):
            with zipfile.ZipFile(file_range) as archive:
                name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
                return b"_rebuild_wrapper_subclass" in archive.read(name)
        return False

    def read(self, entry: Entry, like: Any, path: Path) -> Any:
        """Reads the chunks of a subclass that overlap this rank's shards of `like`, and returns
        them as a tree. Returns the entry itself if it is not a subclass."""
        name = dotted(entry.path)
        described = getattr(self._tensors.get(name), "state", {})
        if "chunks" not in described:
            return entry
        shape = tuple(described["size"])
        region = region_of(like, path) if like is not None and like.shape == shape else None
        chunks = [
            Box(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"]), (0,) * len(shape))
            for chunk in described["chunks"]
            if 0 not in chunk.state["sizes"]
        ]
        wanted = [c for c in chunks if not region or any(_overlap(c, b) for b in region.boxes)]
        try:
            places = [(box, self._chunks[name][box.offset]) for box in wanted or chunks[:1]]
            if not places or not any(self._is_subclass(place) for _, place in places):
                return entry
            parts = []
            for box, place in places:
                for file_range in self._open(place):
                    chunk = unpickle_archive(file_range.read(), self._classes)
                where = Region(shape, box.extent, [box])
                whole = ShardedLeaf(chunk.dtype, shape, [(chunk, box.offset)])
                parts.append(Wrapper(chunk, path, where) if is_wrapper(chunk) else whole)
        except (OSError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile) as error:
            raise CheckpointError(
                f"{os.fsdecode(self._folder)}: cannot load '{name}': {error}"
            ) from error
        return _joined(parts, entry.path)


def _overlap(one: Box, other: Box) -> bool:
    sides = zip(one.offset, one.extent, other.offset, other.extent, strict=True)
    return all(a < b + n and b < a + m for a, m, b, n in sides)


def _joined(chunks: list[Any], path: Path) -> Any:
    """Joins chunks into the tree that CheckpointIndex.tree() would return if dcpd had saved
    them."""
    first, *others = chunks = [unwrap(chunk) for chunk in chunks]
    if all(isinstance(chunk, Wrapper) for chunk in chunks):
        parts = [chunk.parts() for chunk in chunks]
        inner = {name: _joined([part[name] for part in parts], (*path, name)) for name in parts[0]}
        return ObjectParts(SUBCLASS, inner, first.detail())
    if all(isinstance(chunk, ShardedLeaf) for chunk in chunks):
        shards = [shard for chunk in chunks for shard in chunk.shards]
        return Entry(path, first._replace(shards=shards), chosen=True)
    if all(isinstance(c, torch.Tensor) and torch.equal(c, first) for c in chunks):
        return Entry(path, ShardedLeaf(first.dtype, first.shape, [(first, None)]), chosen=True)
    raise CheckpointError(
        f"the {len(others) + 1} chunks of '{dotted(path)}' cannot be joined; load it under the "
        "sharding that it was saved with"
    )
