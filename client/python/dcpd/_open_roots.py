"""The roots that the Checkpointers of this process have open.

A connection can have only one root open, so each open Checkpointer has a job of its own. All ranks
must choose the same job for it, so nothing here depends on when a Checkpointer is
garbage-collected.
"""

import dataclasses
import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

from ._job import Job, find_job


@dataclasses.dataclass(eq=False)
class OpenRoot:
    job: Job
    root: bytes
    close_owner: "weakref.WeakMethod[Callable[[], None]]"
    """Closes the Checkpointer that has opened the root, if that still exists."""
    writes: bool = False


_open_roots: list[OpenRoot] = []
os.register_at_fork(after_in_child=_open_roots.clear)


def _close_writers_of(root: bytes) -> None:
    """Closes the earlier Checkpointers that write to `root`. Running a notebook cell again leaves
    its previous Checkpointer open."""
    for earlier in [entry for entry in _open_roots if entry.writes and entry.root == root]:
        release(earlier)
        if close_owner := earlier.close_owner():
            close_owner()
        elif earlier.job.client.is_open():
            earlier.job.client.end_steps()
            earlier.job.client.close_root(clean=True)


def register(
    root: bytes, writes: bool, close_owner: Callable[[], None], process_group: Any, no_dist: bool
) -> OpenRoot:
    """Registers a Checkpointer, and assigns it the first job that no open one is using."""
    root = os.path.realpath(root) if os.path.isabs(root) else root
    if writes:
        _close_writers_of(root)
    jobs = (find_job(process_group, no_dist, number=number) for number in itertools.count(1))
    free = next(job for job in jobs if all(job is not other.job for other in _open_roots))
    _open_roots.append(OpenRoot(free, root, weakref.WeakMethod(close_owner), writes))
    return _open_roots[-1]


def start_writing(entry: OpenRoot) -> None:
    """Turns a reader into a writer, at its first save."""
    if not entry.writes:
        _close_writers_of(entry.root)
        entry.writes = True


def release(entry: OpenRoot) -> None:
    if entry in _open_roots:
        _open_roots.remove(entry)
