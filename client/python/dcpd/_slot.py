"""A tensor for a saved one that has no place in a state."""

import torch

from ._native import SavedTensor
from ._values import torch_dtype


def new_tensor(saved: SavedTensor) -> torch.Tensor:
    return torch.empty(saved.shape, dtype=torch_dtype(saved.dtype), device="cpu")
