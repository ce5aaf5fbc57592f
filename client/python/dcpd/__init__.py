"""Checkpoints for distributed training, saved and loaded by a daemon on each node."""

import importlib
from typing import TYPE_CHECKING, Any

from . import _libdcp, _passthrough  # noqa: F401 (_libdcp must load before the extension)
from ._checkpointer import Checkpointer
from ._deprecated import load_state_dict, save_state_dict
from ._errors import CheckpointError
from ._export import Export, export
from ._extension import version as _version
from ._load import LoadResult, load, load_sharded_optimizer_state_dict, read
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
    "load_state_dict",
    "read",
    "save",
    "save_state_dict",
    "steps",
]


def __getattr__(name: str) -> Any:
    """Provides the other names of torch.distributed.checkpoint, so that `import dcpd as dcp` is the
    only change that a script needs."""
    if name in ("StorageReader", "StorageWriter"):
        return getattr(importlib.import_module("._storage", __name__), name)
    return _passthrough.fetch("", name)
