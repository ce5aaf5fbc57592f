"""The steps of a root, as a process without a daemon sees them."""

import errno
import os
import re

from . import _native
from ._errors import CheckpointError
from ._stock import holds_checkpoint


def _step_folders(root: bytes) -> list[int]:
    try:
        names = os.listdir(root)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise CheckpointError(
            f"cannot list {os.fsdecode(root)}: {error.strerror}", error.errno or errno.EIO
        ) from error
    found = (re.fullmatch(rb"step-(0|[1-9][0-9]*)", name) for name in names)
    return sorted(int(match[1]) for match in found if match)


def step_folder(root: bytes, step: int) -> bytes:
    return os.path.join(root, b"step-%d" % step)


def steps(root: _native.Folder, *, pin: str | None = None) -> list[int]:
    """The steps that dcpd or PyTorch has committed under `root`, in order; or only the one that
    has this `pin`. Is not collective."""
    encoded = _native.encode_folder(root)
    found = [n for n in _step_folders(encoded) if holds_checkpoint(step_folder(encoded, n))]
    if pin is None:
        return found
    mark = os.fsencode(f"/pin-{pin}.dcpd")
    return [step for step in found if os.path.exists(step_folder(encoded, step) + mark)][-1:]
