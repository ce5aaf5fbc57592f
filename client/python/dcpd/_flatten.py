"""A state as the leaves that a save stores."""

from collections.abc import Mapping
from typing import Any

import torch

from ._binding import Leaf
from ._optimizer import NamedOptimizer
from ._paths import Path
from ._tree import as_key, check_depth, check_top, children, holds_tensors, is_stateful
from ._values import encode


def flatten(state: Any, allow_pickle: bool, copy_buffers: bool) -> list[Leaf]:
    """With `copy_buffers`, the leaves stay as they are through a forward pass."""
    flattener = _Flattener(allow_pickle, copy_buffers)
    flattener.scopes.append(state)
    flattener.visit(state, ())
    return flattener.leaves


class _Flattener:
    def __init__(self, allow_pickle: bool, copy_buffers: bool) -> None:
        self.allow_pickle, self.copy_buffers = allow_pickle, copy_buffers
        self.leaves: list[Leaf] = []
        self.scopes: list[Any] = []

    def visit(self, node: Any, path: Path) -> None:
        if type(node) is not dict and is_stateful(node):
            self.visit_object(node, path)
            return
        if not path:
            check_top(node)
        if isinstance(node, torch.Tensor):
            self.leaves.append((path, node))
        elif not path or self.is_branch(node, path):
            for _, below, item in children(node, path):
                if isinstance(item, torch.Tensor):
                    self.leaves.append((below, item))
                else:
                    self.visit(item, below)
        else:
            plain = {} if isinstance(node, Mapping) and not node else node
            self.leaves.append((path, encode(plain, path, self.allow_pickle)))

    def is_branch(self, node: Any, path: Path) -> bool:
        # Ranks may hold different keys of one mapping, so its entries are leaves of their own.
        if isinstance(node, Mapping) and node and all(as_key(key) is not None for key in node):
            return True
        return holds_tensors(node, path)

    def visit_object(self, node: Any, path: Path) -> None:
        check_depth(path, len(self.scopes) // 2)
        state = node.state_dict()
        if optimizer := NamedOptimizer.of(node, state, self.scopes):
            state = optimizer.named()
        first = len(self.leaves)
        self.scopes.append(state)
        self.visit(state, path)
        self.scopes.pop()
        if self.copy_buffers and isinstance(node, torch.nn.Module):
            self.copy_all_but_parameters(node, first)

    def copy_all_but_parameters(self, module: torch.nn.Module, first: int) -> None:
        def address(tensor: torch.Tensor) -> int:
            return int(getattr(tensor, "_local_tensor", tensor).data_ptr())

        parameters = set(map(address, module.parameters()))
        for number, (path, leaf) in enumerate(self.leaves[first:], first):
            if isinstance(leaf, torch.Tensor) and address(leaf) not in parameters:
                self.leaves[number] = (path, leaf.detach().clone())
