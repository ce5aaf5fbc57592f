"""torchtitan's checkpoints through dcpd. In a recipe:

config.checkpointer = CheckpointManager.Config(interval=500, memory_every=1)
"""

import concurrent.futures
import contextlib
import dataclasses
import logging
import os
import shutil
import sys
from typing import Any, Literal

import torch
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
from torchtitan.components import checkpointer as titan

from .. import _native
from .._checkpointer import Checkpointer
from .._load import LoadResult, load
from .._messages import tell
from .._pending import PendingSave
from .._save import save
from .._steps import steps
from . import _bucket, _release

__all__ = ["CheckpointManager"]

# A run that was asked to stop exits with this status, so that no launcher thinks it has finished.
_STOPPED = os.EX_TEMPFAIL
_HOOKS = (
    *("load", "close", "_save", "_should_save", "_save_last_step", "dcp_save", "_close"),
    *("_load_checkpoint", "_states_to_load", "_flattened_model_states_sd", "_is_purge_exempt"),
    *("_maybe_wait_for_staging", "_wait_for_saving", "_create_checkpoint_id", "_parse_step"),
)


class _Root(Checkpointer):
    """Saves and loads the manager's states with the model's keys at the top, as torchtitan does."""

    def __init__(self, manager: "CheckpointManager", **options: Any) -> None:
        self._manager = manager
        self._replacement_state: dict[str, Any] | None = None
        super().__init__(manager.folder, self, **options)

    def state_dict(self) -> dict[str, Any]:
        if self._replacement_state is not None:
            return self._replacement_state
        state: dict[str, Any] = self._manager._flattened_model_states_sd()
        return state

    def save_other_state(self, step: int, state: dict[str, Any]) -> None:
        self._replacement_state = state
        try:
            self.save(step).result()
        finally:
            self._replacement_state = None

    def _load(self, state: Any, folder: _native.Folder, strict: bool) -> LoadResult:
        # A seed checkpoint has only the model.
        is_seed = os.path.basename(os.fsdecode(folder)) == "step-0"
        states = self._manager._states_to_load(is_seed)
        result = self.load_states(states, folder)
        if titan.EMA in self._manager.states and titan.EMA not in states:
            self._manager.states[titan.EMA].load_state_dict({})
        return result

    def load_states(self, states: dict[str, Any], folder: _native.Folder) -> LoadResult:
        flat = self._manager._flattened_model_states_sd(states)
        result = super()._load(flat, folder, True)
        states[titan.MODEL].load_state_dict(flat)
        return result

    def _dry_run(self, *arguments: Any) -> None:
        # Before the first step, asking the optimizers for their state would make them step.
        if self._reached:
            super()._dry_run(*arguments)


