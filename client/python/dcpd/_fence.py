"""Keeping a lazy save's tensors from the optimizers that change them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._subclass import memories_of


def memory_of(tensor: torch.Tensor) -> int:
    """The same for all views of one piece of memory."""
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return int(local.untyped_storage()._cdata)


def _tensors_of(optimizer: torch.optim.Optimizer) -> Iterable[Any]:
    for group in optimizer.param_groups:
        yield from group["params"]
    for entry in optimizer.state.values():
        yield from entry.values() if isinstance(entry, dict) else ()


class Fence:
    """Calls `wait` before each step of the optimizers that it has been shown. Version counters
    would be no guard: fused optimizers do not raise them."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait
        self._hooks: dict[torch.optim.Optimizer, Any] = {}

    def guard(self, objects: Iterable[Any]) -> set[int]:
        """Returns the memory that now changes only behind the fence."""
        guarded, unguarded = set(), set()
        for found in objects:
            # A wrapper that skips Optimizer.__init__() runs no hooks.
            if isinstance(found, torch.optim.Optimizer) and "_optimizer_step_pre_hooks" in vars(
                found
            ):
                if found not in self._hooks:
                    self._hooks[found] = found.register_step_pre_hook(lambda *_: self._wait())
                guarded |= {memory_of(m) for t in _tensors_of(found) for m in memories_of(t)}
            elif isinstance(found, torch.nn.Module):
                # Such an embedding changes its weight in the forward pass.
                limited = (m for m in found.modules() if vars(m).get("max_norm") is not None)
                unguarded |= {memory_of(p) for module in limited for p in module.parameters()}
        return guarded - unguarded

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
