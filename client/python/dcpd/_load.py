import errno
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from . import _native
from ._binding import Bound
from ._errors import CheckpointError
from ._job import Job, find_job
from ._paths import Path, assemble, dotted
from ._template import Template, new_tensor
from ._values import decode


@dataclass(frozen=True)
class LoadResult:
    __module__ = "dcpd"

    missing_keys: list[str]
    """What a load that is not strict has left as it was."""


def _no_such_keys(folder: bytes, names: list[str], cure: str = "") -> CheckpointError:
    listed = ", ".join(f"'{name}'" for name in names[:5])
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return CheckpointError(
        f"{os.fsdecode(folder)}: the checkpoint has no {listed}{more}; `dcpctl inspect` lists its "
        f"keys{cure}",
        errno.ENOKEY,
    )


def _fill(
    job: Job, bound: Bound, folder: bytes, strict: bool, described: _native.State | None
) -> None:
    job.client.load(bound.state, folder, strict, described).wait_or_cancel(_native.DONE)
    with torch.inference_mode():
        for tensor, stand_in in bound.stand_ins:
            tensor.copy_(stand_in)
    # Autograd, and caches of a tensor's casts, must learn that it has changed.
    torch.autograd.graph.increment_version(bound.tensors)


def load(
    state_dict: Any,
    checkpoint_id: _native.Folder,
    *,
    strict: bool = True,
    process_group: Any = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
) -> LoadResult:
    """Loads a checkpoint into a state, in place, whatever its sharding was at the save.

    Every rank of `process_group` (by default, all) must call, unless `no_dist` is set. A wrong
    shape, a missing file and, if `strict`, a missing key all fail before anything has changed.
    """
    job = find_job(process_group, no_dist)
    with job.calling():
        with job.preparing():
            folder = _native.encode_folder(checkpoint_id)
            template = Template(state_dict)
            described = None
            if template.slots:
                keys = None if () in template.slots else [dotted(path) for path in template.slots]
                described = job.client.describe(folder, keys)
                template.fill_slots(described.leaves(), allow_pickle)
            if strict and template.missing:
                names = [dotted(path) for path in template.missing]
                raise _no_such_keys(folder, names, ", and strict=False skips missing ones")
            leaves = list(template.tensors.items())
            bound = job.loads.bind(leaves)
        _fill(job, bound, folder, strict, described)
        missing = [leaves[number][0] for number in bound.state.missing()] + template.missing
    template.write_back()
    return LoadResult([dotted(path) for path in missing])


def _select(
    folder: bytes, leaves: list[tuple[Path, Any]], keys: list[str]
) -> list[tuple[Path, Any]]:
    wanted, found, selected = set(keys), set(), []
    for path, leaf in leaves:
        name = dotted(path)
        ends = [at for at, character in enumerate(name) if character == "."]
        if matches := wanted.intersection(name[:end] for end in (*ends, len(name))):
            found |= matches
            selected.append((path, leaf))
    if absent := [key for key in keys if key not in found]:
        raise _no_such_keys(folder, absent)
    return selected


def read(
    checkpoint_id: _native.Folder,
    keys: str | Iterable[str] | None = None,
    *,
    dtype: torch.dtype | None = None,
    allow_pickle: bool = False,
) -> dict[Any, Any]:
    """Returns the nested state of a checkpoint, with whole tensors on the CPU. Needs no template
    and involves no other rank.

    `keys` are dotted paths, and select whole sub-trees. Floating-point tensors are cast to `dtype`.
    """
    job = find_job(None, no_dist=True)
    with job.calling():
        with job.preparing():
            folder = _native.encode_folder(checkpoint_id)
            names = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
            described = job.client.describe(folder, names)
            saved = described.leaves()
            leaves = {
                path: decode(leaf, path, allow_pickle)
                if isinstance(leaf, bytes)
                else new_tensor(leaf)
                for path, leaf in (saved if names is None else _select(folder, saved, names))
            }
            paths = [path for path, leaf in saved if path in leaves and not isinstance(leaf, bytes)]
            bound = job.loads.bind([(path, leaves[path]) for path in paths])
        _fill(job, bound, folder, True, described)
    del bound
    for path in paths:
        if dtype is not None and leaves[path].is_floating_point():
            leaves[path] = leaves[path].to(dtype)
    state: dict[Any, Any] = assemble(leaves.items())
    return state
