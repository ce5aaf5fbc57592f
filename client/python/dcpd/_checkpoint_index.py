"""The index of a checkpoint: its leaves and annotations, under the names that they have after any
renames."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from ._annotations import (
    DIFFERING,
    GROUPS,
    NODES,
    RANKS,
    TENSORS,
    TYPES,
    TensorAnnotations,
    parse_annotation_path,
)
from ._arrays import ARRAY
from ._classes import AllowedClasses, ObjectParts
from ._errors import CheckpointError
from ._job import Job
from ._native import SavedTensor, State
from ._paths import (
    ANNOTATIONS,
    RANK,
    Path,
    Position,
    assemble,
    dotted,
    is_under,
    key_strings,
    unwrapped,
)
from ._rename import Renames
from ._shards import ShardedLeaf
from ._values import decode_with

ABSENT = object()
"""Stands for a node, such as an item of a list, of which the checkpoint has nothing."""


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """A leaf of a checkpoint."""

    path: Path
    content: SavedTensor | bytes | ShardedLeaf
    """A tensor's description, an encoded value, or shards that have already been read into
    memory."""
    chosen: bool = False
    """For a leaf that differed by rank: whether this entry is already the content of one chosen
    rank."""


@dataclasses.dataclass(frozen=True)
class Subtree:
    """The leaves at or below one path of a checkpoint, `above`."""

    above: Path
    leaves: list[tuple[Path, Entry]]
    """Each leaf, with its path relative to `above`."""
    key_prefix: str = ""
    """If the subtree starts in the middle of a dotted key, this is the start of that key, with its
    dot."""

    def path_of(self, below: Path) -> Path | None:
        if not self.key_prefix:
            return (*self.above, *below)
        return (*self.above, f"{self.key_prefix}{below[0]}", *below[1:]) if below else None


class CheckpointIndex:
    """At first it has only the sub-trees with the given dotted `names`, or all if those are None.
    fetch() adds more."""

    def __init__(
        self, job: Job, folder: bytes, names: list[str] | None, renames: Renames, dtype: int = 0
    ) -> None:
        self._job, self.folder, self._dtype, self.renames = job, folder, dtype, renames
        self.is_scaled = bool(dtype)
        self.leaves: dict[Path, Entry] = {}
        self.differing: dict[Path, int] = {}
        """Maps the stored path of each leaf that differed by rank to the lowest rank that held
        it."""
        self._stored: dict[Path, Entry] = {}
        self._annotations: dict[Path, dict[str, Entry]] = {}
        self._by_name: dict[str, list[Entry]] = {}
        self._has_all = self._has_all_ranks = names is None or bool(renames)
        always = map(dotted, (DIFFERING, (*RANKS, job.rank), TENSORS, TYPES, GROUPS))
        self.described = self._describe(
            None if self._has_all else [*_with_annotations(names or ()), *always]
        )
        self.world_size = self.described.saved_world_size()
        """The world size at the save; 0 for a checkpoint that is not dcpd's."""
        self.rank = job.rank if self.world_size == job.world_size else None
        """The saving rank whose contents this rank loads; None if the world size has changed."""
        self.fetch([dotted(path) for path in self.differing])

    def _describe(self, names: list[str] | None) -> State:
        described = self._job.client.describe(self.folder, names, self._dtype)
        renamed: dict[str, Path] = {}
        for path, content in described.leaves():
            if path in self._stored:
                continue
            entry = self._stored[path] = Entry(path, content)
            if is_under(path, NODES):
                node, aspect = parse_annotation_path(path)
                self._add(
                    self._annotations.setdefault(self._new_path(node), {}), aspect, entry, node
                )
            elif is_under(path, DIFFERING) and isinstance(path[2], Position):
                self.differing[path[3:]] = path[2].number
            elif path[0] != ANNOTATIONS:
                new = self._new_path(path)
                self._add(self.leaves, new, entry, path)
                if new is not path and renamed.setdefault(dotted(new), path) is not path:
                    raise CheckpointError(
                        f"rename gives both '{dotted(renamed[dotted(new)])}' and '{dotted(path)}' "
                        f"the name '{dotted(new)}'"
                    )
        # A renamed leaf replaces the leaf that was saved under its new name.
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
        """Adds further sub-trees to the index."""
        if names and not self._has_all:
            self._describe(_with_annotations(names))

    def fetch_all_ranks(self) -> None:
        if self.differing and not self._has_all_ranks:
            self._has_all_ranks = True
            self._describe([dotted(RANKS)])

    def find(self, path: Path) -> Entry | None:
        """Finds a leaf by libdcp's rules for tensors: by its path, else by its dotted name, with or
        without the levels of wrappers."""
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
        """Returns what is saved at each path of `nodes`. If nothing is, the same dotted name is
        tried, unless that belongs to one of the `taken` paths. A path that maps to True also
        matches the start of longer dotted keys."""
        names = {path: (dotted(path), unwrapped(dotted(path))) for path in nodes}
        places: dict[str, dict[tuple[Path, str], Subtree]] = {
            name: {} for pair in names.values() for name in pair
        }

        def add(name: str, above: Path, key_prefix: str, below: Path, entry: Entry) -> None:
            place = places[name].setdefault((above, key_prefix), Subtree(above, [], key_prefix))
            place.leaves.append((below, entry))

        for path, entry in self.leaves.items() if nodes else ():
            name = ""
            if () in nodes:
                add(name, (), "", path, entry)
            for depth, key in enumerate(key_strings(path)):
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
            whole = [o for o in options.values() if not o.key_prefix and o.above not in taken]
            fitting = whole or [o for o in options.values() if o.key_prefix and nodes[path]]
            if (path, "") in options or len(fitting) == 1:
                found[path] = options.get((path, "")) or fitting[0]
        return found

    def of_rank(self, entry: Entry, rank: int | None) -> Entry | None:
        """Returns the entry with that rank's content. Returns None if the leaf differed by rank,
        and that rank did not hold it."""
        if entry.chosen or entry.path not in self.differing or self.differing[entry.path] == rank:
            return dataclasses.replace(entry, chosen=True)
        if rank is None:
            return None
        copy = self._stored.get((*RANKS, Position(RANK, rank), *entry.path))
        return copy and dataclasses.replace(copy, chosen=True)

    def _value(
        self, entry: Entry, rank: int | None, classes: AllowedClasses, build: bool = True
    ) -> Any:
        content = (self.of_rank(entry, rank) or entry).content
        if not isinstance(content, bytes):
            raise CheckpointError(
                f"'{dotted(entry.path)}' is a tensor where an annotation should be"
            )
        return decode_with(content, entry.path, classes, build)

    def annotation(
        self, path: Path | None, aspect: str, classes: AllowedClasses, rank: int | None
    ) -> Any:
        entry = self._annotations.get(path, {}).get(aspect) if path is not None else None
        return self._value(entry, rank, classes) if entry else None

    def is_object(self, path: Path) -> bool:
        """Whether the node was saved from an array, a record or a deque, and not from the plain
        container or tensor that its leaves suggest."""
        name, detail = self.annotation(
            path, "class", AllowedClasses(False, or_plain=True), self.rank
        ) or (
            None,
            {},
        )
        return name == ARRAY or "record" in detail or "maxlen" in detail

    def tree(self, subtree: Subtree, classes: AllowedClasses, of_rank: int | None = None) -> Any:
        """Returns a subtree as nested containers, with an Entry for each tensor, and an ObjectParts
        for each node whose class is not dict, list or tuple. The content is this rank's, unless
        `of_rank` names another."""
        rank = self.rank if of_rank is None else of_rank

        def finish(below: Path, node: Any) -> Any:
            path = subtree.path_of(below)
            if isinstance(node, Entry) and isinstance(node.content, bytes):
                node = self._value(node, rank, classes, build=False)
            elif isinstance(node, Entry):
                node = node if of_rank is None else self.of_rank(node, of_rank) or node
            elif isinstance(node, dict) and self._annotations:
                annotated = (
                    self._annotations.get(subtree.path_of((*below, k)) or (), {}) for k in node
                )
                node = {
                    self._value(annotations["key"], rank, classes)
                    if "key" in annotations
                    else key: item
                    for annotations, (key, item) in zip(annotated, node.items(), strict=True)
                }
            elif isinstance(node, list | tuple) and rank is not None:
                node = node[: self.annotation(path, "length", classes, rank)]
            if class_annotation := self.annotation(path, "class", classes, rank):
                return ObjectParts(class_annotation[0], node, class_annotation[1])
            if isinstance(node, dict) and (old := self._stored.get((*TYPES, dotted(path or ())))):
                return ObjectParts(f"collections:{self._value(old, rank, classes)}", node, {})
            return node

        return assemble(subtree.leaves, finish, ABSENT)

    def groups(self, optimizer: Subtree, classes: AllowedClasses) -> list[Any]:
        """Returns the parameter groups that any rank had in this optimizer."""
        below, first = optimizer.leaves[0]
        above = (*GROUPS, dotted(first.path[: len(first.path) - len(below)]))
        leaves = [(p[len(above) :], e) for p, e in self._stored.items() if is_under(p, above)]
        return list(self.tree(Subtree(above, leaves), classes).values())

    @functools.cached_property
    def tensor_annotations(self) -> TensorAnnotations:
        """The TENSORS annotations of all ranks."""
        annotations = TensorAnnotations()
        if TENSORS in self.differing:
            self.fetch_all_ranks()
        ranks = range(self.world_size) if TENSORS in self.differing else [None]
        for rank in ranks if TENSORS in self._stored else ():
            annotations.add(self._value(self._stored[TENSORS], rank, AllowedClasses(False)))
        return annotations


def _with_annotations(names: Iterable[str]) -> list[str]:
    """Returns these names, and the names of their annotations."""
    return [known for name in names for known in (name, f"{dotted(NODES)}.{name}")]
