"""Checkpoints for distributed training, saved and loaded by a daemon on each node."""

from ._checkpointer import Checkpointer, steps
from ._errors import CheckpointError
from ._load import LoadResult, load, read
from ._native import version as _version
from ._pending import PendingSave
from ._save import async_save, save

__version__ = _version()

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "LoadResult",
    "PendingSave",
    "async_save",
    "load",
    "read",
    "save",
    "steps",
]
