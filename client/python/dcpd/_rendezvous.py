"""How the ranks of a process group agree on a job and find its coordinator. They use the group's
key-value store, because a collective could not be interrupted."""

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
    """Returns DCPD_JOB or else the script's name. From a process's second job on, the name ends
    with the job's number."""
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    name = os.environ.get("DCPD_JOB") or (script if script.strip("-c") else "python")
    return name if number == 1 else f"{name}-{number}"


def _is_one_node() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())


def _restarts() -> str | None:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT")


class Rendezvous:
    """Rank 0 connects first, and then posts an announcement of the attempt in the store.

    Anyone who reaches the store can read it, and the daemon's ticket contains a TLS key. So on
    several nodes, each rank posts a public key, and rank 0 answers with the ticket encrypted to
    that key.

    The store's entries outlive an attempt when the launcher restarts its workers, so the last
    reader removes the announcement. A dead attempt may still leave one behind. On one node, ranks
    recognize it by its count of restarts. On several nodes the counts differ, and ranks recognize
    it because nobody answers their public key.
    """

    def __init__(self, channel: str, number: int) -> None:
        self._channel, self._number = channel if number == 1 else f"{channel}-{number}", number
        # How often rank 0 has failed to connect. After each failure all ranks use a new key of the
        # store.
        self._failures = 0
        self._announcement: dict[str, Any] | None = None

    def connect(self, group: Any, rank: int, world_size: int) -> _native.Client:
        if world_size == 1:
            return _native.Client(job_name(self._number), None, 0, 1)
        store = dist.distributed_c10d._get_process_group_store(group)
        key = f"dcpd/{self._channel}/{self._failures}"
        if rank == 0:
            return self._connect_as_rank_0(store, key, world_size)
        announcement = self._announcement or _await_announcement(store, key, world_size)
        if "error" in announcement:
            self._failures += 1
            raise CheckpointError(f"rank 0: {announcement['error']}", announcement["errno"])
        self._announcement = announcement
        return _native.Client(
            announcement["job"], announcement["attempt"], rank, world_size, announcement["ticket"]
        )

    def _connect_as_rank_0(self, store: Any, key: str, world_size: int) -> _native.Client:
        announcement: dict[str, Any] = {
            "job": job_name(self._number),
            "attempt": secrets.token_hex(16),
        }
        announcement["restarts"] = _restarts()
        try:
            client = _native.Client(
                announcement["job"],
                announcement["attempt"],
                0,
                world_size,
                many_nodes=not _is_one_node(),
            )
        except CheckpointError as error:
            self._failures += 1
            _announce(
                store,
                key,
                world_size,
                announcement | {"error": str(error), "errno": error.errno},
                "",
            )
            raise
        _announce(store, key, world_size, announcement, client.ticket())
        return client


def _timeout() -> float:
    return _native.parse_time(os.environ.get("DCPD_TIMEOUT") or "10min", "DCPD_TIMEOUT")


def _poll_until(seconds: float) -> Iterator[None]:
    """Yields with growing pauses in between, until `seconds` have passed."""
    deadline, pause = time.monotonic() + seconds, 0.0005
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)


def _answer(store: Any, attempt: str, count: int, ticket: str, seconds: float) -> None:
    """Sends the encrypted ticket to the ranks that ask for it. It answers only `count` requests, so
    if an outsider gets the ticket, a rank fails and the user finds out."""
    from ._encryption import encrypt_to

    answered = 0
    # The store raises RuntimeError once its process group has been destroyed.
    with contextlib.suppress(RuntimeError):
        for _ in _poll_until(seconds):
            asked = min(store.add(f"{attempt}/asked", 0), count)
            for turn in range(answered + 1, asked + 1):
                if not store.check([f"{attempt}/key/{turn}"]):
                    break
                recipient = store.get(f"{attempt}/key/{turn}")
                store.set(f"{attempt}/ticket/{turn}", encrypt_to(ticket.encode(), recipient))
                answered = turn
            if answered == count:
                return


def _announce(
    store: Any, key: str, world_size: int, announcement: dict[str, Any], ticket: str
) -> None:
    answers = bool(ticket) or (_restarts() is not None and not _is_one_node())
    store.set(key, json.dumps(announcement | {"answers": answers}))
    if answers:
        arguments = (
            store.clone(),
            f"dcpd/{announcement['attempt']}",
            world_size - 1,
            ticket,
            _timeout(),
        )
        thread = threading.Thread(
            target=_answer, args=arguments, name="dcpd-rendezvous", daemon=True
        )
        thread.start()
        # If rank 0's first call fails and it exits, the other ranks still need the ticket to learn
        # the cause.
        multiprocessing.util.Finalize(None, thread.join, (_SECONDS_AT_EXIT,), exitpriority=0)


class _TicketRequest:
    """One rank's request for the ticket of an attempt."""

    def __init__(self, store: Any, attempt: str, world_size: int) -> None:
        from ._encryption import KeyPair

        self._store, self._keys = store, KeyPair()
        turn = store.add(f"{attempt}/asked", 1)
        self._answer = f"{attempt}/ticket/{turn}"
        self.is_surplus = turn >= world_size
        store.set(f"{attempt}/key/{turn}", self._keys.public)

    def ticket(self) -> str | None:
        if not self._store.check([self._answer]):
            return None
        return self._keys.decrypt(self._store.get(self._answer)).decode()


def _await_announcement(store: Any, key: str, world_size: int) -> dict[str, Any]:
    """Waits for rank 0's announcement of the current attempt, and returns it with the ticket."""
    requests: dict[str, _TicketRequest] = {}
    request = None
    for _ in _poll_until(_timeout()):
        if not store.check([key]):
            continue
        announcement: dict[str, Any] = json.loads(store.get(key))
        attempt = f"dcpd/{announcement['attempt']}"
        if announcement["answers"]:
            request = requests.get(attempt) or _TicketRequest(store, attempt, world_size)
            requests[attempt] = request
            ticket = request.ticket()
        else:
            ticket = "" if announcement["restarts"] == _restarts() else None
        if ticket is None:
            continue
        if store.add(attempt, 1) == world_size - 1:
            store.delete_key(key)
        return announcement | {"ticket": ticket}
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
