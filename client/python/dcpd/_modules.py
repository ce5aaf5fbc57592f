"""What the modules of this process say about a state's tensors. A state often has only the result
of a state_dict(), which does not tell buffers or frozen parameters from the rest."""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ._paths import Key, Path
from ._shards import is_dtensor
from ._subclass import memories_of

# Less is not worth a file of its own.
_LEAST_FROZEN_BYTES = 1 << 20


def _storage_of(tensor: Any) -> int | None:
    with contextlib.suppress(RuntimeError, ValueError):
        return int(tensor.untyped_storage()._cdata)
    return None


class ModuleFinder:
    def __init__(self) -> None:
        self._modules: list[weakref.ref[torch.nn.Module]] = []
        self._searched_for: set[Key] = set()

    def _tensors(self, kind: str, paths: Iterable[Path]) -> Iterator[torch.Tensor]:
        """All modules' "_buffers" or "_parameters", for a state with these paths."""
        keys = {path[0] for path in paths}
        # The search takes about 0.1 s, which a state that grows must not cost at each save.
        if not keys <= self._searched_for or any(known() is None for known in self._modules):
            self._searched_for |= keys
            found = (any_ for any_ in gc.get_objects() if issubclass(type(any_), torch.nn.Module))
            holders = (m for m in found if vars(m).get("_buffers") or vars(m).get("_parameters"))
            self._modules = [weakref.ref(module) for module in holders]
        for known in self._modules:
            if (module := known()) is not None:
                yield from (t for t in vars(module).get(kind, {}).values() if t is not None)

    def find_buffers(self, leaves: Iterable[tuple[Path, Any]]) -> list[Path]:
        plain = {
            path: leaf
            for path, leaf in leaves
            if isinstance(leaf, torch.Tensor) and not is_dtensor(leaf)
        }
        storages = set(map(_storage_of, self._tensors("_buffers", plain))) - {None}
        return [path for path, leaf in plain.items() if storages and _storage_of(leaf) in storages]

    def find_frozen(self, leaves: list[tuple[Path, Any]]) -> list[int]:
        """The positions of the parameters that take no gradient."""
        parameters = self._tensors("_parameters", (path for path, _ in leaves))
        frozen = (memory for p in parameters if not p.requires_grad for memory in memories_of(p))
        storages = set(map(_storage_of, frozen)) - {None}
        sizes = {
            number: memory.nbytes
            for number, (_, leaf) in enumerate(leaves if storages else ())
            for memory in memories_of(leaf)
            if _storage_of(memory) in storages
        }
        return list(sizes) if sum(sizes.values()) >= _LEAST_FROZEN_BYTES else []
