"""A process group's connection to the daemon."""

import contextlib
import errno
import os
import secrets
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from . import _native
from ._binding import Binder
from ._errors import CheckpointError
from ._pending import forget_failures_told_in, raise_unseen_failure

# How long a rank waits for rank 0's first call.
_MEET_SECONDS = 1800


class Job:
    def __init__(self, client: _native.Client, rank: int) -> None:
        self.client, self.rank = client, rank
        self.saves, self.loads = Binder(for_load=False), Binder(for_load=True)
        self._lock = threading.RLock()
        self.unstaged: _native.Request | None = None  # of a lazy save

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
        try:
            if self.unstaged:
                with contextlib.suppress(CheckpointError):
                    self.unstaged.wait(_native.STAGED)
                self.unstaged = None
            raise_unseen_failure()
            yield
        except BaseException as error:
            own = isinstance(error, CheckpointError)
            self.client.refuse(str(error) if own else f"{type(error).__name__}: {error}")
            raise


_lock = threading.Lock()
_alone: Job | None = None
_groups: list[tuple["weakref.ref[Any]", Job]] = []


def _forget_parent() -> None:
    global _lock, _alone
    _lock, _alone = threading.Lock(), None
    _groups.clear()


os.register_at_fork(after_in_child=_forget_parent)


def _job_name() -> str:
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return os.environ.get("DCPD_JOB") or (script if script.strip("-c") else "python")


def _agree(group: Any, rank: int, world_size: int) -> str:
    """A nonce for this attempt, through the group's store: a collective could not be interrupted.

    Keys outlive an attempt when the launcher restarts its workers, so the last reader removes this
    one, and the count of restarts guards against an attempt that died before that."""
    store = dist.distributed_c10d._get_process_group_store(group)
    key = f"dcpd/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/attempt"
    if rank == 0:
        attempt = f"{secrets.token_hex(16)} {socket.gethostname()}"
        store.set(key, attempt)
        return attempt
    deadline, pause = time.monotonic() + _MEET_SECONDS, 0.0005
    while not store.check([key]):
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"rank 0 did not call within {_MEET_SECONDS} s; every rank must call each save and "
                "load",
                errno.ETIMEDOUT,
            )
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    attempt = bytes(store.get(key)).decode()
    if store.add(f"dcpd/{attempt}", 1) == world_size - 1:
        store.delete_key(key)
    if attempt.split()[1] != socket.gethostname():
        raise CheckpointError("dcpd saves jobs whose ranks are all on one node", errno.ENOTSUP)
    return attempt


def find_job(process_group: Any, no_dist: bool) -> Job:
    global _alone
    with _lock:
        if no_dist or not (dist.is_available() and dist.is_initialized()):
            _alone = _alone or Job(_native.Client(_job_name(), None, 0, 1), 0)
            return _alone
        group = dist.group.WORLD if process_group is None else process_group
        for reference, job in list(_groups):
            if reference() is group:
                return job
            if reference() is None:
                _groups.remove((reference, job))
                job.client.close()
        rank, world_size = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise CheckpointError("this rank is not in process_group; only its members may call")
        attempt = _agree(group, rank, world_size) if world_size > 1 else None
        job = Job(_native.Client(_job_name(), attempt, rank, world_size), rank)
        _groups.append((weakref.ref(group), job))
        return job
