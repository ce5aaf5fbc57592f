"""Saves that go on in the background, and making sure that no failure of theirs goes unseen."""

import functools
import logging
import multiprocessing.util
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from . import _native
from ._errors import CheckpointError
from ._messages import tell
from ._report import SaveReport


class Started(NamedTuple):
    request: _native.Request
    folder: bytes
    borrowed: object  # until the save is staged
    when_durable: Callable[[], SaveReport]


class PendingSave(Future[None]):
    """A save that has been started. Its result is None once it is durable, or else its error."""

    __module__ = "dcpd"

    def __init__(self, started: Started) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.staging_completion: Future[None] = Future()
        """With `upload_completion`, as in PyTorch's AsyncSaveResponse."""
        self.report: SaveReport | None = None
        """Its bytes and times, once it is durable."""
        self._request, folder, self._borrowed, self._when_durable = started
        self._folder = os.fsdecode(folder)
        _watch(self)

    @property
    def upload_completion(self) -> "PendingSave":
        return self

    def wait_staged(self) -> None:
        """Returns once the daemons hold every rank's bytes, so that the tensors may change."""
        try:
            self._request.wait(_native.STAGED)
        except CheckpointError:
            _unseen.pop(self, None)
            raise

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unseen.pop(self, None)
        return error

    def _follow(self) -> None:
        try:
            try:
                self._request.block(_native.STAGED)
            finally:
                self._borrowed = None
            self.staging_completion.set_result(None)
            self._request.block(_native.DONE)
            _unseen.pop(self, None)
            self.report = self._when_durable()
        # A warning is raised where the user has made errors of warnings.
        except (CheckpointError, Warning) as error:
            if not self.staging_completion.done():
                self.staging_completion.set_exception(error)
            self.set_exception(error)
        else:
            self.set_result(None)

    def _failure(self, wait: bool) -> CheckpointError | None:
        try:
            if wait:
                self._request.wait(_native.DONE)
            self._request.poll(_native.DONE)
        except CheckpointError as error:
            return CheckpointError(f"the save to {self._folder} failed: {error}", error.errno)
        return None


@functools.cache
def _response_class() -> type[PendingSave]:
    from torch.distributed.checkpoint.state_dict_saver import AsyncSaveResponse

    # The dataclass would compare, and so hash, by its fields.
    own = {name: getattr(PendingSave, name) for name in ("__eq__", "__hash__", "__repr__")}
    return type("PendingSave", (PendingSave, AsyncSaveResponse), own | {"__module__": "dcpd"})


def pending_class(stager: Any) -> type[PendingSave]:
    """Where PyTorch would stage in the background, it returns an AsyncSaveResponse."""
    options = getattr(stager, "_config", None)
    in_background = getattr(options, "use_async_staging", stager is not None)
    blocks = any(kind.__name__ == "BlockingAsyncStager" for kind in type(stager).__mro__)
    return _response_class() if in_background and not blocks else PendingSave


# The saves that are neither durable nor known by the caller to have failed, oldest first.
_unseen: dict[PendingSave, None] = {}
_followed: set[PendingSave] = set()
# Of threads that have followed a save. Starting one would double a lazy save's stall.
_idle: list[queue.SimpleQueue[PendingSave]] = []
for _inherited in (_unseen, _followed, _idle):
    os.register_at_fork(after_in_child=_inherited.clear)
_exit_hook_pid = 0


def _follow_each(inbox: queue.SimpleQueue[PendingSave]) -> None:
    while True:
        pending = inbox.get()
        try:
            pending._follow()
        finally:
            _followed.discard(pending)
        del pending
        _idle.append(inbox)


def _watch(pending: PendingSave) -> None:
    global _exit_hook_pid
    if _exit_hook_pid != os.getpid():
        _exit_hook_pid = os.getpid()
        # Unlike atexit, this also runs at the end of a multiprocessing child.
        multiprocessing.util.Finalize(None, _finish_at_exit, exitpriority=0)
    _unseen[pending] = None
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        if not _start_thread(inbox):
            pending._follow()
            return
    _followed.add(pending)
    inbox.put(pending)
    if multiprocessing.util.is_exiting() and threading.current_thread() is threading.main_thread():
        _finish_at_exit()


def _start_thread(inbox: queue.SimpleQueue[PendingSave]) -> bool:
    """False if the interpreter is shutting down, and starts no more."""
    try:
        threading.Thread(target=_follow_each, args=(inbox,), name="dcpd-save", daemon=True).start()
    except RuntimeError:
        return False
    return True


def _take_failures(wait: bool) -> list[CheckpointError]:
    failures = []
    for pending in list(_unseen):
        if failure := pending._failure(wait):
            _unseen.pop(pending, None)
            failures.append(failure)
    return failures


def raise_unseen_failure() -> None:
    if failures := _take_failures(wait=False):
        causes = "; ".join(map(str, failures))
        raise CheckpointError(f"this call was not made, since {causes}", failures[0].errno)


def forget_failures_told_in(error: CheckpointError) -> None:
    """Another rank may learn of a failure first, and fail this rank's call with it. Raising it
    again would cost a second call."""
    for pending in list(_unseen):
        if (failure := pending._failure(wait=False)) and str(failure) in str(error):
            _unseen.pop(pending, None)


def finish_saves(saves: list[PendingSave]) -> None:
    """Waits for these, and raises the failures that nobody has seen."""
    for pending in saves:
        pending._failure(wait=True)
        if pending in _followed:
            # Its warnings and its report come from another thread.
            Future.exception(pending)
    if failures := _take_failures(wait=False):
        raise CheckpointError("; ".join(map(str, failures)), failures[0].errno)


def _finish_at_exit() -> None:
    """The end of a container would take an embedded dcpd with it. Callbacks get to run, too."""
    while _followed:
        time.sleep(0.005)
    for failure in _take_failures(wait=True):
        tell(str(failure), logging.ERROR)
