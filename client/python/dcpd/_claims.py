"""Which Checkpointers of this process have which roots open.

A connection has one root, so each open Checkpointer has a job of its own. All ranks must give it
the same one, so nothing here depends on when a Checkpointer is collected."""

import dataclasses
import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

from ._job import Job, find_job


@dataclasses.dataclass(eq=False)
class Claim:
    job: Job
    root: bytes
    give_way: "weakref.WeakMethod[Callable[[], None]]"
    """Closes its Checkpointer, if that still exists."""
    writes: bool = False


_claims: list[Claim] = []
os.register_at_fork(after_in_child=_claims.clear)


def _close_writers_of(root: bytes) -> None:
    """A notebook cell that is run again leaves its last Checkpointer open."""
    for earlier in [claim for claim in _claims if claim.writes and claim.root == root]:
        release(earlier)
        if give_way := earlier.give_way():
            give_way()
        elif earlier.job.client.is_open():
            earlier.job.client.end_steps()
            earlier.job.client.close_root(clean=True)


def claim(
    root: bytes, writes: bool, give_way: Callable[[], None], process_group: Any, no_dist: bool
) -> Claim:
    root = os.path.realpath(root) if os.path.isabs(root) else root
    if writes:
        _close_writers_of(root)
    jobs = (find_job(process_group, no_dist, number=number) for number in itertools.count(1))
    free = next(job for job in jobs if all(job is not other.job for other in _claims))
    _claims.append(Claim(free, root, weakref.WeakMethod(give_way), writes))
    return _claims[-1]


def start_writing(own: Claim) -> None:
    if not own.writes:
        _close_writers_of(own.root)
        own.writes = True


def release(own: Claim) -> None:
    if own in _claims:
        _claims.remove(own)
