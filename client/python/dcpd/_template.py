"""A state as the target of a load: tensors to fill in place, and slots to fill whole."""

import copy
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch

from ._errors import CheckpointError
from ._native import SavedTensor
from ._optimizer import NamedOptimizer
from ._paths import Path, assemble, dotted
from ._tree import check_depth, check_top, children, holds_tensors, is_stateful
from ._values import decode, torch_dtype

Saved = Iterable[tuple[Path, SavedTensor | bytes]]


def new_tensor(saved: SavedTensor) -> torch.Tensor:
    return torch.empty(saved.shape, dtype=torch_dtype(saved.dtype), device="cpu")


class _Slot:
    """A part of the state that becomes whatever the checkpoint has there."""

    def __init__(self, optimizer: NamedOptimizer | None) -> None:
        self.optimizer = optimizer
        self.present = Template(optimizer.named()).tensors if optimizer else {}
        self.leaves: list[tuple[Path, Any]] = []
        self.found = False
        self.content: Any = None

    def wants(self, below: Path) -> bool:
        """Other ranks' optimizers may have other parameters."""
        if self.optimizer and len(below) > 1 and below[0] == "state":
            return below[1] in self.optimizer.parameters
        return True

    def tensor_for(self, below: Path, saved: SavedTensor) -> torch.Tensor:
        dtype = torch_dtype(saved.dtype)
        present = self.present.get(below)
        if present is not None:
            # One of another shape is left for the load to refuse.
            return present if present.dtype == dtype else torch.empty_like(present, dtype=dtype)
        if self.optimizer and len(below) > 2 and below[0] == "state" and below[2] != "step":
            parameter = self.optimizer.parameters[below[1]]  # type: ignore[index]
            if parameter.shape == saved.shape:
                return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        return new_tensor(saved)


class Template:
    def __init__(self, state: Any) -> None:
        self._state = state
        self.tensors: dict[Path, torch.Tensor] = {}
        self.slots: dict[Path, _Slot] = {}
        self.missing: list[Path] = []
        self._states: dict[tuple[Path, int], Any] = {}  # of the objects with a state_dict()
        self._refilled: set[int] = set()
        self._scopes = [state]
        self._visit(state, ())

    def _visit(self, node: Any, path: Path) -> None:
        if type(node) is not dict and is_stateful(node):
            self._visit_object(node, path)
            return
        if not path:
            check_top(node)
        if isinstance(node, torch.Tensor):
            self.tensors[path] = node
        elif node is self._state or holds_tensors(node, path):
            for _, below, item in children(node, path):
                if isinstance(item, torch.Tensor):
                    self.tensors[below] = item
                else:
                    self._visit(item, below)
        else:
            self.slots[path] = _Slot(None)

    def _visit_object(self, node: Any, path: Path) -> None:
        if not callable(getattr(node, "load_state_dict", None)):
            raise CheckpointError(
                f"'{dotted(path)}' is a {type(node).__name__}, which has no load_state_dict()"
            )
        check_depth(path, len(self._scopes) // 2)
        state = self._states[path, id(node)] = node.state_dict()
        if optimizer := NamedOptimizer.of(node, state, self._scopes):
            self.slots[path] = _Slot(optimizer)
            return
        self._scopes.append(state)
        self._visit(state, path)
        self._scopes.pop()

    def fill_slots(self, saved: Saved, allow_pickle: bool) -> None:
        """Decodes the slots' values, and adds the tensors that they need. Changes nothing in the
        caller's state."""
        strays: dict[str, list[tuple[Path, SavedTensor | bytes]]] = {}
        for path, leaf in saved:
            depth = next((n for n in range(len(path) + 1) if path[:n] in self.slots), None)
            if depth is None:
                strays.setdefault(dotted(path), []).append((path, leaf))
            else:
                self._take(self.slots[path[:depth]], path, path[depth:], leaf, allow_pickle)
        for path, slot in self.slots.items():
            # As with tensors, {"a.b": x} finds what was saved as {"a": {"b": x}}.
            if not slot.found and len(namesakes := strays.get(dotted(path), [])) == 1:
                self._take(slot, namesakes[0][0], (), namesakes[0][1], allow_pickle)
            if not slot.found:
                self.missing.append(path)
                continue
            slot.content = assemble(slot.leaves)
            if slot.optimizer:
                if isinstance(slot.content, dict):
                    slot.content.setdefault("state", {})
                slot.content = slot.optimizer.numbered(slot.content, path, self.missing)

    def _take(
        self, slot: _Slot, path: Path, below: Path, leaf: SavedTensor | bytes, allow_pickle: bool
    ) -> None:
        slot.found = True
        if not slot.wants(below):
            return
        if isinstance(leaf, bytes):
            slot.leaves.append((below, decode(leaf, path, allow_pickle)))
        else:
            self.tensors[path] = slot.tensor_for(below, leaf)
            slot.leaves.append((below, self.tensors[path]))

    def write_back(self) -> None:
        """Puts the slots' contents into the caller's containers and objects."""
        if self.slots or self._states:
            self._restore(self._state, ())

    def _restore(self, node: Any, path: Path) -> Any:
        slot = self.slots.get(path)
        if (path, id(node)) in self._states:
            state = self._restore(self._states[path, id(node)], path)
            if not slot or slot.found:
                node.load_state_dict(state)
            return node
        if slot:
            if not slot.found:
                return node
            return slot.content if slot.optimizer else self._refill(node, slot.content)
        if isinstance(node, torch.Tensor):
            return node
        changes = {}
        for subscript, below, item in children(node, path):
            if not isinstance(item, torch.Tensor):
                restored = self._restore(item, below)
                if restored is not item:
                    changes[subscript] = restored
        return _with_changes(node, changes)

    def _refill(self, old: Any, new: Any) -> Any:
        """A mapping keeps its type and identity, as the Counter in a scheduler must."""
        if not isinstance(old, MutableMapping) or type(new) is not dict:
            return new
        items = {key: self._refill(old.get(key), item) for key, item in new.items()}
        if id(old) in self._refilled:
            old = copy.copy(old)
        self._refilled.add(id(old))
        old.clear()
        for key, item in items.items():
            old[key] = item
        return old


def _with_changes(node: Any, changes: dict[Any, Any]) -> Any:
    if not changes:
        return node
    if isinstance(node, tuple):
        items = [changes.get(number, item) for number, item in enumerate(node)]
        return getattr(type(node), "_make", tuple)(items)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return {**node, **changes}
    for subscript, item in changes.items():
        node[subscript] = item
    return node
