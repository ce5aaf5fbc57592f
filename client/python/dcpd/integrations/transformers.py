"""The Trainer of Transformers, with its checkpoints written in the background."""

import contextlib
import inspect
import os
import pathlib
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import TrainerCallback, TrainerState

from .._errors import CheckpointError
from .._generators import GlobalGenerators
from .._load import load
from .._messages import tell
from .._pending import PendingSave
from . import _bucket
from ._hugging_face import check_engine, gather, names_used_by, unsupported_release

try:
    from ._model_files import KEY
    from ._trainer_run import DamagedCheckpoint, ResumeEarlierStep, Run, find_state
except ImportError as _error:
    raise unsupported_release(transformers, f"an import fails ({_error})") from _error

__all__ = ["Trainer", "TrainerMixin"]

# For each private method that the mixin overrides or calls, this gives its leading parameters and
# the method that must call it.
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
# The mixin does not call super() in these methods, so a base class's additions would be lost.
_REPLACED = ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler")
# transformers.Trainer resumes with a new optimizer, in silence, from a folder that lacks the
# optimizer's files. So they are there, as a pickle that refers to a class which does not exist. The
# error quotes its name.
_UNLOADABLE_PICKLE = (
    b"\x80\x02cthis checkpoint's optimizer is in its subfolder dcpd; to resume, use dcpd"
    b"\nintegrations.transformers.Trainer\n."
)
# For the callbacks of Transformers, these functions say whether on_save() reads the checkpoint.
_READS_CHECKPOINT: dict[str, Callable[[Any], Any]] = {
    "WandbCallback": lambda it: getattr(it, "_log_model", "checkpoint") == "checkpoint",
    "MLflowCallback": lambda it: getattr(it, "_log_artifacts", True),
    "ClearMLCallback": lambda it: getattr(it, "_log_model", True),
    "TrackioCallback": lambda it: False,
}


