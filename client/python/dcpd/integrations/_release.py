"""Checking that a framework's release still has what an integration builds on."""

import errno
import importlib.metadata
from typing import Any

from .._errors import CheckpointError


def require(package: str, tested: str, owner: Any, *names: str) -> None:
    """Raises unless `owner` has all these attributes. Without this check, the override of a method
    that the framework has renamed would silently never be called."""
    if absent := [name for name in names if not hasattr(owner, name)]:
        kind = owner if isinstance(owner, type) else type(owner)
        raise CheckpointError(
            f"{package} {importlib.metadata.version(package)} has no {kind.__name__}.{absent[0]}, "
            f"which dcpd builds on; upgrade dcpd, or install {package}=={tested}",
            errno.ENOTSUP,
        )
