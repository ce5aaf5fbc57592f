"""The Accelerator of Accelerate, with its checkpoints written in the background."""

import contextlib
import errno
import logging
import os
import pathlib
import re
import shutil
import threading
from typing import Any

import accelerate
from accelerate.utils import RNG_STATE_NAME, DistributedType

from .._errors import CheckpointError
from .._load import load
from .._messages import tell
from .._pending import PendingSave, finish_saves
from .._rank_local import RNG, RankLocal
from .._save import async_save
from ._hugging_face import (
    Weights,
    bare_model,
    bare_optimizer,
    check_engine,
    gather,
    moved,
    names_used_by,
)

__all__ = ["Accelerator"]

# Where an Accelerator keeps what it has prepared and registered.
_SAVED = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
_HOOKS = {"save_state": "_save_model_state_pre_hook", "load_state": "_load_model_state_pre_hook"}


def _check_release() -> None:
    for method, hooks in _HOOKS.items():
        used = names_used_by(getattr(accelerate.Accelerator, method, None))
        for name in (*_SAVED, hooks):
            if name not in used:
                raise moved(accelerate, f"Accelerator.{method}() does not use {name}")


class _Unfinished(CheckpointError):
    """A folder whose save was never committed."""


def _key(kind: str, number: int) -> str:
    return f"{kind}_{number}" if number else kind


def _is_dcpds(folder: pathlib.Path) -> bool:
    return (folder / "manifest.dcpd").exists()


def _is_accelerates(folder: pathlib.Path) -> bool:
    return (folder / f"{RNG_STATE_NAME}_0.pkl").exists()


def _numbered(parent: pathlib.Path) -> dict[int, pathlib.Path]:
    """The folders of automatic naming, in order."""
    paths = parent.glob("checkpoint_*")
    found = ((re.fullmatch(r"checkpoint_(\d+)", path.name), path) for path in paths)
    return dict(sorted((int(match[1]), path) for match, path in found if match))


