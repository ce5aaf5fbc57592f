"""The state, the root and the resume of one pass through the Trainer's training loop."""

import contextlib
import errno
import json
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerState

from .._checkpointer import Checkpointer
from .._errors import CheckpointError
from .._generators import GlobalGenerators
from .._load import load
from .._messages import tell, warn
from .._pending import PendingSave
from .._rank_local import RankLocal
from .._save import async_save
from . import _bucket
from ._bucket_dir import BucketDir, is_outside_state
from ._checkpoint_dir import STATE, CheckpointDir
from ._hugging_face import Weights, bare_model, bare_optimizer, gather
from ._model_files import KEY, ModelFiles
from ._output_dir import OutputDir

_NEVER = 2**62


def find_state(folder: str) -> str | None:
    """Returns the folder that holds dcpd's checkpoint: `folder` itself, or its subfolder. Returns
    None for a checkpoint that the Trainer of Transformers has written."""
    inner = os.path.join(folder, STATE)
    if _bucket.as_url(folder):
        names = _bucket.entries(folder)
        return inner if STATE in names else folder if _bucket.MANIFEST in names else None
    if os.path.isdir(inner):
        return inner
    return folder if os.path.exists(os.path.join(folder, _bucket.MANIFEST)) else None


class _DeferredGenerators:
    """Keeps the loaded state of the random generators, which the Trainer restores only after it
    has skipped the batches that it has already seen."""

    def __init__(self) -> None:
        self.loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return GlobalGenerators().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state


class _Root(Checkpointer):
    """Hands a save that dcpctl requests to the Trainer, so that it too becomes a checkpoint-N."""

    save_on_request: Callable[[], PendingSave]

    def save(self, step: int, *, pin: str | None = None) -> PendingSave:
        return self.save_on_request()

    def save_for_trainer(self, step: int) -> PendingSave:
        self.skip_snapshot(step)
        return super().save(step)

    def skip_snapshot(self, step: int) -> None:
        """Keeps step() from taking a snapshot of a step that is being saved as a checkpoint."""
        self._reached = step

    def needs_state(self) -> bool:
        """Whether step() may read the state, for a snapshot or for the dry run at the start."""
        return self._memory_steps > 0 or self._dry_run_due

    def close_quietly(self, clean: bool) -> None:
        """Closes without warning of unsaved steps, since the Trainer's settings decide that."""
        self._reached = 0
        self._close(clean)

    def _tell(self, message: str) -> None:
        """Logs nothing. A run calls resume() several times, and logs the outcome itself."""


class ResumeEarlierStep(Exception):
    """The root's step is damaged, but the Trainer has already taken its trainer state. The
    arguments are the earlier step that does load, and the trainer state of that step."""


class DamagedCheckpoint(Exception):
    """The newest checkpoint-N in the bucket is damaged. The argument is its step."""


