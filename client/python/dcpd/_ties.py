"""Tensors that a state has under several names, as it has tied weights."""

from collections.abc import Mapping
from typing import Any

import torch

from ._paths import Path


def find_ties(tensors: Mapping[Path, Any]) -> list[list[Path]]:
    by_address: dict[int, list[tuple[Path, torch.Tensor]]] = {}
    for path, tensor in tensors.items():
        local = getattr(tensor, "_local_tensor", tensor)
        plain = type(local) in (torch.Tensor, torch.nn.Parameter)
        if plain and local.layout is torch.strided and not local.is_nested:
            # An empty shard has no address, but its storage is still its own.
            address = local.data_ptr() or local.untyped_storage()._cdata
            by_address.setdefault(address, []).append((path, local))

    ties: dict[Any, list[Path]] = {}
    for address, found in by_address.items():
        for path, local in found if len(found) > 1 else ():
            if not hasattr(local, "global_shape"):
                view = (local.dtype, local.shape, local.stride(), local.storage_offset())
                marks = (local.device, local.is_conj(), local.is_neg(), tensors[path].shape)
                ties.setdefault((address, view, marks), []).append(path)
    return [paths for paths in ties.values() if len(paths) > 1]
