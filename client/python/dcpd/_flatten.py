"""Flattens a state into the list of leaves that a save stores."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from . import _arrays
from ._annotations import GROUPS, annotation_path
from ._bound_state import Leaf
from ._classes import SCALARS, ObjectParts, as_record, to_parts
from ._extension import WalkCache, encode_plain
from ._generators import GlobalGenerators, kind_of
from ._lazy import storage_id
from ._module_state import state_for_save
from ._object_order import ObjectQueue
from ._optimizer import NamedOptimizer, Scopes, optimizer_view
from ._paths import MAX_DEPTH, RANK, Path, Position, dotted, is_rank
from ._rank_local import RankLocal
from ._scan import walk
from ._subclass import SUBCLASS, Wrapper, is_wrapper, plain_tensors_of, unwrap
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
    """Whether the node is a non-empty mapping whose keys are all strings or integers, or a list
    that contains such a mapping."""
    if isinstance(node, Mapping):
        return bool(node) and all(as_key(key) is not None for key in node)
    if not isinstance(node, list):
        return False
    check_depth(path, depth)
    return any(_has_keys(item, path, depth + 1) for item in node)


def _reaches_tensors(node: Any, above: tuple[int, ...] = ()) -> bool:
    """Whether the node's attributes and items lead to a tensor or an array. Raises RecursionError
    if the node can only be pickled, because it contains itself or an object with a state_dict()."""
    if type(node) in SCALARS or is_tensor(node) or _arrays.is_array(node):
        return type(node) not in SCALARS
    if id(node) in above or len(above) > 16 or is_stateful(node):
        raise RecursionError
    if not is_container(node) and not is_plain_object(node):
        return False
    return sum(_reaches_tensors(item, (*above, id(node))) for item in items_of(node)) > 0


def _is_module(node: Any) -> bool:
    """A subclass that has skipped Module.__init__() counts as any other object."""
    return (
        isinstance(node, torch.nn.Module)
        and hasattr(node, "_modules")
        and not isinstance(node, torch.optim.Optimizer)
    )


class _Section(NamedTuple):
    """The leaves of the state itself, or of one object in it. Objects are visited in sorted order,
    so their leaves are collected apart and merged into the state's order at the end."""

    leaves: list[Leaf]
    # The sections of the objects in this one, each with the number of leaves that precede it.
    objects: list[tuple[int, "_Section"]]
    scopes: Scopes
    # The modules whose state_dict() this section is, or is inside of.
    modules: tuple[torch.nn.Module, ...]


