"""The public functions that load a checkpoint.

A load has four stages. A Template lists what the caller's state asks for. A Matching compares that
with the checkpoint's index, and plans every change. libdcp then fills the tensors, and write_back()
puts everything else in place.
"""

import dataclasses
import errno
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from . import _native
from ._bound_state import BoundState
from ._checkpoint_index import CheckpointIndex
from ._classes import AllowedClasses
from ._errors import CheckpointError
from ._job import Job, find_job
from ._load_targets import LoadTargets
from ._matching import Matching
from ._messages import tell, warn
from ._missing_keys import missing_keys_error
from ._optimizer import OptimizerState
from ._paths import ANNOTATIONS, dotted, listed, unwrapped
from ._pretrained import Pretrained
from ._progress import has_terminal, wait_with_progress
from ._read import plan_read
from ._rename import Renames
from ._template import Template
from ._torch_dcp import Source, source_of
from ._write_back import write_back


@dataclasses.dataclass(frozen=True)
class LoadResult:
    __module__ = "dcpd"

    missing_keys: list[str]
    """The keys that the checkpoint lacks, and that a load with strict=False has left unchanged."""
    unused_keys: list[str]
    """The keys of the checkpoint that no rank has loaded."""
    kept_keys: list[str] = dataclasses.field(default_factory=list, compare=False)
    """The keys that on_resize="keep" has left unchanged."""


def fill(job: Job, bound: BoundState, source: Source, described: _native.State | None) -> list[str]:
    """Has libdcp fill the tensors. Returns the checkpoint's names that no rank has loaded."""
    request = job.client.load(bound.state, source, described)
    if job.rank == 0 and has_terminal():
        wait_with_progress(request, "loading", after_seconds=1)
    else:
        request.wait_or_cancel(_native.DONE)
    with torch.inference_mode():
        for tensor, temporary in bound.temporaries:
            tensor.copy_(temporary)
    # Autograd, and caches of a tensor's casts, detect a change by the version counter.
    torch.autograd.graph.increment_version(bound.tensors())
    return request.names()


def _under(names: list[str], keys: Iterable[str]) -> list[str]:
    """Returns the dotted names that equal one of the keys, or lie below one."""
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
            stacklevel=4,
        )


def load(
    state_dict: Any,
    checkpoint_id: _native.Folder | None = None,
    *,
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
    process_group: Any = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
    dequantize: bool = True,
    block_size: int | None = None,
    storage_reader: Any = None,
    planner: Any = None,
) -> LoadResult:
    """Loads a checkpoint into a state, in place, whatever its sharding was at the save. The
    checkpoint is dcpd's or PyTorch's, a file of safetensors or torch.save, or a model's folder.

    Every rank of `process_group` (by default, all) must call, unless `no_dist` is set. A wrong
    shape, a missing file and, if `strict`, a missing key all fail before anything has changed.
    `rename` maps the checkpoint's dotted names, or levels that they start with, to the state's.
    Quantized weights are multiplied by their scales, one for each `block_size` rows and columns,
    unless the state asks for those too or `dequantize` is off.
    """

    def source() -> Source:
        found = source_of(checkpoint_id, storage_reader, planner, strict, dequantize, block_size)
        return found._replace(allow_pickle=allow_pickle or found.allow_pickle)

    return load_with(find_job(process_group, no_dist), state_dict, source, rename)


def load_with(
    job: Job, state: Any, get_source: Callable[[], Source], rename: Mapping[str, str] | None = None
) -> LoadResult:
    """Implements `load`. The source comes from a function, which is called where an invalid
    argument also fails the other ranks."""
    with job.calling():
        with job.preparing():
            source, renames = get_source(), Renames(rename)
            job.await_exports(source.folder)
            template = Template(state, job.rank, AllowedClasses(source.allow_pickle), job.loads)
            pretrained = Pretrained(job, template, source, renames)
            source, renames = pretrained.source, pretrained.renames
            saved = CheckpointIndex(job, source.folder, template.names_to_describe(), renames)
            matching = Matching(job, template, saved)
            leaves = matching.leaves()
            if source.strict and matching.missing:
                raise missing_keys_error(job, source.folder, renames, matching)
            bound = job.loads.bind(leaves, scan=template.scan_of(leaves))
        try:
            unused = fill(job, bound, source, saved.described)
        except CheckpointError as error:
            if error.errno != errno.ENOKEY:
                raise
            # libdcp's error names only the first missing key.
            raise missing_keys_error(job, source.folder, renames, matching, error) from None
        absent = [leaves[number][0] for number in bound.state.missing()]
    missing = [*(matching.targets.names.get(path, path) for path in absent), *matching.missing]
    for path in missing:
        template.allocated.pop(path, None)
    matching.targets.copy_what_is_in_memory()
    pretrained.finish()
    write_back(template, matching.restorer)

    kept = [dotted(path) for path in matching.kept]
    hidden = set(
        _under(unused, [ANNOTATIONS, *(old for new in kept for old in renames.old_names(new))])
    )
    unused = [name for name in unused if name not in hidden]
    if kept and job.rank == 0:
        tell(
            f"{os.fsdecode(source.folder)} was saved by {saved.world_size} ranks and is loaded by "
            f'{job.world_size}, so on_resize="keep" has left {listed(kept)} as it was',
            logging.WARNING,
        )
    if source.strict and job.rank == 0:
        # A saved key that a rename has replaced with another one is unused on purpose.
        asked = [n for n in unused if renames.old_names(renames.new_name(n))[0] == n]
        _warn_of_unused(state, [*map(renames.new_name, asked)], source.folder)
    return LoadResult([*map(dotted, missing), *pretrained.left], unused, kept)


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


def read(
    checkpoint_id: _native.Folder,
    keys: str | Iterable[str] | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    dtype: torch.dtype | None = None,
    allow_pickle: bool = False,
    dequantize: bool = True,
    block_size: int | None = None,
    assume_complete: bool = False,
) -> dict[Any, Any]:
    """Returns the nested state of a checkpoint, with whole tensors on the CPU. Needs no template
    and involves no other rank.

    `keys` are dotted paths after any `rename`, and select whole sub-trees. With a `dtype`,
    floating-point tensors are cast to it, and quantized ones come scaled and without their scales,
    as in `load`.

    The shards of PyTorch's HuggingFaceStorageWriter do not show whether the last ranks' files are
    missing. They are read only with `assume_complete`, by which you say that none is.
    """
    job = find_job(None, no_dist=True)
    with job.calling():
        with job.preparing():
            scaled = dequantize and dtype is not None
            source = source_of(checkpoint_id, None, None, True, scaled, block_size)
            cast = _native.float_dtype(dtype)
            names = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
            saved = CheckpointIndex(
                job, source.folder, names, Renames(rename), cast if scaled else 0
            )
            targets = LoadTargets(job, saved, assume_complete=assume_complete)
            build_state = plan_read(saved, names, dtype, allow_pickle, targets)
            bound = job.loads.bind(targets.leaves())
        fill(job, bound, source, saved.described)
    state: dict[Any, Any] = build_state()
    return state
