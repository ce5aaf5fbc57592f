"""The Trainer of Transformers, with its checkpoints written in the background."""

import contextlib
import inspect
import json
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerState

from .._checkpointer import Checkpointer
from .._errors import CheckpointError
from .._generators import GlobalGenerators
from .._load import load
from .._messages import tell
from .._pending import PendingSave
from .._rank_local import RankLocal
from ._hugging_face import (
    Weights,
    bare_model,
    bare_optimizer,
    check_engine,
    gather,
    moved,
    names_used_by,
)

try:
    from ._model_files import KEY, ModelFiles
    from ._output_dir import STATE, OutputDir
except ImportError as _error:
    raise moved(transformers, f"an import fails ({_error})") from _error

__all__ = ["Trainer", "TrainerMixin"]

# The private methods that the mixin overrides or calls: the first of their parameters, and the
# method that must call them.
_PRIVATE = {
    "_inner_training_loop": (("batch_size", "args", "resume_from_checkpoint", "trial"), "train"),
    "_finalize_training": ((), "_inner_training_loop"),
    "_maybe_log_save_evaluate": ((), "_run_epoch"),
    "_save_checkpoint": (("model", "trial"), "_maybe_log_save_evaluate"),
    "_get_output_dir": (("trial",), "_save_checkpoint"),
    "save_model": (("output_dir", "_internal_call"), "_save_checkpoint"),
    "_save": (("output_dir", "state_dict"), "save_model"),
    "_save_optimizer_and_scheduler": (("output_dir",), "_save_checkpoint"),
    "_save_scaler": (("output_dir",), "_save_checkpoint"),
    "_save_rng_state": (("output_dir",), "_save_checkpoint"),
    "_push_from_checkpoint": (("checkpoint_folder",), "_save_checkpoint"),
    "_load_from_checkpoint": (("resume_from_checkpoint", "model"), "train"),
    "_load_optimizer_and_scheduler": (("checkpoint",), "_prepare_for_training"),
    "_load_rng_state": (("checkpoint",), "_run_epoch"),
    "_load_best_model": ((), "_finalize_training"),
}
# The mixin does not pass these on, so what a base class adds to them would be lost.
_REPLACED = ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler")
# Whether a callback of Transformers reads the checkpoint in its on_save().
_UPLOADS: dict[str, Callable[[Any], Any]] = {
    "WandbCallback": lambda it: getattr(it, "_log_model", "checkpoint") == "checkpoint",
    "MLflowCallback": lambda it: getattr(it, "_log_artifacts", True),
    "ClearMLCallback": lambda it: getattr(it, "_log_model", True),
    "TrackioCallback": lambda it: False,
}
_NEVER = 2**62


def _check_release() -> None:
    for name, (parameters, _) in _PRIVATE.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None:
            raise moved(transformers, f"the Trainer has no {name}()")
        if tuple(inspect.signature(method).parameters)[1 : len(parameters) + 1] != parameters:
            raise moved(transformers, f"Trainer.{name}() has other parameters")
    for name, (_, caller) in _PRIVATE.items():
        if name not in names_used_by(getattr(transformers.Trainer, caller, None)):
            raise moved(transformers, f"Trainer.{caller}() does not call {name}()")


def _overriders(kind: type, name: str) -> list[type]:
    own = (TrainerMixin, transformers.Trainer)
    return [base for base in kind.__mro__ if name in vars(base) and base not in own]


def _reads_checkpoint(callback: Any) -> bool:
    on_save = getattr(type(callback), "on_save", TrainerCallback.on_save)
    if on_save is TrainerCallback.on_save:
        return False
    if hasattr(callback, "reads_checkpoint"):
        return bool(callback.reads_checkpoint)
    owner = on_save.__qualname__.partition(".")[0]
    is_known = on_save.__module__.startswith("transformers.") and owner in _UPLOADS
    return bool(_UPLOADS[owner](callback)) if is_known else True


def _state_in(folder: str) -> str | None:
    """None for a checkpoint of the Trainer's own."""
    if os.path.isdir(inner := os.path.join(folder, STATE)):
        return inner
    return folder if os.path.exists(os.path.join(folder, "manifest.dcpd")) else None


class _HeldGenerators:
    """The Trainer sets the generators only after it has skipped the batches that it has seen."""

    def __init__(self) -> None:
        self.loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return GlobalGenerators().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state


