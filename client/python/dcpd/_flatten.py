"""A state as the leaves that a save stores."""

from collections.abc import Mapping
from typing import Any

import torch

from ._binding import Leaf
from ._optimizer import named_optimizer
from ._paths import MAPPING_TYPES, NOTES, RANK, Path, Position, dotted
from ._rank_local import RankLocal
from ._tree import as_key, check_depth, check_top, children, holds_tensors, is_stateful, is_tensor
from ._values import encode
from ._walk import walk


def _has_keys(node: Any, path: Path, depth: int = 0) -> bool:
    """Whether it is a mapping with keys that a path can name, or a list with one in it."""
    if isinstance(node, Mapping):
        return bool(node) and all(as_key(key) is not None for key in node)
    if not isinstance(node, list):
        return False
    check_depth(path, depth)
    return any(_has_keys(item, path, depth + 1) for item in node)


class Flattener:
    """With `copy_buffers`, the leaves stay as they are through a forward pass."""

    def __init__(self, rank: int, world_size: int, allow_pickle: bool, copy_buffers: bool) -> None:
        self._rank, self._world_size = rank, world_size
        self._allow_pickle, self._copy_buffers = allow_pickle, copy_buffers
        self._scopes: list[Any] = []
        self._notes: list[tuple[Path, Any]] = []
        self.leaves: list[Leaf] = []
        self.objects: list[Any] = []
        self.may_differ = [NOTES]
        """The dotted names of sub-trees that need not be the same on all ranks."""

    def add(self, node: Any, path: Path = ()) -> None:
        self._scopes = [node]
        self._visit(node, path)
        while self._notes:
            below, note = self._notes.pop(0)
            self._visit(note, (NOTES, *below))

    def _visit(self, node: Any, path: Path, of_object: bool = False) -> None:
        if type(node) is dict and walk(node, path, self.leaves, self._visit):
            return
        if is_stateful(node):
            self._visit_object(node, path)
            return
        if not path:
            check_top(node)
        if is_tensor(node):
            self.leaves.append((path, node))
        elif isinstance(node, RankLocal):
            check_depth(path, 1)
            self._visit(node.value, (*path, Position(RANK, self._rank)))
        # Ranks may hold different keys of one mapping, so its entries are leaves of their own.
        elif not path or _has_keys(node, path) or holds_tensors(node, path):
            if path and not of_object and type(node) in MAPPING_TYPES.values():
                self._notes.append((("types", dotted(path)), type(node).__name__))
            if type(node) is not dict and walk(node, path, self.leaves, self._visit):
                return
            for _, below, item in children(node, path):
                if isinstance(item, torch.Tensor):
                    self.leaves.append((below, item))
                else:
                    self._visit(item, below)
        else:
            value = {} if isinstance(node, Mapping) and not node else node
            self.leaves.append((path, encode(value, path, self._allow_pickle)))

    def _visit_object(self, node: Any, path: Path) -> None:
        check_depth(path, len(self._scopes) // 2)
        state = node.state_dict()
        self.objects.append(node)
        if optimizer := named_optimizer(node, state, self._scopes, path):
            state = optimizer.named()
            self._note_groups(state["param_groups"], path)
        first = len(self.leaves)
        self._scopes.append(state)
        self._visit(state, path, of_object=True)
        self._scopes.pop()
        if self._copy_buffers and isinstance(node, torch.nn.Module):
            self._copy_all_but_parameters(node, first)

    def _note_groups(self, groups: list[dict[str, Any]], path: Path) -> None:
        """The stages of a pipeline have different groups under one key."""
        self.may_differ.append(dotted((*path, "param_groups")))
        for group in groups:
            if self._world_size > 1 and group["params"] and isinstance(group["params"][0], str):
                self._notes.append((("groups", dotted(path), group["params"][0]), group))

    def _copy_all_but_parameters(self, module: torch.nn.Module, first: int) -> None:
        def address(tensor: torch.Tensor) -> int:
            return int(getattr(tensor, "_local_tensor", tensor).data_ptr())

        parameters = set(map(address, module.parameters()))
        for number, (path, leaf) in enumerate(self.leaves[first:], first):
            # FSDP1 makes its sharded tensors anew for each state_dict().
            sharded = hasattr(leaf, "local_shards")
            if isinstance(leaf, torch.Tensor) and not sharded and address(leaf) not in parameters:
                self.leaves[number] = (path, leaf.detach().clone())
