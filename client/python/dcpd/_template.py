"""A state as the target of a load: tensors to fill in place, and slots to fill whole."""

import errno
import functools
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ._binding import Leaf
from ._errors import CheckpointError
from ._native import SavedTensor
from ._optimizer import FlatOptimizer, OptimizerState, named_optimizer
from ._paths import NOTES, RANK, Path, Position, assemble, dotted, spelled, unwrapped
from ._rank_local import RankLocal
from ._shards import Pieces
from ._slot import Slot, refill
from ._ties import find_ties
from ._tree import check_depth, check_top, children, holds_tensors, is_stateful, is_tensor
from ._values import decode
from ._walk import Survey, walk

Saved = Sequence[tuple[Path, SavedTensor | bytes]]


class Template:
    def __init__(self, state: Any, rank: int) -> None:
        self._state, self._own = state, Position(RANK, rank)
        self._found: list[tuple[Path, Any]] = []
        self._of_objects: set[int] = set()  # by their numbers in that list
        self._values: list[Path] = []
        self._slots: dict[Path, Slot] = {}
        self._rank_locals: dict[Path, RankLocal[Any]] = {}
        self._states: dict[tuple[Path, int], Any] = {}  # of the objects with a state_dict()
        self._allocated: dict[Path, torch.Tensor] = {}
        self._refilled: set[int] = set()
        self._scopes = [state]
        self.missing: list[Path] = []
        self.kept: list[Path] = []
        """The rank-local parts that another world size has saved, and that stay as they are."""
        self._visit(state, ())
        survey = Survey(self._found)
        survey.take()
        for number in survey.others:
            path, tensor = self._found[number]
            # An object could not take a new tensor in the place of its own.
            if number not in self._of_objects and _is_meta(tensor):
                self._allocated[path] = _allocate(tensor)
                self._found[number] = (path, self._allocated[path])
        self._ties = find_ties(self._found, survey)

    @functools.cached_property
    def _tensors(self) -> dict[Path, Any]:
        """Made only if what is to be loaded depends on the checkpoint."""
        return dict(self._found)

    def _visit(self, node: Any, path: Path) -> None:
        if type(node) is not dict and is_stateful(node):
            self._visit_object(node, path)
            return
        if walk(node, path, self._found, self._visit):
            return
        if not path:
            check_top(node)
        if is_tensor(node):
            self._found.append((path, node))
        elif isinstance(node, RankLocal):
            check_depth(path, 1)
            self._rank_locals[path] = node
            self._visit(node.value, (*path, self._own))
        elif isinstance(node, OptimizerState):
            self._slots[path] = Slot(optimizer=node)
        elif node is self._state or holds_tensors(node, path):
            for _, below, item in children(node, path):
                if isinstance(item, torch.Tensor):
                    self._found.append((below, item))
                else:
                    self._visit(item, below)
        else:
            self._slots[path] = Slot()

    def _visit_object(self, node: Any, path: Path) -> None:
        if not callable(getattr(node, "load_state_dict", None)):
            raise CheckpointError(
                f"'{dotted(path)}' is a {type(node).__name__}, which has no load_state_dict()"
            )
        check_depth(path, len(self._scopes) // 2)
        state = self._states[path, id(node)] = node.state_dict()
        if optimizer := named_optimizer(node, state, self._scopes, path):
            self._slots[path] = Slot(optimizer=optimizer)
        elif self._own in path and not isinstance(node, torch.nn.Module):
            # A data loader's state may have other keys and shapes than when it was fresh.
            self._slots[path] = Slot(state)
        else:
            first = len(self._found)
            self._scopes.append(state)
            self._visit(state, path)
            self._of_objects.update(range(first, len(self._found)))
            self._scopes.pop()

    def is_complete(self) -> bool:
        """Whether it can be loaded without knowing what the checkpoint holds."""
        return not (self._slots or self._rank_locals or self._ties)

    def keys_to_describe(self) -> list[str] | None:
        if () in self._slots:
            return None
        tied = [dotted(path) for paths in self._ties for path in paths]
        own = [(*path, self._own) for path in self._rank_locals]
        return [NOTES, *map(dotted, (*self._slots, *own)), *tied, *map(unwrapped, tied)]

    def check_world_size(self, saved: Saved, theirs: int, ours: int, strict: bool) -> None:
        for path, node in self._rank_locals.items() if theirs not in (0, ours) else ():
            if node.on_resize == "keep":
                self.kept.append(path)
                for found in (self._tensors, self._slots):
                    for below in [below for below in found if below[: len(path)] == path]:
                        del found[below]
            elif strict or any(below[: len(path)] == path for below, _ in saved):
                raise CheckpointError(
                    f"'{dotted(path)}' is rank-local and was saved with world size {theirs}, but "
                    f'the world size is now {ours}; pass on_resize="keep" to leave it as it is',
                    errno.ERANGE,
                )

    def resolve_ties(self, saved: Saved) -> None:
        """Tensors that share their memory are filled once, under whichever name was saved."""
        names = {dotted(path) for path, _ in saved} if self._ties else set()
        for paths in self._ties:
            paths = [path for path in paths if path in self._tensors]
            found = [path for path in paths if {dotted(path), unwrapped(dotted(path))} & names]
            for path in paths if found else ():
                if path not in found:
                    del self._tensors[path]
                elif path != found[-1]:
                    self._tensors[path] = Pieces(
                        self._tensors[path].dtype, self._tensors[path].shape, ()
                    )

    def fill_slots(self, saved: Saved, allow_pickle: bool) -> None:
        """Decodes the slots' values, and adds the tensors that they need. Changes nothing in the
        caller's state."""
        if not self._slots:
            return
        notes = Slot()
        loosely = {spelled(path): slot for path, slot in self._slots.items()}
        strays: dict[str, list[tuple[Path, SavedTensor | bytes]]] = {}
        for path, leaf in saved:
            found = (notes, 1) if path[0] == NOTES else _find(self._slots, path)
            # A slot under an integer key, in a checkpoint that has made a string of that.
            found = found or _find(loosely, spelled(path))
            if found:
                self._take(found[0], path, path[found[1] :], leaf, allow_pickle)
            else:
                strays.setdefault(dotted(path), []).append((path, leaf))

        noted = assemble(notes.leaves)
        for path, slot in self._slots.items():
            # As with tensors, {"a.b": x} finds what was saved as {"a": {"b": x}}.
            if not slot.found and len(namesakes := strays.get(dotted(path), [])) == 1:
                self._take(slot, namesakes[0][0], (), namesakes[0][1], allow_pickle)
            if not slot.found:
                self.missing.append(path)
                continue
            slot.content = assemble(slot.leaves, noted.get("types"), path)
            if slot.optimizer:
                groups = list(noted.get("groups", {}).get(dotted(path), {}).values())
                slot.content = slot.optimizer.restored(slot.content, groups, path, self.missing)

    def _take(
        self, slot: Slot, path: Path, below: Path, leaf: SavedTensor | bytes, allow_pickle: bool
    ) -> None:
        slot.found = True
        if (place := slot.place_of(below)) is None:
            return
        if isinstance(leaf, bytes):
            self._values.append(path)
            slot.leaves.append((place, decode(leaf, path, allow_pickle)))
        else:
            self._tensors[path] = slot.tensor_for(place, leaf)
            slot.leaves.append((place, self._tensors[path]))

    def leaves(self) -> list[Leaf]:
        """The values are there already, and are listed so that they count as used."""
        if self.is_complete():
            return self._found
        return [*self._tensors.items(), *((path, b"N") for path in self._values)]

    def write_back(self) -> None:
        """Puts the slots' contents into the caller's containers and objects."""
        for path in self.missing:
            self._allocated.pop(path, None)
        if self._slots or self._states or self._allocated:
            self._restore(self._state, ())

    def _restore(self, node: Any, path: Path) -> Any:
        slot = self._slots.get(path)
        if (path, id(node)) in self._states:
            state = self._restore(self._states[path, id(node)], path)
            if slot and slot.found and isinstance(slot.optimizer, FlatOptimizer):
                slot.optimizer.load(state)
            elif not slot or slot.found:
                node.load_state_dict(state)
            return node
        if slot:
            if not slot.found:
                return node
            return slot.content if slot.optimizer else refill(node, slot.content, self._refilled)
        if isinstance(node, RankLocal):
            if path not in self.kept:
                node.value = self._restore(node.value, (*path, self._own))
            return node
        if is_tensor(node):
            return self._allocated.get(path, node)
        changes = {}
        for subscript, below, item in children(node, path):
            if self._allocated or not isinstance(item, torch.Tensor):
                restored = self._restore(item, below)
                if restored is not item:
                    changes[subscript] = restored
        return _with_changes(node, changes)


def _find(slots: Mapping[Any, Slot], path: Path) -> tuple[Slot, int] | None:
    for depth in range(len(path) + 1):
        if slot := slots.get(path[:depth]):
            return slot, depth
    return None


def _is_meta(tensor: Any) -> bool:
    local = getattr(tensor, "_local_tensor", tensor)
    return type(local) is torch.Tensor and local.is_meta


def _allocate(meta: Any) -> torch.Tensor:
    """On the device that the ranks communicate on, as PyTorch's own load does."""
    if hasattr(meta, "device_mesh"):
        local = torch.empty_like(meta._local_tensor, device=meta.device_mesh.device_type)
        tensor: torch.Tensor = type(meta).from_local(
            local, meta.device_mesh, meta.placements, shape=meta.shape, stride=meta.stride()
        )
        return tensor
    on_gpu = dist.is_available() and dist.is_initialized() and dist.get_backend() == "nccl"
    tensor = torch.empty_like(meta, device="cuda" if on_gpu else "cpu")
    tensor.__dict__.update(meta.__dict__)
    return tensor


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
