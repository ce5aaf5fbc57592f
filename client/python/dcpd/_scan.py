"""The loops that run once for each tensor of a save or load. The extension has them in C."""

import collections
import weakref
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import _extension
from ._paths import Path


def walk(node: Any, path: Path, leaves: list[Any], visit: Callable[[Any, Path], None]) -> bool:
    """The fast path for a dict that has strings for keys and leads to tensors, as most of a state
    does. Appends each plain tensor or DTensor in it to `leaves` with its path, and calls `visit`
    for every other item. For any other node it does nothing, and returns False."""
    if type(node) is collections.OrderedDict:
        node = dict(node.items())
    return type(node) is dict and _extension.walk_dicts(node, path, leaves, visit)


class LayoutSignature(NamedTuple):
    """The paths of a list of leaves, and its simple leaves' dtypes, devices, shapes, strides and
    shardings. It keeps no tensor or process group alive."""

    numbers: bytes
    objects: list[Any]
    meshes: list[weakref.ref[Any]]
    """`numbers` has the ids of these meshes, which identify them only while they are alive."""


class TensorScan:
    """One pass over a list of (path, leaf). A leaf is simple if it is a plain tensor, or a DTensor
    around one, that has real numbers in plain host or CUDA memory."""

    tensors: list[Any]
    """For each leaf, the plain tensor that has its memory; None unless the leaf is simple."""
    addresses: "array[int]"
    """For each leaf, the address of its memory; 0 unless the leaf is simple."""
    others: list[int]
    """The positions of the leaves that are not simple."""

    def __init__(self, leaves: list[Any]) -> None:
        self._leaves = leaves

    def _run(self, objects: list[Any] | None, compare: bool) -> bool:
        result = _extension.scan_leaves(self._leaves, objects, compare)
        if result:
            self.tensors, addresses, self.others, self._numbers, self._meshes = result
            self.addresses = array("Q", addresses)
        return result is not None

    def run(self) -> None:
        self._run(None, compare=False)

    def run_with_signature(self, last: LayoutSignature | None) -> LayoutSignature:
        """Returns `last` itself if the layout has not changed."""
        if (
            last
            and all(mesh() is not None for mesh in last.meshes)
            and self._run(last.objects, compare=True)
            and self._numbers == last.numbers
        ):
            return last
        objects: list[Any] = []
        self._run(objects, compare=False)
        meshes = {id(mesh): mesh for mesh in self._meshes}.values()
        return LayoutSignature(self._numbers, objects, [*map(weakref.ref, meshes)])

    def has_found(self, number: int, shards: list[torch.Tensor]) -> bool:
        """Whether `shards` is exactly the one tensor that the scan has found for this leaf."""
        same = len(shards) == 1 and shards[0] is self.tensors[number]
        return same and shards[0].data_ptr() == self.addresses[number]
