"""The loops that run once for each tensor of a save or load. The extension has them in C."""

import collections
import weakref
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import _extension
from ._extension import WalkCache
from ._paths import Path


def walk(
    node: Any, path: Path, leaves: list[Any], visit: Callable[[Any, Path], None], cache: WalkCache
) -> bool:
    """The fast path for a dict that has strings for keys and leads to tensors, as most of a state
    does. Appends each plain tensor or DTensor in it to `leaves` with its path, and calls `visit`
    for every other item. For any other node it does nothing, and returns False."""
    if type(node) is collections.OrderedDict:
        node = dict(node.items())
    return type(node) is dict and _extension.walk_dicts(node, path, leaves, visit, cache)


class LayoutSignature(NamedTuple):
    """The paths of a list of leaves, and its simple leaves' dtypes, devices, shapes, strides and
    shardings. It keeps no tensor or process group alive."""

    numbers: bytes
    objects: list[Any]
    meshes: list[weakref.ref[Any]]
    """`numbers` has the ids of these meshes, which identify them only while they are alive."""
    hints: bytearray
    """The addresses at which the leaves' objects were last seen, which the next scan prefetches."""


class TensorScan:
    """One pass over a list of (path, leaf). A leaf is simple if it is a plain tensor, or a DTensor
    around one, that has real numbers in plain host or CUDA memory."""

    tensors: list[Any]
    """For each leaf, the plain tensor that has its memory; None unless the leaf is simple."""
    addresses: "array[int]"
    """For each leaf, the address of its memory; 0 unless the leaf is simple."""
    others: list[int]
    """The positions of the leaves that are not simple."""
    signature: LayoutSignature
    """It is the very object `last` if the layout has not changed."""

    def __init__(self, leaves: list[Any], last: LayoutSignature | None) -> None:
        found = None
        if last and all(mesh() is not None for mesh in last.meshes):
            found = _extension.scan_leaves(leaves, last.objects, last.hints, True)
        if last and found and found[3] == last.numbers:
            self.signature = last
        else:
            objects: list[Any] = []
            found = _extension.scan_leaves(leaves, objects, hints := bytearray(), False)
            assert found
            meshes = {id(mesh): weakref.ref(mesh) for mesh in found[4]}
            self.signature = LayoutSignature(found[3], objects, [*meshes.values()], hints)
        self.tensors, self.addresses, self.others = found[0], array("Q", found[1]), found[2]

    def has_found(self, number: int, shards: list[torch.Tensor]) -> bool:
        """Whether `shards` is exactly the one tensor that the scan has found for this leaf."""
        same = len(shards) == 1 and shards[0] is self.tensors[number]
        return same and shards[0].data_ptr() == self.addresses[number]
