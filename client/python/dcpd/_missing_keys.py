"""Builds the error for a strict load from a checkpoint that lacks keys, with a hint at the likely
cause."""

import errno
import itertools
import os
import sys

import torch

from . import _native
from ._errors import CheckpointError
from ._job import Job
from ._matching import Matching
from ._paths import ANNOTATIONS, dotted, listed, unwrapped
from ._rename import Renames

_MAX_LISTED = 100


def no_such_keys(folder: bytes, names: list[str], hint: str = "") -> CheckpointError:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    shown = ", ".join(f"'{name}'" for name in names[:_MAX_LISTED]) + more
    return CheckpointError(
        f"{os.fsdecode(folder)}: the checkpoint has no {shown}; `dcpctl inspect` lists its "
        f"keys{hint}",
        errno.ENOKEY,
    )


def _saved_shapes(job: Job, folder: bytes, renames: Renames) -> dict[str, tuple[int, ...] | None]:
    """Returns the shape of each saved tensor, and None for each value. A quantized tensor is listed
    both as it is stored and as it is after scaling."""
    return {
        renames.new_name(dotted(path)): None if isinstance(leaf, bytes) else leaf.shape
        for dtype in (0, _native.float_dtype(torch.float32))
        for path, leaf in job.client.describe(folder, None, dtype).leaves()
        if path[0] != ANNOTATIONS
    }


def missing_keys_error(
    job: Job,
    folder: bytes,
    renames: Renames,
    matching: Matching,
    otherwise: CheckpointError | None = None,
) -> CheckpointError:
    """Returns an error that names every key which this rank's state has and the checkpoint lacks.
    If there is none, another rank has failed the load, and the result is `otherwise`."""
    saved, wanted = _saved_shapes(job, folder, renames), matching.tensor_names()
    absent = [name for name in wanted if name not in saved and unwrapped(name) not in saved]
    names = list(dict.fromkeys((*map(dotted, matching.missing), *absent)))
    if otherwise and not names:
        return otherwise
    asked = {*wanted, *map(unwrapped, wanted)}
    unrequested = [(name, shape) for name, shape in saved.items() if name not in asked]
    for name in absent[:1]:
        shape, levels = tuple(wanted[name].size()), name.split(".")
        alike = [
            (_shared_end(other.split("."), levels), other) for other, s in unrequested if s == shape
        ]
        if alike and max(alike)[0]:
            other = max(alike, key=lambda pair: pair[0])[1]
            hint = f". It has '{other}' of the shape of '{name}': if names differ, pass rename="
            return no_such_keys(folder, names, hint)
    tops = {name.partition(".")[0] for name in absent}
    unused = [
        name
        for name, shape in unrequested
        if shape is not None and (name.partition(".")[0] in tops or len(absent) == len(wanted))
    ]
    if absent and unused:
        hint = f". Nothing loads its {listed(unused)}: if names differ, pass rename="
        if "transformers" in sys.modules:
            hint += ", or load into a model of transformers itself and not its state_dict()"
        return no_such_keys(folder, names, hint)
    return no_such_keys(folder, names, ", and strict=False skips missing ones")


def _shared_end(one: list[str], other: list[str]) -> int:
    """Returns how many levels two names have in common at their ends."""
    pairs = zip(reversed(one), reversed(other), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
