"""What the nodes of a state are."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ._errors import CheckpointError
from ._paths import LIST, MAX_DEPTH, TUPLE, Key, Path, Position, dotted
from ._rank_local import RankLocal

_SCALARS = frozenset((type(None), bool, int, float, str, bytes))


def is_stateful(node: Any) -> bool:
    return callable(getattr(node, "state_dict", None)) and not isinstance(node, type)


def is_tensor(node: Any) -> bool:
    """Also for any other object with PyTorch's checkpointing hooks."""
    return isinstance(node, torch.Tensor) or hasattr(type(node), "__create_write_items__")


def check_depth(path: Path, extra: int = 0) -> None:
    if len(path) + extra > MAX_DEPTH:
        raise CheckpointError(
            f"'{dotted(path[:4])}' contains itself, or is nested more than {MAX_DEPTH} deep"
        )


def holds_tensors(node: Any, path: Path, depth: int = 0) -> bool:
    """Whether there is a tensor, a RankLocal or an object with a state_dict() in or under it."""
    if type(node) in _SCALARS:
        return False
    if is_tensor(node) or isinstance(node, RankLocal) or is_stateful(node):
        return True
    if not isinstance(node, Mapping | list | tuple):
        return False
    check_depth(path, depth)
    items: Iterable[Any] = node.values() if isinstance(node, Mapping) else node
    return any(holds_tensors(item, path, depth + 1) for item in items)


def as_key(key: Any) -> Key | None:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return int(key)
    return None


def children(node: Any, path: Path) -> Iterator[tuple[Any, Path, Any]]:
    """For each item of a mapping, list or tuple: its subscript, its path and the item."""
    check_depth(path, 1)
    if isinstance(node, list | tuple):
        kind = LIST if isinstance(node, list) else TUPLE
        for number, item in enumerate(node):
            yield number, (*path, Position(kind, number)), item
        return
    for subscript, item in node.items():
        key = subscript if type(subscript) is str else as_key(subscript)
        if key is None:
            where = f"'{dotted(path)}'" if path else "the state"
            raise CheckpointError(
                f"{where} has the key {subscript!r}; the way to a tensor must go through strings "
                "and integers"
            )
        yield subscript, (*path, key), item


def check_top(node: Any) -> None:
    if not isinstance(node, Mapping):
        raise CheckpointError(
            "a state must be a mapping, or an object whose state_dict() is one, not a "
            f"{type(node).__name__}; wrap it in a dict"
        )
