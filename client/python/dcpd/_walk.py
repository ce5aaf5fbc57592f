"""The loops that run once for each tensor. They are in C, in client/python/walk."""

import collections
import ctypes
import functools
import sys
import weakref
from array import array
from collections.abc import Callable
from ctypes import byref, py_object
from typing import Any, NamedTuple

import torch

from ._library import open_beside
from ._paths import Path
from ._shards import loaded_class

_NAMES = ("__dict__", "_local_tensor", "_spec", "tensor_meta", "placements", "mesh", "shard_order")
_HOOKS = ("global_shape", "__create_write_items__")

_IGNORED, _LISTED, _COMPARED = range(3)


class _Known(ctypes.Structure):
    _fields_ = (("objects", py_object * 17),)


class _Findings(ctypes.Structure):
    _fields_ = (
        ("lists", py_object * 4),
        ("addresses", ctypes.c_void_p),
        ("labelling", ctypes.c_int),
    )


_lib = open_beside("libwalk.so", ctypes.PyDLL)
_lib.dcpd_walk.argtypes = (ctypes.c_void_p, *[py_object] * 4)
_lib.dcpd_survey.argtypes = (ctypes.c_void_p, py_object, ctypes.c_ssize_t, ctypes.c_void_p)
_lib.dcpd_survey.restype = py_object


@functools.cache
def _known_with(dtensor: Any) -> Any:
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", False)
    types = (dict, str, torch.Tensor, torch.nn.Parameter, dtensor or False)
    names = map(sys.intern, _NAMES + _HOOKS)
    return byref(_Known((*types, exchange, torch.Tensor.is_neg, False, *names)))


def _known() -> Any:
    return _known_with(loaded_class("torch.distributed.tensor", "DTensor"))


def walk(node: Any, path: Path, leaves: list[Any], visit: Callable[[Any, Path], None]) -> bool:
    """Nearly all of a state is dicts with strings for keys, that lead to tensors. For such a node,
    this appends each plain tensor or DTensor below it with its path, and visits all else. Returns
    False, and does nothing, for any other node."""
    if type(node) is collections.OrderedDict:
        node = dict(node.items())
    return type(node) is dict and bool(_lib.dcpd_walk(_known(), node, path, leaves, visit))


class Form(NamedTuple):
    """The paths of a list of leaves, and its simple leaves' dtypes, devices, shapes, strides and
    shardings. It keeps no tensor or process group alive."""

    marks: bytes
    labels: list[Any]
    meshes: list[weakref.ref[Any]]  # The marks have their ids, which hold only while they live.


class Survey:
    """A look at a list of paths and leaves. A leaf is simple if it is a plain tensor or a DTensor,
    of real numbers in plain memory."""

    tensors: list[Any]
    """For each leaf, the tensor that has its memory; False unless it is simple."""
    addresses: "array[int]"
    """Likewise, or 0."""
    others: list[int]
    """The numbers of the leaves that are not simple."""

    def __init__(self, leaves: list[Any]) -> None:
        self._leaves = leaves

    def _take(self, labelling: int, labels: list[Any], meshes: list[Any]) -> Any:
        count = len(self._leaves)
        self.tensors, self.others, self.addresses = [], [], array("Q", bytes(8 * count))
        lists = (labels, meshes, self.tensors, self.others)
        findings = _Findings(lists, self.addresses.buffer_info()[0], labelling)
        return _lib.dcpd_survey(_known(), self._leaves, count, byref(findings))

    def take(self) -> None:
        self._take(_IGNORED, [], [])

    def take_with_form(self, last: Form | None) -> Form:
        """Returns `last` itself if that still holds."""
        alive = last and all(mesh() is not None for mesh in last.meshes)
        if last and alive and self._take(_COMPARED, last.labels, []) == last.marks:
            return last
        labels: list[Any] = []
        meshes: list[Any] = []
        marks = self._take(_LISTED, labels, meshes)
        return Form(marks, labels, [*map(weakref.ref, {id(m): m for m in meshes}.values())])

    def has_found(self, number: int, shards: list[torch.Tensor]) -> bool:
        """Whether the leaf is simple, and that is all there is to it."""
        own = len(shards) == 1 and shards[0] is self.tensors[number]
        return own and shards[0].data_ptr() == self.addresses[number]
