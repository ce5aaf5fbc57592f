"""The Checkpointer, which saves a training run's steps to a root and resumes from them."""

import contextlib
import errno
import logging
import math
import multiprocessing.util
import operator
import os
import sys
import time
from collections.abc import Iterable
from types import TracebackType
from typing import Any

from . import _native, _open_roots, _signals
from ._errors import CheckpointError
from ._initial_weights import Initial, load_initial
from ._lazy import OptimizerFence
from ._load import LoadResult, load_with
from ._messages import tell, warn
from ._paths import listed
from ._pending import PendingSave, StartedSave, finish_saves
from ._report import SaveReport
from ._resume import resume_from_offers
from ._save import start_save
from ._steps import step_folder
from ._torch_dcp import source_of
from ._tree import check_top, is_stateful

_MAX_INT32 = 2**31 - 1


def _reject_optimizer_state_dicts(node: Any, name: str) -> None:
    """Raises if the state contains the result of an optimizer's state_dict(), whose settings would
    never be updated."""
    if not isinstance(node, dict):
        return
    if "param_groups" in node:
        raise CheckpointError(
            f"'{name}' is an optimizer's state_dict(), which would go stale; give the Checkpointer "
            "the optimizer itself"
        )
    for key, item in node.items():
        _reject_optimizer_state_dicts(item, f"{name}.{key}" if name else str(key))


def _count(setting: str, given: Any, kind: str = "a count of steps", least: int = 1) -> int:
    """Validates an integer setting. Returns 0 for None."""
    if given is None:
        return 0
    try:
        if least <= int(given) == float(given):
            return int(given)
    except (TypeError, ValueError, OverflowError):
        pass
    raise CheckpointError(f"{setting} is {given!r}, but must be {kind}, from {least} up")


def _step_number(step: int) -> int:
    if (step := operator.index(step)) < 0:
        raise CheckpointError(f"the step is {step}, but steps count from 0")
    return step


def _rate(given: int | str | None) -> int:
    if given is None:
        return 0
    if rate := _native.parse_size(str(given).strip().removesuffix("/s"), "replica_rate"):
        return rate
    raise CheckpointError("replica_rate is 0; for no replicas, set replicas=0")


