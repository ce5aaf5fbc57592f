"""Decides which tensors a lazy save copies after its call has returned, and detects changes to
those tensors."""

import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._paths import Path, dotted
from ._shards import loaded_class
from ._subclass import plain_tensors_of

MAX_CLONED_BYTES = 64 << 20
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def storage_id(tensor: torch.Tensor) -> int:
    """Identifies a tensor's storage, which all of its views share."""
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return int(local.untyped_storage()._cdata)


class AllBut:
    """The set of all storages except the excluded ones."""

    def __init__(self, excluded: set[int]) -> None:
        self._excluded = excluded

    def __contains__(self, memory: object) -> bool:
        return memory not in self._excluded


class NotDeferrable(Exception):
    """The save cannot be lazy, and must be staged before its call returns."""


class Cloner:
    """Clones those tensors of one lazy save whose storage is not in `deferred`, up to
    MAX_CLONED_BYTES."""

    def __init__(self, deferred: Container[int]) -> None:
        self._deferred = deferred
        self._bytes_left = MAX_CLONED_BYTES
        # These stay alive until the save is staged, even if a tensor's `.data` is replaced.
        self._storages: list[Any] = []

    def find_to_clone(self, tensors: list[Any]) -> list[int]:
        """Returns the positions of the tensors that need a clone. Items that are None are
        skipped."""
        deferred = self._deferred
        self._storages = storages = [None if t is None else t.untyped_storage() for t in tensors]
        due = [n for n, s in enumerate(storages) if s is not None and s._cdata not in deferred]
        if sum(tensors[number].nbytes for number in due) > self._bytes_left:
            raise NotDeferrable
        return due

    def capture(self, tensor: torch.Tensor) -> torch.Tensor:
        try:
            if storage_id(tensor) in self._deferred:
                return tensor
            self._bytes_left -= tensor.nbytes
            if self._bytes_left >= 0:
                return tensor.detach().clone()
        except RuntimeError as error:
            # A save that is not lazy needs no extra memory on the device, and reports any other
            # cause of this error properly.
            raise NotDeferrable from error
        raise NotDeferrable


class Versions:
    """The version counters of a lazy save's tensors at its call. A counter reveals a change to even
    a single element, which libdcp's samples would miss. The samples in turn reveal changes through
    fused optimizers and `.data`, which raise no counter."""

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


def _storages_of(optimizer: torch.optim.Optimizer) -> set[int]:
    """Returns the storages of an optimizer's parameters and state."""
    items = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for entry in optimizer.state.values():
        if isinstance(entry, dict):
            items += entry.values()
    dtensor, storages = loaded_class("torch.distributed.tensor", "DTensor"), set()
    for item in items:
        local = item._local_tensor if type(item) is dtensor else item
        if type(local) in _PLAIN:
            storages.add(local.untyped_storage()._cdata)
        else:
            storages.update(map(storage_id, plain_tensors_of(item)))
    return storages


def _runs_hooks(found: Any) -> bool:
    """Whether the object is an optimizer that runs step hooks. A wrapper that skips
    Optimizer.__init__() runs none, though the optimizer inside it does."""
    return isinstance(found, torch.optim.Optimizer) and "_optimizer_step_pre_hooks" in vars(found)


class OptimizerFence:
    """Calls `wait` before each step of any optimizer in this process, including one inside a
    wrapper and one that steps during the backward pass."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._hook = register_optimizer_step_pre_hook(self._before_step)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizers.add(optimizer)
        self._wait()

    def guard(self, objects: Iterable[Any], modules: Iterable[torch.nn.Module]) -> set[int]:
        """Returns the storages that only an optimizer's step changes, and that the fence thus
        protects. `objects` are those of the state that have a state_dict(), and `modules` are its
        modules with all their submodules."""
        self._optimizers.update(filter(_runs_hooks, objects))
        # An embedding with max_norm changes its weight in the forward pass.
        limited = [module for module in modules if vars(module).get("max_norm") is not None]
        unguarded = {storage_id(p) for module in limited for p in module.parameters()}
        guarded: set[int] = set()
        for optimizer in list(self._optimizers):
            storages = _storages_of(optimizer)
            # A capturable optimizer may be replayed in a CUDA graph, which runs no hook.
            if any(group.get("capturable") for group in optimizer.param_groups):
                unguarded |= storages
            else:
                guarded |= storages
        return guarded - unguarded

    def remove(self) -> None:
        self._hook.remove()
