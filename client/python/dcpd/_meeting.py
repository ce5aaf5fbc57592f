"""How the ranks of a process group find their coordinator: through the group's store, since a
collective could not be interrupted."""

import contextlib
import errno
import json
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


def job_name() -> str:
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return os.environ.get("DCPD_JOB") or (script if script.strip("-c") else "python")


def _is_one_node() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())


def _restarts() -> str | None:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT")


class Meeting:
    """Rank 0 connects first, and posts the attempt with its daemon's ticket.

    Keys outlive an attempt when the launcher restarts its workers, so the last reader removes the
    notice, and the count of restarts guards against an attempt that died before that. A node that
    has replaced another counts from 0, so its ranks go by a sign of life from rank 0 instead."""

    def __init__(self, line: str) -> None:
        self._line = line
        self._failures = 0  # of rank 0's, after each of which all ranks start anew
        self._notice: dict[str, Any] | None = None

    def connect(self, group: Any, rank: int, world_size: int) -> _native.Client:
        if world_size == 1:
            return _native.Client(job_name(), None, 0, 1)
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
        notice: dict[str, Any] = {"job": job_name(), "attempt": secrets.token_hex(16)}
        notice["restarts"] = _restarts()
        try:
            client = _native.Client(
                notice["job"], notice["attempt"], 0, world_size, many_nodes=not _is_one_node()
            )
        except CheckpointError as error:
            self._failures += 1
            _post(store, key, world_size, notice | {"error": str(error), "errno": error.errno})
            raise
        _post(store, key, world_size, notice | {"ticket": client.ticket()})
        return client


def _timeout() -> float:
    return _native.parse_time(os.environ.get("DCPD_TIMEOUT") or "10min", "DCPD_TIMEOUT")


def _tries(seconds: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + seconds, 0.0005
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)


def _post(store: Any, key: str, world_size: int, notice: dict[str, Any]) -> None:
    def show_life(own: Any, seconds: float) -> None:
        with contextlib.suppress(RuntimeError):
            for _ in _tries(seconds):
                if own.add(f"dcpd/{notice['attempt']}", 0) >= world_size - 1:
                    return
                own.add(f"dcpd/{notice['attempt']}/alive", 1)

    store.set(key, json.dumps(notice))
    if _restarts() is not None and not _is_one_node():
        arguments = (store.clone(), _timeout())
        threading.Thread(target=show_life, args=arguments, name="dcpd-meeting", daemon=True).start()


def _read(store: Any, key: str, world_size: int) -> dict[str, Any]:
    signs: dict[str, int] = {}
    for _ in _tries(_timeout()):
        if not store.check([key]):
            continue
        notice: dict[str, Any] = json.loads(store.get(key))
        attempt = f"dcpd/{notice['attempt']}"
        if notice["restarts"] != _restarts():
            sign = store.add(f"{attempt}/alive", 0)
            if signs.setdefault(attempt, sign) == sign:
                continue
        if store.add(attempt, 1) == world_size - 1:
            store.delete_key(key)
        return notice
    raise CheckpointError(
        f"rank 0 did not call within {_timeout():g} s; every rank must call each save and load, or "
        "raise DCPD_TIMEOUT",
        errno.ETIMEDOUT,
    )