class Checkpointer:
    """Saves `state` to `root/step-N` as training goes on, and when `dcpctl save` asks for it.

    `every` is a number of steps, a time such as "30min", or None for never. Every rank makes one,
    and calls `step()` with the same rising numbers.

    Each `memory_every` steps, a snapshot stays in the daemons' memory. They write the newest to
    storage if the trainers die, and copy it to `replicas` other nodes (by default one, if their
    memory allows), at no more than `replica_rate` bytes a second.

    Of the checkpoints, the newest `keep` stay, and the multiples of `keep_every`.

    Without `every`, `memory_every` and `keep` it is a reader until its first save: it changes
    nothing in the root, and may resume beside a job that is running there.

    With `lazy`, the parameters and state of optimizers are copied beside the next forward and
    backward pass, and an optimizer's step waits for that. All else is cloned at once; if that is
    over 64 MiB, the save is staged at once instead.

    Until it is closed, each signal of `stop_on` means `request_save(stop=True)` and nothing else.
    """

    __module__ = "dcpd"

    def __init__(
        self,
        root: _native.Folder,
        state: Any,
        *,
        every: int | str | None = None,
        memory_every: int | None = None,
        keep: int | None = None,
        keep_every: int | None = None,
        replicas: int | None = None,
        replica_rate: int | str | None = None,
        lazy: bool = False,
        stop_on: int | Iterable[int] = (),
        process_group: Any = None,
        no_dist: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        self.should_stop = False
        """Set on every rank at the step that was saved for a request to stop."""
        self.resumed_from: str | None = None
        """After `resume()`: "memory", "storage", "initial", or None if it has loaded nothing."""
        self.missing_keys: list[str] = []
        """The keys that the checkpoint lacked in the last `resume(strict=False)`, and that were
        left unchanged."""
        self.skipped = 0
        """How many snapshots were not taken, for lack of memory or since a daemon went away."""
        encoded = _native.encode_folder(root)
        # Only libdcp recognizes URLs, so a root that may be one is passed on unchanged.
        self._root = encoded if b":/" in encoded else os.path.abspath(encoded)
        self._state = state
        if not is_stateful(state):
            check_top(state)
            _reject_optimizer_state_dicts(state, "")
        self._steps, self._seconds = 0, math.inf
        if isinstance(every, str) and not every.strip().isdigit():
            self._seconds = _native.parse_time(every, "every")
        else:
            self._steps = _count("every", every, "a time or a count of steps")
        self._memory_steps = _count("memory_every", memory_every)
        options = _native.RootOptions(
            self._memory_steps > 0,
            _native.REPLICAS_IF_ROOM
            if replicas is None
            else min(_count("replicas", replicas, "a number", 0), _MAX_INT32),
            _rate(replica_rate),
            min(_count("keep", keep, "a count of checkpoints"), _MAX_INT32),
            min(_count("keep_every", keep_every), sys.maxsize),
            reader=(every, memory_every, keep) == (None, None, None),
        )
        signals = _signals.checked(stop_on)
        # The flags of the request_save() calls that no step has acted on yet.
        self._requested = 0
        self._allow_pickle = allow_pickle
        self._open_root = _open_roots.register(
            self._root, not options.reader, self._close_for_successor, process_group, no_dist
        )
        self._job = self._open_root.job
        # Only rank 0's clock decides when a timed save is due. Rank 0 then asks for it, as `dcpctl
        # save` does.
        if self._job.rank != 0:
            self._seconds = math.inf
        self._pending: list[PendingSave] = []
        self._closed = self._replaced = False
        try:
            self._start_counting(0)
            if signals:
                self._request(0)
            self._job.client.open_root(self._root, options)
        except CheckpointError:
            _open_roots.release(self._open_root)
            self._job.client.end_steps()
            raise
        _signals.watch(signals, self._on_signal)
        self._fence = OptimizerFence(self._job.await_copy) if lazy else None
        # Unlike atexit, this also runs at the end of a multiprocessing child.
        self._at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=1)
        if not self._memory_steps:
            self._at_exit.cancel()

    def _start_counting(self, step: int) -> None:
        self._job.client.begin_steps()
        if self._requested:
            self._request(self._requested)
        self._reached = self._saved = step
        self._due_at = time.monotonic() + self._seconds
        self._dry_run_due = True

    def _check_open(self) -> None:
        if self._closed:
            cause = ", since a later one of this process writes to its root" * self._replaced
            raise CheckpointError(f"the Checkpointer is closed{cause}")

    def _close_for_successor(self) -> None:
        self._replaced = True
        self.close()

    def resume(
        self, step: int | None = None, *, initial: Initial | None = None, strict: bool = True
    ) -> int:
        """Loads the newest step that is complete, in memory or on storage, and returns it.

        If the root has none, it returns 0, after loading the state's modules from `initial` if
        that is given: a folder, or a dict from keys of the state to folders. Unless it is `strict`,
        what the checkpoint lacks stays as it is, and `missing_keys` lists it.

        With `step` it rolls back: later snapshots are dropped, and later checkpoints set aside.
        A reader leaves that to its first save.
        """
        self._check_open()
        finish_saves(self._pending)
        asked = None if step is None else _step_number(step)
        self.missing_keys = []

        def load(state: Any, folder: _native.Folder) -> None:
            self.missing_keys += self._load(state, folder, strict).missing_keys

        offer = resume_from_offers(self._job, self._state, asked, load)
        root = os.fsdecode(self._root)
        self.resumed_from = None
        if offer:
            self.resumed_from = "memory" if offer.in_memory else "storage"
            self._tell(f"resumed step {offer.step} of {root} from {self.resumed_from}")
        elif initial is not None:
            done = load_initial(self._job, self._state, initial, load)
            self.resumed_from = "initial"
            self._tell(f"{root} has no step yet; {done}")
        if self.missing_keys:
            self._tell(
                f"the checkpoint has no {listed(self.missing_keys)}, which stay as they were"
            )
        self._job.client.end_steps()
        self._start_counting(offer.step if offer else 0)
        # After a resume there is no dry run yet: calling state_dict() of a restored data loader
        # would create its iterator before the training loop has set the epoch.
        if self._memory_steps and not offer:
            self._dry_run()
        return self._reached

    def _load(self, state: Any, folder: _native.Folder, strict: bool) -> LoadResult:
        def source() -> _native.Source:
            found = source_of(folder, None, None, strict, True, None)
            return found._replace(allow_pickle=self._allow_pickle)

        return load_with(self._job, state, source)

    def _tell(self, message: str) -> None:
        if self._job.rank == 0:
            tell(message)

    def _dry_run(self, flags: int = 0) -> None:
        """Checks, without waiting for the first save, that the state can be saved and that the
        daemons have the memory for its snapshots."""
        started = self._start(_native.RootStep(self._reached, _native.DRY_RUN | flags), lazy=False)
        started.request.wait(_native.DONE)
        started.when_durable()

    def step(self, step: int) -> None:
        """Marks a safe point after `step`, and saves it if that is due or has been asked for.

        The first call fails if the state cannot be saved, even if no save is due.
        """
        self._step(step, None)

    def _step(self, step: int, due: bool | None) -> PendingSave | None:
        """Implements step(), and returns the save that it has started, if any. An integration
        passes `due` to replace `every` with its framework's own schedule."""
        self._check_open()
        asked = self._job.client.step(step)
        if asked:
            self._requested &= ~asked
        before, self._reached = self._reached, step

        def is_due(every: int) -> bool:
            """Whether a multiple of `every` has been passed. The loop may skip step numbers, or
            call only now and then."""
            return every > 0 and step // every > before // every

        pending = None
        if asked or (is_due(self._steps) if due is None else due):
            self.should_stop |= bool(asked & _native.STEP_STOP)
            pending = self.save(step)
        elif is_due(self._memory_steps):
            self._track(self._start(_native.RootStep(step, _native.TO_MEMORY)))
        elif self._dry_run_due:
            # This dry run comes after a step, since an optimizer creates its state in its first
            # step.
            self._dry_run(_native.PREPARE)
        self._dry_run_due = False
        if time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + self._seconds
            self._job.client.ask_save()
        return pending

    def request_save(self, stop: bool = False) -> None:
        """Makes all ranks save one of their next steps, and with `stop` sets `should_stop` there.

        Any one rank may call it, in any thread or in a signal handler. It does not wait, and does
        nothing once the Checkpointer is closed.
        """
        if not self._closed:
            self._request(_native.STEP_SAVE | (_native.STEP_STOP if stop else 0))

    def _request(self, flags: int) -> None:
        # A resume restarts the counting of steps, and must then repeat this request.
        self._requested |= flags
        if self._job.client.request_save(flags) == -errno.ENOTSUP:
            self._requested = 0
            raise CheckpointError(
                "a rank that reaches dcpd over TCP shares no memory with it, so it cannot request "
                "a save; save every so many steps instead",
                errno.ENOTSUP,
            )

    def _on_signal(self) -> None:
        self.request_save(stop=True)

    def save(self, step: int, *, pin: str | None = None) -> PendingSave:
        """Saves `step` now, whatever is due, and returns once it is staged or, if lazy, sent.

        With a `pin`, such as "best", it is kept until a later step is saved with that pin.
        """
        self._check_open()
        step = _step_number(step)
        if pin is not None and not isinstance(pin, str):
            raise CheckpointError(f"pin is {pin!r}, but must be a name such as 'best'")
        _open_roots.start_writing(self._open_root)
        pending = self._track(self._start(_native.RootStep(step, pin=pin)))
        self._saved = step
        self._due_at = time.monotonic() + self._seconds
        return pending

    def _start(self, to: _native.RootStep, lazy: bool = True) -> StartedSave:
        fence = self._fence if lazy else None
        return start_save(
            self._job,
            self._state,
            step_folder(self._root, to.step),
            writer=None,
            planner=None,
            export=None,
            allow_pickle=self._allow_pickle,
            lazy=fence is not None,
            fence=fence,
            in_root=to,
        )

    def _track(self, started: StartedSave) -> PendingSave:
        def when_done() -> SaveReport:
            if started.request.skipped():
                self._count_skipped()
            return started.when_durable()

        pending = PendingSave(started._replace(when_durable=when_done))
        self._pending = [*(save for save in self._pending if not save.done()), pending]
        return pending

    def _count_skipped(self) -> None:
        self.skipped += 1
        if self.skipped == 1 and self._job.rank == 0:
            warn(
                "a snapshot was skipped, since writes and replicas fill the daemons' --memory or a "
                "daemon was restarted; `skipped` and `dcpctl status` count them",
                stacklevel=2,
            )

    def close(self) -> None:
        """Waits for the saves in flight, and makes the newest snapshot durable. It does not take a
        new snapshot."""
        self._close(clean=True)

    def _close(self, clean: bool) -> None:
        """If the close is not `clean`, the snapshots stay in memory for the next attempt."""
        if self._closed:
            return
        self._closed = True
        # The signal handlers stay until the end, so that a repeated signal cannot end the process
        # before its last save is durable.
        try:
            self._finish(clean)
        finally:
            _signals.forget(self._on_signal)

    def _finish(self, clean: bool) -> None:
        _open_roots.release(self._open_root)
        self._at_exit.cancel()
        if self._fence:
            self._job.await_staging()
            self._fence.remove()
        # If the process group was destroyed, closing its connection has closed the root already.
        connected = self._job.client.is_open()
        if connected:
            self._job.client.end_steps()
        try:
            finish_saves(self._pending)
        except CheckpointError:
            if connected:
                with contextlib.suppress(CheckpointError):
                    self._job.client.close_root(clean=False)
            raise
        if connected:
            self._saved = max(self._saved, self._job.client.close_root(clean))
        if self._reached > self._saved and self._job.rank == 0:
            warn(
                f"steps {self._saved + 1} to {self._reached} were not saved to "
                f"{os.fsdecode(self._root)}; call save() before closing",
                stacklevel=4,
            )

    def _close_at_exit(self) -> None:
        """Closes the root before the process ends. If that ends a container, an embedded dcpd and
        its snapshots would be lost with it."""
        try:
            self._close(clean=not hasattr(sys, "last_value"))
        except CheckpointError as error:
            tell(str(error), logging.ERROR)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._close(clean=error is None)
        except CheckpointError as later:
            # A second CheckpointError may be a mere consequence of the first, which it must not
            # hide.
            if not isinstance(error, CheckpointError):
                raise
            tell(str(later), logging.ERROR)
