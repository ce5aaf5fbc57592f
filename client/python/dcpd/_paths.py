"""Key paths: the way from the top of a state down to a leaf."""

from collections.abc import Iterable
from typing import Any, NamedTuple

# As in dcp.h.
NAME, NUMBER, LIST, TUPLE = 1, 2, 3, 4
MAX_DEPTH = 128


class Position(NamedTuple):
    """A place in a list or tuple, as opposed to an integer key of a mapping."""

    kind: int
    number: int


Key = str | int | Position
Path = tuple[Key, ...]


def dotted(path: Path) -> str:
    return ".".join(str(key.number if isinstance(key, Position) else key) for key in path)


class _Branch(dict[Key, Any]):
    """A container under construction."""


def assemble(leaves: Iterable[tuple[Path, Any]]) -> Any:
    """The nested containers that hold these leaves. Gaps in a list are None."""
    top = _Branch()
    for path, leaf in leaves:
        if not path:
            return leaf
        branch = top
        for key in path[:-1]:
            branch = branch.setdefault(key, _Branch())
        branch[path[-1]] = leaf
    return _finish(top)


def _finish(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    positions = [key for key in node if isinstance(key, Position)]
    if not positions:
        return {key: _finish(item) for key, item in node.items()}
    items: list[Any] = [None] * (max(positions).number + 1)
    for key in positions:
        items[key.number] = _finish(node[key])
    return tuple(items) if positions[0].kind == TUPLE else items
