"""The loops that run once for each tensor. They are in C, in client/python/walk."""

import collections
import ctypes
import functools
import sys
import weakref
from array import array
from collections.abc import Callable
from ctypes import byref, py_object
from typing import Any

import torch

from ._library import open_beside
from ._paths import Path
from ._shards import loaded_class

_NAMES = ("__dict__", "_local_tensor", "_spec", "tensor_meta", "placements", "mesh", "shard_order")
_HOOKS = ("global_shape", "__create_write_items__")


class _Known(ctypes.Structure):
    _fields_ = (("objects", py_object * 17),)


class _Findings(ctypes.Structure):
    _fields_ = (("lists", py_object * 4), ("addresses", ctypes.c_void_p))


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
    this appends each tensor below it with its path, and visits all else. Returns False, and does
    nothing, for any other node."""
    if type(node) is collections.OrderedDict:
        node = dict(node.items())
    return type(node) is dict and bool(_lib.dcpd_walk(_known(), node, path, leaves, visit))


class Survey:
    """A look at a list of paths and leaves. A leaf is simple if it is a plain tensor or a DTensor,
    of real numbers in plain memory."""

    def __init__(self, leaves: list[Any]) -> None:
        labels: list[Any] = []
        meshes: list[Any] = []
        self.tensors: list[Any] = []
        """For each leaf, the tensor that has its memory; False unless it is simple."""
        self.addresses = array("Q", bytes(8 * len(leaves)))
        """Likewise, or 0."""
        self.others: list[int] = []
        """The numbers of the leaves that are not simple."""
        findings = _Findings(
            (labels, meshes, self.tensors, self.others), self.addresses.buffer_info()[0]
        )
        marks = _lib.dcpd_survey(_known(), leaves, len(leaves), byref(findings))
        self.form = Form(marks, labels, meshes)

    def has_found(self, number: int, shards: list[torch.Tensor]) -> bool:
        """Whether the leaf is simple, and that is all there is to it."""
        own = len(shards) == 1 and shards[0] is self.tensors[number]
        return own and shards[0].data_ptr() == self.addresses[number]


class Form:
    """The paths of a survey, and its simple leaves' dtypes, devices, shapes, strides and shardings.
    It keeps no tensor or process group alive."""

    def __init__(self, marks: bytes, labels: list[Any], meshes: list[Any]) -> None:
        self._marks, self._labels = marks, labels
        # The marks have their ids, which mean the same only while they live.
        self._meshes = [*map(weakref.ref, {id(mesh): mesh for mesh in meshes}.values())]

    def holds_for(self, later: "Form") -> bool:
        alive = all(mesh() is not None for mesh in self._meshes)
        return alive and self._marks == later._marks and self._labels == later._labels
