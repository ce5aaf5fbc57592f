"""Describes the caller's state as the target of a load. Its tensors are filled in place. Every
other node is a slot, which receives all that was saved at its path."""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ._bound_state import StateBinder
from ._classes import SCALARS, AllowedClasses
from ._errors import CheckpointError
from ._generators import GlobalGenerators
from ._load_targets import default_device
from ._object_order import ObjectQueue
from ._optimizer import FlatOptimizer, OptimizerState, Scopes, optimizer_view
from ._paths import RANK, Path, Position, dotted, is_under, unwrapped
from ._rank_local import RankLocal
from ._restore import EXACT, Apply, RestoreMode
from ._scan import TensorScan, walk
from ._shards import is_dtensor
from ._subclass import Wrapper, is_wrapper, unwrap
from ._tied_tensors import find_ties
from ._tree import (
    check_depth,
    check_top,
    children,
    holds_tensors,
    is_container,
    is_stateful,
    is_tensor,
    items_of,
)


@dataclasses.dataclass
class Slot:
    old: Any
    mode: RestoreMode
    optimizer: OptimizerState | None = None
    apply: Apply | None = None
    """The planned change, once the slot has been found in the checkpoint."""


@dataclasses.dataclass
class StatefulObject:
    """An object of the state, with what its state_dict() has returned."""

    node: Any
    state: Any


