import errno
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from . import _native
from ._binding import Bound
from ._errors import CheckpointError
from ._job import Job, find_job
from ._messages import warn
from ._optimizer import OptimizerState
from ._paths import NOTES, Path, assemble, dotted, listed, unwrapped
from ._slot import new_tensor
from ._stock import Source, source_of
from ._template import Template
from ._values import decode, dtype_name, torch_dtype


@dataclass(frozen=True)
class LoadResult:
    __module__ = "dcpd"

    missing_keys: list[str]
    """What a load that is not strict has left as it was."""
    unused_keys: list[str]
    """What the checkpoint has, and no rank has loaded."""


def _no_such_keys(folder: bytes, names: list[str], cure: str = "") -> CheckpointError:
    return CheckpointError(
        f"{os.fsdecode(folder)}: the checkpoint has no {listed(names)}; `dcpctl inspect` lists its "
        f"keys{cure}",
        errno.ENOKEY,
    )


def fill(job: Job, bound: Bound, source: Source, described: _native.State | None) -> list[str]:
    """Returns the names that no rank has loaded."""
    request = job.client.load(bound.state, source, described)
    request.wait_or_cancel(_native.DONE)
    with torch.inference_mode():
        for tensor, stand_in in bound.stand_ins:
            tensor.copy_(stand_in)
    # Autograd, and caches of a tensor's casts, must learn that it has changed.
    torch.autograd.graph.increment_version(bound.tensors())
    return request.names()


def _under(names: list[str], keys: Iterable[str]) -> list[str]:
    """The dotted names that are, or go on from, one of the keys."""
    wanted = set(keys)
    depths = {key.count(".") + 1 for key in wanted}
    return [
        name
        for name in names
        if any(".".join(name.split(".", depth)[:depth]) in wanted for depth in depths)
    ]


def _warn_of_unused(state: Any, unused: list[str], folder: bytes) -> None:
    asked = _under(unused, map(str, state)) if isinstance(state, Mapping) else unused
    if asked:
        warn(
            f"{os.fsdecode(folder)} also has {listed(asked)}, which no rank has loaded; "
            "strict=False accepts that in silence",
            stacklevel=3,
        )


def load(
    state_dict: Any,
    checkpoint_id: _native.Folder | None = None,
    *,
    strict: bool = True,
    process_group: Any = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
    dequantize: bool = True,
    block_size: int | None = None,
    storage_reader: Any = None,
    planner: Any = None,
) -> LoadResult:
    """Loads a checkpoint into a state, in place, whatever its sharding was at the save. The
    checkpoint is dcpd's or PyTorch's, or a safetensors file or folder.

    Every rank of `process_group` (by default, all) must call, unless `no_dist` is set. A wrong
    shape, a missing file and, if `strict`, a missing key all fail before anything has changed.
    Quantized weights are multiplied by their scales, one for each `block_size` rows and columns,
    unless the state asks for those too or `dequantize` is off.
    """
    job = find_job(process_group, no_dist)
    with job.calling():
        with job.preparing():
            source = source_of(
                checkpoint_id, storage_reader, planner, strict, dequantize, block_size
            )
            job.await_exports(source.folder)
            template = Template(state_dict, job.rank)
            described = None
            if not template.is_complete():
                described = job.client.describe(source.folder, template.keys_to_describe())
                saved = described.leaves()
                template.check_world_size(
                    saved, described.saved_world_size(), job.world_size, source.strict
                )
                template.resolve_ties(saved)
                template.fill_slots(saved, allow_pickle or source.allow_pickle)
            if source.strict and template.missing:
                names = [dotted(path) for path in template.missing]
                raise _no_such_keys(source.folder, names, ", and strict=False skips missing ones")
            leaves = template.leaves()
            bound = job.loads.bind(leaves)
        unused = fill(job, bound, source, described)
        template.missing[:0] = [leaves[number][0] for number in bound.state.missing()]
    template.write_back()

    hidden = set(_under(unused, [NOTES, *map(dotted, template.kept)]))
    unused = [name for name in unused if name not in hidden]
    if source.strict and job.rank == 0:
        _warn_of_unused(state_dict, unused, source.folder)
    return LoadResult([dotted(path) for path in template.missing], unused)


def load_sharded_optimizer_state_dict(
    model_state_dict: Mapping[str, Any],
    optimizer_key: str,
    checkpoint_id: Any = None,
    planner: Any = None,
    *,
    storage_reader: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
) -> dict[str, Any]:
    """Returns `{optimizer_key: state}` without a template. Each parameter's moments are sharded
    like its entry in `model_state_dict`; parameters that have none there are left out."""
    if hasattr(checkpoint_id, "read_metadata"):
        checkpoint_id, storage_reader = None, checkpoint_id
    parameters = {
        unwrapped(name): tensor
        for name, tensor in model_state_dict.items()
        if isinstance(tensor, torch.Tensor)
    }
    state: dict[str, Any] = {optimizer_key: OptimizerState(parameters)}
    load(
        state,
        checkpoint_id,
        process_group=process_group,
        no_dist=no_dist,
        allow_pickle=allow_pickle,
        storage_reader=storage_reader,
        planner=planner,
    )
    return {key: item for key, item in state.items() if not isinstance(item, OptimizerState)}


def _select(
    folder: bytes, leaves: list[tuple[Path, Any]], keys: list[str] | None
) -> list[tuple[Path, Any]]:
    if keys is None:
        return [(path, leaf) for path, leaf in leaves if path[0] != NOTES]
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
    dequantize: bool = True,
    block_size: int | None = None,
) -> dict[Any, Any]:
    """Returns the nested state of a checkpoint, with whole tensors on the CPU. Needs no template
    and involves no other rank.

    `keys` are dotted paths, and select whole sub-trees. With a `dtype`, floating-point tensors are
    cast to it, and quantized ones come scaled and without their scales, as in `load`.
    """
    job = find_job(None, no_dist=True)
    with job.calling():
        with job.preparing():
            scaled = dequantize and dtype is not None
            source = source_of(checkpoint_id, None, None, True, scaled, block_size)
            cast = _native.float_dtype(dtype)
            names = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
            asked = None if names is None else [*names, f"{NOTES}.types"]
            described = job.client.describe(source.folder, asked, cast if scaled else 0)
            saved = described.leaves()
            leaves, tensors = {}, []
            for path, leaf in _select(source.folder, saved, names):
                if isinstance(leaf, bytes):
                    leaves[path] = decode(leaf, path, allow_pickle)
                    continue
                if dtype and not scaled and torch_dtype(leaf.dtype).is_floating_point:
                    leaf = leaf._replace(dtype=dtype_name(dtype))
                leaves[path] = new_tensor(leaf)
                tensors.append((path, leaves[path]))
            bound = job.loads.bind(tensors)
        fill(job, bound, source, described)
    types = {
        str(path[2]): decode(leaf, path, False)
        for path, leaf in saved
        if path[:2] == (NOTES, "types") and isinstance(leaf, bytes)
    }
    state: dict[Any, Any] = assemble(leaves.items(), types)
    return state
