"""Background saves to the folders and S3 URLs that Lightning names.

Lightning assumes that a checkpoint is complete as soon as the save returns: it deletes the previous
checkpoint, links `last.ckpt` to the new one, and lets any rank open it. This module delays the
deletions and makes loads wait, so that the assumption does no harm."""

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

from lightning.fabric.utilities.cloud_io import get_filesystem

from .. import _native
from .._errors import CheckpointError
from .._messages import warn
from .._pending import PendingSave, finish_saves
from .._save import async_save
from .._save import save as save_now
from . import _bucket

_MANIFEST = "manifest.dcpd"
_LIGHTNING_METADATA = "meta.pt"
# This file tells other processes that a save is under way. Its modification time is a heartbeat.
_NOTICE = ".saving.json"
_HEARTBEAT_SECONDS = 0.25
# Some object stores allow only one write a second to a key.
_BUCKET_HEARTBEAT_SECONDS = 1.0
# Lightning saves under these names when the job is about to end.
_NAMES_SAVED_BEFORE_EXIT = ("hpc_ckpt_", "on_exception")
# Lightning resumes from the newest path with such a name, without being told to.
_RESUMED_NAMES = ("last", *_NAMES_SAVED_BEFORE_EXIT)

Broadcast = Callable[[Any], Any]


class _Queue:
    """Runs the work that follows this process's saves on one thread, in the order of the saves."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "dcpd-lightning")
        self._tasks: list[tuple[str, concurrent.futures.Future[None]]] = []
        self.notices: dict[str, bytes] = {}  # the content of each, by its path
        self.last_save_failed = False

    def add(self, path: str, task: Callable[[], None]) -> None:
        try:
            self._tasks.append((path, self._thread.submit(task)))
        except RuntimeError:  # The interpreter is exiting.
            task()

    def wait(self, only: str | None = None) -> None:
        """Waits for all tasks, or for those of one path. Raises the error of any ended task."""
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


def is_unsupported_url(path: Any) -> bool:
    return "://" in os.fspath(path) and not _bucket.as_url(path)


def is_dcpd_folder(path: Any) -> bool:
    """False for what Lightning must load itself: a file, or one of its own sharded folders."""
    if not (url := _bucket.as_url(path)):
        return os.path.isdir(path) and (
            _is_committed(path) or not os.path.exists(os.path.join(path, _LIGHTNING_METADATA))
        )
    # A bucket may hold both an object and a folder of one name. Then the newer one counts.
    file_time, manifest_time = _bucket.modified(url), _bucket.modified(f"{url}/{_MANIFEST}")
    if file_time or manifest_time:
        return manifest_time is not None and manifest_time >= (file_time or manifest_time)
    names = _bucket.entries(url)
    return bool(names) and _LIGHTNING_METADATA not in names


def _is_committed(folder: str) -> bool:
    manifest = os.path.join(folder, _MANIFEST)
    return bool(_bucket.modified(manifest)) if _bucket.as_url(folder) else os.path.exists(manifest)


def _read(path: str, size: int | None = None) -> bytes:
    if _bucket.as_url(path):
        return _bucket.read(path, size)
    with open(path, "rb") as file:
        return file.read(size)


def _manifest_checksum(folder: str) -> int | None:
    """Returns a number that differs for each save, since a manifest starts with the save's id."""
    try:
        return zlib.crc32(_read(os.path.join(folder, _MANIFEST), 4096))
    except FileNotFoundError:
        return None


def _links_in(parent: str) -> dict[str, str]:
    with os.scandir(parent) as entries:
        return {e.name: os.readlink(e) for e in entries if e.is_symlink()}


def _remove_lightning_object(url: str) -> None:
    """Removes a checkpoint that Lightning itself has saved, as one object, at this URL."""
    if _bucket.modified(url):
        _bucket.remove_file(url)


def _delete(path: str) -> None:
    if _bucket.as_url(path):
        _remove_lightning_object(path)
        _bucket.remove_folder(path)
        return
    if os.path.islink(path) or not os.path.isdir(path):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        return
    _delete(os.path.join(path, _MANIFEST))
    shutil.rmtree(path)


def _must_appear_whole(path: str) -> bool:
    """Whether the save must go to another name and then be renamed: it replaces something other
    than a dcpd folder, or Lightning would resume from the unfinished folder by itself."""
    if os.path.lexists(path):
        return os.path.islink(path) or not is_dcpd_folder(path)
    return os.path.basename(path).startswith(_RESUMED_NAMES)


def _save_and_rename(state: Any, path: str, no_dist: bool, is_leader: bool) -> None:
    parent, name = os.path.split(path)
    # The temporary name must not contain the real one, since Lightning matches parts of names.
    new = os.path.join(parent, f".unfinished-{zlib.crc32(os.fsencode(name)):08x}")
    _queue.last_save_failed = True
    save_now(state, new, no_dist=no_dist, allow_pickle=True)
    if is_leader:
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