def _write_placeholder(path: pathlib.Path) -> None:
    """Writes the least that torch.load() takes for a file of torch.save()."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", _UNLOADABLE_PICKLE)
        archive.writestr("archive/version", "3")


def _check_release() -> None:
    for name, (parameters, _) in _PRIVATE.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None:
            raise unsupported_release(transformers, f"the Trainer has no {name}()")
        if tuple(inspect.signature(method).parameters)[1 : len(parameters) + 1] != parameters:
            raise unsupported_release(transformers, f"Trainer.{name}() has other parameters")
    for name, (_, caller) in _PRIVATE.items():
        if name not in names_used_by(getattr(transformers.Trainer, caller, None)):
            raise unsupported_release(transformers, f"Trainer.{caller}() does not call {name}()")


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
    is_known = on_save.__module__.startswith("transformers.") and owner in _READS_CHECKPOINT
    return bool(_READS_CHECKPOINT[owner](callback)) if is_known else True


if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class TrainerMixin(_Base):
    """Gives a subclass of `transformers.Trainer` dcpd's checkpoints. It goes first among the bases:

        class Trainer(TrainerMixin, trl.SFTTrainer): ...

    Each `memory_every` steps, a snapshot stays in the daemons' memory, from which
    `resume_from_checkpoint=True` goes on. With `checkpoint_url`, checkpoints go to that s3:// URL
    and not to `output_dir`. `allow_pickle` is for an optimizer or a scheduler that keeps objects of
    its own classes.
    """

    _dcpd_run: Run | None = None
    _dcpd_wanted: Any = None
    _dcpd_folder: str | None = None
    """Takes the place of output_dir while the Trainer writes or deletes checkpoints."""

    def __init__(
        self,
        *args: Any,
        memory_every: int | None = None,
        checkpoint_url: str | None = None,
        allow_pickle: bool = False,
        **kwargs: Any,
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
        self.checkpoint_url = _bucket.as_url(checkpoint_url)
        if checkpoint_url is not None and not self.checkpoint_url:
            raise CheckpointError(
                f"checkpoint_url is {checkpoint_url!r}, but must start with s3://"
            )
        # The Trainer would silently make a local folder named "s3:".
        for given in (*args, *kwargs.values()):
            if isinstance(given, transformers.TrainingArguments) and _bucket.as_url(
                given.output_dir
            ):
                raise CheckpointError(
                    "the Trainer needs a local output_dir; to keep the checkpoints in the bucket, "
                    f"give it checkpoint_url={given.output_dir!r}"
                )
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
        """Trains as the Trainer does. `resume_from_checkpoint` may also be an s3:// URL. True also
        finds snapshots, and "auto" is like True but starts a new run if it finds nothing."""
        if self.memory_every and self.args.save_only_model:
            raise CheckpointError(
                "memory_every is for resuming, which save_only_model rules out; drop one of them"
            )
        # The folder to resume depends on the trial, which the Trainer sets up only later.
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
        damaged: set[int] = set()
        while True:
            try:
                with self._running(trial) as run, tempfile.TemporaryDirectory() as scratch:
                    if run.bucket:
                        run.bucket.damaged = damaged
                    if folder := run.find(wanted, earlier, scratch):
                        batch_size = self._begin_resume(run, folder, batch_size)
                    return super()._inner_training_loop(
                        batch_size, args, folder, trial, *more, **kwargs
                    )
            except ResumeEarlierStep as found:
                earlier = found
            except DamagedCheckpoint as found:
                damaged.add(found.args[0])

    def _begin_resume(self, run: Run, folder: str, batch_size: int | None) -> int | None:
        """Does what train() would have done with the folder, and returns the batch size."""
        saved = TrainerState.load_from_json(os.path.join(folder, TRAINER_STATE_NAME))
        run.last_trained_step = run.last_marked_step = saved.global_step
        if not self.is_fsdp_enabled:
            self._load_from_checkpoint(folder)
        if batch_size and saved.train_batch_size and self.args.auto_find_batch_size:
            return min(batch_size, saved.train_batch_size)
        return batch_size

    @contextlib.contextmanager
    def _running(self, trial: Any) -> Iterator[Run]:
        has_custom_save = any(_overriders(type(self), name) for name in ("save_model", "_save"))
        run = self._dcpd_run = Run(self, self._get_output_dir(trial), has_custom_save)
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
        """Completes the checkpoints first, since the Trainer is about to load the best one and may
        delete the others."""
        if run := self._dcpd_run:
            run.on_first_rank(run.output.wait)
            if run.bucket:
                run.on_first_rank(run.bucket.upload_added_files)
            run.close(clean=True)
            gather(None)
        bucket = run.bucket if run else None
        if bucket:
            # The Trainer would compare the folders in output_dir with the best checkpoint's URL.
            self._dcpd_folder = str(bucket.unfinished(self.state.global_step))
        try:
            result = super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self._dcpd_folder = None
        if run and bucket:
            gather(None)
            run.on_first_rank(lambda: bucket.finish(self.state.best_model_checkpoint))
        return result

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if not (run := self._dcpd_run):
            raise CheckpointError(
                f"{type(self).__name__} trains without dcpd's _inner_training_loop(); put "
                "TrainerMixin first among its bases"
            )
        run.output.raise_failure()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if run.bucket:
            run.bucket.upload_added_files()
        step, control = self.state.global_step, self.control
        is_new, run.last_trained_step = step > run.last_trained_step, step
        # At the end of an epoch, the Trainer calls this method a second time for the same step. A
        # snapshot in the first call would make a resume skip the epoch's evaluation and checkpoint.
        stops = control.should_epoch_stop or control.should_training_stop
        if step <= run.last_marked_step or (
            is_new and (stops or float(self.state.epoch or 0).is_integer())
        ):
            return
        run.last_marked_step = step

        def save() -> PendingSave:
            self._save_checkpoint(self.model_wrapped, self._trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            assert run.pending
            return run.pending

        run.root.save_on_request = save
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
        if self.state.best_global_step == step:
            self.state.best_model_checkpoint = output.checkpoint(step)
            if run.is_first:
                self.state.save_to_json(str(output.trainer_files(step) / TRAINER_STATE_NAME))
        run.capture()
        if run.is_first:
            output.sign(step, run.state["trainer"])
        waits = any(gather(self._needs_folder() or output.has_early_files(step)))

        run.pending = run.save(step)
        if run.is_first:
            output.publish_later(step, run.pending)
        if waits:
            run.on_first_rank(output.wait)
        if waits and (bucket := run.bucket):
            run.on_first_rank(lambda: bucket.download_for_callbacks(step))
        if self.args.push_to_hub:
            self._push_from_checkpoint(output.local_checkpoint(step))

    def _needs_folder(self) -> bool:
        """Whether other code may expect the checkpoint to be there when the save returns."""
        order = type(self).__mro__
        wrappers = _overriders(type(self), "_save_checkpoint")
        return (
            any(order.index(base) < order.index(TrainerMixin) for base in wrappers)
            or any(map(_reads_checkpoint, self.callback_handler.callbacks))
            or (self.args.push_to_hub and self.args.hub_strategy != "end")
        )

    def _get_output_dir(self, trial: Any) -> str:
        return self._dcpd_folder or super()._get_output_dir(trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """When the user calls this, the files are complete when it returns, as in the Trainer."""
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

    def _save_small_files(self, run: Run, folder: pathlib.Path) -> None:
        """Writes the configs, the tokenizer and the arguments. Making these files takes longer than
        copying an adapter, and PEFT asks the Hub each time, so they are reused while unchanged."""
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if run.small_files and run.small_files[0] == run.files.describe(self.args, tokenizer):
            for name, content in run.small_files[1].items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            return
        others = set(folder.rglob("*"))
        self._save(str(folder), state_dict=run.files.placeholders())
        # If Transformers has sharded the model, save_pretrained() is collective, so no rank may
        # skip it.
        if run.is_first and not getattr(self, "is_distributed_loading_by_transformers", False):
            made = (path for path in folder.rglob("*") if path.is_file() and path not in others)
            contents = {path.relative_to(folder): path.read_bytes() for path in made}
            run.small_files = run.files.describe(self.args, tokenizer), contents

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._dcpd_folder:
            super()._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            for name in (OPTIMIZER_NAME, SCHEDULER_NAME):
                _write_placeholder(pathlib.Path(output_dir, name))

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
        if self._dcpd_run and best and (folder := find_state(best)):
            load({KEY: self._dcpd_run.weights}, folder)
        elif url := _bucket.as_url(best):
            with tempfile.TemporaryDirectory() as local:
                _bucket.download(url, pathlib.Path(local))
                self.state.best_model_checkpoint = local
                try:
                    super()._load_best_model()
                finally:
                    self.state.best_model_checkpoint = best
        else:
            super()._load_best_model()


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with dcpd's checkpoints. `TrainerMixin` has its extra arguments."""
