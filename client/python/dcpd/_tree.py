"""Classifies the nodes of a state, and reads and replaces the items of containers."""

import collections
import copy
import numbers
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from ._arrays import is_array
from ._classes import (
    SCALARS,
    SEQUENCES,
    AllowedClasses,
    fields_of,
    is_frozen,
    is_record,
    pickles_as_attributes,
    set_attributes,
    to_parts,
)
from ._errors import CheckpointError
from ._generators import kind_of
from ._paths import LIST, MAX_DEPTH, TUPLE, Key, Path, Position, dotted
from ._rank_local import RankLocal


def is_stateful(node: Any) -> bool:
    # A dict that offers its keys as attributes may raise KeyError for any other name, so its class
    # is asked instead.
    owner = type(node) if isinstance(node, dict) else node
    return callable(getattr(owner, "state_dict", None)) and not isinstance(node, type)


def is_tensor(node: Any) -> bool:
    """Whether the node is a tensor, or any other object with PyTorch's checkpointing hooks."""
    return isinstance(node, torch.Tensor) or hasattr(type(node), "__create_write_items__")


def is_container(node: Any) -> bool:
    return isinstance(node, (Mapping, *SEQUENCES)) or is_record(node)


def is_plain_object(node: Any) -> bool:
    """Whether the node is an object of a user's class that keeps all its state in attributes."""
    kind: type = type(node)
    return (
        kind.__module__ != "builtins" and pickles_as_attributes(kind) and not isinstance(node, type)
    )


def check_depth(path: Path, extra: int = 0) -> None:
    if len(path) + extra > MAX_DEPTH:
        raise CheckpointError(
            f"'{dotted(path[:4])}' contains itself, or is nested more than {MAX_DEPTH} deep"
        )


def items_of(node: Any) -> Iterable[Any]:
    if isinstance(node, SEQUENCES):
        return node
    return (node if isinstance(node, Mapping) else fields_of(node)).values()


def holds_tensors(node: Any, path: Path, or_arrays: bool = False, depth: int = 0) -> bool:
    """Whether there is a tensor, a RankLocal or an object with a state_dict() in or under it.
    With `or_arrays`, NumPy's arrays and random generators count too."""
    if type(node) in SCALARS:
        return False
    if is_tensor(node) or isinstance(node, RankLocal) or is_stateful(node):
        return True
    if not is_container(node):
        return or_arrays and (is_array(node) or kind_of(node) is not None)
    check_depth(path, depth)
    return any(holds_tensors(item, path, or_arrays, depth + 1) for item in items_of(node))


def as_key(key: Any) -> Key | None:
    """Converts a mapping's key to the equal key of a path. Returns None unless it is a string or a
    64-bit integer."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return int(key) if -(2**63) <= int(key) < 2**63 else None
    return None


def children(node: Any, path: Path) -> Iterator[tuple[Any, Path, Any]]:
    """Yields the subscript, the path and the item, for each item or field of a container. A key
    that is not a string or an integer becomes its str() in the path, as in torch DCP."""
    check_depth(path, 1)
    if isinstance(node, SEQUENCES):
        kind = TUPLE if isinstance(node, tuple) else LIST
        for number, item in enumerate(node):
            yield number, (*path, Position(kind, number)), item
        return
    items = node if isinstance(node, Mapping) else fields_of(node)
    spelled: set[str] = set()
    for subscript, item in items.items():
        key = subscript if type(subscript) is str else as_key(subscript)
        if key is None:
            if isinstance(subscript, torch.Tensor):
                where = f"'{dotted(path)}'" if path else "the state"
                raise CheckpointError(f"{where} has a tensor for a key; use its name instead")
            key = str(sorted(subscript, key=repr) if type(subscript) is frozenset else subscript)
            while key in items or key in spelled:
                key += "#"
            spelled.add(key)
        yield subscript, (*path, key), item


def with_items(node: Any, changes: Mapping[Any, Any], in_place: bool) -> Any:
    """Returns the container with the items in `changes` replaced. It is changed itself if
    `in_place` is set and it is mutable; otherwise the result is a copy."""
    if in_place and not changes:
        return node
    mapping = isinstance(node, Mapping)
    if isinstance(node, tuple) or (mapping and not isinstance(node, MutableMapping)):
        parts = to_parts(node)
        assert parts
        content = (
            parts.content | changes
            if mapping
            else tuple(changes.get(number, item) for number, item in enumerate(node))
        )
        return AllowedClasses(False).builder(parts, type(node))(content)
    if not in_place or is_frozen(node):
        node = shallow_copy(node)
    if not isinstance(node, MutableMapping | list | collections.deque):
        return set_attributes(node, changes)
    for subscript, item in changes.items():
        node[subscript] = item
    return node


def shallow_copy(node: Any) -> Any:
    """Copies a mutable container. For some classes, copy.copy() would share the storage of the
    items, or run a constructor that needs arguments."""
    if type(node) in (dict, list, collections.OrderedDict) or is_record(node):
        return copy.copy(node)
    parts = to_parts(node)
    if parts is None:
        return copy.copy(node)
    made = AllowedClasses(False).builder(parts, type(node))(parts.content)
    if isinstance(node, collections.defaultdict):
        made.default_factory = node.default_factory
    return made


def check_top(node: Any) -> None:
    if not isinstance(node, Mapping) and not is_record(node):
        raise CheckpointError(
            "a state must be a mapping, a dataclass, or an object whose state_dict() is one, not a "
            f"{type(node).__name__}; wrap it in a dict"
        )
