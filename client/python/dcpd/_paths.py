"""Key paths: the way from the top of a state down to a leaf."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from . import _extension

# The kinds of a Position.
LIST, TUPLE, RANK = _extension.KEY_LIST, _extension.KEY_TUPLE, _extension.KEY_RANK
MAX_DEPTH = _extension.MAX_DEPTH

# The top-level key of what is saved beside a state. _notes.py says what that is.
NOTES = "__dcpd__"

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class Position(NamedTuple):
    """A place in a list or tuple, or a rank, as opposed to an integer key of a mapping."""

    kind: int
    number: int


Key = str | int | Position
Path = tuple[Key, ...]


def spelled(path: Path) -> tuple[str, ...]:
    """The keys as PyTorch's checkpoints have them, which make strings of integers."""
    return tuple(str(key.number if isinstance(key, Position) else key) for key in path)


def dotted(path: Path) -> str:
    return ".".join(spelled(path))


def listed(names: list[str]) -> str:
    """A few of them, for a message."""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(f"'{name}'" for name in names[:5]) + more


def unwrapped(name: str) -> str:
    """Without the levels that wrappers add, which should not tie a checkpoint to them."""
    return _WRAPPERS.sub("", name)


def is_under(path: Path, above: Path) -> bool:
    return path[: len(above)] == above


def is_rank(key: Key) -> bool:
    return isinstance(key, Position) and key.kind == RANK


class _Branch(dict[Key, Any]):
    """A container under construction."""


def assemble(
    leaves: Iterable[tuple[Path, Any]],
    finish: Callable[[Path, Any], Any] = lambda path, node: node,
    gap: Any = None,
) -> Any:
    """The nested containers that hold these leaves, with `gap` where a list lacks an item. Each
    leaf and container, the inner ones first, is replaced by what `finish` returns for it."""

    def build(node: Any, path: Path) -> Any:
        if not isinstance(node, _Branch):
            return finish(path, node)
        items = {key: build(item, (*path, key)) for key, item in node.items()}
        positions = sorted(key for key in node if isinstance(key, Position))
        if not positions:
            return finish(path, items)
        if positions[0].kind == RANK:
            return finish(path, {key.number: items[key] for key in positions})
        sequence = [gap] * (positions[-1].number + 1)
        for key in positions:
            sequence[key.number] = items[key]
        return finish(path, tuple(sequence) if positions[0].kind == TUPLE else sequence)

    top = _Branch()
    for path, leaf in leaves:
        if not path:
            return build(leaf, ())
        branch = top
        for key in path[:-1]:
            branch = branch.setdefault(key, _Branch())
        branch[path[-1]] = leaf
    return build(top, ())
