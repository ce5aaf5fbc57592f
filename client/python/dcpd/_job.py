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
from ._binding import Binder
from ._errors import CheckpointError
from ._meeting import Meeting, job_name
from ._modules import ModuleFinder
from ._pending import forget_failures_told_in, raise_unseen_failure
from ._scan import LayoutSignature


class Job:
    def __init__(
        self, client: _native.Client, rank: int, world_size: int, group: Any = None
    ) -> None:
        self.client, self.rank, self.world_size = client, rank, world_size
        self.is_distributed = group is not None
        self.group: Callable[[], Any] = weakref.ref(group) if self.is_distributed else lambda: None
        self.differing: set[str] = set()  # the leaves that are known to differ by rank
        self.modules = ModuleFinder()
        self.state_with_frozen: _native.State | None = None  # the last that has them marked
        self.tensor_note: tuple[LayoutSignature, bytes] | None = None  # of the last save
        self._exports: dict[bytes, _native.Request] = {}  # the saves that export, by where to
        self.saves, self.loads = Binder(for_load=False), Binder(for_load=True)
        self._lock = threading.RLock()
        self.unstaged: _native.Request | None = None  # of a lazy save
        self.has_lost_a_lazy_save = False  # to a tensor that changed too soon

    def await_copy(self) -> None:
        """Returns once this rank's tensors may change. A failure is left for the save's result, or
        for the next call."""
        if request := self.unstaged:
            with contextlib.suppress(CheckpointError):
                request.wait(_native.COPIED)

    def await_staging(self) -> None:
        if request := self.unstaged:
            try:
                request.wait(_native.STAGED)
            except CheckpointError as error:
                self.has_lost_a_lazy_save |= error.errno == errno.ETXTBSY
            self.unstaged = None

    def note_export(self, folder: bytes, request: _native.Request) -> None:
        self._exports = {out: save for out, save in self._exports.items() if not save.is_over()}
        self._exports[os.path.abspath(folder)] = request

    def await_exports(self, folder: bytes) -> None:
        """The daemons order a folder's saves and loads, but not the exports into it."""
        if request := self._exports.pop(os.path.abspath(folder), None):
            with contextlib.suppress(CheckpointError):
                request.wait(_native.DONE)
            raise_unseen_failure()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Around a whole call, until its state is free again."""
        with self._lock:
            try:
                yield
            except CheckpointError as error:
                forget_failures_told_in(error)
                raise

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Around this rank's share of a call, up to the request. If that fails, the other ranks
        fail too, with its cause, instead of waiting."""
        # A walk makes many objects and no garbage. The full collections that it would set off take
        # longer than the rest of a save.
        collecting = gc.isenabled()
        try:
            self.await_staging()
            # Otherwise another thread may just have enabled it, and nobody would do so again.
            if collecting:
                gc.disable()
            raise_unseen_failure()
            yield
        except BaseException as error:
            own = isinstance(error, CheckpointError)
            self.client.refuse(str(error) if own else f"{type(error).__name__}: {error}")
            raise
        finally:
            if collecting:
                gc.enable()


class _Group:
    def __init__(self, group: Any, line: str, number: int) -> None:
        self.group, self.line = weakref.ref(group), (line, number)
        self.meeting = Meeting(line, number)
        self.job: Job | None = None


_lock = threading.Lock()
_alone: dict[int, Job] = {}
_groups: list[_Group] = []


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _alone.clear()
    _groups.clear()


os.register_at_fork(after_in_child=_forget_parent)


def find_job(process_group: Any, no_dist: bool, line: str = "calls", number: int = 1) -> Job:
    """A group has a job for each `line`, so that threads need not agree on an order of calls.
    Those of a higher `number` are for further Checkpointers."""
    with _lock:
        if no_dist or not (dist.is_available() and dist.is_initialized()):
            if number not in _alone:
                _alone[number] = Job(_native.Client(job_name(number), None, 0, 1), 0, 1)
            return _alone[number]
        group = dist.group.WORLD if process_group is None else process_group
        rank = dist.get_rank(group)
        if rank < 0:
            raise CheckpointError("this rank is not in process_group; only its members may call")
        for gone in [known for known in _groups if known.group() is None]:
            _groups.remove(gone)
            if gone.job:
                gone.job.client.close()
        known = next((g for g in _groups if g.group() is group and g.line == (line, number)), None)
        if not known:
            _groups.append(known := _Group(group, line, number))
        if not known.job:
            size = dist.get_world_size(group)
            known.job = Job(known.meeting.connect(group, rank, size), rank, size, group)
        return known.job
