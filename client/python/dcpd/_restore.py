"""Restores saved content into the caller's own objects, in two phases.

Planning does everything that can fail, and changes nothing. It returns a function that applies the
change after the tensors have been read. That function returns the node for the state to hold: the
old node if it could be changed in place, and otherwise a new one.
"""

import collections
import contextlib
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from . import _arrays, _generators
from ._checkpoint_index import ABSENT, Entry
from ._classes import (
    SCALARS,
    SEQUENCES,
    AllowedClasses,
    ObjectParts,
    as_record,
    fields_of,
    is_frozen,
    is_record,
    set_attributes,
    to_parts,
)
from ._errors import CheckpointError
from ._load_targets import LoadTargets
from ._paths import LIST, Path, Position, dotted
from ._rank_local import RankLocal
from ._restore_leaves import LeafRestorePlanner
from ._restore_mode import EXACT, Apply, RestoreMode, content_of, loading
from ._subclass import SUBCLASS
from ._tree import (
    as_key,
    check_depth,
    is_plain_object,
    is_stateful,
    items_of,
    shallow_copy,
)

__all__ = ["EXACT", "Apply", "RestoreMode", "RestorePlanner", "content_of", "has_no_leaves"]

_BUILT_IN = (dict, list, tuple, collections.OrderedDict, collections.Counter, collections.deque)


def has_no_leaves(node: Any) -> bool:
    """Whether the node consists only of empty mappings, for which torch DCP writes nothing."""
    if not isinstance(node, Mapping) and not (isinstance(node, list) and node):
        return False
    return all(map(has_no_leaves, items_of(node)))


