"""Which tensors a lazy save leaves until later, and how it keeps them from changing unnoticed."""

import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._paths import Path, dotted
from ._subclass import memories_of

MOST_CLONED_BYTES = 64 << 20


def memory_of(tensor: torch.Tensor) -> int:
    """The same for all views of one piece of memory."""
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return int(local.untyped_storage()._cdata)


class AllBut:
    def __init__(self, excluded: set[int]) -> None:
        self._excluded = excluded

    def __contains__(self, memory: object) -> bool:
        return memory not in self._excluded


class NotDeferrable(Exception):
    """The save must be staged before its call returns."""


class Clones:
    """Captures the tensors of one lazy save whose memory is not `deferred`."""

    def __init__(self, deferred: Container[int]) -> None:
        self._deferred = deferred
        self._room = MOST_CLONED_BYTES

    def find_due(self, tensors: list[Any]) -> list[int]:
        """The positions of those that need a clone. None stands for no tensor."""
        deferred = self._deferred
        due = [n for n, t in enumerate(tensors) if t is not None and memory_of(t) not in deferred]
        if sum(tensors[number].nbytes for number in due) > self._room:
            raise NotDeferrable
        return due

    def capture(self, tensor: torch.Tensor) -> torch.Tensor:
        try:
            if memory_of(tensor) in self._deferred:
                return tensor
            self._room -= tensor.nbytes
            if self._room >= 0:
                return tensor.detach().clone()
        except RuntimeError as error:
            # Staging needs no memory on the device, and names any other cause.
            raise NotDeferrable from error
        raise NotDeferrable


class Versions:
    """The version counters of deferred tensors. They show a change of a single element, which
    libdcp's samples would miss; those show what fused optimizers and `.data` hide from these."""

    def __init__(self, leaves: list[tuple[Path, Any]]) -> None:
        try:
            self._counts = [tensor._version for _, tensor in leaves]
        except RuntimeError:
            leaves = [(path, tensor) for path, tensor in leaves if not tensor.is_inference()]
            self._counts = [tensor._version for _, tensor in leaves]
        self._leaves = leaves

    def find_change(self) -> str | None:
        for (path, tensor), count in zip(self._leaves, self._counts, strict=True):
            if tensor._version != count:
                return dotted(path)
        return None


def _tensors_of(optimizer: torch.optim.Optimizer) -> Iterable[Any]:
    for group in optimizer.param_groups:
        yield from group["params"]
    for entry in optimizer.state.values():
        yield from entry.values() if isinstance(entry, dict) else ()


def _runs_hooks(found: Any) -> bool:
    """A wrapper that skips Optimizer.__init__() runs none, but the optimizer in it does."""
    return isinstance(found, torch.optim.Optimizer) and "_optimizer_step_pre_hooks" in vars(found)


class Fence:
    """Calls `wait` before each step of any optimizer in this process: also of one inside a wrapper,
    and of one that steps during the backward pass."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._hook = register_optimizer_step_pre_hook(self._before_step)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizers.add(optimizer)
        self._wait()

    def guard(self, objects: Iterable[Any]) -> set[int]:
        """Returns the memory that changes only behind the fence. `objects` are the state's."""
        guarded, unguarded = set(), set()
        for found in objects:
            if _runs_hooks(found):
                self._optimizers.add(found)
            elif isinstance(found, torch.nn.Module):
                # Such an embedding changes its weight in the forward pass.
                limited = (m for m in found.modules() if vars(m).get("max_norm") is not None)
                unguarded |= {memory_of(p) for module in limited for p in module.parameters()}
        for optimizer in list(self._optimizers):
            memories = {memory_of(m) for t in _tensors_of(optimizer) for m in memories_of(t)}
            # The replay of a CUDA graph runs no hook.
            if any(group.get("capturable") for group in optimizer.param_groups):
                unguarded |= memories
            else:
                guarded |= memories
        return guarded - unguarded

    def remove(self) -> None:
        self._hook.remove()
