"""How the ranks of a process group find their coordinator: through the group's store, since a
collective could not be interrupted."""

import errno
import json
import os
import secrets
import sys
import time
from typing import Any

import torch.distributed as dist

from . import _native
from ._errors import CheckpointError


def job_name() -> str:
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return os.environ.get("DCPD_JOB") or (script if script.strip("-c") else "python")


def _is_one_node() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())


class Meeting:
    """Rank 0 connects first, and posts the attempt with its daemon's ticket.

    Keys outlive an attempt when the launcher restarts its workers, so the last reader removes the
    notice, and the count of restarts guards against an attempt that died before that."""

    def __init__(self, line: str) -> None:
        self._line = line
        self._failures = 0  # of rank 0's, after each of which all ranks start anew
        self._notice: dict[str, Any] | None = None

    def connect(self, group: Any, rank: int, world_size: int) -> _native.Client:
        if world_size == 1:
            return _native.Client(job_name(), None, 0, 1)
        store = dist.distributed_c10d._get_process_group_store(group)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        key = f"dcpd/{self._line}/{restarts}/{self._failures}"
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
        try:
            client = _native.Client(
                notice["job"], notice["attempt"], 0, world_size, many_nodes=not _is_one_node()
            )
        except CheckpointError as error:
            self._failures += 1
            store.set(key, json.dumps(notice | {"error": str(error), "errno": error.errno}))
            raise
        store.set(key, json.dumps(notice | {"ticket": client.ticket()}))
        return client


def _read(store: Any, key: str, world_size: int) -> dict[str, Any]:
    seconds = _native.parse_time(os.environ.get("DCPD_TIMEOUT") or "10min", "DCPD_TIMEOUT")
    deadline, pause = time.monotonic() + seconds, 0.0005
    while not store.check([key]):
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"rank 0 did not call within {seconds:g} s; every rank must call each save and "
                "load, or raise DCPD_TIMEOUT",
                errno.ETIMEDOUT,
            )
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    notice: dict[str, Any] = json.loads(store.get(key))
    if store.add(f"dcpd/{notice['attempt']}", 1) == world_size - 1:
        store.delete_key(key)
    return notice
