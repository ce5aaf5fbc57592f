"""Converts a Lightning checkpoint to a state that dcpd can save, and back.

Lightning saves anything that can be pickled, and `weights_only` decides what may be unpickled. To
keep that behaviour, everything other than tensors and plain containers goes through torch.save into
one entry of the state, the archive."""

import collections
import io
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .._load import read

ARCHIVE = "__lightning__"
_PLAIN = (type(None), bool, int, float, str, bytes)
_LARGEST_VALUE = 1 << 20

Place = tuple[str | int, ...]


def _is_dense(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.requires_grad
    return tensor.layout is torch.strided and not special


def to_state(checkpoint: Mapping[Any, Any], sharded: Collection[str] = ()) -> dict[Any, Any]:
    """The `sharded` entries are passed on unchanged, since other ranks hold parts of them."""
    objects: dict[Place, Any] = {}
    ordered: dict[Place, dict[str, Any]] = {}

    def plain(node: Any, place: Place) -> Any:
        kind = type(node)
        if kind in _PLAIN or (kind is torch.Tensor and _is_dense(node)):
            return node
        if kind is list or kind is tuple:
            return kind(plain(item, (*place, number)) for number, item in enumerate(node))
        if kind in (dict, collections.OrderedDict) and all(type(k) in (str, int) for k in node):
            if kind is not dict:
                # A module's state has the versions of its layers in an attribute.
                ordered[place] = vars(node)
            return {key: plain(item, (*place, key)) for key, item in node.items()}
        objects[place] = node
        return None

    state = {k: item if k in sharded else plain(item, (k,)) for k, item in checkpoint.items()}
    if isinstance(checkpoint, collections.OrderedDict):
        ordered[()] = vars(checkpoint)
    stream = io.BytesIO()
    content = {"keys": [*state], "sharded": [*sharded], "objects": objects, "ordered": ordered}
    torch.save(content, stream)
    if stream.tell() <= _LARGEST_VALUE:
        return state | {ARCHIVE: stream.getvalue()}
    return state | {ARCHIVE: torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)}


class Archive:
    def __init__(self, stored: Any, weights_only: bool | None) -> None:
        stream = io.BytesIO(stored if isinstance(stored, bytes) else stored.numpy())
        content = torch.load(stream, map_location="cpu", weights_only=weights_only)
        self.keys: list[Any] = content["keys"]
        self.sharded: list[str] = content["sharded"]
        self.objects: dict[Place, Any] = content["objects"]
        self._ordered: dict[Place, dict[str, Any]] = content["ordered"]
        self._allow_pickle = weights_only is False

    @classmethod
    def of(cls, folder: str, weights_only: bool | None) -> "Archive":
        return cls(read(folder, ARCHIVE)[ARCHIVE], weights_only)

    def restore(self, node: Any, place: Place = ()) -> Any:
        if place in self.objects:
            return self.objects[place]
        if type(node) in (list, tuple):
            return type(node)(self.restore(item, (*place, n)) for n, item in enumerate(node))
        if type(node) is not dict:
            return node
        items = {key: self.restore(item, (*place, key)) for key, item in node.items()}
        if place not in self._ordered:
            return items
        ordered = collections.OrderedDict(items)
        vars(ordered).update(self._ordered[place])
        return ordered

    def read_without(self, folder: str, left_out: Collection[Any]) -> dict[Any, Any]:
        keys = [key for key in self.keys if key not in left_out]
        state = read(folder, [*map(str, keys), ARCHIVE], allow_pickle=self._allow_pickle)
        restored: dict[Any, Any] = self.restore({key: state[key] for key in keys})
        return restored


def read_whole(folder: str, weights_only: bool | None) -> dict[Any, Any]:
    """A checkpoint that was saved without Lightning has no archive, and is returned unchanged."""
    state = read(folder, allow_pickle=weights_only is False)
    if ARCHIVE not in state:
        return state
    archive = Archive(state[ARCHIVE], weights_only)
    restored: dict[Any, Any] = archive.restore({key: state[key] for key in archive.keys})
    return restored