class RestorePlanner:
    """`drops_empty_mappings` says that the checkpoint's format does not store empty mappings."""

    def __init__(
        self, classes: AllowedClasses, targets: LoadTargets, drops_empty_mappings: bool
    ) -> None:
        self.classes, self.targets, self.drops_empty_mappings = (
            classes,
            targets,
            drops_empty_mappings,
        )
        self.missing: list[Path] = []
        self.generators: list[tuple[Any, Any]] = []
        """The state's random generators, each with its saved state, which is set after everything
        else."""
        self._leaves = LeafRestorePlanner(classes, targets, self.missing)
        self._claimed: dict[int, Any] = {}

    def plan(self, old: Any, saved: Any, path: Path, mode: RestoreMode) -> Apply:
        if type(saved) in SCALARS and (type(old) in SCALARS or not _has_own_state(old)):
            return lambda: saved
        if saved is ABSENT or saved is old:
            return lambda: old
        check_depth(path)
        if _has_own_state(old):
            return self._plan_stateful(old, saved, path)
        memory = isinstance(old, torch.Tensor) or _arrays.is_array(old)
        if (
            type(old) in SCALARS
            or type(old) is tuple
            or not (mode.fill if memory else mode.in_place)
        ):
            return self._plan(old, saved, path, mode)
        if id(old) not in self._claimed:
            self._claimed[id(old)] = old
            return self._plan(old, saved, path, mode)
        # The state has this object in two places, and their saved contents may differ. If they do,
        # the second place gets a new object.
        other = self._plan(old, saved, path, mode._replace(in_place=False, fill=False))
        return lambda: old if self._is_equal(old, new := other()) else new

    def _plan(self, old: Any, saved: Any, path: Path, mode: RestoreMode) -> Apply:
        if isinstance(saved, Entry):
            return self._leaves.plan_tensor(old, saved, path, mode)
        if isinstance(saved, ObjectParts):
            parts = saved
        elif type(saved) in _BUILT_IN or (old is not None and _can_take(old, saved)):
            parts = to_parts(saved) or as_record(saved)
            self.classes.add(type(saved))
        else:
            return self._leaves.plan_whole(old, saved, path, mode)

        if parts.name == _arrays.ARRAY:
            return self._leaves.plan_array(old, parts, path, mode)
        if parts.name == SUBCLASS:
            apply = self._leaves.plan_subclass(old, parts, path, mode)
            return apply or self._plan(old, parts.content, path, mode)
        if parts.name in _generators.NAMES:
            return self._plan_generator(old, parts, path, mode)
        if isinstance(parts.content, dict):
            return self._plan_mapping(old, parts, path, mode)
        if isinstance(parts.content, list | tuple):
            return self._plan_sequence(old, parts, path, mode)
        if isinstance(parts.content, set) and isinstance(old, set) and mode.in_place:
            return self._leaves.plan_whole(old, parts.content, path, mode)
        with loading(path):
            made = self.classes.builder(parts)(parts.content)
        return lambda: made

    def _plan_stateful(self, old: Any, saved: Any, path: Path) -> Apply:
        """Plans for a RankLocal, or an object with a state_dict(), that was saved inside a pickle
        or that gets the result of on_resize."""
        if isinstance(old, RankLocal):
            inner = saved.value if isinstance(saved, RankLocal) else saved
            value = self.plan(old.value, inner, path, RestoreMode())
            return lambda: set_attributes(old, {"value": value()})
        state = self.plan(None, saved.state_dict() if is_stateful(saved) else saved, path, EXACT)

        def apply() -> Any:
            if isinstance(old, _generators.GlobalGenerators):
                self.generators.append((old, state()))
            else:
                old.load_state_dict(state())
            return old

        return apply

    def _plan_generator(self, old: Any, parts: ObjectParts, path: Path, mode: RestoreMode) -> Apply:
        with loading(path):
            new = _generators.new_generator(parts.name, parts.content)
        if not mode.in_place or _generators.kind_of(old) != parts.name:
            return lambda: new
        ours = _generators.algorithm_of(parts.name, _generators.state_of(old))
        if ours != (theirs := _generators.algorithm_of(parts.name, parts.content)):
            raise CheckpointError(
                f"'{dotted(path)}' was saved as a {theirs} generator, and the state has a {ours} "
                "one; make it as it was made then"
            )
        self.generators.append((old, parts.content))
        return lambda: old

    def _builder(self, old: Any, parts: ObjectParts, path: Path, own: bool) -> Callable[[Any], Any]:
        """Returns a function that builds a new container. With `own` it has the class of the
        state's container, and otherwise the saved class."""
        if own and type(old) not in (dict, list, tuple):
            if not isinstance(old, tuple):
                ours = to_parts(old) or as_record(old)
                parts = ObjectParts(parts.name, parts.content, ours.detail | _attributes(parts))
            kind: type | None = type(old)
        else:
            kind = None
        with loading(path):
            build = self.classes.builder(parts, kind)
        if isinstance(old, collections.defaultdict) and own:
            return lambda items: set_attributes(
                build(items), {"default_factory": old.default_factory}
            )
        return build

    def _plan_mapping(self, old: Any, parts: ObjectParts, path: Path, mode: RestoreMode) -> Apply:
        saved_record = "record" in parts.detail
        record = is_record(old) or (
            saved_record and is_plain_object(old) and type(old).__name__ == _short(parts.name)
        )
        own = record or (isinstance(old, Mapping) and not saved_record)
        ours = fields_of(old) if record else dict(old.items()) if own else {}
        saved = _with_keys_of(ours, parts.content)
        # In a Counter or a defaultdict, an absent key has a meaning, so it must stay absent.
        exact = mode.exact or isinstance(old, collections.Counter | collections.defaultdict)
        plans = {
            key: self.plan(ours.get(key), item, (*path, _as_path_key(key)), mode)
            for key, item in saved.items()
        }
        for key, item in ours.items():
            forgotten = self.drops_empty_mappings and has_no_leaves(item)
            if key not in saved and (forgotten or not exact):
                plans[key] = self.plan(item, ABSENT, path, mode)
                if not forgotten:
                    self.missing.append((*path, _as_path_key(key)))
        # torch DCP lists keys in the order of the ranks that wrote them, so the state's order is
        # kept.
        if self.drops_empty_mappings and plans.keys() == ours.keys():
            plans = {key: plans[key] for key in ours}

        in_place = mode.in_place and (record or isinstance(old, MutableMapping)) and own
        build = None if in_place or record else self._builder(old, parts, path, own)

        def apply() -> Any:
            items = {key: item() for key, item in plans.items()}
            if build:
                return build(items)
            if record:
                return _set_fields(old, items, in_place)
            old.clear()
            for key, item in items.items():
                old[key] = item
            return set_attributes(old, parts.detail.get("attributes", {}))

        return apply

    def _plan_sequence(self, old: Any, parts: ObjectParts, path: Path, mode: RestoreMode) -> Apply:
        own = isinstance(old, SEQUENCES)
        ours, saved = list(old) if own else [], list(parts.content)
        if self.drops_empty_mappings and all(map(has_no_leaves, ours[len(saved) :])):
            saved += [ABSENT] * (len(ours) - len(saved))
        ours += [None] * (len(saved) - len(ours))
        plans = [
            self.plan(ours[number], item, (*path, Position(LIST, number)), mode)
            for number, item in enumerate(saved)
        ]
        room = old.maxlen if isinstance(old, collections.deque) else None
        if room is not None and room < len(saved):
            raise CheckpointError(
                f"'{dotted(path)}' was saved with {len(saved)} items, and the state's deque takes "
                f"{room}; raise its maxlen"
            )
        in_place = mode.in_place and own and not isinstance(old, tuple)
        build = None if in_place else self._builder(old, parts, path, own)

        def apply() -> Any:
            items = [item() for item in plans]
            if build:
                made = build(items)
                same = isinstance(old, tuple) and type(made) is type(old) and len(old) == len(made)
                unchanged = same and all(a is b for a, b in zip(old, made, strict=True))
                return old if unchanged and "attributes" not in parts.detail else made
            old.clear()
            old.extend(items)
            return set_attributes(old, parts.detail.get("attributes", {}))

        return apply

    def _is_equal(self, old: Any, new: Any) -> bool:
        """Whether `old`, once it is restored, has the same content as `new`."""
        if type(old) is not type(new):
            return False
        if _generators.kind_of(old):
            due = [state for generator, state in self.generators if generator is old]
            state = due[0] if due else _generators.state_of(old)
            return self._is_equal(state, _generators.state_of(new))
        if _arrays.is_array(old):
            return old.dtype == new.dtype and self._is_equal(*map(_arrays.as_tensor, (old, new)))
        if isinstance(old, torch.Tensor):
            pair = [getattr(t, "_local_tensor", t).detach().contiguous() for t in (old, new)]
            same = (old.shape, old.dtype) == (new.shape, new.dtype)
            bits = (t.reshape(-1).view(torch.uint8) for t in pair)
            return same and (not pair[0].numel() or torch.equal(*bits))
        if (parts := to_parts(old)) and (other := to_parts(new)):
            old, new = parts.content, other.content
        if isinstance(old, dict):
            return old.keys() == new.keys() and all(self._is_equal(old[k], new[k]) for k in old)
        if isinstance(old, list | tuple):
            return len(old) == len(new) and all(map(self._is_equal, old, new))
        return repr(old) == repr(new) or (old == new) is True


