"""The last stage of a load, which puts the slots' contents into the caller's containers and
objects."""

from typing import Any

import torch

from . import _generators
from ._classes import SCALARS
from ._errors import CheckpointError
from ._object_order import sort_key
from ._optimizer import FlatOptimizer, NamedOptimizer
from ._paths import Path, dotted
from ._rank_local import RankLocal
from ._restore import RestoreMode, RestorePlanner
from ._template import Template
from ._tree import children, holds_tensors, is_container, items_of, with_items


def write_back(template: Template, restorer: RestorePlanner) -> None:
    _Writer(template, restorer).run()


class _Writer:
    def __init__(self, template: Template, restorer: RestorePlanner) -> None:
        self._template, self._restorer = template, restorer
        self._contents = {path: slot.apply() for path, slot in template.slots.items() if slot.apply}
        self._contents |= template.allocated
        changing = (*self._contents, *(path for path, _ in template.objects))
        self._on_the_way = {path[:depth] for path in changing for depth in range(len(path) + 1)}

    def run(self) -> None:
        state = self._template.state
        if self._on_the_way and self._restore(state, (), in_place=True) is not state:
            raise CheckpointError(
                f"the state is a {type(state).__name__}, in which its values cannot be replaced; "
                "wrap it in a dict"
            )
        if generators := self._restorer.generators:
            objects = sorted(self._template.objects.items(), key=lambda pair: sort_key(pair[0][0]))
            loaded = (asked.node for _, asked in objects)
            _generators.shield_from_loaders(loaded, [generator for generator, _ in generators])
        for generator, saved in generators:
            _generators.set_state(generator, saved)

    def _restore(self, node: Any, path: Path, in_place: bool) -> Any:
        if (path, id(node)) in self._template.objects:
            self._restore_object(node, path)
            return node
        if path in self._contents:
            return self._contents[path]
        if isinstance(node, RankLocal):
            if path in self._template.rank_locals:
                node.value = self._restore(node.value, (*path, self._template.own), True)
            return node
        if path in self._template.slots or not is_container(node):
            return node
        # An object's load_state_dict() gets new containers, since it may clear its old ones before
        # it reads them.
        due = [
            child
            for child in children(node, path)
            if child[1] in self._on_the_way or not (in_place or isinstance(child[2], torch.Tensor))
        ]
        changes = {}
        for subscript, below, item in sorted(due, key=lambda child: sort_key(child[1][-1:])):
            if (restored := self._restore(item, below, in_place)) is not item:
                changes[subscript] = restored
        return with_items(node, changes, in_place)

    def _restore_object(self, node: Any, path: Path) -> None:
        old = self._template.objects[path, id(node)].state
        slot = self._template.slots.get(path)
        if slot and not slot.apply:
            return
        state = self._restore(old, path, in_place=False)
        if slot and isinstance(slot.optimizer, NamedOptimizer | FlatOptimizer):
            slot.optimizer.load(state)
        elif isinstance(node, _generators.GlobalGenerators):
            self._restorer.generators.append((node, state))
        elif isinstance(node, torch.nn.Module):
            _load_module(node, state, path)
        else:
            self._load_keeping_identities(node, old, state, path)

    def _load_keeping_identities(self, node: Any, old: Any, state: Any, path: Path) -> None:
        """Calls load_state_dict(), and keeps the identity of the object's attributes. Most objects
        simply assign what they are given, which would leave other holders of the old list or
        generator with a stale one. So the old attribute gets the new content, and is put back."""
        shown = {id(item) for item in (old, *(items_of(old) if is_container(old) else ()))}
        attributes = getattr(node, "__dict__", {})
        before = {
            name: item
            for name, item in attributes.items()
            if id(item) in shown and type(item) not in SCALARS and not holds_tensors(item, path)
        }
        node.load_state_dict(state)
        for name, item in before.items():
            new = attributes.get(name)
            if new is not item and type(new) is type(item) and not holds_tensors(new, path):
                attributes[name] = self._restorer.plan(
                    item, new, (*path, name), RestoreMode(exact=True)
                )()


def _load_module(module: torch.nn.Module, state: Any, path: Path) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise CheckpointError(f"cannot load '{dotted(path)}': {error}") from error