class CheckpointManager(titan.CheckpointManager):  # type: ignore[misc]
    """torchtitan's manager with all of its settings, and dcpd's snapshots and preemption."""

    save_future: PendingSave | None

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(titan.CheckpointManager.Config):  # type: ignore[misc]
        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async_with_pinned_mem"
        """A save returns once it is durable ("disabled"), once it is staged ("async"), or before
        the copy ("async_with_pinned_mem")."""

        memory_every: int | None = None
        """The steps between snapshots, which stay in the daemons' memory."""

        replicas: int | None = None
        """How many other nodes get a copy of a snapshot; by default one, if memory allows."""

        stop_on: list[int] = dataclasses.field(default_factory=list)
        """Signals that make all ranks save a step, and then exit with status 75."""

        allow_pickle: bool = False
        """Whether states may hold other objects than tensors and plain values."""

    def __init__(self, config: Config, **components: Any) -> None:
        _release.require("torchtitan", "0.4.0", titan.CheckpointManager, *_HOOKS)
        # These settings keep torchtitan from making a process group and a deletion thread, which
        # this manager would not use.
        idle: dict[str, Any] = {"async_mode": "disabled", "keep_latest_k": 0}
        super().__init__(dataclasses.replace(config, **idle), **components)
        _release.require("torchtitan", "0.4.0", self, "states", "folder", "sd_adapter")
        self._config, self._last_step = config, 0
        self._deleter = concurrent.futures.ThreadPoolExecutor(1, "dcpd-torchtitan")
        writing = {
            "every": config.interval,
            "memory_every": config.memory_every,
            "replicas": config.replicas,
            "stop_on": config.stop_on,
        }
        self._root = _Root(
            self,
            lazy=config.async_mode == "async_with_pinned_mem",
            allow_pickle=config.allow_pickle,
            **({} if config.load_only else writing),
        )

    def __del__(self) -> None:
        """Does not close the manager as torchtitan's does: closing is collective, and the ranks do
        not collect garbage at the same time."""

    def request_save(self, stop: bool = False) -> None:
        """Makes all ranks save one of their next steps. With `stop`, they then exit."""
        self._root.request_save(stop)

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        self._root.resume(None if step == -1 else step)
        self._last_step = 0
        # With no step in the folder, torchtitan chooses among its initial weights.
        return self._root.resumed_from is not None or bool(super().load(step))

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        if not from_hf:
            self._root.load_states(states, checkpoint_id)
            return
        adapter = self.sd_adapter
        if adapter is None:
            raise ValueError("initial_load_in_hf needs a model that has a state dict adapter")
        flat = self._flattened_model_states_sd(states)
        weights = adapter.to_hf(flat, to_quantized_layout=from_quantized)
        load(weights, storage_reader=adapter.get_hf_storage_reader(checkpoint_id, from_quantized))
        states[titan.MODEL].load_state_dict(
            adapter.from_hf(weights, is_quantized_layout=from_quantized)
        )

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if self._config.load_only:
            return False
        if last_step:
            self._maybe_wait_for_staging()
            self._save_last_step(curr_step)
            self._deleter.submit(self._purge, curr_step)
            return True
        due = self._should_save(curr_step)
        if curr_step > self._last_step:
            self._last_step = curr_step
            pending = self._root._step(curr_step, due)
        else:
            pending = self._root.save(curr_step) if due else None
        if pending:
            self.save_future = pending
            self._deleter.submit(self._purge, curr_step, pending)
            if self._config.async_mode == "disabled":
                self.maybe_wait_for_saving()
        if self._root.should_stop:
            self.close()
            self._root._tell(f"saved step {curr_step}, and stopping as was requested")
            raise SystemExit(_STOPPED)
        return pending is not None

    def dcp_save(
        self, state_dict: dict[str, Any], checkpoint_id: str, *, to_hf: bool = False, **_: Any
    ) -> None:
        """torchtitan calls this with the part of the state that it keeps of the last step."""
        step = self._parse_step(os.path.basename(checkpoint_id))
        if not to_hf:
            self._root.save_other_state(step, state_dict)
            return
        self.maybe_wait_for_saving()
        mapping = self.sd_adapter.fqn_to_index_mapping
        writer = HuggingFaceStorageWriter(checkpoint_id, fqn_to_index_mapping=mapping)
        save(self.sd_adapter.to_hf(state_dict), storage_writer=writer)
        self._root._saved = step

    def _purge(self, step: int, pending: PendingSave | None = None) -> None:
        """Applies keep_latest_k once `step` is durable. dcpd's own retention is not used, since it
        knows neither `purge_exempt` nor the checkpoints that torchtitan has written."""
        keep = self._config.keep_latest_k
        # PendingSave.exception() would mark a failure as reported, and the user would never see it.
        failed = pending and concurrent.futures.Future.exception(pending)
        if failed or not keep or self._root._job.rank != 0:
            return
        try:
            older = [saved for saved in steps(self.folder) if saved < step]
            for old in older[: max(len(older) - keep + 1, 0)]:
                if not self._is_purge_exempt(old):
                    _delete(self._create_checkpoint_id(old))
        except Exception as error:
            tell(f"old checkpoints stay in {self.folder}: {error}", logging.WARNING)

    def _maybe_wait_for_staging(self) -> None:
        self._root._job.await_copy()

    def _wait_for_saving(self) -> None:
        pending, self.save_future = self.save_future, None
        if pending:
            pending.result()

    def _close(self) -> None:
        try:
            self._root._close(clean=sys.exc_info()[1] is None)
        finally:
            self._deleter.shutdown()


def _delete(folder: str) -> None:
    """Removes the manifest first, so that a partly deleted folder is not a checkpoint."""
    if url := _bucket.as_url(folder):
        _bucket.remove_folder(url)
        return
    if os.path.islink(folder):
        os.unlink(folder)
        return
    for name in (".metadata", "manifest.dcpd"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
    shutil.rmtree(folder)
