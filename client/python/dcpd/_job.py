"""A process group's connection to the daemon."""

import contextlib
import errno
import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from . import _native
from ._bound_state import StateBinder
from ._errors import CheckpointError
from ._module_finder import ModuleFinder
from ._pending import mark_failures_reported, raise_unreported_failure
from ._rendezvous import Rendezvous, job_name
from ._scan import LayoutSignature


class Job:
    """A connection to the daemon, with what this rank remembers from one call to the next."""

    def __init__(
        self, client: _native.Client, rank: int, world_size: int, group: Any = None
    ) -> None:
        self.client, self.rank, self.world_size = client, rank, world_size
        self.is_distributed = group is not None
        self.group: Callable[[], Any] = weakref.ref(group) if self.is_distributed else lambda: None
        # The leaves that have already been logged as differing by rank.
        self.differing: set[str] = set()
        self.modules = ModuleFinder()
        # The latest state of libdcp's in which the frozen tensors have been marked.
        self.state_with_frozen: _native.State | None = None
        # The same for the tensors that the ranks compare in full.
        self.state_with_comparisons: _native.State | None = None
        # The previous save's layout signature, and its encoded TENSORS annotation.
        self.tensor_annotation: tuple[LayoutSignature, bytes] | None = None
        # The saves that also export, by the folder that they export to.
        self._exports: dict[bytes, _native.Request] = {}
        self.saves, self.loads = StateBinder(for_load=False), StateBinder(for_load=True)
        self._lock = threading.RLock()
        # The latest lazy save, until it is known to be staged.
        self.unstaged: _native.Request | None = None
        # Whether a lazy save has failed because a tensor changed during its copy.
        self.lazy_save_failed = False

    def await_copy(self) -> None:
        """Returns once a lazy save has copied this rank's tensors, so that they may change. A
        failure is left for the save's result, or the next call, to raise."""
        if request := self.unstaged:
            with contextlib.suppress(CheckpointError):
                request.wait(_native.COPIED)

    def await_staging(self) -> None:
        if request := self.unstaged:
            try:
                request.wait(_native.STAGED)
            except CheckpointError as error:
                self.lazy_save_failed |= error.errno == errno.ETXTBSY
            self.unstaged = None

    def record_export(self, folder: bytes, request: _native.Request) -> None:
        self._exports = {out: save for out, save in self._exports.items() if not save.is_over()}
        self._exports[os.path.abspath(folder)] = request

    def await_exports(self, folder: bytes) -> None:
        """Waits for this job's export into `folder`. The daemons order the saves and loads of a
        folder, but not the exports into it."""
        if request := self._exports.pop(os.path.abspath(folder), None):
            with contextlib.suppress(CheckpointError):
                request.wait(_native.DONE)
            raise_unreported_failure()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Encloses a whole save or load, until libdcp no longer uses its state. Other threads'
        calls wait."""
        with self._lock:
            try:
                yield
            except CheckpointError as error:
                mark_failures_reported(error)
                raise

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Encloses this rank's preparation of a call, up to sending the request. If the preparation
        fails, the other ranks fail with the same cause instead of waiting."""
        # Walking a state creates many objects but no garbage. The full collections that this would
        # trigger take longer than the rest of a save, so the collector is paused.
        collecting = gc.isenabled()
        try:
            self.await_staging()
            # If the collector was off, another thread may have paused it and since enabled it
            # again. Disabling it then would leave it off for good.
            if collecting:
                gc.disable()
            raise_unreported_failure()
            yield
        except BaseException as error:
            own = isinstance(error, CheckpointError)
            self.client.refuse(str(error) if own else f"{type(error).__name__}: {error}")
            raise
        finally:
            if collecting:
                gc.enable()


class _GroupEntry:
    def __init__(self, group: Any, channel: str, number: int) -> None:
        self.group, self.channel = weakref.ref(group), (channel, number)
        self.rendezvous = Rendezvous(channel, number)
        self.job: Job | None = None


_lock = threading.Lock()
_single_rank_jobs: dict[int, Job] = {}
_groups: list[_GroupEntry] = []


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _single_rank_jobs.clear()
    _groups.clear()


os.register_at_fork(after_in_child=_forget_parent)


def find_job(process_group: Any, no_dist: bool, channel: str = "calls", number: int = 1) -> Job:
    """Returns a process group's job, and connects at the first call. A group has a separate job for
    each `channel`, so that threads need not agree on an order of calls. Each further open
    Checkpointer uses the next `number`."""
    with _lock:
        if no_dist or not (dist.is_available() and dist.is_initialized()):
            if number not in _single_rank_jobs:
                _single_rank_jobs[number] = Job(_native.Client(job_name(number), None, 0, 1), 0, 1)
            return _single_rank_jobs[number]
        group = dist.group.WORLD if process_group is None else process_group
        rank = dist.get_rank(group)
        if rank < 0:
            raise CheckpointError("this rank is not in process_group; only its members may call")
        for gone in [known for known in _groups if known.group() is None]:
            _groups.remove(gone)
            if gone.job:
                gone.job.client.close()
        known = next(
            (g for g in _groups if g.group() is group and g.channel == (channel, number)), None
        )
        if not known:
            _groups.append(known := _GroupEntry(group, channel, number))
        if not known.job:
            size = dist.get_world_size(group)
            known.job = Job(known.rendezvous.connect(group, rank, size), rank, size, group)
        return known.job
