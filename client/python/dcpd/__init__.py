"""Checkpoints for distributed training, saved and loaded by a daemon on each node."""

import importlib
from typing import TYPE_CHECKING, Any

from ._checkpointer import Checkpointer
from ._errors import CheckpointError
from ._export import Export, export
from ._load import LoadResult, load, load_sharded_optimizer_state_dict, read
from ._native import version as _version
from ._pending import PendingSave
from ._rank_local import RNG, RankLocal
from ._report import SaveReport
from ._save import async_save, save
from ._steps import latest, steps

if TYPE_CHECKING:
    from ._storage import StorageReader, StorageWriter

__version__ = _version()

__all__ = [
    "RNG",
    "CheckpointError",
    "Checkpointer",
    "Export",
    "LoadResult",
    "PendingSave",
    "RankLocal",
    "SaveReport",
    "StorageReader",
    "StorageWriter",
    "async_save",
    "export",
    "latest",
    "load",
    "load_sharded_optimizer_state_dict",
    "read",
    "save",
    "steps",
]

# PyTorch's own classes, so that `import dcpd as dcp` is the only change that a script needs.
_STOCK = (
    "DefaultLoadPlanner",
    "DefaultSavePlanner",
    "FileSystemReader",
    "FileSystemWriter",
    "HuggingFaceStorageReader",
    "HuggingFaceStorageWriter",
    "QuantizedHuggingFaceStorageReader",
)


def __getattr__(name: str) -> Any:
    """torch.distributed.checkpoint is slow to import, so that waits until it is needed."""
    if name in ("StorageReader", "StorageWriter"):
        return getattr(importlib.import_module("._storage", __name__), name)
    if name in _STOCK:
        return getattr(importlib.import_module("torch.distributed.checkpoint"), name)
    raise AttributeError(f"module 'dcpd' has no attribute {name!r}")
