"""The public functions that save a state, and the path that every save takes."""

import errno
import logging
import os
import time
from collections.abc import Sequence
from typing import Any

from . import _native
from ._annotations import TENSORS, pack_tensor_annotations
from ._bound_state import BoundState, Leaf
from ._errors import CheckpointError
from ._export import Export
from ._flatten import Flattener
from ._job import Job, find_job
from ._lazy import AllBut, Cloner, NotDeferrable, OptimizerFence
from ._messages import log, warn
from ._paths import ANNOTATIONS, dotted, is_rank, listed
from ._pending import PendingSave, StartedSave, pending_class
from ._report import SaveReport
from ._shards import is_dtensor
from ._torch_dcp import destination_of
from ._values import encode

_TENSORS_PLACEHOLDER = (TENSORS, encode(None, TENSORS, False))


def _check_only_tensors(leaves: Sequence[Leaf]) -> None:
    empty = encode({}, (), False)
    for path, leaf in leaves:
        local = any(map(is_rank, path))
        if local or (isinstance(leaf, bytes) and leaf != empty and path[0] != ANNOTATIONS):
            raise CheckpointError(
                f"'{dotted(path)}' would be lost: a HuggingFaceStorageWriter's files hold only "
                "tensors that all ranks share; save a checkpoint, with export=",
                errno.ENOTSUP,
            )


def _report_to_user(job: Job, request: _native.Request) -> None:
    for warning in request.warnings():
        warn(warning, stacklevel=4)
    names = [n for n in request.names() if n not in job.differing and not n.startswith(ANNOTATIONS)]
    if names:
        job.differing.update(names)
        log.info("the ranks hold different contents under %s; each rank's is saved", listed(names))


def _cloner_for(flattener: Flattener, fence: OptimizerFence | None) -> Cloner | None:
    if fence:
        return Cloner(fence.guard(flattener.objects, flattener.modules))
    # A module's DTensors may not be detached, so the cloner has to keep their storages alive.
    return Cloner(AllBut(flattener.changing)) if flattener.changing or flattener.modules else None


def _bind(job: Job, leaves: list[Leaf], cloner: Cloner | None) -> BoundState:
    """Binds the leaves, and sets the last one, the TENSORS annotation. Making the annotation takes
    a loop over the tensors in Python, so it is reused until the layout changes."""
    bound = job.saves.bind(leaves, cloner)
    if not job.is_distributed:
        return bound
    if not job.tensor_annotation or job.tensor_annotation[0] is not bound.signature:
        # Steps and rank-local leaves are left out. A sharded state often has no other plain
        # tensors, and then needs no search for modules.
        shared = (
            (path, leaf)
            for path, leaf in leaves
            if not is_dtensor(leaf) and path[-1] != "step" and not any(map(is_rank, path))
        )
        buffers = job.modules.find_buffers(shared) if job.world_size > 1 else []
        job.tensor_annotation = (
            bound.signature,
            encode(pack_tensor_annotations(leaves, buffers), TENSORS, False),
        )
    bound.state.set_value(len(leaves) - 1, job.tensor_annotation[1])
    return bound


def _mark_frozen(job: Job, leaves: list[Leaf], state: _native.State) -> None:
    if job.state_with_frozen is not state:
        job.state_with_frozen = state
        for number in job.modules.find_frozen(leaves):
            state.set_frozen(number)


def _mark_comparisons(job: Job, leaves: list[Leaf], state: _native.State) -> None:
    if job.state_with_comparisons is not state:
        job.state_with_comparisons = state
        for number in job.modules.find_sparsely_updated(leaves):
            state.compare_all_bytes(number)