class Template:
    def __init__(self, state: Any, rank: int, classes: AllowedClasses, binder: StateBinder) -> None:
        self._cache = binder.walk_cache
        self._cache.rewind()
        self.state, self.own, self.classes = state, Position(RANK, rank), classes
        self.tensors: list[tuple[Path, Any]] = []
        self.slots: dict[Path, Slot] = {}
        # The keys are each object's path and id.
        self.objects: dict[tuple[Path, int], StatefulObject] = {}
        self.rank_locals: dict[Path, RankLocal[Any]] = {}
        self.allocated: dict[Path, torch.Tensor] = {}
        """New tensors that replace the state's meta tensors."""
        self.unwrapped: dict[Path, Any] = {}
        """The tensor subclasses that are represented in `tensors` by their inner tensor."""
        self.resizable: dict[Path, Slot] = {}
        """Tensors that become slots if they were saved with another shape."""
        self.replaceable: dict[Path, Slot] = {}
        """Containers that become slots if they were saved as one value, or with more items."""
        self._queue = ObjectQueue()
        self._mode = RestoreMode()
        self._scopes: Scopes = (((), state),)
        self._visit(state, ())
        own_count = len(self.tensors)
        self._queue.run()

        self._scanned = self.tensors.copy()
        scan = binder.scan(self._scanned)
        for number in scan.others:
            path, tensor = self.tensors[number]
            if torch.nn.parameter.is_lazy(tensor) and number >= own_count:
                self.resizable[path] = Slot(None, EXACT)
            # Meta tensors are replaced only outside objects, since an object would keep its own
            # tensor.
            elif number < own_count and _is_meta(tensor):
                self.allocated[path] = _allocate(tensor)
                self.tensors[number] = (path, self.allocated[path])
        # The fast walk also descends into a module's extra state, whose tensors may have been saved
        # with other shapes.
        keys = set(itertools.chain.from_iterable(map(operator.itemgetter(0), self.tensors)))
        extra = set(filter(_is_extra_state, keys))
        for path, tensor in self.tensors if extra else ():
            if not extra.isdisjoint(path):
                self.resizable[path] = Slot(tensor, EXACT)
        self.ties = find_ties(self.tensors, scan)
        self._scan = scan

    def scan_of(self, leaves: list[Any]) -> TensorScan | None:
        """Returns the scan of the template's tensors, if `leaves` is exactly what it covered."""
        scanned = self._scanned
        same = len(leaves) == len(scanned) and all(map(operator.is_, leaves, scanned))
        return self._scan if same else None

    def _add_slot(self, node: Any, path: Path, mode: RestoreMode) -> None:
        self.classes.add_from(node)
        self.slots[path] = Slot(node, mode)

    def _visit(self, node: Any, path: Path) -> None:
        mode = self._mode
        if path and type(node) in SCALARS:
            self.slots[path] = Slot(node, mode)
            return
        if type(node) is not dict and is_stateful(node):
            check_depth(path, len(self._scopes) // 2)
            ask = functools.partial(self._visit_object, node, path, self._scopes)
            self._queue.add(path, isinstance(node, GlobalGenerators), ask)
            return
        if not path:
            check_top(node)
        if isinstance(node, RankLocal):
            check_depth(path, 1)
            self.rank_locals[path] = node
            self._visit(node.value, (*path, self.own))
        elif isinstance(node, OptimizerState):
            self.slots[path] = Slot(node, mode, node)
        elif (mode.exact or (path and _is_extra_state(path[-1]))) and not _holds_objects(
            node, path
        ):
            self._add_slot(node, path, EXACT)
        elif is_tensor(node):
            self._visit_tensor(node, path)
        elif mode.exact or not walk(node, path, self.tensors, self._visit, self._cache):
            self._visit_other(node, path)

    def _visit_tensor(self, node: Any, path: Path) -> None:
        inner = unwrap(Wrapper(node, path)) if is_wrapper(node) else node
        if isinstance(inner, Wrapper):
            self.classes.add(type(inner.local))
            self.slots[path] = Slot(node, self._mode)
            return
        self.tensors.append((path, inner))
        if inner is not node:
            self.classes.add(type(getattr(node, "_local_tensor", node)))
            self.unwrapped[path] = node

    def _visit_other(self, node: Any, path: Path) -> None:
        # A deque is a slot even if it holds tensors, since its length is part of its state.
        queue = isinstance(node, collections.deque)
        if node is not self.state and (
            not holds_tensors(node, path) or (queue and not _holds_objects(node, path))
        ):
            self._add_slot(node, path, self._mode)
            return
        self.classes.add(type(node))
        if path and not isinstance(node, Mapping):
            self.replaceable[path] = Slot(node, self._mode)
        for _, below, item in children(node, path):
            self._visit(item, below)

    def _visit_object(self, node: Any, path: Path, scopes: Scopes) -> None:
        if not callable(getattr(node, "load_state_dict", None)):
            raise CheckpointError(
                f"'{dotted(path)}' is a {type(node).__name__}, which has no load_state_dict()"
            )
        state, optimizer = optimizer_view(node, scopes, path)
        self.objects[path, id(node)] = StatefulObject(node, state)
        if isinstance(optimizer, FlatOptimizer):
            optimizer.find_parameters()
        if optimizer:
            self.classes.add_from(state)
            self.slots[path] = Slot(state, EXACT, optimizer)
            return
        is_module = isinstance(node, torch.nn.Module)
        # A rank-local object, such as a data loader, may have been saved with other keys and shapes
        # than it has when it is new.
        self._mode = EXACT if self.own in path and not is_module else RestoreMode(in_place=False)
        if isinstance(node, torch.optim.lr_scheduler.LRScheduler):
            self._add_slot(state, path, self._mode._replace(fill=False))
            return
        self._scopes, first = (*scopes, (path, state)), len(self.tensors)
        if is_module and isinstance(state, dict) and any(map(_is_extra_state, state)):
            self._visit_other(state, path)
        else:
            self._visit(state, path)
        own_sizes = set(_resized_by(node)) if is_module else set()
        for below, tensor in self.tensors[first:] if own_sizes or not is_module else ():
            plain = type(tensor) is torch.Tensor
            if plain and (below[-1] in own_sizes if is_module else not tensor.numel()):
                self.resizable[below] = Slot(tensor, EXACT)

    def names_to_describe(self) -> list[str] | None:
        """Returns the names of the sub-trees whose loading depends on what the checkpoint has, or
        None for the whole checkpoint."""
        if () in self.slots:
            return None
        own = [(*path, self.own) for path in self.rank_locals]
        tied = (path for paths in self.ties for path in paths)
        paths = (*self.slots, *self.resizable, *self.replaceable, *self.unwrapped, *own, *tied)
        names = list(map(dotted, paths))
        return list(dict.fromkeys((*names, *map(unwrapped, names))))

    def drop(self, above: Path) -> None:
        """Removes everything at or below a path from the load."""
        self.tensors = [pair for pair in self.tensors if not is_under(pair[0], above)]
        tables: tuple[dict[Path, Any], ...] = (
            *(self.slots, self.rank_locals, self.allocated),
            *(self.resizable, self.replaceable, self.unwrapped),
        )
        for table in tables:
            for path in [path for path in table if is_under(path, above)]:
                del table[path]
        for key in [key for key in self.objects if is_under(key[0], above)]:
            del self.objects[key]


def _is_extra_state(key: Any) -> bool:
    """Whether the key is that of a module's extra state, which set_extra_state() must get exactly
    as it was saved."""
    return type(key) is str and key.endswith("_extra_state")


def _holds_objects(node: Any, path: Path, depth: int = 0) -> bool:
    """Whether the node contains something that a slot cannot restore: a RankLocal, or an object
    with a state_dict() or with checkpointing hooks."""
    if type(node) in SCALARS or isinstance(node, torch.Tensor):
        return False
    if isinstance(node, RankLocal) or is_stateful(node) or is_tensor(node):
        return True
    check_depth(path, depth)
    return is_container(node) and any(_holds_objects(i, path, depth + 1) for i in items_of(node))


def _resized_by(model: torch.nn.Module) -> Iterator[str]:
    """Yields the keys of the tensors whose modules customize their loading, and so may resize them.
    Quantization observers do that."""
    for prefix, module in model.named_modules():
        loader = type(module)._load_from_state_dict.__module__
        if module._load_state_dict_pre_hooks or not loader.startswith("torch.nn."):
            for name in (*module._buffers, *module._parameters):
                key = f"{prefix}.{name}" if prefix else name
                yield from (key, unwrapped(key))


def _is_meta(tensor: Any) -> bool:
    local = getattr(tensor, "_local_tensor", tensor)
    return type(local) is torch.Tensor and local.is_meta


def _allocate(meta: Any) -> torch.Tensor:
    if is_dtensor(meta):
        local = torch.empty_like(meta._local_tensor, device=meta.device_mesh.device_type)
        tensor: torch.Tensor = type(meta).from_local(
            local, meta.device_mesh, meta.placements, shape=meta.shape, stride=meta.stride()
        )
        return tensor
    tensor = torch.empty_like(meta, device=default_device())
    tensor.__dict__.update(meta.__dict__)
    return tensor
