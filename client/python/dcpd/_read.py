"""A checkpoint's state without a template."""

import dataclasses
from typing import Any

import torch

from . import _native
from ._arrays import ARRAY
from ._classes import Classes, Instance
from ._missing import no_such_keys
from ._paths import Path, dotted
from ._refill import EXACT, Commit, Refill
from ._saved import Entry, Saved, Subtree
from ._subclass import SUBCLASS
from ._targets import Targets, dtype_of, shape_of
from ._values import dtype_name


def _select(saved: Saved, keys: list[str] | None) -> list[tuple[Path, Entry]]:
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


def _prepared(node: Any, saved: Saved, targets: Targets, dtype: torch.dtype | None) -> Any:
    """The tree with its tensors cast, and with a dict by rank for each that differed by rank."""
    entry = node.content if isinstance(node, Instance) else node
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
        # With scales to apply, libdcp has described each tensor with the dtype that it is to get.
        floats = dtype_of(entry).is_floating_point and getattr(node, "name", None) != ARRAY
        if dtype and floats and not saved.is_scaled:
            cast = _native.SavedTensor(dtype_name(dtype), shape_of(entry))
            return dataclasses.replace(entry, content=cast)
        return node
    if isinstance(node, Instance):
        inner = _prepared(node.content, saved, targets, dtype)
        # A subclass would not work with inner tensors that have been cast.
        plain = dtype and node.name == SUBCLASS
        return inner if plain else dataclasses.replace(node, content=inner)
    if type(node) is dict:
        return {key: _prepared(item, saved, targets, dtype) for key, item in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_prepared(item, saved, targets, dtype) for item in node)
    return node


def plan_read(
    saved: Saved,
    keys: list[str] | None,
    dtype: torch.dtype | None,
    allow_pickle: bool,
    targets: Targets,
) -> Commit:
    """Adds new tensors to the `targets`. The commit returns the nested state."""
    classes = Classes(allow_pickle, or_plain=True)
    tree = _prepared(saved.tree(Subtree((), _select(saved, keys)), classes), saved, targets, dtype)
    return Refill(classes, targets, forgetful=False).plan(None, tree, (), EXACT)
