"""Key paths: the way from the top of a state down to a leaf."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

# As in dcp.h.
NAME, NUMBER, LIST, TUPLE, RANK = 1, 2, 3, 4, 5
MAX_DEPTH = 128

# The top-level key of what this package saves beside a state: under "types" the kinds of mappings,
# and under "groups" each rank's parameter groups.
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


MAPPING_TYPES = {kind.__name__: kind for kind in (collections.OrderedDict, collections.Counter)}


class _Branch(dict[Key, Any]):
    """A container under construction."""


def assemble(
    leaves: Iterable[tuple[Path, Any]], types: Mapping[str, str] | None = None, above: Path = ()
) -> Any:
    """The nested containers that hold these leaves. Gaps in a list are None. `types` names the
    mappings that are no plain dicts, by their dotted paths, which start with `above`."""
    top = _Branch()
    for path, leaf in leaves:
        if not path:
            return leaf
        branch = top
        for key in path[:-1]:
            branch = branch.setdefault(key, _Branch())
        branch[path[-1]] = leaf
    return _finish(top, types or {}, above)


def _finish(node: Any, types: Mapping[str, str], path: Path) -> Any:
    if not isinstance(node, _Branch):
        return node
    items = {key: _finish(item, types, (*path, key)) for key, item in node.items()}
    positions = [key for key in node if isinstance(key, Position)]
    if not positions:
        kind = MAPPING_TYPES.get(types.get(dotted(path), "")) if types else None
        return kind(items) if kind else items
    if positions[0].kind == RANK:
        return {key.number: items[key] for key in sorted(positions)}
    sequence: list[Any] = [None] * (max(positions).number + 1)
    for key in positions:
        sequence[key.number] = items[key]
    return tuple(sequence) if positions[0].kind == TUPLE else sequence
