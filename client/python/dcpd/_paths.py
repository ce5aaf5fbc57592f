"""Key paths: the way from the top of a state down to a leaf."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from . import _extension

# The kinds of a Position.
LIST, TUPLE, RANK = _extension.KEY_LIST, _extension.KEY_TUPLE, _extension.KEY_RANK
MAX_DEPTH = _extension.MAX_DEPTH

# The top-level key of a checkpoint's annotations, which _annotations.py describes.
ANNOTATIONS = "__dcpd__"

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class Position(NamedTuple):
    """A position in a list or tuple, or a rank. It differs from an integer key of a mapping."""

    kind: int
    number: int


Key = str | int | Position
Path = tuple[Key, ...]


def key_strings(path: Path) -> tuple[str, ...]:
    """Returns the keys as strings, as torch DCP stores them."""
    return tuple(str(key.number if isinstance(key, Position) else key) for key in path)


def dotted(path: Path) -> str:
    return ".".join(key_strings(path))


def listed(names: list[str]) -> str:
    """Quotes the first few names, for a message."""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(f"'{name}'" for name in names[:5]) + more


def unwrapped(name: str) -> str:
    """Removes the levels that torch.compile, activation checkpointing and FSDP add to a name, so
    that a checkpoint loads with or without those wrappers."""
    return _WRAPPERS.sub("", name) if "_mod" in name else name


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
    """Builds the nested containers that hold these leaves, with `gap` where a list lacks an item.
    Each leaf and container, innermost first, is replaced by what `finish` returns for it."""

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
