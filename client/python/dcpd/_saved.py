"""What a checkpoint holds, under the names that the state has for it."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from ._arrays import ARRAY
from ._classes import Classes, Instance
from ._errors import CheckpointError
from ._job import Job
from ._native import SavedTensor, State
from ._notes import DIFFERING, GROUPS, NODES, RANKS, TENSORS, TYPES, TensorNotes, noted_node
from ._paths import NOTES, RANK, Path, Position, assemble, dotted, is_under, spelled, unwrapped
from ._rename import Renames
from ._shards import Pieces
from ._values import decode_with

GAP = object()
"""Stands for an item of a list that the checkpoint has nothing of."""


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """A leaf of a checkpoint."""

    path: Path
    content: SavedTensor | bytes | Pieces
    """Pieces have been read into memory already."""
    chosen: bool = False
    """Whether it has been settled whose content this is, where the ranks' differed."""


@dataclasses.dataclass(frozen=True)
class Subtree:
    """The leaves at or under one place of a checkpoint."""

    above: Path
    leaves: list[tuple[Path, Entry]]
    """Each with its path from that place."""
    joint: str = ""
    """If the place is in the middle of a dotted key: the start of that key, with its dot."""

    def path_of(self, below: Path) -> Path | None:
        if not self.joint:
            return (*self.above, *below)
        return (*self.above, f"{self.joint}{below[0]}", *below[1:]) if below else None


