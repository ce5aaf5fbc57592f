"""Lists the steps of a root. This needs no job."""

import os

from . import _native


def step_folder(root: bytes, step: int) -> bytes:
    return os.path.join(root, b"step-%d" % step)


def steps(root: _native.Folder, *, pin: str | None = None) -> list[int]:
    """The steps that dcpd or PyTorch has committed under `root`, in order; or only the one that
    has this `pin`. Is not collective."""
    return _native.root_steps(_native.encode_folder(root), pin)


def latest(root: _native.Folder) -> str | None:
    """The folder of the newest step that is committed under `root`, or None. Is not collective."""
    committed = steps(root)
    if not committed:
        return None
    return os.fsdecode(step_folder(_native.encode_folder(root), committed[-1]))