def _has_own_state(node: Any) -> bool:
    return type(node) not in SCALARS and (isinstance(node, RankLocal) or is_stateful(node))


def _short(class_name: str) -> str:
    return class_name.rpartition(":")[2].rpartition(".")[2]


def _attributes(parts: ObjectParts) -> dict[str, Any]:
    return {key: item for key, item in parts.detail.items() if key == "attributes"}


def _as_path_key(key: Any) -> Any:
    return str(key) if (step := as_key(key)) is None else step


def _can_take(old: Any, new: Any) -> bool:
    """Whether the unpickled object `new` can be restored into `old`, part by part."""
    if isinstance(new, (Mapping, *SEQUENCES)):
        return isinstance(old, Mapping if isinstance(new, Mapping) else SEQUENCES)
    if type(old) is not type(new):
        return False
    return bool(_generators.kind_of(new)) or is_record(new) or is_plain_object(new)


def _with_keys_of(ours: Mapping[Any, Any], saved: dict[Any, Any]) -> dict[Any, Any]:
    """Returns `saved` with its keys converted back to the types that the state's keys have. torch
    DCP turns all keys into strings."""
    others = {str(key): key for key in ours if type(key) is not str}
    if not others or not all(type(key) is str for key in saved):
        return saved
    kinds = set(map(type, ours))

    def key_for(text: str) -> Any:
        if text in others and text not in ours:
            return others[text]
        for kind in (int, float) if kinds <= {int, float} else ():
            with contextlib.suppress(ValueError):
                if str(kind(text)) == text:
                    return kind(text)
        return text

    return {key_for(key): item for key, item in saved.items()}


def _set_fields(old: Any, fields: dict[str, Any], in_place: bool) -> Any:
    before = fields_of(old)
    changed = {k: item for k, item in fields.items() if k not in before or before[k] is not item}
    gone = before.keys() - fields.keys()
    if not in_place or (is_frozen(old) and (changed or gone)):
        old = shallow_copy(old)
    for name in gone:
        object.__delattr__(old, name)
    return set_attributes(old, changed)