def start_save(
    job: Job,
    state: Any,
    checkpoint_id: _native.Folder | None,
    writer: Any,
    planner: Any,
    export: Any,
    allow_pickle: bool,
    lazy: bool,
    fence: OptimizerFence | None = None,
    in_root: _native.RootStep | None = None,
) -> StartedSave:
    """Returns once the save is staged, or with `lazy` once it is sent. With a `fence`, every tensor
    that it does not guard has been cloned by then; if those are too large, the save is not lazy.
    With `in_root`, the folder is used only in messages."""
    called = time.perf_counter()
    with job.calling():
        with job.preparing():
            folder, options = destination_of(checkpoint_id, writer, planner, export)
            allow_pickle = allow_pickle or getattr(writer or checkpoint_id, "allow_pickle", False)
            lazy &= not job.lazy_save_failed
            flattener = Flattener(
                job.rank, job.world_size, allow_pickle, lazy and not fence, job.saves.walk_cache
            )
            flattener.add(state)
            if options and options.flags & _native.DISCARD_SOURCE:
                _check_only_tensors(flattener.leaves)
                job.await_exports(options.out)
            leaves = flattener.leaves
            if job.is_distributed:
                leaves.append(_TENSORS_PLACEHOLDER)
            try:
                bound = _bind(job, leaves, _cloner_for(flattener, fence) if lazy else None)
            except NotDeferrable:
                lazy, bound = False, _bind(job, leaves, None)
            if in_root:
                _mark_frozen(job, leaves, bound.state)
            if job.world_size > 1:
                _mark_comparisons(job, leaves, bound.state)
            find_change = bound.versions(leaves).find_change if lazy else None
        if in_root:
            request = job.client.save_step(bound.state, in_root, find_change)
        else:
            request = job.client.save(bound.state, folder, options, find_change)
        prepare = time.perf_counter() - called
        # Freeing the leaves takes time, so it is done now, while the copy runs.
        del flattener, leaves
        if lazy:
            job.unstaged = request
        else:
            request.wait_or_cancel(_native.STAGED)
        if options:
            job.record_export(options.out, request)
    stall = time.perf_counter() - called

    def when_durable() -> SaveReport:
        _report_to_user(job, request)
        report = SaveReport(os.fsdecode(folder), stall, prepare, **request.report())
        routine = job.rank != 0 or (in_root and in_root.flags)
        if not request.skipped():
            log.log(logging.DEBUG if routine else logging.INFO, "%s", report)
        return report

    return StartedSave(request, folder, bound if lazy else None, when_durable)


def save(
    state_dict: Any,
    checkpoint_id: _native.Folder | None = None,
    *,
    process_group: Any = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
    export: _native.Folder | Export | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    use_collectives: bool = True,
) -> SaveReport:
    """Saves a state to the folder `checkpoint_id`, and returns its bytes and times once durable.

    Every rank of `process_group` (by default, all) must call, unless `no_dist` is set. A checkpoint
    that is already there is replaced atomically. Objects other than tensors, plain values and those
    with a `state_dict()` need `allow_pickle`. With `export`, the save is done once the daemons have
    exported it too. `use_collectives` is PyTorch's, and changes nothing.
    """
    job = find_job(process_group, no_dist)
    started = start_save(
        job, state_dict, checkpoint_id, storage_writer, planner, export, allow_pickle, False
    )
    started.request.wait(_native.DONE)
    return started.when_durable()


def async_save(
    state_dict: Any,
    checkpoint_id: _native.Folder | None = None,
    *,
    lazy: bool = False,
    process_group: Any = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
    export: _native.Folder | Export | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    use_collectives: bool = True,
    async_checkpointer_type: Any = None,
    async_stager: Any = None,
) -> PendingSave:
    """Like `save`, but returns once the save is staged: the state may then change, and the save
    completes even if this process dies.

    With `lazy` it returns before the copy. Values and the buffers of modules are captured at the
    call; no other tensor may change until `wait_staged()` has returned. If one does, the save
    fails, and later ones are not lazy.

    A failure that nobody asks the result for is raised by the next call, or printed at exit. The
    last three arguments are PyTorch's, and change nothing.
    """
    job = find_job(process_group, no_dist)
    return pending_class(async_stager)(
        start_save(
            job, state_dict, checkpoint_id, storage_writer, planner, export, allow_pickle, lazy
        )
    )