class Flattener:
    """Collects a state's `leaves`, and its `objects` that have a state_dict(). With
    `find_changing`, it also collects in `changing` the storages that a forward pass may change."""

    def __init__(
        self, rank: int, world_size: int, allow_pickle: bool, find_changing: bool, cache: WalkCache
    ) -> None:
        self._cache = cache
        cache.rewind()
        self._rank, self._world_size = rank, world_size
        self._allow_pickle, self._find_changing = allow_pickle, find_changing
        self._queue = ObjectQueue()
        self._annotations: list[Leaf] = []
        self._groups: list[tuple[dict[str, Any], Path]] = []
        self._section = _Section([], [], (), ())
        self.leaves: list[Leaf] = []
        self.objects: list[Any] = []
        self.modules: list[torch.nn.Module] = []
        """The modules among the `objects`, and all their submodules."""
        self.changing: set[int] = set()

    def add(self, node: Any, path: Path = ()) -> None:
        top = self._section = _Section([], [], ((path, node),), ())
        self._visit(node, path)
        self._queue.run()
        self._section = top
        while self._groups:
            self._visit(*self._groups.pop(0))
        self._queue.run()
        self._gather(top)
        self.leaves += self._annotations
        self._annotations = []

    def _gather(self, section: _Section) -> None:
        if self._find_changing and section.modules:
            self._collect_non_parameters(section)
        if not self.leaves and not section.objects:
            self.leaves = section.leaves
            return
        done = 0
        for count, inner in section.objects:
            self.leaves += section.leaves[done:count]
            self._gather(inner)
            done = count
        self.leaves += section.leaves[done:]

    def _annotate(self, path: Path, aspect: str, value: Any) -> None:
        self._annotations.append((annotation_path(path, aspect), self._encode(value, path)))

    def _encode(self, value: Any, path: Path) -> bytes:
        return encode(value, path, self._allow_pickle)

    def _visit(self, node: Any, path: Path, of_object: bool = False) -> None:
        leaves = self._section.leaves
        if type(node) is dict and walk(node, path, leaves, self._visit, self._cache):
            return
        if path and (encoded := encode_plain(node, MAX_DEPTH - len(path))):
            leaves.append((path, encoded))
            return
        if is_stateful(node) or (path and kind_of(node)):
            self._defer(node, path)
            return
        if not path:
            check_top(node)
        if is_tensor(node):
            self._add_tensor(Wrapper(node, path) if is_wrapper(node) else node, path)
        elif _arrays.is_array(node):
            self._annotate(
                path, "class", (_arrays.ARRAY, {"dtype": _arrays.describe_dtype(node.dtype)})
            )
            leaves.append((path, tensor := _arrays.as_tensor(node)))
            self.changing.add(storage_id(tensor))
        elif isinstance(node, RankLocal):
            check_depth(path, 1)
            self._visit(node.value, (*path, Position(RANK, self._rank)))
        # Ranks may hold different keys of one mapping, so each entry becomes a separate leaf.
        elif not path or _has_keys(node, path) or holds_tensors(node, path, or_arrays=True):
            self._visit_container(node, path, of_object)
        elif isinstance(node, Mapping) and not node:
            self._annotate_class(node, path, of_object)
            leaves.append((path, self._encode({}, path)))
        elif self._allow_pickle and self._should_split(node):
            self._visit_container(node, path, False)
        else:
            leaves.append((path, self._encode(node, path)))

    @staticmethod
    def _should_split(node: Any) -> bool:
        """Whether to save an object attribute by attribute. A pickle would copy the tensors in it,
        and could not shard them."""
        try:
            return _reaches_tensors(node)
        except RecursionError:
            return False

    def _annotate_class(self, node: Any, path: Path, of_object: bool) -> None:
        # Every module's state is an OrderedDict, and loading does not depend on that class.
        skipped = of_object and type(node).__name__ == "OrderedDict" and hasattr(node, "_metadata")
        if path and type(node) not in (dict, list, tuple) and not skipped:
            parts: ObjectParts = to_parts(node) or as_record(node)
            self._annotate(path, "class", (parts.name, parts.detail))

    def _visit_container(self, node: Any, path: Path, of_object: bool) -> None:
        self._annotate_class(node, path, of_object)
        if type(node) is not dict and walk(
            node, path, self._section.leaves, self._visit, self._cache
        ):
            return
        length = None
        for subscript, below, item in children(node, path):
            if isinstance(below[-1], Position):
                length = subscript + 1
            elif type(subscript) is not type(below[-1]) or subscript != below[-1]:
                self._annotate(below, "key", subscript)
            self._visit(item, below)
        # The ranks' lists are merged by position. Without its own length, each would be loaded as
        # long as the longest.
        if length and self._world_size > 1 and not any(map(is_rank, path)):
            self._annotate(path, "length", length)

    def _add_tensor(self, tensor: Any, path: Path) -> None:
        inner = unwrap(tensor)
        if isinstance(tensor, Wrapper):
            outer = inner if isinstance(inner, Wrapper) else tensor
            self._annotate(path, "class", (SUBCLASS, outer.detail()))
        if not isinstance(inner, Wrapper):
            self._section.leaves.append((path, inner))
            return
        for name, part in inner.parts().items():
            self._add_tensor(part, (*path, name))

    def _defer(self, node: Any, path: Path) -> None:
        """Queues an object or a generator, which all ranks must visit in the same order."""
        outer = self._section
        check_depth(path, len(outer.scopes) // 2)
        own = (node,) if isinstance(node, torch.nn.Module) else ()
        section = _Section([], [], outer.scopes, outer.modules + own)
        outer.objects.append((len(outer.leaves), section))
        last = isinstance(node, GlobalGenerators) or not is_stateful(node)
        self._queue.add(path, last, functools.partial(self._visit_object, node, path, section))

    def _visit_object(self, node: Any, path: Path, section: _Section) -> None:
        if not is_stateful(node):
            section.leaves.append((path, self._encode(node, path)))
            return
        self.objects.append(node)
        if _is_module(node):
            submodules = list(node.modules())
            self.modules += submodules
            state, optimizer = state_for_save(node, submodules), None
        else:
            state, optimizer = optimizer_view(node, section.scopes, path)
        if optimizer:
            state = optimizer.named()
            self._annotate_groups(state["param_groups"], path)
        if isinstance(optimizer, NamedOptimizer):
            self._annotate(path, "dtypes", optimizer.dtypes())
        self._section = section._replace(scopes=(*section.scopes, (path, state)))
        self._visit(state, path, of_object=True)

    def _annotate_groups(self, groups: list[dict[str, Any]], path: Path) -> None:
        """Records this rank's parameter groups, since the stages of a pipeline have different
        groups under the same key."""
        for group in groups:
            if self._world_size > 1 and group["params"] and isinstance(group["params"][0], str):
                self._groups.append((group, (*GROUPS, dotted(path), group["params"][0])))

    def _collect_non_parameters(self, section: _Section) -> None:
        """Adds the storages in a module's state that are not parameters to `changing`."""
        parameters = (p for module in section.modules for p in module.parameters())
        addresses = {memory.data_ptr() for p in parameters for memory in plain_tensors_of(p)}
        for _, leaf in section.leaves:
            # FSDP1 creates new sharded tensors in each state_dict(), so nothing changes them later.
            if not hasattr(leaf, "local_shards"):
                others = (m for m in plain_tensors_of(leaf) if m.data_ptr() not in addresses)
                self.changing.update(map(storage_id, others))