class _Rotation:
    """Applies total_limit as saves end, which they do in any order and on threads of their own."""

    def __init__(self) -> None:
        self.under_way: set[pathlib.Path] = set()
        self._newest: dict[pathlib.Path, int] = {}  # the durable save, by the folder that it is in
        self._lock = threading.Lock()

    def after(self, folder: pathlib.Path, number: int, limit: int) -> None:
        with self._lock:
            newest = self._newest[folder.parent] = max(number, self._newest.get(folder.parent, 0))
            found = _numbered(folder.parent).items()
            ended = [path for n, path in found if n <= newest and path not in self.under_way]
            whole = [path for path in ended if _is_dcpds(path) or _is_accelerates(path)]
            for path in ended:
                if path not in whole[-max(limit, 1) :]:
                    # What a crash leaves of it is then no checkpoint.
                    (path / "manifest.dcpd").unlink(missing_ok=True)
                    shutil.rmtree(path)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, whose `save_state()` returns once the state has been copied."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _check_release()
        super().__init__(*args, **kwargs)
        check_engine(self, self.project_configuration.save_on_each_node)
        self._unfinished: list[tuple[PendingSave, threading.Event]] = []
        self._rotation = _Rotation()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unfinished": [], "_rotation": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _rotation=_Rotation())

    def _state(self, loading: bool) -> dict[str, Any]:
        """All but the models."""
        rank = self.process_index

        def own(saved: list[Any]) -> Any:
            return saved[rank % len(saved)]

        state: dict[str, Any] = {"rng": RNG(own)}
        kinds = {
            "optimizer": [bare_optimizer(optimizer) for optimizer in self._optimizers],
            "scheduler": [scheduler.scheduler for scheduler in self._schedulers],
            "custom": self._custom_objects,
        }
        for kind, objects in kinds.items():
            state |= {_key(kind, number): item for number, item in enumerate(objects)}
        for number, loader in enumerate(self._dataloaders):
            if getattr(loader, "use_stateful_dataloader", False):
                # The wrapper knows which batches the loop has seen. The loader inside makes the
                # next iterator, which must not draw on the restored generators.
                node = loader.base_dataloader if loading else loader
                state[_key("dataloader", number)] = RankLocal(node, own)
        if self.scaler is not None:
            state["scaler"] = self.scaler
        return state

    def _model_state(self, whole: list[Any]) -> dict[str, Any]:
        """The other models only give names to their optimizers' states."""
        state = {}
        for number, model in enumerate(self._models):
            bare = bare_model(self, model)
            is_whole = any(model is other for other in whole)
            state[_key("model", number)] = bare if is_whole else Weights(bare, lambda name: True)
        return state

    def save_state(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        safe_serialization: bool = True,
        **save_model_func_kwargs: Any,
    ) -> pathlib.Path:
        """Saves what has been prepared and registered, and returns the folder once the daemons
        hold it all. Every rank calls it. `total_limit` is applied once the save is durable.

        The other arguments are Accelerate's, and change nothing.
        """
        project = self.project_configuration
        number, automatic = project.iteration, project.automatic_checkpoint_naming
        if automatic:
            folder = pathlib.Path(self.project_dir, "checkpoints", f"checkpoint_{number}")
            if _is_dcpds(folder) or _is_accelerates(folder):
                raise ValueError(
                    f"{folder} holds a checkpoint; set project_configuration.iteration to a "
                    "number that is free"
                )
        elif output_dir is None:
            raise ValueError("give save_state() a folder, or set automatic_checkpoint_naming")
        else:
            folder = pathlib.Path(output_dir)
        folder.mkdir(parents=True, exist_ok=True)

        state, hooked = self._state(loading=False), None
        if hooks := self._save_model_state_pre_hook.values():
            # As in Accelerate, hooks may take out or change the weights of unsharded models, and
            # what they leave on the main process counts.
            unsharded = self.distributed_type != DistributedType.FSDP
            weights = [bare_model(self, model).state_dict() for model in self._models if unsharded]
            for hook in hooks:
                hook(self._models, weights, str(folder))
            if unsharded:
                hooked = gather(len(weights))[0]
            if unsharded and self.is_main_process:
                state |= {_key("weights", place): one for place, one in enumerate(weights)}
        state |= self._model_state(self._models if hooked is None else [])
        state["accelerator"] = {
            "step": self.step,
            "custom": len(self._custom_objects),
            "hooked": hooked,
        }
        pending = async_save(state, folder, allow_pickle=self._needs_pickle())
        project.iteration += 1

        limit = project.total_limit if automatic and self.is_main_process else None
        absolute, finished = folder.absolute(), threading.Event()
        self._rotation.under_way.add(absolute)

        def finish(_: object) -> None:
            self._rotation.under_way.discard(absolute)
            try:
                if pending.report and limit is not None:
                    self._rotation.after(absolute, number, limit)
            except OSError as error:
                tell(f"an old checkpoint was not removed: {error}", logging.WARNING)
            finally:
                finished.set()

        self._unfinished = [save for save in self._unfinished if not save[1].is_set()]
        self._unfinished.append((pending, finished))
        pending.add_done_callback(finish)
        return folder

    def _needs_pickle(self) -> bool:
        """Accelerate pickles registered objects too."""
        return bool(self._custom_objects)

    def wait_for_saves(self) -> None:
        """Returns once all saves so far are durable, or raises their failure."""
        saves, self._unfinished = self._unfinished, []
        finish_saves([pending for pending, _ in saves])
        for _, finished in saves:
            finished.wait()

    def end_training(self) -> None:
        """As in Accelerate, after waiting for the saves."""
        try:
            self.wait_for_saves()
        finally:
            super().end_training()

    def _read_header(self, folder: pathlib.Path) -> dict[str, Any] | None:
        """None for a checkpoint of Accelerate's own. A load waits for the saves that the daemons
        are still making to its folder, even those of trainers that have died."""
        state: dict[str, Any] = {"accelerator": {"step": 0, "custom": 0, "hooked": None}}
        if _is_accelerates(folder) and not _is_dcpds(folder):
            return None
        try:
            load(state, folder)
        except CheckpointError:
            if _is_dcpds(folder):
                raise
            # The error may be about files that a hook has written.
            raise _Unfinished(
                f"{folder} holds no checkpoint; its save did not finish", errno.ENOENT
            ) from None
        header: dict[str, Any] = state["accelerator"]
        return header

    def _find_newest(self) -> tuple[pathlib.Path, dict[str, Any] | None]:
        parent = pathlib.Path(self.project_dir, "checkpoints")
        for number, folder in reversed(gather(_numbered(parent))[0].items()):
            with contextlib.suppress(_Unfinished):
                header = self._read_header(folder)
                # Accelerate would count from 0 again, and then rotate the new checkpoints away.
                project = self.project_configuration
                project.iteration = max(project.iteration, number + 1)
                return folder, header
        raise FileNotFoundError(errno.ENOENT, "there is no checkpoint to load", str(parent))

    def load_state(
        self,
        input_dir: str | os.PathLike[str] | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **load_model_func_kwargs: Any,
    ) -> None:
        """Loads a checkpoint of dcpd's, under any world size, or one of Accelerate's own. Without a
        folder, it takes the newest complete one of automatic naming. Every rank calls it."""
        self.wait_for_saves()
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            folder, header = self._find_newest()
        elif input_dir is not None and os.path.isdir(os.path.expanduser(input_dir)):
            folder = pathlib.Path(input_dir).expanduser()
            header = self._read_header(folder)
        else:
            # Accelerate says what is wrong.
            super().load_state(input_dir, load_kwargs, **load_model_func_kwargs)
            return
        if header is None:
            super().load_state(str(folder), load_kwargs, **load_model_func_kwargs)
            return
        if header["custom"] != len(self._custom_objects):
            raise CheckpointError(
                f"{folder} has {header['custom']} registered objects, but this Accelerator has "
                f"{len(self._custom_objects)}; register the same ones, in the same order"
            )

        sharded = self.distributed_type == DistributedType.FSDP
        models = [] if sharded else list(self._models)
        for hook in self._load_model_state_pre_hook.values():
            hook(models, str(folder))
        models = self._models if sharded else models
        state = self._state(loading=True)
        if header["hooked"] is None:
            state |= self._model_state(models)
        else:
            state |= self._model_state([])
            for place, model in enumerate(models):
                state[_key("weights", place)] = Weights(bare_model(self, model), lambda name: False)
        strict = load_model_func_kwargs.get("strict", True)
        load(state, folder, strict=strict, allow_pickle=self._needs_pickle())
        self.step = header["step"]
