"""Finds out which tensors of a state are buffers, are frozen parameters, or may change in only a
few elements, by searching all modules of this process. A state often has only the result of a
state_dict(), which does not tell."""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ._paths import Key, Path, is_rank
from ._shards import is_dtensor, is_sharded
from ._subclass import plain_tensors_of

# Frozen tensors get files of their own, which is not worthwhile below this size.
_MIN_FROZEN_BYTES = 1 << 20
# Up to this size, libdcp compares all of a tensor's bytes between the ranks in any case.
_SMALL_TENSOR_BYTES = 64 << 10


def _storage_of(tensor: Any) -> int | None:
    with contextlib.suppress(RuntimeError, ValueError):
        return int(tensor.untyped_storage()._cdata)
    return None


def _is_ddp(module: torch.nn.Module) -> bool:
    return issubclass(type(module), DistributedDataParallel) and "parameters_to_ignore" in vars(
        module
    )


def _shapes_of(parameters: Iterable[torch.Tensor]) -> set[torch.Size]:
    return {
        tensor.shape
        for parameter in parameters
        if not torch.nn.parameter.is_lazy(parameter)
        for tensor in (parameter, *plain_tensors_of(parameter))
    }


def _unsynchronized_embeddings(modules: list[Any]) -> Iterator[torch.Tensor]:
    """Yields the embeddings that are being trained, and whose gradients DDP does not average."""
    synchronized = {
        id(parameter)
        for wrapper in filter(_is_ddp, modules)
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }
    for module in modules:
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            own = module.parameters(recurse=False)
            yield from (p for p in own if p.requires_grad and id(p) not in synchronized)


class ModuleFinder:
    def __init__(self) -> None:
        self._modules: list[weakref.ref[torch.nn.Module]] = []
        self._searched_for: set[Key] = set()

    def _search(self, paths: Iterable[Path]) -> list[torch.nn.Module]:
        """Returns the modules that have tensors of their own, and DDP's wrappers. They are searched
        for again if `paths` has a new top-level key, or if a module has been freed."""
        keys = {path[0] for path in paths}
        # The search takes about 0.1 s, so a state that merely grows must not trigger it at each
        # save.
        if not keys <= self._searched_for or any(known() is None for known in self._modules):
            self._searched_for |= keys
            found = (any_ for any_ in gc.get_objects() if issubclass(type(any_), torch.nn.Module))
            self._modules = [
                weakref.ref(m)
                for m in found
                if vars(m).get("_buffers") or vars(m).get("_parameters") or _is_ddp(m)
            ]
        return [module for known in self._modules if (module := known()) is not None]

    def _tensors(self, kind: str, paths: Iterable[Path]) -> Iterator[torch.Tensor]:
        """Yields the tensors in every module's `kind`, which is "_buffers" or "_parameters"."""
        for module in self._search(paths):
            yield from (t for t in vars(module).get(kind, {}).values() if t is not None)

    def find_buffers(self, leaves: Iterable[tuple[Path, Any]]) -> list[Path]:
        plain = {
            path: leaf
            for path, leaf in leaves
            if isinstance(leaf, torch.Tensor) and not is_dtensor(leaf)
        }
        storages = set(map(_storage_of, self._tensors("_buffers", plain))) - {None}
        return [path for path, leaf in plain.items() if storages and _storage_of(leaf) in storages]

    def find_sparsely_updated(self, leaves: list[tuple[Path, Any]]) -> list[int]:
        """Returns the positions of the large plain tensors that may differ between the ranks in
        only a few elements. Such a tensor has no parameter's shape, like a replay buffer, or has
        that of an embedding of which each rank may train other rows."""
        large = {
            number: leaf.shape
            for number, (path, leaf) in enumerate(leaves)
            if isinstance(leaf, torch.Tensor)
            and not (is_dtensor(leaf) or is_sharded(leaf))
            and leaf.nbytes > _SMALL_TENSOR_BYTES
            and not any(map(is_rank, path))
        }
        if not large:
            return []
        paths = [leaves[number][0] for number in large]
        shapes = _shapes_of(self._tensors("_parameters", paths))
        shapes -= _shapes_of(_unsynchronized_embeddings(self._search(paths)))
        return [number for number, shape in large.items() if shape not in shapes]

    def find_frozen(self, leaves: list[tuple[Path, Any]]) -> list[int]:
        """Returns the positions of the leaves that are parameters with requires_grad=False."""
        parameters = self._tensors("_parameters", (path for path, _ in leaves))
        frozen = (
            memory for p in parameters if not p.requires_grad for memory in plain_tensors_of(p)
        )
        storages = set(map(_storage_of, frozen)) - {None}
        sizes = {
            number: memory.nbytes
            for number, (_, leaf) in enumerate(leaves if storages else ())
            for memory in plain_tensors_of(leaf)
            if _storage_of(memory) in storages
        }
        return list(sizes) if sum(sizes.values()) >= _MIN_FROZEN_BYTES else []
