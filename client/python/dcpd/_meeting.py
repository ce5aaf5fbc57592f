"""How the ranks of a process group find their coordinator: through the group's store, since a
collective could not be interrupted."""

import contextlib
import errno
import json
import multiprocessing.util
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from . import _native
from ._errors import CheckpointError

_SECONDS_AT_EXIT = 10


def job_name(number: int = 1) -> str:
    """A process's further jobs have their number after the name."""
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    name = os.environ.get("DCPD_JOB") or (script if script.strip("-c") else "python")
    return name if number == 1 else f"{name}-{number}"


def _is_one_node() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())


def _restarts() -> str | None:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT")


class Meeting:
    """Rank 0 connects first, and posts a notice of the attempt.

    Anyone who reaches the store can read it, and the daemon's ticket holds a key. So on several
    nodes each rank asks with a public key, and rank 0 answers with the ticket encrypted to that.

    Keys outlive an attempt when the launcher restarts its workers, so the last reader removes the
    notice. One that a dead attempt has left shows by its count of restarts on one node, and on
    several, whose counts differ, by the lack of an answer."""

    def __init__(self, line: str, number: int) -> None:
        self._line, self._number = line if number == 1 else f"{line}-{number}", number
        self._failures = 0  # of rank 0's, after each of which all ranks start anew
        self._notice: dict[str, Any] | None = None

    def connect(self, group: Any, rank: int, world_size: int) -> _native.Client:
        if world_size == 1:
            return _native.Client(job_name(self._number), None, 0, 1)
        store = dist.distributed_c10d._get_process_group_store(group)
        key = f"dcpd/{self._line}/{self._failures}"
        if rank == 0:
            return self._host(store, key, world_size)
        notice = self._notice or _read(store, key, world_size)
        if "error" in notice:
            self._failures += 1
            raise CheckpointError(f"rank 0: {notice['error']}", notice["errno"])
        self._notice = notice
        return _native.Client(notice["job"], notice["attempt"], rank, world_size, notice["ticket"])

    def _host(self, store: Any, key: str, world_size: int) -> _native.Client:
        notice: dict[str, Any] = {"job": job_name(self._number), "attempt": secrets.token_hex(16)}
        notice["restarts"] = _restarts()
        try:
            client = _native.Client(
                notice["job"], notice["attempt"], 0, world_size, many_nodes=not _is_one_node()
            )
        except CheckpointError as error:
            self._failures += 1
            _post(store, key, world_size, notice | {"error": str(error), "errno": error.errno}, "")
            raise
        _post(store, key, world_size, notice, client.ticket())
        return client


def _timeout() -> float:
    return _native.parse_time(os.environ.get("DCPD_TIMEOUT") or "10min", "DCPD_TIMEOUT")


def _tries(seconds: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + seconds, 0.0005
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)


def _answer(store: Any, attempt: str, count: int, ticket: str, seconds: float) -> None:
    """Answers no more than `count` times, so a stranger who asks makes a rank fail."""
    from ._sealing import seal

    answered = 0
    # The store goes with the process group.
    with contextlib.suppress(RuntimeError):
        for _ in _tries(seconds):
            asked = min(store.add(f"{attempt}/asked", 0), count)
            for turn in range(answered + 1, asked + 1):
                if not store.check([f"{attempt}/key/{turn}"]):
                    break
                recipient = store.get(f"{attempt}/key/{turn}")
                store.set(f"{attempt}/ticket/{turn}", seal(ticket.encode(), recipient))
                answered = turn
            if answered == count:
                return


def _post(store: Any, key: str, world_size: int, notice: dict[str, Any], ticket: str) -> None:
    answers = bool(ticket) or (_restarts() is not None and not _is_one_node())
    store.set(key, json.dumps(notice | {"answers": answers}))
    if answers:
        arguments = (store.clone(), f"dcpd/{notice['attempt']}", world_size - 1, ticket, _timeout())
        thread = threading.Thread(target=_answer, args=arguments, name="dcpd-meeting", daemon=True)
        thread.start()
        # If rank 0's first call fails and it exits, the others need the ticket to hear why.
        multiprocessing.util.Finalize(None, thread.join, (_SECONDS_AT_EXIT,), exitpriority=0)


class _Request:
    """One rank's, for the ticket of an attempt."""

    def __init__(self, store: Any, attempt: str, world_size: int) -> None:
        from ._sealing import KeyPair

        self._store, self._keys = store, KeyPair()
        turn = store.add(f"{attempt}/asked", 1)
        self._answer = f"{attempt}/ticket/{turn}"
        self.is_surplus = turn >= world_size
        store.set(f"{attempt}/key/{turn}", self._keys.public)

    def ticket(self) -> str | None:
        if not self._store.check([self._answer]):
            return None
        return self._keys.unseal(self._store.get(self._answer)).decode()


def _read(store: Any, key: str, world_size: int) -> dict[str, Any]:
    requests: dict[str, _Request] = {}
    request = None
    for _ in _tries(_timeout()):
        if not store.check([key]):
            continue
        notice: dict[str, Any] = json.loads(store.get(key))
        attempt = f"dcpd/{notice['attempt']}"
        if notice["answers"]:
            request = requests.get(attempt) or _Request(store, attempt, world_size)
            requests[attempt] = request
            ticket = request.ticket()
        else:
            ticket = "" if notice["restarts"] == _restarts() else None
        if ticket is None:
            continue
        if store.add(attempt, 1) == world_size - 1:
            store.delete_key(key)
        return notice | {"ticket": ticket}
    if request and request.is_surplus:
        raise CheckpointError(
            "more processes have asked for the job's key than it has ranks; restart the job, and "
            "keep others from the port of the process group's store",
            errno.EACCES,
        )
    cause = "has exited, or did not call" if request else "did not call"
    raise CheckpointError(
        f"rank 0 {cause} within {_timeout():g} s; every rank must call each save and load, or "
        "raise DCPD_TIMEOUT",
        errno.ETIMEDOUT,
    )
