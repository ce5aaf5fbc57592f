"""A part of a state that becomes whatever the checkpoint has there."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from ._native import SavedTensor
from ._optimizer import OptimizerState
from ._paths import MAPPING_TYPES, Path
from ._shards import sharded_like
from ._tree import children, holds_tensors
from ._values import torch_dtype


def new_tensor(saved: SavedTensor, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.empty(saved.shape, dtype=torch_dtype(saved.dtype), device=device)


def _tensors_in(node: Any, path: Path, found: dict[Path, torch.Tensor]) -> None:
    if isinstance(node, torch.Tensor):
        found[path] = node
    elif isinstance(node, Mapping | list | tuple) and holds_tensors(node, path):
        for _, below, item in children(node, path):
            _tensors_in(item, below, found)


class Slot:
    """`old` is what the state has there now."""

    def __init__(self, old: Any = None, optimizer: OptimizerState | None = None) -> None:
        self.optimizer = optimizer
        self._present: dict[Path, torch.Tensor] = {}
        _tensors_in(optimizer.present() if optimizer else old, (), self._present)
        self.leaves: list[tuple[Path, Any]] = []
        self.found = False
        self.content: Any = None

    def place_of(self, below: Path) -> Path | None:
        """Where a saved leaf goes. Other ranks' optimizers may have other parameters."""
        if not self.optimizer or len(below) < 2 or below[0] != "state":
            return below
        key = self.optimizer.key_for(below[1])
        return None if key is None else ("state", key, *below[2:])

    def tensor_for(self, place: Path, saved: SavedTensor) -> torch.Tensor:
        dtype = torch_dtype(saved.dtype)
        present = self._present.get(place)
        if not self.optimizer:
            if present is not None and hasattr(present, "device_mesh"):
                return sharded_like(present, dtype)
            return new_tensor(saved, "cpu" if present is None else present.device)
        if present is not None:
            # One of another shape is left for the load to refuse.
            return present if present.dtype == dtype else sharded_like(present, dtype)
        if len(place) > 2 and place[0] == "state" and place[2] != "step":
            parameter = self.optimizer.parameters.get(place[1])
            if parameter is not None and parameter.size() == saved.shape:
                return sharded_like(parameter, dtype)
        return new_tensor(saved)


def refill(old: Any, new: Any, refilled: set[int]) -> Any:
    """A mapping keeps its type and identity, as the Counter in a scheduler must."""
    same_kind = type(new) is dict or (
        type(new) is type(old) and type(new) in MAPPING_TYPES.values()
    )
    if not isinstance(old, MutableMapping) or not same_kind:
        return new
    # PyTorch's checkpoints make strings of integer keys.
    numbered = bool(old) and all(type(key) is int for key in old)
    items = {}
    for key, item in new.items():
        if numbered and isinstance(key, str) and key.removeprefix("-").isdecimal():
            key = int(key)
        items[key] = refill(old.get(key), item, refilled)
    if id(old) in refilled:
        old = copy.copy(old)
    refilled.add(id(old))
    old.clear()
    for key, item in items.items():
        old[key] = item
    return old
