"""The signal handlers for `stop_on`. Several Checkpointers may share a signal, and may close in any
order."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from ._errors import CheckpointError

_watchers: dict[int, list[Callable[[], None]]] = {}
_displaced: dict[int, Any] = {}


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def checked(given: int | Iterable[int]) -> list[int]:
    numbers = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    for number in numbers:
        if not isinstance(number, int) or isinstance(number, bool) or number not in catchable:
            raise CheckpointError(
                f"stop_on has {number!r}, but takes signals that can be caught, such as "
                "signal.SIGTERM"
            )
    if numbers and not _in_main_thread():
        raise CheckpointError(
            "only the main thread can set the handlers of stop_on; set one there that calls "
            "request_save(stop=True)"
        )
    return numbers


def _handle(number: int, frame: FrameType | None) -> None:
    for watcher in _watchers.get(number, ()):
        watcher()


def watch(numbers: list[int], watcher: Callable[[], None]) -> None:
    for number in numbers:
        _watchers[number] = [*_watchers.get(number, ()), watcher]
        if (earlier := signal.signal(number, _handle)) is not _handle:
            _displaced[number] = signal.SIG_DFL if earlier is None else earlier


def _restore(number: int) -> None:
    """Restores the previous handler, unless the program has since set one of its own."""
    if _in_main_thread() and signal.getsignal(number) is _handle:
        signal.signal(number, _displaced.get(number, signal.SIG_DFL))


def forget(watcher: Callable[[], None]) -> None:
    for number, watchers in list(_watchers.items()):
        _watchers[number] = [other for other in watchers if other != watcher]
        if not _watchers[number]:
            del _watchers[number]
            _restore(number)


def _forget_parent() -> None:
    """In a forked child, restores SIGTERM, with which a pool ends its workers. The other signals
    stay caught and ignored: a scheduler may send one to all processes of a job, and a data loader's
    workers must survive it for the last step."""
    _watchers.clear()
    _restore(signal.SIGTERM)


os.register_at_fork(after_in_child=_forget_parent)
