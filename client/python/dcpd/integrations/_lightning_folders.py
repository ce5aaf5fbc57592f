"""Saves in the background, for a framework that takes a checkpoint for complete once its path is
there: it deletes the one before, links `last.ckpt` to it, and lets any rank open it."""

import concurrent.futures
import contextlib
import errno
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable
from typing import Any

from .. import _native
from .._errors import CheckpointError
from .._messages import warn
from .._pending import PendingSave, finish_saves
from .._save import async_save
from .._save import save as save_now

_MANIFEST = "manifest.dcpd"
_STOCK_METADATA = "meta.pt"
# Tells other processes that a save is under way. Its time is a heartbeat.
_NOTICE = ".saving.json"
_HEARTBEAT = 0.25
# Lightning resumes from the newest path with such a name, without being told to.
_RESUMED_NAMES = ("last", "hpc_ckpt_", "on_exception")

Broadcast = Callable[[Any], Any]


class _Queue:
    """What follows this process's saves, in their order."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "dcpd-lightning")
        self._tasks: list[tuple[str, concurrent.futures.Future[None]]] = []
        self.notices: set[str] = set()
        self.last_save_failed = False

    def add(self, path: str, task: Callable[[], None]) -> None:
        try:
            self._tasks.append((path, self._thread.submit(task)))
        except RuntimeError:  # The interpreter is exiting.
            task()

    def wait(self, only: str | None = None) -> None:
        """Also raises the failure of any task that has ended."""
        for entry in list(self._tasks):
            path, task = entry
            if only in (None, path) or task.done():
                error = task.exception()
                self._tasks.remove(entry)
                if error:
                    raise error


_queue = _Queue()
os.register_at_fork(after_in_child=_queue.reset)


def wait_for_saves() -> None:
    """Returns once this process's checkpoints are durable and those that they replace are gone."""
    _queue.wait()
    finish_saves([])


def is_url(path: Any) -> bool:
    return "://" in os.fspath(path)


def is_ours(path: Any) -> bool:
    """Anything else is left to Lightning: a file, a URL, or one of its own sharded folders."""
    return os.path.isdir(path) and (
        os.path.exists(os.path.join(path, _MANIFEST))
        or not os.path.exists(os.path.join(path, _STOCK_METADATA))
    )


def _manifest_sum(folder: str) -> int | None:
    """Tells one save from another, since a manifest starts with its id."""
    try:
        with open(os.path.join(folder, _MANIFEST), "rb") as file:
            return zlib.crc32(file.read(4096))
    except FileNotFoundError:
        return None


def _links_in(parent: str) -> dict[str, str]:
    with os.scandir(parent) as entries:
        return {e.name: os.readlink(e) for e in entries if e.is_symlink()}


def _delete(path: str) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        return
    _delete(os.path.join(path, _MANIFEST))
    shutil.rmtree(path)


def _must_appear_whole(path: str) -> bool:
    if os.path.lexists(path):
        return os.path.islink(path) or not is_ours(path)
    return os.path.basename(path).startswith(_RESUMED_NAMES)


def _save_and_rename(state: Any, path: str, no_dist: bool, leads: bool) -> None:
    parent, name = os.path.split(path)
    # Lightning would find the name in a longer one.
    new = os.path.join(parent, f".unfinished-{zlib.crc32(os.fsencode(name)):08x}")
    _queue.last_save_failed = True
    save_now(state, new, no_dist=no_dist, allow_pickle=True)
    if leads:
        old = f"{new}-old"
        _delete(old)
        with contextlib.suppress(FileNotFoundError):
            os.rename(path, old)
        os.rename(new, path)
        descriptor = os.open(parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        _delete(old)
    _queue.last_save_failed = False


def _follow(pending: PendingSave, notice: str | None) -> None:
    while concurrent.futures.wait([pending], _HEARTBEAT).not_done:
        for each in list(_queue.notices):
            with contextlib.suppress(OSError):
                os.utime(each)
    # Asking the PendingSave itself would count as having told the user.
    _queue.last_save_failed = concurrent.futures.Future.exception(pending) is not None
    if notice:
        _queue.notices.discard(notice)
        if not _queue.last_save_failed:
            _delete(notice)


def save(state: Any, path: Any, broadcast: Broadcast | None = None, leads: bool = True) -> None:
    """With a `broadcast` all ranks call, and the one that `leads` looks after the folder."""
    path, no_dist = os.path.abspath(path), broadcast is None
    _queue.wait(path)
    whole = leads and _must_appear_whole(path)
    if broadcast:
        path, whole = broadcast((path, whole))
    if whole:
        _queue.wait()
        _save_and_rename(state, path, no_dist, leads)
        return
    before = _manifest_sum(path) if leads else None
    pending = async_save(state, path, no_dist=no_dist, allow_pickle=True)
    notice = os.path.join(path, _NOTICE) if leads else None
    try:
        if notice:
            with open(notice, "w") as file:
                json.dump({"manifest": before, "links": _links_in(os.path.dirname(path))}, file)
            _queue.notices.add(notice)
    finally:
        _queue.add(path, lambda: _follow(pending, notice))


def remove(path: Any) -> None:
    """Only once the save that takes its place is durable."""
    path = os.path.abspath(path)
    _queue.add(path, lambda: None if _queue.last_save_failed else _delete(path))


def _listing(folder: str) -> set[tuple[str, int, int]]:
    found = set()
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(os.path.join(folder, name))
            found.add((name, status.st_size, status.st_mtime_ns))
    return found


def _await_other_process(folder: str) -> dict[str, str]:
    """Waits for another rank's save, or for one that a daemon finishes for a dead trainer. If that
    has been cut short, returns where the links beside the folder led before it."""
    silence = _native.parse_time(os.environ.get("DCPD_SILENCE") or "30s", "DCPD_SILENCE")
    seen, deadline = None, 0.0
    while True:
        listing = _listing(folder)
        try:
            with open(os.path.join(folder, _NOTICE)) as file:
                notice = json.load(file)
        except (FileNotFoundError, ValueError):
            return {}
        if _manifest_sum(folder) != notice["manifest"]:
            return {}
        if listing != seen:
            seen, deadline = listing, time.monotonic() + silence
        elif time.monotonic() > deadline:
            return dict(notice["links"])
        time.sleep(0.05)


def resolve(path: Any) -> Any:
    """The checkpoint to load for `path`, once it is complete. A link such as `last.ckpt` to a save
    that was cut short stands for what it led to before."""
    wait_for_saves()
    link = os.path.basename(os.path.abspath(path)) if os.path.islink(path) else None
    found, tried = path, []
    while is_ours(found):
        found = os.path.realpath(found)
        earlier = _await_other_process(found).get(link or "")
        if os.path.exists(os.path.join(found, _MANIFEST)):
            break
        if not earlier or found in tried:
            raise CheckpointError(
                f"{found} holds no checkpoint, since its save was cut short or is not dcpd's; "
                "name another, or delete it to start anew",
                errno.ENOENT,
            )
        tried.append(found)
        found = os.path.join(os.path.dirname(found), earlier)
    if tried:
        warn(
            f"the save to {tried[0]} was cut short, so {path} stands for {found}",
            RuntimeWarning,
            stacklevel=3,
        )
    return found
