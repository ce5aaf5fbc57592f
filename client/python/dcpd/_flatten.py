"""A state as the leaves that a save stores."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from . import _arrays
from ._binding import Leaf
from ._classes import SCALARS, Instance, as_record, take_apart
from ._generators import GlobalGenerators, kind_of
from ._lazy import memory_of
from ._notes import GROUPS, node_note
from ._optimizer import NamedOptimizer, Scopes, optimizer_view
from ._order import ObjectQueue
from ._paths import RANK, Path, Position, dotted, is_rank
from ._rank_local import RankLocal
from ._scan import walk
from ._subclass import SUBCLASS, Wrapper, is_wrapper, memories_of, unwrap
from ._tree import (
    as_key,
    check_depth,
    check_top,
    children,
    holds_tensors,
    is_container,
    is_plain_object,
    is_stateful,
    is_tensor,
    items_of,
)
from ._values import encode


def _has_keys(node: Any, path: Path, depth: int = 0) -> bool:
    """Whether it is a mapping with keys that a path can name, or a list with one in it."""
    if isinstance(node, Mapping):
        return bool(node) and all(as_key(key) is not None for key in node)
    if not isinstance(node, list):
        return False
    check_depth(path, depth)
    return any(_has_keys(item, path, depth + 1) for item in node)


def _reaches_tensors(node: Any, above: tuple[int, ...] = ()) -> bool:
    """Whether attributes and items lead to a tensor or an array. Raises RecursionError where only
    a pickle would do: for an object that contains itself, or that has a module in it."""
    if type(node) in SCALARS or is_tensor(node) or _arrays.is_array(node):
        return type(node) not in SCALARS
    if id(node) in above or len(above) > 16 or is_stateful(node):
        raise RecursionError
    if not is_container(node) and not is_plain_object(node):
        return False
    return sum(_reaches_tensors(item, (*above, id(node))) for item in items_of(node)) > 0


class _Part(NamedTuple):
    """The leaves of the state itself or of one object in it, until they are put in their place."""

    leaves: list[Leaf]
    objects: list[tuple[int, "_Part"]]  # each with the number of leaves that come before it
    scopes: Scopes
    modules: tuple[torch.nn.Module, ...]  # whose state this is a part of


class Flattener:
    """With `find_changing`, it also finds the memory that a forward pass may change."""

    def __init__(self, rank: int, world_size: int, allow_pickle: bool, find_changing: bool) -> None:
        self._rank, self._world_size = rank, world_size
        self._allow_pickle, self._find_changing = allow_pickle, find_changing
        self._queue = ObjectQueue()
        self._notes: list[Leaf] = []
        self._groups: list[tuple[dict[str, Any], Path]] = []
        self._part = _Part([], [], (), ())
        self.leaves: list[Leaf] = []
        self.objects: list[Any] = []
        self.changing: set[int] = set()

    def add(self, node: Any, path: Path = ()) -> None:
        top = self._part = _Part([], [], ((path, node),), ())
        self._visit(node, path)
        self._queue.run()
        self._part = top
        while self._groups:
            self._visit(*self._groups.pop(0))
        self._queue.run()
        self._gather(top)
        self.leaves += self._notes
        self._notes = []

    def _gather(self, part: _Part) -> None:
        if self._find_changing and part.modules:
            self._note_all_but_parameters(part)
        if not self.leaves and not part.objects:
            self.leaves = part.leaves
            return
        done = 0
        for count, inner in part.objects:
            self.leaves += part.leaves[done:count]
            self._gather(inner)
            done = count
        self.leaves += part.leaves[done:]

    def _note(self, path: Path, aspect: str, value: Any) -> None:
        self._notes.append((node_note(path, aspect), self._encode(value, path)))

    def _encode(self, value: Any, path: Path) -> bytes:
        return encode(value, path, self._allow_pickle)

    def _visit(self, node: Any, path: Path, of_object: bool = False) -> None:
        leaves = self._part.leaves
        if type(node) is dict and walk(node, path, leaves, self._visit):
            return
        if path and type(node) in SCALARS:
            leaves.append((path, self._encode(node, path)))
            return
        if is_stateful(node) or (path and kind_of(node)):
            self._defer(node, path)
            return
        if not path:
            check_top(node)
        if is_tensor(node):
            self._add_tensor(Wrapper(node, path) if is_wrapper(node) else node, path)
        elif _arrays.is_array(node):
            self._note(
                path, "class", (_arrays.ARRAY, {"dtype": _arrays.describe_dtype(node.dtype)})
            )
            leaves.append((path, tensor := _arrays.as_tensor(node)))
            self.changing.add(memory_of(tensor))
        elif isinstance(node, RankLocal):
            check_depth(path, 1)
            self._visit(node.value, (*path, Position(RANK, self._rank)))
        # Ranks may hold different keys of one mapping, so its entries are leaves of their own.
        elif not path or _has_keys(node, path) or holds_tensors(node, path, or_arrays=True):
            self._visit_container(node, path, of_object)
        elif isinstance(node, Mapping) and not node:
            self._note_class(node, path, of_object)
            leaves.append((path, self._encode({}, path)))
        elif self._allow_pickle and self._is_worth_opening(node):
            self._visit_container(node, path, False)
        else:
            leaves.append((path, self._encode(node, path)))

    @staticmethod
    def _is_worth_opening(node: Any) -> bool:
        """A pickle would hide the tensors in an object from sharding, and copy them."""
        try:
            return _reaches_tensors(node)
        except RecursionError:
            return False

    def _note_class(self, node: Any, path: Path, of_object: bool) -> None:
        # Every module's state is an OrderedDict, and nothing depends on that.
        skipped = of_object and type(node).__name__ == "OrderedDict" and hasattr(node, "_metadata")
        if path and type(node) not in (dict, list, tuple) and not skipped:
            parts: Instance = take_apart(node) or as_record(node)
            self._note(path, "class", (parts.name, parts.detail))

    def _visit_container(self, node: Any, path: Path, of_object: bool) -> None:
        self._note_class(node, path, of_object)
        if type(node) is not dict and walk(node, path, self._part.leaves, self._visit):
            return
        length = None
        for subscript, below, item in children(node, path):
            if isinstance(below[-1], Position):
                length = subscript + 1
            elif type(subscript) is not type(below[-1]) or subscript != below[-1]:
                self._note(below, "key", subscript)
            self._visit(item, below)
        # The ranks' lists merge by position, which would make all as long as the longest.
        if length and self._world_size > 1 and not any(map(is_rank, path)):
            self._note(path, "length", length)

    def _add_tensor(self, tensor: Any, path: Path) -> None:
        inner = unwrap(tensor)
        if isinstance(tensor, Wrapper):
            outer = inner if isinstance(inner, Wrapper) else tensor
            self._note(path, "class", (SUBCLASS, outer.detail()))
        if not isinstance(inner, Wrapper):
            self._part.leaves.append((path, inner))
            return
        for name, part in inner.parts().items():
            self._add_tensor(part, (*path, name))

    def _defer(self, node: Any, path: Path) -> None:
        outer = self._part
        check_depth(path, len(outer.scopes) // 2)
        own = (node,) if isinstance(node, torch.nn.Module) else ()
        part = _Part([], [], outer.scopes, outer.modules + own)
        outer.objects.append((len(outer.leaves), part))
        last = isinstance(node, GlobalGenerators) or not is_stateful(node)
        self._queue.add(path, last, functools.partial(self._ask, node, path, part))

    def _ask(self, node: Any, path: Path, part: _Part) -> None:
        if not is_stateful(node):
            part.leaves.append((path, self._encode(node, path)))
            return
        self.objects.append(node)
        state, optimizer = optimizer_view(node, part.scopes, path)
        if optimizer:
            state = optimizer.named()
            self._note_groups(state["param_groups"], path)
        if isinstance(optimizer, NamedOptimizer):
            self._note(path, "dtypes", optimizer.dtypes())
        self._part = part._replace(scopes=(*part.scopes, (path, state)))
        self._visit(state, path, of_object=True)

    def _note_groups(self, groups: list[dict[str, Any]], path: Path) -> None:
        """The stages of a pipeline have different groups under one key."""
        for group in groups:
            if self._world_size > 1 and group["params"] and isinstance(group["params"][0], str):
                self._groups.append((group, (*GROUPS, dotted(path), group["params"][0])))

    def _note_all_but_parameters(self, part: _Part) -> None:
        parameters = (p for module in part.modules for p in module.parameters())
        addresses = {memory.data_ptr() for p in parameters for memory in memories_of(p)}
        for _, leaf in part.leaves:
            # FSDP1 makes its sharded tensors anew for each state_dict().
            if not hasattr(leaf, "local_shards"):
                others = (m for m in memories_of(leaf) if m.data_ptr() not in addresses)
                self.changing.update(map(memory_of, others))
