import errno
import logging
import os
import time
from collections.abc import Sequence
from typing import Any

from . import _native
from ._binding import Bound, Leaf
from ._errors import CheckpointError
from ._export import Export
from ._flatten import Flattener
from ._job import Job, find_job
from ._lazy import AllBut, Clones, Fence, NotDeferrable
from ._messages import log, warn
from ._notes import TENSORS, pack_tensor_notes
from ._paths import NOTES, dotted, is_rank, listed
from ._pending import PendingSave, Started, pending_class
from ._report import SaveReport
from ._shards import is_dtensor
from ._stock import destination_of
from ._values import encode


def _check_only_tensors(leaves: Sequence[Leaf]) -> None:
    empty = encode({}, (), False)
    for path, leaf in leaves:
        local = any(map(is_rank, path))
        if local or (isinstance(leaf, bytes) and leaf != empty and path[0] != NOTES):
            raise CheckpointError(
                f"'{dotted(path)}' would be lost: a HuggingFaceStorageWriter's files hold only "
                "tensors that all ranks share; save a checkpoint, with export=",
                errno.ENOTSUP,
            )


def _report_to_user(job: Job, request: _native.Request) -> None:
    for warning in request.warnings():
        warn(warning, stacklevel=4)
    names = [n for n in request.names() if n not in job.differing and not n.startswith(NOTES)]
    if names:
        job.differing.update(names)
        log.info("the ranks hold different contents under %s; each rank's is saved", listed(names))


def _clones_for(flattener: Flattener, fence: Fence | None) -> Clones | None:
    if fence:
        return Clones(fence.guard(flattener.objects))
    return Clones(AllBut(flattener.changing)) if flattener.changing else None


def _bind(job: Job, leaves: list[Leaf], clones: Clones | None) -> Bound:
    """The note on the tensors takes a loop over them in Python, so it is made only for a new
    layout."""
    bound = job.saves.bind(leaves, clones)
    if not job.is_distributed:
        return bound
    if not job.tensor_note or job.tensor_note[0] is not bound.signature:
        # A sharded state often has no other plain tensors than these, and so needs no search.
        shared = (
            (path, leaf)
            for path, leaf in leaves
            if not is_dtensor(leaf) and path[-1] != "step" and not any(map(is_rank, path))
        )
        buffers = job.modules.find_buffers(shared) if job.world_size > 1 else []
        job.tensor_note = (
            bound.signature,
            encode(pack_tensor_notes(leaves, buffers), TENSORS, False),
        )
    bound.state.set_value(len(leaves) - 1, job.tensor_note[1])
    return bound


def _mark_frozen(job: Job, leaves: list[Leaf], state: _native.State) -> None:
    if job.state_with_frozen is not state:
        job.state_with_frozen = state
        for number in job.modules.find_frozen(leaves):
            state.set_frozen(number)


def start_save(
    job: Job,
    state: Any,
    checkpoint_id: _native.Folder | None,
    writer: Any,
    planner: Any,
    export: Any,
    allow_pickle: bool,
    lazy: bool,
    fence: Fence | None = None,
    in_root: _native.RootStep | None = None,
) -> Started:
    """Returns once the save is staged, or if `lazy` once it is sent. With a `fence`, all that it
    does not guard has been captured by then; if that is too much, the save is not lazy. With
    `in_root`, the folder is only for messages."""
    called = time.perf_counter()
    with job.calling():
        with job.preparing():
            folder, options = destination_of(checkpoint_id, writer, planner, export)
            allow_pickle = allow_pickle or getattr(writer or checkpoint_id, "allow_pickle", False)
            lazy &= not job.has_lost_a_lazy_save
            flattener = Flattener(job.rank, job.world_size, allow_pickle, lazy and not fence)
            flattener.add(state)
            if options and options.flags & _native.DISCARD_SOURCE:
                _check_only_tensors(flattener.leaves)
                job.await_exports(options.out)
            leaves = flattener.leaves
            if job.is_distributed:
                leaves.append((TENSORS, encode(None, TENSORS, False)))
            try:
                bound = _bind(job, leaves, _clones_for(flattener, fence) if lazy else None)
            except NotDeferrable:
                lazy, bound = False, _bind(job, leaves, None)
            if in_root:
                _mark_frozen(job, leaves, bound.state)
            find_change = bound.versions(leaves).find_change if lazy else None
        if in_root:
            request = job.client.save_step(bound.state, in_root, find_change)
        else:
            request = job.client.save(bound.state, folder, options, find_change)
        prepare = time.perf_counter() - called
        # Freeing the leaves takes a while, which the copy can hide.
        del flattener, leaves
        if lazy:
            job.unstaged = request
        else:
            request.wait_or_cancel(_native.STAGED)
        if options:
            job.note_export(options.out, request)
    stall = time.perf_counter() - called

    def when_durable() -> SaveReport:
        _report_to_user(job, request)
        report = SaveReport(os.fsdecode(folder), stall, prepare, **request.report())
        routine = job.rank != 0 or (in_root and in_root.flags)
        if not request.skipped():
            log.log(logging.DEBUG if routine else logging.INFO, "%s", report)
        return report

    return Started(request, folder, bound if lazy else None, when_durable)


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