class _Root(Checkpointer):
    """Leaves the saves that are asked for from outside to the Trainer, so that they too become a
    checkpoint-N."""

    when_asked: Callable[[], PendingSave]

    def save(self, step: int, *, pin: str | None = None) -> PendingSave:
        return self.when_asked()

    def save_for_trainer(self, step: int) -> PendingSave:
        # No snapshot is then due at the same step.
        self._reached = step
        return super().save(step)

    def needs_state(self) -> bool:
        """Whether step() may walk the state: for a snapshot, or to try it out at the start."""
        return self._memory_steps > 0 or self._dry_run_due

    def close_quietly(self, clean: bool) -> None:
        """The Trainer's settings decide whether the last steps are saved."""
        self._reached = 0
        self._close(clean)

    def _tell(self, message: str) -> None:
        """A resume is made in parts, and told once."""


class _EarlierStep(Exception):
    """The step whose progress the Trainer has taken has turned out to be damaged. The arguments
    are the step that does load, and its progress."""


class _Run:
    """One pass through the training loop."""

    def __init__(self, trainer: Any, output_dir: str) -> None:
        self._trainer, args = trainer, trainer.args
        model = bare_model(trainer.accelerator, trainer.model)
        custom = any(_overriders(type(trainer), name) for name in ("save_model", "_save"))
        self.files = ModelFiles(model, custom)
        self.weights = Weights(model, self.files.left_out.__contains__)
        self.output = OutputDir(output_dir, self.files, args.save_total_limit, args.save_only_model)
        self.is_first = args.process_index == 0
        self.generators = _HeldGenerators()
        self.state: dict[str, Any] = {}
        self.source: str | None = None
        """What is being resumed, if it is dcpd's: the root or a checkpoint."""
        self._start = 0
        self.seen = self.marked = 0
        """The last step that the Trainer has taken, and the last that the root was told of."""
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
        """Gives all ranks its result or its failure."""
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
        """Also takes the root's lease, and waits for what the last attempt has left to write."""
        self.state.clear()
        self.state["trainer"] = ""
        return self.root.resume()

    def find(self, wanted: Any, earlier: _EarlierStep | None, scratch: str) -> str | None:
        """Returns the folder from which the Trainer is to take its progress."""
        self._newest_step()
        if self._trainer.memory_every:
            self.on_first_rank(self.output.check_links)
        self.on_first_rank(self.output.publish_leftovers)
        step, folder = self._newest_step(), wanted
        if earlier:
            step, self.state["trainer"] = earlier.args
            folder = True
        elif wanted in (True, "auto"):
            folder = self.on_first_rank(lambda: self._choose(step))
            if not folder and wanted is True:
                raise ValueError(
                    f"{self.output.root.parent} has no checkpoint to resume from; "
                    'resume_from_checkpoint="auto" would start a new run'
                )

        if folder is True:
            self.source, self._start = str(self.output.root), step
            if self.on_first_rank(lambda: self.output.is_published(step)):
                return self.output.checkpoint(step)
        else:
            if self.root.resumed_from:
                self.root.close_quietly(clean=True)
                self.on_first_rank(self.output.empty_root)
                self.root = self._open_root()
                self._newest_step()
            if not folder:
                return None
            folder = os.fspath(folder)
            self.source = _state_in(folder)
            if self.source != folder:
                return str(folder)
            load(self.state, folder)
        with open(os.path.join(scratch, TRAINER_STATE_NAME), "w", encoding="utf-8") as file:
            file.write(self.state["trainer"])
        return scratch

    def _choose(self, step: int) -> str | bool:
        """True for the root's step, a folder, or False. The root knows of damage, but not of a
        checkpoint that the stock Trainer has written or that was copied here."""
        last = self.output.last_checkpoint()
        if self.root.resumed_from and (last <= step or self.output.is_published(last)):
            return True
        return last >= 0 and self.output.checkpoint(last)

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
        if self.source == str(self.output.root):
            self.state["trainer"] = ""
            if (step := self.root.resume()) != self._start:
                raise _EarlierStep(step, self.state["trainer"])
            self.on_first_rank(lambda: self.output.remove_steps_before(step))
            place = f"{self.output.root.parent} from {self.root.resumed_from}"
        else:
            load(self.state, self.source, allow_pickle=self._trainer.allow_pickle)
            place = self.source
        if self.is_first:
            tell(f"resumed step {self._trainer.state.global_step} of {place}")

    def capture(self) -> None:
        """Makes the state that of this step. The Trainer's progress is rank 0's, as in its file."""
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

    def close(self, clean: bool) -> None:
        try:
            self.output.close()
        finally:
            self.root.close_quietly(clean)


