"""Finds tied tensors: those that a state has under several names, such as tied weights."""

import collections
from typing import Any

import torch

from ._paths import Path
from ._scan import TensorScan


def _plain_memory(tensor: Any) -> torch.Tensor | None:
    local = getattr(tensor, "_local_tensor", tensor)
    plain = type(local) in (torch.Tensor, torch.nn.Parameter)
    return local if plain and local.layout is torch.strided and not local.is_nested else None


def find_ties(tensors: list[tuple[Path, Any]], scan: TensorScan) -> list[list[Path]]:
    """Returns the groups of paths whose tensors are the same view of the same memory."""
    addresses = scan.addresses.tolist()
    for number in scan.others:
        local = _plain_memory(tensors[number][1])
        addresses[number] = 0 if local is None else local.data_ptr()
    if len(set(addresses)) == len(addresses):
        return []
    counts = collections.Counter(addresses)
    by_address: dict[int, list[tuple[Path, Any, torch.Tensor]]] = {}
    for (path, tensor), address in zip(tensors, addresses, strict=True):
        if counts[address] > 1 and (local := _plain_memory(tensor)) is not None:
            # An empty shard has no address, so its storage identifies it.
            address = address or local.untyped_storage()._cdata
            by_address.setdefault(address, []).append((path, tensor, local))

    ties: dict[Any, list[Path]] = {}
    for address, found in by_address.items():
        for path, tensor, local in found if len(found) > 1 else ():
            if not hasattr(local, "global_shape"):
                view = (local.dtype, local.shape, local.stride(), local.storage_offset())
                marks = (local.device, local.is_conj(), local.is_neg(), tensor.shape)
                ties.setdefault((address, view, marks), []).append(path)
    return [paths for paths in ties.values() if len(paths) > 1]
