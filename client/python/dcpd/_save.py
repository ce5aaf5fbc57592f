from typing import Any

from . import _native
from ._binding import Bound
from ._flatten import flatten
from ._job import find_job
from ._pending import PendingSave


def _start(
    state: Any, folder: _native.Folder, group: Any, no_dist: bool, allow_pickle: bool, lazy: bool
) -> tuple[_native.Request, bytes, Bound | None]:
    """Returns once the save is staged, or if `lazy` once it is sent."""
    job = find_job(group, no_dist)
    with job.calling():
        with job.preparing():
            encoded = _native.encode_folder(folder)
            bound = job.saves.bind(flatten(state, allow_pickle, copy_buffers=lazy))
        request = job.client.save(bound.state, encoded)
        if lazy:
            job.unstaged = request
            return request, encoded, bound
        request.wait_or_cancel(_native.STAGED)
        return request, encoded, None


def save(
    state_dict: Any,
    checkpoint_id: _native.Folder,
    *,
    process_group: Any = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
) -> None:
    """Saves a state to the folder `checkpoint_id`, and returns once it is durable.

    Every rank of `process_group` (by default, all) must call, unless `no_dist` is set. A checkpoint
    that is already there is replaced atomically. Objects other than tensors, plain values and those
    with a `state_dict()` need `allow_pickle`.
    """
    request, _, _ = _start(state_dict, checkpoint_id, process_group, no_dist, allow_pickle, False)
    request.wait(_native.DONE)


def async_save(
    state_dict: Any,
    checkpoint_id: _native.Folder,
    *,
    lazy: bool = False,
    process_group: Any = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
) -> PendingSave:
    """Like `save`, but returns once the save is staged: the state may then change, and the save
    completes even if this process dies.

    With `lazy` it returns before the copy. Values and the buffers of modules are captured at the
    call; no other tensor may change until `wait_staged()` has returned.

    A failure that nobody asks the result for is raised by the next call, or printed at exit.
    """
    return PendingSave(
        *_start(state_dict, checkpoint_id, process_group, no_dist, allow_pickle, lazy)
    )
