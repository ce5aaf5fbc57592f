"""Plans `dcpd.read`, which builds a checkpoint's state without a template."""

import dataclasses
from typing import Any

import torch

from . import _native
from ._arrays import ARRAY
from ._checkpoint_index import CheckpointIndex, Entry, Subtree
from ._classes import AllowedClasses, ObjectParts
from ._load_targets import LoadTargets, dtype_of, shape_of
from ._missing_keys import no_such_keys
from ._paths import Path, dotted
from ._restore import EXACT, Apply, RestorePlanner
from ._subclass import SUBCLASS
from ._values import dtype_name


def _select(saved: CheckpointIndex, keys: list[str] | None) -> list[tuple[Path, Entry]]:
    if keys is None:
        return list(saved.leaves.items())
    wanted, found, selected = set(keys), set(), []
    for path, entry in saved.leaves.items():
        name = dotted(path)
        ends = [at for at, character in enumerate(name) if character == "."]
        if matches := wanted.intersection(name[:end] for end in (*ends, len(name))):
            found |= matches
            selected.append((path, entry))
    if absent := [key for key in keys if key not in found]:
        raise no_such_keys(saved.folder, absent)
    return selected


def _prepared(
    node: Any, saved: CheckpointIndex, targets: LoadTargets, dtype: torch.dtype | None
) -> Any:
    """Returns the tree with its tensors cast to `dtype`. A tensor that differed by rank becomes a
    dict from rank to tensor."""
    entry = node.content if isinstance(node, ObjectParts) else node
    if isinstance(entry, Entry):
        if (
            not entry.chosen
            and entry.path in saved.differing
            and not targets.may_take_lowest(entry)
        ):
            saved.fetch_all_ranks()
            own = ((rank, saved.of_rank(entry, rank)) for rank in range(saved.world_size))
            by_rank = {
                r: e if node is entry else dataclasses.replace(node, content=e) for r, e in own if e
            }
            return _prepared(by_rank, saved, targets, dtype)
        # If scales are applied, libdcp has already described each tensor with its final dtype.
        floats = dtype_of(entry).is_floating_point and getattr(node, "name", None) != ARRAY
        if dtype and floats and not saved.is_scaled:
            cast = _native.SavedTensor(dtype_name(dtype), shape_of(entry))
            return dataclasses.replace(entry, content=cast)
        return node
    if isinstance(node, ObjectParts):
        inner = _prepared(node.content, saved, targets, dtype)
        # A subclass would not work with inner tensors of another dtype, so only those tensors are
        # returned.
        plain = dtype and node.name == SUBCLASS
        return inner if plain else dataclasses.replace(node, content=inner)
    if type(node) is dict:
        return {key: _prepared(item, saved, targets, dtype) for key, item in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_prepared(item, saved, targets, dtype) for item in node)
    return node


def plan_read(
    saved: CheckpointIndex,
    keys: list[str] | None,
    dtype: torch.dtype | None,
    allow_pickle: bool,
    targets: LoadTargets,
) -> Apply:
    """Adds new tensors to `targets`. Returns a function that gives the nested state once they are
    loaded."""
    classes = AllowedClasses(allow_pickle, or_plain=True)
    tree = _prepared(saved.tree(Subtree((), _select(saved, keys)), classes), saved, targets, dtype)
    return RestorePlanner(classes, targets, drops_empty_mappings=False).plan(None, tree, (), EXACT)
