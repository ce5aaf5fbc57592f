"""Putting what was saved into the caller's own objects.

All that can fail is done in a plan, which changes nothing. Its commit returns the old node itself,
if that can change."""

import collections
import contextlib
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from . import _arrays, _generators
from ._classes import (
    SCALARS,
    SEQUENCES,
    Classes,
    Instance,
    as_record,
    fields_of,
    is_frozen,
    is_record,
    set_attributes,
    take_apart,
)
from ._errors import CheckpointError
from ._paths import LIST, Path, Position, dotted
from ._rank_local import RankLocal
from ._refill_leaves import LeafRefill
from ._refill_mode import EXACT, Commit, Mode, content_of, loading
from ._saved import GAP, Entry
from ._subclass import SUBCLASS
from ._targets import Targets
from ._tree import (
    as_key,
    check_depth,
    is_plain_object,
    is_stateful,
    items_of,
    shallow_copy,
)

__all__ = ["EXACT", "Commit", "Mode", "Refill", "content_of", "has_no_leaves"]

_BUILT_IN = (dict, list, tuple, collections.OrderedDict, collections.Counter, collections.deque)


def has_no_leaves(node: Any) -> bool:
    """Whether it is only empty mappings, of which PyTorch writes nothing."""
    if not isinstance(node, Mapping) and not (isinstance(node, list) and node):
        return False
    return all(map(has_no_leaves, items_of(node)))