class Run:
    """One pass through the training loop. `has_custom_save` says that a subclass of the Trainer
    writes the model itself."""

    def __init__(self, trainer: Any, output_dir: str, has_custom_save: bool) -> None:
        self._trainer, args = trainer, trainer.args
        model = bare_model(trainer.accelerator, trainer.model)
        self.files = ModelFiles(model, has_custom_save)
        self.weights = Weights(model, self.files.left_out.__contains__)
        settings = (output_dir, self.files, args.save_total_limit, args.save_only_model)
        self.bucket: BucketDir | None = None
        if url := trainer.checkpoint_url:
            # Each trial of a hyperparameter search has its own subfolder.
            subfolder = os.path.relpath(output_dir, args.output_dir)
            self.bucket = BucketDir(url if subfolder == "." else f"{url}/{subfolder}", *settings)
        self.output: CheckpointDir = self.bucket or OutputDir(output_dir, *settings)
        self._chosen_in_bucket: int | None = None
        self.is_first = args.process_index == 0
        self.generators = _DeferredGenerators()
        self.state: dict[str, Any] = {}
        self.source: str | None = None
        """The root or the dcpd checkpoint that is being resumed, if any."""
        self._start = 0
        self.last_trained_step = self.last_marked_step = 0
        """The last step that the Trainer has taken, and the last passed to root.step()."""
        self.pending: PendingSave | None = None
        self.small_files: tuple[str, dict[pathlib.Path, bytes]] | None = None
        self.root = self._open_root()

    def _open_root(self) -> _Root:
        trainer = self._trainer
        return _Root(
            self.output.root,
            self.state,
            every=_NEVER,
            memory_every=trainer.memory_every,
            allow_pickle=trainer.allow_pickle,
        )

    def on_first_rank(self, work: Callable[[], Any]) -> Any:
        """Calls `work` on rank 0, and returns its result or raises its failure on all ranks."""
        result, failure = None, None
        if self.is_first:
            try:
                result = work()
            except Exception as error:
                failure = error
        result, message = gather((result, failure and str(failure)))[0]
        if failure or message is not None:
            raise failure or CheckpointError(f"on rank 0: {message}")
        return result

    def _newest_step(self) -> int:
        """Returns the root's newest step, and loads only its trainer state. This also takes the
        root's lease, and waits for the saves that the previous attempt has left under way."""
        self.state.clear()
        self.state["trainer"] = ""
        return self.root.resume()

    def find(self, wanted: Any, earlier: ResumeEarlierStep | None, scratch: str) -> str | None:
        """Decides what to resume, and returns the local folder from which the Trainer is to read
        trainer_state.json, or None for a new run. `scratch` is an empty folder for that purpose."""
        self._newest_step()
        if self._trainer.memory_every and isinstance(self.output, OutputDir):
            self.on_first_rank(self.output.check_links)
        self.on_first_rank(self.output.publish_leftovers)
        step, folder = self._newest_step(), wanted
        if earlier:
            step, self.state["trainer"] = earlier.args
            folder = True
        elif wanted in (True, "auto"):
            folder = self._choose(step, required=wanted is True)

        if folder is True:
            self.source, self._start = self.output.root, step
            if self.on_first_rank(lambda: self.output.is_linked_from_root(step)):
                return self.output.checkpoint(step)
        else:
            if self.root.resumed_from:
                self.root.close_quietly(clean=True)
                self.on_first_rank(self.output.empty_root)
                self.root = self._open_root()
                self._newest_step()
            if not folder:
                return None
            url = _bucket.as_url(folder)
            folder = url or os.fspath(folder)
            self.source = find_state(folder)
            if url and self.source != url:
                self._download_trainer_files(url, scratch)
            elif self.source != folder:
                return str(folder)
            if not self.source:
                return scratch
            with self._skipping_damage():
                load(self.state, self.source)
        with open(os.path.join(scratch, TRAINER_STATE_NAME), "w", encoding="utf-8") as file:
            file.write(self.state["trainer"])
        return scratch

    def _download_trainer_files(self, url: str, scratch: str) -> None:
        """The Trainer and its subclasses read their files of a checkpoint from a local folder. The
        weights are not needed there if dcpd loads them."""

        def is_needed(name: str) -> bool:
            has_weights = self.source and self.files.in_background
            return is_outside_state(name) and not (has_weights and name.endswith(".safetensors"))

        names = _bucket.download(url, pathlib.Path(scratch), is_needed)
        if not self.source and TRAINER_STATE_NAME not in names:
            raise ValueError(f"{url} holds no checkpoint to resume from")

    def _choose(self, step: int, required: bool) -> str | bool:
        """Returns True for the root's step, the path of a checkpoint-N, or False if there is
        neither. The root knows which of its steps are damaged, but it does not know a checkpoint
        that is in a bucket, that was copied here, or that was written without dcpd."""
        last = self.on_first_rank(self.output.last_checkpoint)
        if self.root.resumed_from and (
            last <= step or self.on_first_rank(lambda: self.output.is_linked_from_root(last))
        ):
            return True
        if last >= 0:
            self._chosen_in_bucket = last if self.bucket else None
            return self.output.checkpoint(last)
        if self.bucket and self.bucket.damaged:
            raise CheckpointError(
                f"every checkpoint in {self.output.path} is damaged; delete them to start anew",
                errno.EBADMSG,
            )
        if required:
            raise ValueError(
                f"{self.output.path} has no checkpoint to resume from; "
                'resume_from_checkpoint="auto" would start a new run'
            )
        return False

    @contextlib.contextmanager
    def _skipping_damage(self) -> Iterator[None]:
        """A checkpoint in a bucket is outside the root, so the root's resume cannot skip it."""
        try:
            yield
        except CheckpointError as error:
            if self._chosen_in_bucket is None or error.errno != errno.EBADMSG:
                raise
            if self.is_first:
                warn(f"skipping {self.source}: {error}", RuntimeWarning, stacklevel=2)
            raise DamagedCheckpoint(self._chosen_in_bucket) from error

    def _fill_state(self, only_model: bool) -> None:
        trainer = self._trainer
        self.files.note_wrapped()
        self.state.clear()
        self.state[KEY] = self.weights
        if only_model:
            return
        rank = trainer.args.process_index
        self.state["optimizer"] = bare_optimizer(trainer.optimizer)
        self.state["scheduler"] = trainer.lr_scheduler
        self.state["rng"] = RankLocal(self.generators, lambda saved: saved[rank % len(saved)])
        if (scaler := getattr(trainer.accelerator, "scaler", None)) is not None:
            self.state["scaler"] = scaler

    def load(self) -> None:
        assert self.source
        self._fill_state(only_model=False)
        if self.source == self.output.root:
            self.state["trainer"] = ""
            if (step := self.root.resume()) != self._start:
                raise ResumeEarlierStep(step, self.state["trainer"])
            self.on_first_rank(lambda: self.output.remove_steps_before(step))
            place = f"{self.output.path} from {self.root.resumed_from}"
        else:
            with self._skipping_damage():
                load(self.state, self.source, allow_pickle=self._trainer.allow_pickle)
            place = self.source
        if self.is_first:
            tell(f"resumed step {self._trainer.state.global_step} of {place}")

    def capture(self) -> None:
        """Updates `state` for the current step. The trainer state is taken from rank 0, as it is
        for trainer_state.json."""
        self._fill_state(self._trainer.args.save_only_model)
        if not self.is_first:
            return
        trainer = self._trainer
        callbacks = (*trainer.callback_handler.callbacks, trainer.control)
        stateful: Any = [one for one in callbacks if isinstance(one, ExportableState)]
        progress = {
            name: getattr(trainer.state, name) for name in TrainerState.__dataclass_fields__
        }
        progress["stateful_callbacks"] = TrainerState(
            stateful_callbacks=stateful
        ).stateful_callbacks
        progress["total_flos"] += trainer.current_flos * trainer.args.world_size
        self.state["trainer"] = json.dumps(progress)

    def save(self, step: int) -> PendingSave:
        """Starts saving the captured state as the checkpoint of `step`."""
        if not self.bucket:
            return self.root.save_for_trainer(step)
        self.root.skip_snapshot(step)
        folder = self.bucket.state_folder(step)
        return async_save(self.state, folder, allow_pickle=self._trainer.allow_pickle)

    def close(self, clean: bool) -> None:
        try:
            self.output.close()
        finally:
            self.root.close_quietly(clean)
