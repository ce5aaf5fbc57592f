"""Checking that a framework's release still has what an integration builds on."""

import errno
import importlib.metadata
from typing import Any

from .._errors import CheckpointError


def require(package: str, tested: str, owner: Any, *names: str) -> None:
    """An override of a method that has moved would never be called, and nothing would say so."""
    if absent := [name for name in names if not hasattr(owner, name)]:
        kind = owner if isinstance(owner, type) else type(owner)
        raise CheckpointError(
            f"{package} {importlib.metadata.version(package)} has no {kind.__name__}.{absent[0]}, "
            f"which dcpd builds on; upgrade dcpd, or install {package}=={tested}",
            errno.ENOTSUP,
        )