if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class TrainerMixin(_Base):
    """Gives a subclass of `transformers.Trainer` dcpd's checkpoints. It goes first among the bases:

        class Trainer(TrainerMixin, trl.SFTTrainer): ...

    Each `memory_every` steps, a snapshot stays in the daemons' memory, from which
    `resume_from_checkpoint=True` goes on. `allow_pickle` is for an optimizer or a scheduler that
    keeps objects of its own classes.
    """

    _dcpd_run: _Run | None = None
    _dcpd_wanted: Any = None
    _dcpd_folder: str | None = None
    """Takes the place of output_dir while the Trainer writes a checkpoint."""

    def __init__(
        self, *args: Any, memory_every: int | None = None, allow_pickle: bool = False, **kwargs: Any
    ) -> None:
        _check_release()
        order = type(self).__mro__
        for name in _REPLACED:
            for base in _overriders(type(self), name):
                if order.index(base) > order.index(TrainerMixin):
                    raise CheckpointError(
                        f"dcpd would skip {base.__name__}.{name}(); derive from {base.__name__} "
                        "and then dcpd's Trainer, in that order"
                    )
        self.memory_every, self.allow_pickle = memory_every, allow_pickle
        super().__init__(*args, **kwargs)
        check_engine(self.accelerator, self.args.save_on_each_node)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise CheckpointError(
                f"TrainerMixin has no effect after the Trainer; put it first among the bases of "
                f"{cls.__name__}"
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in the Trainer. With True, it also finds the snapshots. "auto" is the same, but starts
        a new run if there is nothing to resume."""
        if self.memory_every and self.args.save_only_model:
            raise CheckpointError(
                "memory_every is for resuming, which save_only_model rules out; drop one of them"
            )
        # Which folder it is depends on the root, and so on the trial, which is set up later.
        self._dcpd_wanted = resume_from_checkpoint
        return super().train(None, *args, **kwargs)

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        *more: Any,
        **kwargs: Any,
    ) -> Any:
        wanted = resume_from_checkpoint or self._dcpd_wanted
        earlier = None
        while True:
            try:
                with self._running(trial) as run, tempfile.TemporaryDirectory() as scratch:
                    if folder := run.find(wanted, earlier, scratch):
                        batch_size = self._begin_resume(run, folder, batch_size)
                    return super()._inner_training_loop(
                        batch_size, args, folder, trial, *more, **kwargs
                    )
            except _EarlierStep as found:
                earlier = found

    def _begin_resume(self, run: _Run, folder: str, batch_size: int | None) -> int | None:
        """Does what train() would have done with the folder, and returns the batch size."""
        saved = TrainerState.load_from_json(os.path.join(folder, TRAINER_STATE_NAME))
        run.seen = run.marked = saved.global_step
        if not self.is_fsdp_enabled:
            self._load_from_checkpoint(folder)
        if batch_size and saved.train_batch_size and self.args.auto_find_batch_size:
            return min(batch_size, saved.train_batch_size)
        return batch_size

    @contextlib.contextmanager
    def _running(self, trial: Any) -> Iterator[_Run]:
        run = self._dcpd_run = _Run(self, self._get_output_dir(trial))
        try:
            yield run
        except BaseException:
            try:
                run.close(clean=False)
            except Exception as later:
                tell(f"a checkpoint was not completed: {later}")
            raise
        else:
            run.close(clean=True)
        finally:
            self._dcpd_run = None

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """The best checkpoint is about to be loaded, and the others perhaps deleted."""
        if run := self._dcpd_run:
            run.on_first_rank(run.output.wait)
            run.close(clean=True)
            gather(None)
        return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if not (run := self._dcpd_run):
            raise CheckpointError(
                f"{type(self).__name__} trains without dcpd's _inner_training_loop(); put "
                "TrainerMixin first among its bases"
            )
        run.output.raise_failure()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        step, control = self.state.global_step, self.control
        is_new, run.seen = step > run.seen, step
        # The end of an epoch brings a second call. A snapshot before that would make a resume skip
        # the epoch's evaluation and checkpoint.
        stops = control.should_epoch_stop or control.should_training_stop
        if step <= run.marked or (is_new and (stops or float(self.state.epoch or 0).is_integer())):
            return
        run.marked = step

        def save() -> PendingSave:
            self._save_checkpoint(self.model_wrapped, self._trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            assert run.pending
            return run.pending

        run.root.when_asked = save
        if run.root.needs_state():
            run.capture()
        run.root.step(step)
        if run.root.should_stop:
            self.control.should_training_stop = True

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not (run := self._dcpd_run):
            return super()._save_checkpoint(model, trial)
        step, output = self.state.global_step, run.output
        run.on_first_rank(lambda: output.make_room(step))
        self._dcpd_folder = str(output.unfinished(step))
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self._dcpd_folder = None
        target = output.checkpoint(step)
        if self.state.best_global_step == step:
            self.state.best_model_checkpoint = target
            if run.is_first:
                file = output.unfinished(step) / os.path.basename(target) / TRAINER_STATE_NAME
                self.state.save_to_json(str(file))
        if run.is_first:
            output.sign(step)
        waits = any(gather(self._needs_folder(target)))

        run.capture()
        run.pending = run.root.save_for_trainer(step)
        if run.is_first:
            output.publish_later(step, run.pending)
        if waits:
            run.on_first_rank(output.wait)
        if self.args.push_to_hub:
            self._push_from_checkpoint(target)

    def _needs_folder(self, folder: str) -> bool:
        """Whether other code may expect the checkpoint to be there when the save returns."""
        order = type(self).__mro__
        wrappers = _overriders(type(self), "_save_checkpoint")
        return (
            any(order.index(base) < order.index(TrainerMixin) for base in wrappers)
            or any(map(_reads_checkpoint, self.callback_handler.callbacks))
            or (self.args.push_to_hub and self.args.hub_strategy != "end")
            or os.path.exists(folder)
        )

    def _get_output_dir(self, trial: Any) -> str:
        return self._dcpd_folder or super()._get_output_dir(trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As in the Trainer: the files are complete when it returns."""
        run = self._dcpd_run
        if not (run and self._dcpd_folder and _internal_call and output_dir):
            super().save_model(output_dir, _internal_call)
        elif run.files.in_background:
            self._save_small_files(run, pathlib.Path(output_dir))
        elif self.is_fsdp_enabled:
            # The Trainer would write nothing unless FSDP is set to gather.
            self._save(output_dir, state_dict=self.accelerator.get_state_dict(self.model))
        else:
            super().save_model(output_dir, _internal_call)

    def _save_small_files(self, run: _Run, folder: pathlib.Path) -> None:
        """The configs, the tokenizer and the arguments. Making them takes longer than copying an
        adapter, and PEFT asks the Hub each time, so they are reused while their sources stay."""
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if run.small_files and run.small_files[0] == run.files.describe(self.args, tokenizer):
            for name, content in run.small_files[1].items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            return
        others = set(folder.rglob("*"))
        self._save(str(folder), state_dict=run.files.placeholders())
        # Such a model's ranks meet in save_pretrained(), so none may skip it.
        if run.is_first and not getattr(self, "is_distributed_loading_by_transformers", False):
            made = (path for path in folder.rglob("*") if path.is_file() and path not in others)
            contents = {path.relative_to(folder): path.read_bytes() for path in made}
            run.small_files = run.files.describe(self.args, tokenizer), contents

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._dcpd_folder:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._dcpd_folder:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._dcpd_folder:
            super()._save_rng_state(output_dir)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._dcpd_folder:
            super()._push_from_checkpoint(checkpoint_folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """dcpd loads the model together with the optimizer, once both are sharded."""
        if not (self._dcpd_run and self._dcpd_run.source):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._dcpd_run and self._dcpd_run.source:
            self._dcpd_run.load()
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._dcpd_run and self._dcpd_run.source:
            GlobalGenerators().load_state_dict(self._dcpd_run.generators.loaded)
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if self._dcpd_run and best and (folder := _state_in(best)):
            load({KEY: self._dcpd_run.weights}, folder)
        else:
            super()._load_best_model()


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with dcpd's checkpoints. It also takes `memory_every`."""
