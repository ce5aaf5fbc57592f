"""Decides what each part of a template gets from a checkpoint, before anything in the state
changes."""

import errno
import functools
import os
from collections.abc import Mapping
from typing import Any

import torch

from ._bound_state import Leaf
from ._checkpoint_index import ABSENT, CheckpointIndex, Entry, Subtree
from ._errors import CheckpointError
from ._job import Job
from ._load_targets import LoadTargets, shape_of
from ._optimizer import NamedOptimizer, SavedOptimizer
from ._param_groups import PER_GROUP, Regrouping, check_state_dict
from ._paths import LIST, RANK, Path, Position, dotted, is_rank, is_under, unwrapped
from ._rank_local import RankLocal
from ._restore import EXACT, RestoreMode, RestorePlanner, content_of, has_no_leaves
from ._subclass import is_wrapper
from ._template import Slot, Template
from ._torch_dcp_subclass import TorchDcpSubclassReader


def _is_groups(path: Path) -> bool:
    return path[-1:] == ("param_groups",)


class Matching:
    def __init__(self, job: Job, template: Template, saved: CheckpointIndex) -> None:
        self._job, self._template, self._saved = job, template, saved
        self._classes = template.classes
        known = [*template.tensors, *((path, slot.old) for path, slot in template.slots.items())]
        self.targets = LoadTargets(job, saved, known if template.slots else ())
        self.restorer = RestorePlanner(
            self._classes, self.targets, drops_empty_mappings=not saved.world_size
        )
        self.missing = self.restorer.missing
        self.kept: list[Path] = []
        """The rank-local parts that were saved with another world size, and are left unchanged."""
        # The RankLocals of the state whose content was saved without a RankLocal around it.
        self._unmarked: list[Path] = []
        self._regroupings: list[Regrouping] = []

        for path, node in list(template.rank_locals.items()):
            if path in template.rank_locals:
                self._match_rank_local(path, node)
        self._turn_into_slots()
        self._match_slots()
        self._resolve_ties()

    def leaves(self) -> list[Leaf]:
        """Returns the leaves that libdcp is to load."""
        template, saved = self._template, self._saved
        if not (saved.renames or saved.differing or self._unmarked or self._torch_dcp_subclasses()):
            own = self.targets.leaves()
            if not own:
                return template.tensors
            # A slot that was matched by its dotted name may have listed one of the template's
            # tensors too.
            return list((dict(own) | dict(template.tensors)).items())
        for path, tensor in template.tensors:
            wanted = self._as_saved(path)
            if entry := saved.find(wanted):
                if path in self._torch_dcp_subclasses():
                    self.targets.mark(entry)
                    entry = content_of(self._subclass_reader.read(entry, tensor, path))
                if not isinstance(entry, Entry):
                    raise CheckpointError(f"'{dotted(path)}' was saved as another tensor subclass")
                self.targets.add(entry, tensor, path)
            elif not saved.renames:
                self.targets.add_by_path(wanted, tensor, path)
            # The tensor may still be made from several stored ones, as a quantized tensor is.
            elif old := saved.renames.old_names(unwrapped(dotted(wanted))):
                self.targets.add_by_path((old[0],), tensor, path)
            else:
                self.missing.append(path)
        return self.targets.leaves()

    def tensor_names(self) -> dict[str, Any]:
        """Returns the state's own tensors, by the names under which the checkpoint is searched for
        them."""
        return {dotted(self._as_saved(path)): tensor for path, tensor in self._template.tensors}

    def _torch_dcp_subclasses(self) -> Mapping[Path, Any]:
        return {} if self._saved.world_size else self._template.unwrapped

    @functools.cached_property
    def _subclass_reader(self) -> TorchDcpSubclassReader:
        return TorchDcpSubclassReader(self._saved.folder, self._classes)

    def _as_saved(self, path: Path) -> Path:
        """Returns a path as the checkpoint has it: without the rank of a RankLocal that was not
        there at the save."""
        for above in reversed(self._unmarked):
            if is_under(path, above) and path[len(above) :][:1] == (self._template.own,):
                path = (*above, *path[len(above) + 1 :])
        return path

    def _subtree(self, path: Path) -> Subtree | None:
        """Returns what is saved at a path, including what other ranks have saved there."""
        self._saved.fetch([dotted(path)])
        return self._saved.subtrees({path: False}, {}).get(path)

    def _match_rank_local(self, path: Path, node: RankLocal[Any]) -> None:
        saved, template = self._saved, self._template
        own = (*path, template.own)
        marked = any(is_under(known, own) for known in saved.leaves)
        found = None if marked else self._subtree(self._as_saved(path))
        if found and not any(below and is_rank(below[0]) for below, _ in found.leaves):
            self._unmarked.append(path)
            if not any(entry.path in saved.differing for _, entry in found.leaves):
                return
        if saved.rank is not None or not saved.world_size:
            return
        if node.on_resize == "keep":
            self.kept.append(path)
            template.drop(path)
        elif callable(node.on_resize):
            if found := found or self._subtree(self._as_saved(path)):
                template.drop(path)
                template.slots[path] = Slot(node, EXACT, apply=self._plan_resize(path, node, found))
        elif marked or found:
            raise CheckpointError(
                f"{os.fsdecode(saved.folder)}: '{dotted(path)}' is rank-local and was saved with "
                f"world size {saved.world_size}, but the world size is now {self._job.world_size}; "
                'pass on_resize="keep" to leave it as it is, or a function that makes this rank\'s '
                "state of all ranks'",
                errno.ERANGE,
            )

    def _plan_resize(self, path: Path, node: RankLocal[Any], found: Subtree) -> Any:
        saved, on_resize = self._saved, node.on_resize
        assert callable(on_resize)
        saved.fetch_all_ranks()
        by_rank: dict[Any, list[tuple[Path, Entry]]] = {}
        for below, entry in found.leaves:
            self.targets.mark(entry)
            by_rank.setdefault(below[:1], []).append((below[1:], entry))
        states = []
        for rank in range(saved.world_size):
            key = Position(RANK, rank)
            part = Subtree((*found.above, key), by_rank.get((key,), []))
            part = found if path in self._unmarked else part
            tree = saved.tree(part, self._classes, of_rank=rank) if part.leaves else None
            states.append(self.restorer.plan(None, tree, (*path, key), EXACT))

        def apply() -> Any:
            state = on_resize([state() for state in states])
            return self.restorer.plan(node, state, path, RestoreMode())()

        return apply

    def _turn_into_slots(self) -> None:
        """Turns into slots the nodes that were saved in another form, or with another size, than
        they have in the state."""
        template, resized = self._template, set()
        for path, slot in list(template.replaceable.items()):
            entry = path in template.replaceable and self._saved.find(self._as_saved(path))
            pickled = entry and isinstance(entry.content, bytes)
            if pickled or (path in template.replaceable and self._has_grown(path, slot.old)):
                template.drop(path)
                self._classes.add_from(slot.old)
                template.slots[path] = slot
        for path, slot in template.resizable.items():
            entry = self._saved.find(self._as_saved(path))
            if entry and (
                slot.old is None
                or isinstance(entry.content, bytes)
                or shape_of(entry) != tuple(slot.old.shape)
            ):
                resized.add(path)
                template.slots[path] = slot
        if resized:
            template.tensors = [pair for pair in template.tensors if pair[0] not in resized]

    def _has_grown(self, path: Path, old: Any) -> bool:
        """Whether `old` is a list of tensors that was longer at the save, as a history of losses
        may be."""
        if not isinstance(old, list) or not all(isinstance(item, torch.Tensor) for item in old):
            return False
        saved, path = self._saved, self._as_saved(path)
        length = saved.annotation(path, "length", self._classes, saved.rank)
        return (*path, Position(LIST, len(old))) in saved.leaves and length != len(old)

    def _match_slots(self) -> None:
        template = self._template
        slots = {path: slot for path, slot in template.slots.items() if not slot.apply}
        wanted = {
            self._as_saved(path): isinstance(slot.old, Mapping) and bool(slot.old)
            for path, slot in slots.items()
        }
        found = self._saved.subtrees(wanted, wanted | dict(template.tensors) if wanted else {})
        # Optimizers are matched first, since the state of a scheduler depends on its optimizer's
        # groups.
        for path in sorted(slots, key=lambda p: not (slots[p].optimizer or _is_groups(p))):
            slot = slots[path]
            subtree = found.get(self._as_saved(path))
            if subtree:
                self._match_slot(path, slot, subtree)
            elif (self.restorer.drops_empty_mappings or not path) and has_no_leaves(slot.old):
                slot.apply = self.restorer.plan(slot.old, ABSENT, path, slot.mode)
            else:
                self.missing.append(path)

    def _match_slot(self, path: Path, slot: Slot, subtree: Subtree) -> None:
        saved, classes = self._saved, self._classes
        for below, entry in subtree.leaves:
            if isinstance(entry.content, bytes) or (slot.optimizer and below[:1] != ("state",)):
                self.targets.mark(entry)
        tree = saved.tree(subtree, classes)
        if not saved.world_size:
            tree = self._with_subclasses(tree, slot, path)
        if slot.optimizer:
            dtypes = saved.annotation(subtree.above, "dtypes", classes, saved.rank)
            given = SavedOptimizer(tree, saved.groups(subtree, classes), dtypes, saved.renames)
            slot.apply = slot.optimizer.plan(given, self.restorer, path)
            regrouping = slot.optimizer.regrouping
        else:
            regrouping = check_state_dict(slot.old, tree, path) if _is_groups(path) else None
            tree = self._regrouped(tree, subtree, slot, path)
            slot.apply = self.restorer.plan(slot.old, tree, path, slot.mode)
        if regrouping:
            self._regroupings.append(regrouping)

    def _with_subclasses(self, tree: Any, slot: Slot, path: Path) -> Any:
        """Replaces the entries of a torch DCP checkpoint that hold tensor subclasses with their
        content. Its metadata does not distinguish a subclass from a plain tensor, and finding out
        costs a read. So this looks only where the state has a subclass, or an optimizer that may
        well use one."""

        def read(node: Any, like: Any) -> Any:
            if isinstance(node, dict):
                return {key: read(item, like) for key, item in node.items()}
            if not isinstance(node, Entry) or not shape_of(node):
                return node
            if (found := self._subclass_reader.read(node, like, path)) is not node:
                self.targets.mark(node)
            return found

        if isinstance(slot.old, torch.Tensor) and is_wrapper(slot.old):
            return read(tree, slot.old)
        view = slot.optimizer
        if not isinstance(view, NamedOptimizer) or not isinstance(tree, dict):
            return tree
        is_pytorchs = type(view.optimizer).__module__.startswith("torch.")
        if is_pytorchs and not any(map(is_wrapper, view.parameters.values())):
            return tree
        entries = tree.get("state", {}).items()
        return tree | {"state": {key: read(e, view.parameter_for(key)) for key, e in entries}}

    def _regrouped(self, tree: Any, subtree: Subtree, slot: Slot, path: Path) -> Any:
        """If `tree` is a scheduler's saved state, returns it rearranged for the groups that its
        optimizer has now."""
        for regrouping in self._regroupings:
            owners = [asked.node for key, asked in self._template.objects.items() if key[0] == path]
            optimizer = getattr(owners[-1], "optimizer", None) if owners else None
            if optimizer is not None and optimizer is regrouping.optimizer:
                return regrouping.follow(owners[-1], slot.old, tree, path)
            keys = {*path[-1:], *(key for below, _ in subtree.leaves for key in below)}
            # Nothing tells whether this scheduler belongs to the regrouped optimizer.
            if (optimizer is None or regrouping.optimizer is None) and keys & PER_GROUP:
                raise regrouping.refusal(path)
        return tree

    def _resolve_ties(self) -> None:
        """Keeps one path of each set of tied tensors, so that their memory is filled once, from
        whichever name was saved."""
        template = self._template
        tensors = dict(template.tensors) if template.ties else {}
        for paths in template.ties:
            paths = [path for path in paths if path in tensors]
            found = {p: entry for p in paths if (entry := self._saved.find(self._as_saved(p)))}
            for entry in found.values():
                self.targets.mark(entry)
            for path in set(paths) - {list(found)[-1]} if found else ():
                del tensors[path]
        if template.ties:
            template.tensors = list(tensors.items())
