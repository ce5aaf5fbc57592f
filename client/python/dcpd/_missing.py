"""The error of a strict load that lacks keys."""

import errno
import itertools
import os
import sys

import torch

from . import _native
from ._errors import CheckpointError
from ._job import Job
from ._matching import Matching
from ._paths import NOTES, dotted, listed, unwrapped
from ._rename import Renames

_MOST_LISTED = 100


def no_such_keys(folder: bytes, names: list[str], cure: str = "") -> CheckpointError:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    shown = ", ".join(f"'{name}'" for name in names[:_MOST_LISTED]) + more
    return CheckpointError(
        f"{os.fsdecode(folder)}: the checkpoint has no {shown}; `dcpctl inspect` lists its "
        f"keys{cure}",
        errno.ENOKEY,
    )


def _saved_shapes(job: Job, folder: bytes, renames: Renames) -> dict[str, tuple[int, ...] | None]:
    """Quantized tensors are there both as they are stored and as they are once scaled."""
    return {
        renames.new_name(dotted(path)): None if isinstance(leaf, bytes) else leaf.shape
        for dtype in (0, _native.float_dtype(torch.float32))
        for path, leaf in job.client.describe(folder, None, dtype).leaves()
        if path[0] != NOTES
    }


def missing_keys_error(
    job: Job,
    folder: bytes,
    renames: Renames,
    matching: Matching,
    otherwise: CheckpointError | None = None,
) -> CheckpointError:
    """Names all that this rank's state has and the checkpoint lacks. If there is nothing, another
    rank has failed the load, and the result is `otherwise`."""
    saved, wanted = _saved_shapes(job, folder, renames), matching.tensor_names()
    absent = [name for name in wanted if name not in saved and unwrapped(name) not in saved]
    names = list(dict.fromkeys((*map(dotted, matching.missing), *absent)))
    if otherwise and not names:
        return otherwise
    asked = {*wanted, *map(unwrapped, wanted)}
    spare = [(name, shape) for name, shape in saved.items() if name not in asked]
    for name in absent[:1]:
        shape, levels = tuple(wanted[name].size()), name.split(".")
        alike = [(_shared_end(other.split("."), levels), other) for other, s in spare if s == shape]
        if alike and max(alike)[0]:
            other = max(alike, key=lambda pair: pair[0])[1]
            cure = f". It has '{other}' of the shape of '{name}': if names differ, pass rename="
            return no_such_keys(folder, names, cure)
    tops = {name.partition(".")[0] for name in absent}
    unused = [
        name
        for name, shape in spare
        if shape is not None and (name.partition(".")[0] in tops or len(absent) == len(wanted))
    ]
    if absent and unused:
        cure = f". Nothing loads its {listed(unused)}: if names differ, pass rename="
        if "transformers" in sys.modules:
            cure += ", or load into a model of transformers itself and not its state_dict()"
        return no_such_keys(folder, names, cure)
    return no_such_keys(folder, names, ", and strict=False skips missing ones")


def _shared_end(one: list[str], other: list[str]) -> int:
    """How many levels two names have in common at their ends."""
    pairs = zip(reversed(one), reversed(other), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
