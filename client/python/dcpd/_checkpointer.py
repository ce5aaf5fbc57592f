import errno
import math
import operator
import os
import re
import time
import warnings
from types import TracebackType
from typing import Any

from . import _native
from ._errors import CheckpointError
from ._fence import Fence
from ._job import find_job
from ._load import load
from ._pending import PendingSave, finish_saves
from ._save import start_save
from ._stock import holds_checkpoint
from ._tree import check_top, is_stateful


def _step_folders(root: bytes) -> list[int]:
    try:
        names = os.listdir(root)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise CheckpointError(
            f"cannot list {os.fsdecode(root)}: {error.strerror}", error.errno or errno.EIO
        ) from error
    found = (re.fullmatch(rb"step-(0|[1-9][0-9]*)", name) for name in names)
    return sorted(int(match[1]) for match in found if match)


def _folder(root: bytes, step: int) -> bytes:
    return os.path.join(root, b"step-%d" % step)


def steps(root: _native.Folder) -> list[int]:
    """The steps that dcpd or PyTorch has committed under `root`, in order. Is not collective."""
    encoded = _native.encode_folder(root)
    return [step for step in _step_folders(encoded) if holds_checkpoint(_folder(encoded, step))]


def _refuse_stale(node: Any, name: str) -> None:
    if not isinstance(node, dict):
        return
    if "param_groups" in node:
        raise CheckpointError(
            f"'{name}' is an optimizer's state_dict(), which would go stale; give the Checkpointer "
            "the optimizer itself"
        )
    for key, item in node.items():
        _refuse_stale(item, f"{name}.{key}" if name else str(key))


class Checkpointer:
    """Saves `state` to `root/step-N` as training goes on, and when `dcpctl save` asks for it.

    `every` is a number of steps, a time such as "30min", or None for never. Every rank makes one,
    and calls `step()` with the same rising numbers.

    With `lazy`, the parameters and state of the optimizers in `state` are copied beside the next
    forward and backward pass, and an optimizer's step waits for that. All else is captured at once.
    """

    __module__ = "dcpd"

    def __init__(
        self,
        root: _native.Folder,
        state: Any,
        *,
        every: int | str | None = None,
        lazy: bool = False,
        process_group: Any = None,
        no_dist: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        self.should_stop = False
        """Set on every rank at the step that `dcpctl save --stop` has saved."""
        self._root = os.path.abspath(_native.encode_folder(root))
        self._state = state
        if not is_stateful(state):
            check_top(state)
            _refuse_stale(state, "")
        self._steps, self._seconds = 0, math.inf
        if isinstance(every, str) and not every.strip().isdigit():
            self._seconds = _native.parse_time(every, "every")
        elif every is not None:
            self._steps = int(every)
            if self._steps < 1 or self._steps != float(every):
                raise CheckpointError(f"every is {every!r}, but must be a count of steps or a time")
        self._options: dict[str, Any] = {
            "process_group": process_group,
            "no_dist": no_dist,
            "allow_pickle": allow_pickle,
        }
        self._job = find_job(process_group, no_dist)
        self._fence = Fence(self._job.await_staging) if lazy else None
        # One rank's clock decides, and asks for the save as dcpctl would.
        if self._job.rank != 0:
            self._seconds = math.inf
        self._pending: list[PendingSave] = []
        self._closed = False
        self._start_counting(0)

    def _start_counting(self, step: int) -> None:
        self._job.client.begin_steps()
        self._reached = self._saved = step
        self._due_at = time.monotonic() + self._seconds

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError("the Checkpointer is closed")

    def resume(self) -> int:
        """Loads the newest checkpoint under the root, and returns its step; 0 if there is none."""
        self._check_open()
        step = self._find_newest()
        if step is not None:
            load(self._state, _folder(self._root, step), **self._options)
        self._job.client.end_steps()
        self._start_counting(step or 0)
        return step or 0

    def _find_newest(self) -> int | None:
        # The daemon is asked, since it first finishes a save that the last attempt had staged.
        with self._job.calling(), self._job.preparing():
            for step in reversed(_step_folders(self._root)):
                folder = _folder(self._root, step)
                try:
                    self._job.client.describe(folder, [])
                except CheckpointError:
                    if holds_checkpoint(folder):
                        raise
                if holds_checkpoint(folder):
                    return step
        return None

    def step(self, step: int) -> None:
        """Marks a safe point after `step`, and saves it if that is due or has been asked for."""
        self._check_open()
        asked = self._job.client.step(step)
        before, self._reached = self._reached, step
        # Also right for a loop that counts in strides, or that calls only now and then.
        if asked or (self._steps and step // self._steps > before // self._steps):
            self.should_stop |= bool(asked & _native.STEP_STOP)
            self.save(step)
        elif time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + self._seconds
            self._job.client.ask_save()

    def save(self, step: int) -> PendingSave:
        """Saves `step` now, whatever is due, and returns once it is staged or, if lazy, sent."""
        self._check_open()
        if (step := operator.index(step)) < 0:
            raise CheckpointError(f"the step is {step}, but steps count from 0")
        pending = PendingSave(
            start_save(
                self._job,
                self._state,
                _folder(self._root, step),
                writer=None,
                planner=None,
                export=None,
                allow_pickle=self._options["allow_pickle"],
                lazy=self._fence is not None,
                fence=self._fence,
            )
        )
        self._pending = [*(save for save in self._pending if not save.done()), pending]
        self._saved = step
        self._due_at = time.monotonic() + self._seconds
        return pending

    def close(self) -> None:
        """Waits for the saves in flight. Takes no new one."""
        if self._closed:
            return
        self._closed = True
        self._job.client.end_steps()
        if self._fence:
            self._job.await_staging()
            self._fence.remove()
        finish_saves(self._pending)
        if self._reached > self._saved and self._job.rank == 0:
            warnings.warn(
                f"steps {self._saved + 1} to {self._reached} were not saved to "
                f"{os.fsdecode(self._root)}; call save() before closing",
                stacklevel=2,
            )

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