class Saved:
    """Knows the sub-trees with the given dotted `names`, or with None all."""

    def __init__(
        self, job: Job, folder: bytes, names: list[str] | None, renames: Renames, dtype: int = 0
    ) -> None:
        self._job, self.folder, self._dtype, self.renames = job, folder, dtype, renames
        self.is_scaled = bool(dtype)
        self.leaves: dict[Path, Entry] = {}
        self.differing: dict[Path, int] = {}
        """By their paths in the checkpoint, the leaves that differed by rank, each with the lowest
        rank that held it."""
        self._stored: dict[Path, Entry] = {}
        self._notes: dict[Path, dict[str, Entry]] = {}
        self._by_name: dict[str, list[Entry]] = {}
        self._has_all = self._has_all_ranks = names is None or bool(renames)
        always = map(dotted, (DIFFERING, (*RANKS, job.rank), TENSORS, TYPES, GROUPS))
        self.described = self._describe(None if self._has_all else [*_noted(names or ()), *always])
        self.world_size = self.described.saved_world_size()
        """0 for a checkpoint that is not dcpd's."""
        self.rank = job.rank if self.world_size == job.world_size else None
        """The rank whose contents this one takes; None under another world size."""
        self.fetch([dotted(path) for path in self.differing])

    def _describe(self, names: list[str] | None) -> State:
        described = self._job.client.describe(self.folder, names, self._dtype)
        renamed: dict[str, Path] = {}
        for path, content in described.leaves():
            if path in self._stored:
                continue
            entry = self._stored[path] = Entry(path, content)
            if is_under(path, NODES):
                node, aspect = noted_node(path)
                self._add(self._notes.setdefault(self._new_path(node), {}), aspect, entry, node)
            elif is_under(path, DIFFERING) and isinstance(path[2], Position):
                self.differing[path[3:]] = path[2].number
            elif path[0] != NOTES:
                new = self._new_path(path)
                self._add(self.leaves, new, entry, path)
                if new is not path and renamed.setdefault(dotted(new), path) is not path:
                    raise CheckpointError(
                        f"rename gives both '{dotted(renamed[dotted(new)])}' and '{dotted(path)}' "
                        f"the name '{dotted(new)}'"
                    )
        # What has been renamed takes the place of what had that name.
        for path, entry in list(self.leaves.items()) if renamed else ():
            if path is entry.path and dotted(path) in renamed:
                del self.leaves[path]
        self._by_name = {}
        return described

    def _new_path(self, path: Path) -> Path:
        return self.renames.new_path(path) if self.renames else path

    def _add(self, table: dict[Any, Entry], key: Any, entry: Entry, old: Path) -> None:
        if key not in table or self._new_path(old) is not old:
            table[key] = entry

    def fetch(self, names: list[str]) -> None:
        """Learns of further sub-trees."""
        if names and not self._has_all:
            self._describe(_noted(names))

    def fetch_all_ranks(self) -> None:
        if self.differing and not self._has_all_ranks:
            self._has_all_ranks = True
            self._describe([dotted(RANKS)])

    def find(self, path: Path) -> Entry | None:
        """By the rules that libdcp has for tensors."""
        if path in self.leaves:
            return self.leaves[path]
        if not self._by_name:
            for known, entry in self.leaves.items():
                self._by_name.setdefault(dotted(known), []).append(entry)
        name = dotted(path)
        found = self._by_name.get(name) or self._by_name.get(unwrapped(name), [])
        return found[0] if len(found) == 1 else None

    def subtrees(
        self, nodes: Mapping[Path, bool], taken: Mapping[Path, Any]
    ) -> dict[Path, Subtree]:
        """What is saved at each of these paths; or else under the same dotted name, unless that
        belongs to one of the `taken` paths. A path with True also finds longer dotted keys."""
        names = {path: (dotted(path), unwrapped(dotted(path))) for path in nodes}
        places: dict[str, dict[tuple[Path, str], Subtree]] = {
            name: {} for pair in names.values() for name in pair
        }

        def add(name: str, above: Path, joint: str, below: Path, entry: Entry) -> None:
            place = places[name].setdefault((above, joint), Subtree(above, [], joint))
            place.leaves.append((below, entry))

        for path, entry in self.leaves.items() if nodes else ():
            name = ""
            if () in nodes:
                add(name, (), "", path, entry)
            for depth, key in enumerate(spelled(path)):
                name, end = name + "." * (depth > 0), -1
                while (end := key.find(".", end + 1)) >= 0:
                    if name + key[:end] in places:
                        below = (key[end + 1 :], *path[depth + 1 :])
                        add(name + key[:end], path[:depth], key[: end + 1], below, entry)
                name += key
                if name in places:
                    add(name, path[: depth + 1], "", path[depth + 1 :], entry)

        found = {}
        for path, (name, plain) in names.items():
            options = places[name] or places[plain]
            whole = [o for o in options.values() if not o.joint and o.above not in taken]
            fitting = whole or [o for o in options.values() if o.joint and nodes[path]]
            if (path, "") in options or len(fitting) == 1:
                found[path] = options.get((path, "")) or fitting[0]
        return found

    def of_rank(self, entry: Entry, rank: int | None) -> Entry | None:
        """That rank's content; None if the ranks differed, and that one did not hold it."""
        if entry.chosen or entry.path not in self.differing or self.differing[entry.path] == rank:
            return dataclasses.replace(entry, chosen=True)
        if rank is None:
            return None
        copy = self._stored.get((*RANKS, Position(RANK, rank), *entry.path))
        return copy and dataclasses.replace(copy, chosen=True)

    def _value(self, entry: Entry, rank: int | None, classes: Classes, build: bool = True) -> Any:
        content = (self.of_rank(entry, rank) or entry).content
        if not isinstance(content, bytes):
            raise CheckpointError(f"'{dotted(entry.path)}' is a tensor where a note should be")
        return decode_with(content, entry.path, classes, build)

    def note(self, path: Path | None, aspect: str, classes: Classes, rank: int | None) -> Any:
        entry = self._notes.get(path, {}).get(aspect) if path is not None else None
        return self._value(entry, rank, classes) if entry else None

    def is_object(self, path: Path) -> bool:
        """Whether the node was an array, a record or a deque, and not what its leaves suggest."""
        name, detail = self.note(path, "class", Classes(False, or_plain=True), self.rank) or (
            None,
            {},
        )
        return name == ARRAY or "record" in detail or "maxlen" in detail

    def tree(self, subtree: Subtree, classes: Classes, of_rank: int | None = None) -> Any:
        """The nested content: an Entry for each tensor, and an Instance for each node of another
        class than dict, list or tuple. It is that of this rank, unless `of_rank` says whose."""
        rank = self.rank if of_rank is None else of_rank

        def finish(below: Path, node: Any) -> Any:
            path = subtree.path_of(below)
            if isinstance(node, Entry) and isinstance(node.content, bytes):
                node = self._value(node, rank, classes, build=False)
            elif isinstance(node, Entry):
                node = node if of_rank is None else self.of_rank(node, of_rank) or node
            elif isinstance(node, dict) and self._notes:
                noted = (self._notes.get(subtree.path_of((*below, k)) or (), {}) for k in node)
                node = {
                    self._value(notes["key"], rank, classes) if "key" in notes else key: item
                    for notes, (key, item) in zip(noted, node.items(), strict=True)
                }
            elif isinstance(node, list | tuple) and rank is not None:
                node = node[: self.note(path, "length", classes, rank)]
            if noted_class := self.note(path, "class", classes, rank):
                return Instance(noted_class[0], node, noted_class[1])
            if isinstance(node, dict) and (old := self._stored.get((*TYPES, dotted(path or ())))):
                return Instance(f"collections:{self._value(old, rank, classes)}", node, {})
            return node

        return assemble(subtree.leaves, finish, GAP)

    def groups(self, optimizer: Subtree, classes: Classes) -> list[Any]:
        """The parameter groups that any rank had in this optimizer."""
        below, first = optimizer.leaves[0]
        above = (*GROUPS, dotted(first.path[: len(first.path) - len(below)]))
        leaves = [(p[len(above) :], e) for p, e in self._stored.items() if is_under(p, above)]
        return list(self.tree(Subtree(above, leaves), classes).values())

    @functools.cached_property
    def tensor_notes(self) -> TensorNotes:
        """Those of all ranks."""
        notes = TensorNotes()
        if TENSORS in self.differing:
            self.fetch_all_ranks()
        ranks = range(self.world_size) if TENSORS in self.differing else [None]
        for rank in ranks if TENSORS in self._stored else ():
            notes.add(self._value(self._stored[TENSORS], rank, Classes(False)))
        return notes


def _noted(names: Iterable[str]) -> list[str]:
    """These names, and those of their notes."""
    return [known for name in names for known in (name, f"{dotted(NODES)}.{name}")]