def _write_notice(notice: str, earlier_manifest: int | None) -> None:
    """The notice says which manifest the save replaces, and where the links next to the folder led
    before the save."""
    is_url = _bucket.as_url(notice)
    links = {} if is_url else _links_in(os.path.dirname(os.path.dirname(notice)))
    content = json.dumps({"manifest": earlier_manifest, "links": links}).encode()
    if is_url:
        _bucket.write(notice, content)
        # Lightning looks for existing checkpoints through its own s3fs, which caches listings.
        get_filesystem(notice).invalidate_cache()
    else:
        with open(notice, "wb") as file:
            file.write(content)
    _queue.notices[notice] = content


def _wait_with_heartbeat(pending: PendingSave, path: str, notice: str | None) -> None:
    is_url = _bucket.as_url(path)
    interval = _BUCKET_HEARTBEAT_SECONDS if is_url else _HEARTBEAT_SECONDS
    while concurrent.futures.wait([pending], interval).not_done:
        for each, content in list(_queue.notices.items()):
            # A missed heartbeat must not fail the save.
            with contextlib.suppress(Exception):
                if _bucket.as_url(each):
                    _bucket.write(each, content)
                else:
                    os.utime(each)
    # PendingSave.exception() would mark a failure as reported, and the user would never see it.
    _queue.last_save_failed = concurrent.futures.Future.exception(pending) is not None
    if not notice:
        return
    _queue.notices.pop(notice, None)
    if _queue.last_save_failed:
        return
    if is_url:
        _remove_lightning_object(path)
        _bucket.remove_file(notice)
    else:
        _delete(notice)


def save(state: Any, path: Any, broadcast: Broadcast | None = None, is_leader: bool = True) -> None:
    """With `broadcast`, all ranks call this, and only the leader touches the folder itself."""
    path, no_dist = _bucket.as_url(path) or os.path.abspath(path), broadcast is None
    _queue.wait(path)
    by_rename = is_leader and not _bucket.as_url(path) and _must_appear_whole(path)
    if broadcast:
        path, by_rename = broadcast((path, by_rename))
    if by_rename:
        _queue.wait()
        _save_and_rename(state, path, no_dist, is_leader)
        return
    earlier_manifest = _manifest_checksum(path) if is_leader else None
    pending = async_save(state, path, no_dist=no_dist, allow_pickle=True)
    notice = os.path.join(path, _NOTICE) if is_leader else None
    try:
        if notice:
            _write_notice(notice, earlier_manifest)
    finally:
        _queue.add(path, lambda: _wait_with_heartbeat(pending, path, notice))
    if _bucket.as_url(path) and os.path.basename(path).startswith(_NAMES_SAVED_BEFORE_EXIT):
        wait_for_saves()


def remove(path: Any) -> None:
    """Deletes a checkpoint once the save that takes its place is durable."""
    path = _bucket.as_url(path) or os.path.abspath(path)
    _queue.add(path, lambda: None if _queue.last_save_failed else _delete(path))


def _listing(folder: str) -> object:
    """Returns a value that changes whenever a file in the folder does."""
    if _bucket.as_url(folder):
        return _bucket.entries(folder)
    found = set()
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(os.path.join(folder, name))
            found.add((name, status.st_size, status.st_mtime_ns))
    return found


def wait_for_other_process(folder: str) -> dict[str, str]:
    """Waits for another rank's save, or for one that a daemon finishes for a dead trainer. If the
    save was interrupted, returns where the links next to the folder led before it."""
    silence = _native.parse_time(os.environ.get("DCPD_SILENCE") or "30s", "DCPD_SILENCE")
    is_url = _bucket.as_url(folder)
    seen, parts_seen, deadline = None, 0, 0.0
    while True:
        try:
            notice = json.loads(_read(os.path.join(folder, _NOTICE)))
        except (FileNotFoundError, ValueError):
            return {}
        listing = _listing(folder)
        if _manifest_checksum(folder) != notice["manifest"]:
            return {}
        if listing != seen:
            seen, deadline = listing, time.monotonic() + silence
        elif time.monotonic() > deadline:
            parts = _bucket.upload_progress(folder) if is_url else 0
            if parts == parts_seen:
                return dict(notice["links"])
            parts_seen, deadline = parts, time.monotonic() + silence
        time.sleep(0.5 if is_url else 0.05)


def _interrupted(folder: str) -> CheckpointError:
    return CheckpointError(
        f"{folder} holds no checkpoint, since its save was cut short or is not dcpd's; "
        "name another, or delete it to start anew",
        errno.ENOENT,
    )


def resolve(path: Any) -> Any:
    """Waits until the checkpoint at `path` is complete, and returns the path to load. For a link
    such as `last.ckpt` to a save that was interrupted, returns the link's previous target."""
    wait_for_saves()
    if url := _bucket.as_url(path):
        wait_for_other_process(url)
        if not _is_committed(url) and is_dcpd_folder(url):
            raise _interrupted(url)
        return url
    link = os.path.basename(os.path.abspath(path)) if os.path.islink(path) else None
    found, tried = path, []
    while is_dcpd_folder(found):
        found = os.path.realpath(found)
        earlier = wait_for_other_process(found).get(link or "")
        if _is_committed(found):
            break
        if not earlier or found in tried:
            raise _interrupted(found)
        tried.append(found)
        found = os.path.join(os.path.dirname(found), earlier)
    if tried:
        warn(
            f"the save to {tried[0]} was cut short, so {path} stands for {found}",
            RuntimeWarning,
            stacklevel=3,
        )
    return found