class Refill:
    """With `forgetful`, the checkpoint is of a format that drops empty mappings."""

    def __init__(self, classes: Classes, targets: Targets, forgetful: bool) -> None:
        self.classes, self.targets, self.forgetful = classes, targets, forgetful
        self.missing: list[Path] = []
        self.generators: list[tuple[Any, Any]] = []
        """Those of the state, each with what to set it to after all else."""
        self._leaves = LeafRefill(classes, targets, self.missing)
        self._claimed: dict[int, Any] = {}

    def plan(self, old: Any, saved: Any, path: Path, mode: Mode) -> Commit:
        if type(saved) in SCALARS and (type(old) in SCALARS or not _is_holder(old)):
            return lambda: saved
        if saved is GAP or saved is old:
            return lambda: old
        check_depth(path)
        if _is_holder(old):
            return self._plan_holder(old, saved, path)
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
        # The state has this object in two places, and what was saved there may differ.
        other = self._plan(old, saved, path, mode._replace(in_place=False, fill=False))
        return lambda: old if self._is_equal(old, new := other()) else new

    def _plan(self, old: Any, saved: Any, path: Path, mode: Mode) -> Commit:
        if isinstance(saved, Entry):
            return self._leaves.plan_tensor(old, saved, path, mode)
        if isinstance(saved, Instance):
            parts = saved
        elif type(saved) in _BUILT_IN or (old is not None and _can_take(old, saved)):
            parts = take_apart(saved) or as_record(saved)
            self.classes.add(type(saved))
        else:
            return self._leaves.plan_whole(old, saved, path, mode)

        if parts.name == _arrays.ARRAY:
            return self._leaves.plan_array(old, parts, path, mode)
        if parts.name == SUBCLASS:
            commit = self._leaves.plan_subclass(old, parts, path, mode)
            return commit or self._plan(old, parts.content, path, mode)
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

    def _plan_holder(self, old: Any, saved: Any, path: Path) -> Commit:
        """For an object that was saved inside a pickle, or that gets what on_resize returns."""
        if isinstance(old, RankLocal):
            inner = saved.value if isinstance(saved, RankLocal) else saved
            value = self.plan(old.value, inner, path, Mode())
            return lambda: set_attributes(old, {"value": value()})
        state = self.plan(None, saved.state_dict() if is_stateful(saved) else saved, path, EXACT)

        def commit() -> Any:
            if isinstance(old, _generators.GlobalGenerators):
                self.generators.append((old, state()))
            else:
                old.load_state_dict(state())
            return old

        return commit

    def _plan_generator(self, old: Any, parts: Instance, path: Path, mode: Mode) -> Commit:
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

    def _builder(self, old: Any, parts: Instance, path: Path, own: bool) -> Callable[[Any], Any]:
        """What builds a new container: of the state's `own` class, or else of the saved one."""
        if own and type(old) not in (dict, list, tuple):
            if not isinstance(old, tuple):
                ours = take_apart(old) or as_record(old)
                parts = Instance(parts.name, parts.content, ours.detail | _attributes(parts))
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

    def _plan_mapping(self, old: Any, parts: Instance, path: Path, mode: Mode) -> Commit:
        saved_record = "record" in parts.detail
        record = is_record(old) or (
            saved_record and is_plain_object(old) and type(old).__name__ == _short(parts.name)
        )
        own = record or (isinstance(old, Mapping) and not saved_record)
        ours = fields_of(old) if record else dict(old.items()) if own else {}
        saved = _with_keys_of(ours, parts.content)
        # To these, a key that is absent has a meaning.
        exact = mode.exact or isinstance(old, collections.Counter | collections.defaultdict)
        commits = {
            key: self.plan(ours.get(key), item, (*path, _as_step(key)), mode)
            for key, item in saved.items()
        }
        for key, item in ours.items():
            forgotten = self.forgetful and has_no_leaves(item)
            if key not in saved and (forgotten or not exact):
                commits[key] = self.plan(item, GAP, path, mode)
                if not forgotten:
                    self.missing.append((*path, _as_step(key)))
        # PyTorch lists the keys in the order of the ranks that wrote them.
        if self.forgetful and commits.keys() == ours.keys():
            commits = {key: commits[key] for key in ours}

        in_place = mode.in_place and (record or isinstance(old, MutableMapping)) and own
        build = None if in_place or record else self._builder(old, parts, path, own)

        def commit() -> Any:
            items = {key: item() for key, item in commits.items()}
            if build:
                return build(items)
            if record:
                return _set_fields(old, items, in_place)
            old.clear()
            for key, item in items.items():
                old[key] = item
            return set_attributes(old, parts.detail.get("attributes", {}))

        return commit

    def _plan_sequence(self, old: Any, parts: Instance, path: Path, mode: Mode) -> Commit:
        own = isinstance(old, SEQUENCES)
        ours, saved = list(old) if own else [], list(parts.content)
        if self.forgetful and all(map(has_no_leaves, ours[len(saved) :])):
            saved += [GAP] * (len(ours) - len(saved))
        ours += [None] * (len(saved) - len(ours))
        commits = [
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

        def commit() -> Any:
            items = [item() for item in commits]
            if build:
                made = build(items)
                same = isinstance(old, tuple) and type(made) is type(old) and len(old) == len(made)
                unchanged = same and all(a is b for a, b in zip(old, made, strict=True))
                return old if unchanged and "attributes" not in parts.detail else made
            old.clear()
            old.extend(items)
            return set_attributes(old, parts.detail.get("attributes", {}))

        return commit

    def _is_equal(self, old: Any, new: Any) -> bool:
        """Whether an object that has been restored, or is going to be, has this content."""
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
        if (parts := take_apart(old)) and (other := take_apart(new)):
            old, new = parts.content, other.content
        if isinstance(old, dict):
            return old.keys() == new.keys() and all(self._is_equal(old[k], new[k]) for k in old)
        if isinstance(old, list | tuple):
            return len(old) == len(new) and all(map(self._is_equal, old, new))
        return repr(old) == repr(new) or (old == new) is True


def _is_holder(node: Any) -> bool:
    return type(node) not in SCALARS and (isinstance(node, RankLocal) or is_stateful(node))


def _short(class_name: str) -> str:
    return class_name.rpartition(":")[2].rpartition(".")[2]


def _attributes(parts: Instance) -> dict[str, Any]:
    return {key: item for key, item in parts.detail.items() if key == "attributes"}


def _as_step(key: Any) -> Any:
    return str(key) if (step := as_key(key)) is None else step


def _can_take(old: Any, new: Any) -> bool:
    """Whether an object that has been unpickled is to be restored part by part in the old one."""
    if isinstance(new, (Mapping, *SEQUENCES)):
        return isinstance(old, Mapping if isinstance(new, Mapping) else SEQUENCES)
    if type(old) is not type(new):
        return False
    return bool(_generators.kind_of(new)) or is_record(new) or is_plain_object(new)


def _with_keys_of(ours: Mapping[Any, Any], saved: dict[Any, Any]) -> dict[Any, Any]:
    """PyTorch makes strings of all keys. The state's own keys tell what they were."""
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
