"""Saves that continue in the background. Each failure reaches the user: from the save's result,
from a later call, or at exit."""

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


class StartedSave(NamedTuple):
    request: _native.Request
    folder: bytes
    # Keeps a lazy save's tensors alive until the save is staged.
    borrowed: object
    when_durable: Callable[[], SaveReport]


class PendingSave(Future[None]):
    """A save that has been started. Its result is None once it is durable, or else its error."""

    __module__ = "dcpd"

    def __init__(self, started: StartedSave) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.staging_completion: Future[None] = Future()
        """Completes once the save is staged. It and `upload_completion` are as in PyTorch's
        AsyncSaveResponse."""
        self.report: SaveReport | None = None
        """The save's bytes and times, once it is durable."""
        self._request, folder, self._borrowed, self._when_durable = started
        self._folder = os.fsdecode(folder)
        _await_in_background(self)

    @property
    def upload_completion(self) -> "PendingSave":
        return self

    def wait_staged(self) -> None:
        """Returns once the daemons hold every rank's bytes, so that the tensors may change."""
        try:
            self._request.wait(_native.STAGED)
        except CheckpointError:
            _unreported.pop(self, None)
            raise

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unreported.pop(self, None)
        return error

    def _await_result(self) -> None:
        """Waits for the save, usually on a background thread, and completes the futures."""
        try:
            try:
                self._request.block(_native.STAGED)
            finally:
                self._borrowed = None
            self.staging_completion.set_result(None)
            self._request.block(_native.DONE)
            _unreported.pop(self, None)
            self.report = self._when_durable()
        # A Warning is raised if the user has turned warnings into errors.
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

    # AsyncSaveResponse is a dataclass that compares by its fields, which would make saves
    # unhashable.
    own = {name: getattr(PendingSave, name) for name in ("__eq__", "__hash__", "__repr__")}
    return type("PendingSave", (PendingSave, AsyncSaveResponse), own | {"__module__": "dcpd"})


def pending_class(stager: Any) -> type[PendingSave]:
    """Returns the class of async_save()'s result. With a stager that works in the background,
    PyTorch returns an AsyncSaveResponse, so dcpd's result must be one too."""
    if stager is None:
        return PendingSave
    in_background = getattr(getattr(stager, "_config", None), "use_async_staging", True)
    blocks = any(kind.__name__ == "BlockingAsyncStager" for kind in type(stager).__mro__)
    return _response_class() if in_background and not blocks else PendingSave


# The saves that are not durable, and whose failure the caller has not been told of, oldest first.
_unreported: dict[PendingSave, None] = {}
_in_background: set[PendingSave] = set()
# The queues of the idle background threads. Threads are reused, since starting one would double a
# lazy save's stall.
_idle: list[queue.SimpleQueue[PendingSave]] = []
for _inherited in (_unreported, _in_background, _idle):
    os.register_at_fork(after_in_child=_inherited.clear)
_exit_hook_pid = 0


def _await_each(inbox: queue.SimpleQueue[PendingSave]) -> None:
    while True:
        pending = inbox.get()
        try:
            pending._await_result()
        finally:
            _in_background.discard(pending)
        del pending
        _idle.append(inbox)


def _await_in_background(pending: PendingSave) -> None:
    global _exit_hook_pid
    if _exit_hook_pid != os.getpid():
        _exit_hook_pid = os.getpid()
        # Unlike atexit, this also runs at the end of a multiprocessing child.
        multiprocessing.util.Finalize(None, _finish_at_exit, exitpriority=0)
    _unreported[pending] = None
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        if not _start_thread(inbox):
            pending._await_result()
            return
    _in_background.add(pending)
    inbox.put(pending)
    if multiprocessing.util.is_exiting() and threading.current_thread() is threading.main_thread():
        _finish_at_exit()


def _start_thread(inbox: queue.SimpleQueue[PendingSave]) -> bool:
    """Returns False if the interpreter is shutting down, and starts no more threads."""
    try:
        threading.Thread(target=_await_each, args=(inbox,), name="dcpd-save", daemon=True).start()
    except RuntimeError:
        return False
    return True


def _take_failures(wait: bool) -> list[CheckpointError]:
    failures = []
    for pending in list(_unreported):
        if failure := pending._failure(wait):
            _unreported.pop(pending, None)
            failures.append(failure)
    return failures


def raise_unreported_failure() -> None:
    if failures := _take_failures(wait=False):
        causes = "; ".join(map(str, failures))
        raise CheckpointError(f"this call was not made, since {causes}", failures[0].errno)


def mark_failures_reported(error: CheckpointError) -> None:
    """Marks as reported the failures that `error` quotes. Another rank may learn of a failed save
    first, and fail this rank's call with it. Raising the failure again would fail a second call."""
    for pending in list(_unreported):
        if (failure := pending._failure(wait=False)) and str(failure) in str(error):
            _unreported.pop(pending, None)


def finish_saves(saves: list[PendingSave]) -> None:
    """Waits for the saves, and raises all failures that have not been reported yet."""
    for pending in saves:
        pending._failure(wait=True)
        if pending in _in_background:
            # A background thread issues the save's warnings and sets its report, so wait for that
            # thread too.
            Future.exception(pending)
    if failures := _take_failures(wait=False):
        raise CheckpointError("; ".join(map(str, failures)), failures[0].errno)


def _finish_at_exit() -> None:
    """Waits for the saves and their callbacks before the process ends. If that ends a container, an
    embedded dcpd would be lost with it."""
    while _in_background:
        time.sleep(0.005)
    for failure in _take_failures(wait=True):
        tell(str(failure), logging.ERROR)
