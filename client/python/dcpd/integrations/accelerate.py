"""The Accelerator of Accelerate, with its checkpoints written in the background."""

import contextlib
import errno
import logging
import os
import pathlib
import re
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator
from typing import Any

import accelerate
from accelerate.utils import RNG_STATE_NAME, DistributedType

from .._errors import CheckpointError
from .._load import load
from .._messages import tell
from .._pending import PendingSave, finish_saves
from .._rank_local import RNG, RankLocal
from .._save import async_save
from . import _bucket
from ._hugging_face import (
    Weights,
    bare_model,
    bare_optimizer,
    check_engine,
    gather,
    names_used_by,
    unsupported_release,
)

__all__ = ["Accelerator"]

# A local folder is a Path, and an S3 URL is a str, since pathlib would merge its two slashes.
_Folder = pathlib.Path | str

# An Accelerator keeps the objects that it has prepared and registered in these attributes.
_SAVED = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
_HOOKS = {"save_state": "_save_model_state_pre_hook", "load_state": "_load_model_state_pre_hook"}


def _check_release() -> None:
    for method, hooks in _HOOKS.items():
        used = names_used_by(getattr(accelerate.Accelerator, method, None))
        for name in (*_SAVED, hooks):
            if name not in used:
                raise unsupported_release(accelerate, f"Accelerator.{method}() does not use {name}")


class _Unfinished(CheckpointError):
    """A folder whose save was never committed."""


def _key(kind: str, number: int) -> str:
    return f"{kind}_{number}" if number else kind


def _as_folder(path: str | os.PathLike[str]) -> _Folder:
    return _bucket.as_url(path) or pathlib.Path(path)


def _child(folder: _Folder, name: str) -> _Folder:
    return f"{folder}/{name}" if isinstance(folder, str) else folder / name


def _names_in(folder: _Folder) -> Collection[str]:
    if isinstance(folder, str):
        return _bucket.entries(folder)
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return ()


def _writer_of(folder: _Folder) -> str | None:
    """Returns "dcpd" or "accelerate" for a folder that holds a complete checkpoint."""
    names = _names_in(folder)
    if _bucket.MANIFEST in names:
        return "dcpd"
    return "accelerate" if f"{RNG_STATE_NAME}_0.pkl" in names else None


def _numbered(parent: _Folder) -> dict[int, _Folder]:
    """Returns the automatically named checkpoint folders by their numbers, in ascending order."""
    matches = filter(None, (re.fullmatch(r"checkpoint_(\d+)", name) for name in _names_in(parent)))
    return {int(m[1]): _child(parent, m[0]) for m in sorted(matches, key=lambda m: int(m[1]))}


def _delete(folder: _Folder) -> None:
    """Removes the manifest first, so that a partly deleted folder is not a checkpoint."""
    if isinstance(folder, str):
        _bucket.remove_folder(folder)
    else:
        (folder / _bucket.MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(folder)


@contextlib.contextmanager
def _local_folder_to_write(folder: _Folder) -> Iterator[str]:
    """Hooks write with open(), so for a URL they get a temporary folder, which is then uploaded."""
    if not isinstance(folder, str):
        yield str(folder)
        return
    with tempfile.TemporaryDirectory() as local:
        yield local
        _bucket.upload(pathlib.Path(local), folder)


@contextlib.contextmanager
def _local_folder_to_read(folder: _Folder) -> Iterator[str]:
    """For a URL, downloads the files that hooks or Accelerate itself have written."""
    if not isinstance(folder, str):
        yield str(folder)
        return
    with tempfile.TemporaryDirectory() as local:
        _bucket.download(folder, pathlib.Path(local), lambda n: not _bucket.is_checkpoint_file(n))
        yield local


class _Rotation:
    """Applies total_limit as saves end. They end in any order, each on its own thread."""

    def __init__(self) -> None:
        self.under_way: set[_Folder] = set()
        self._newest_durable: dict[_Folder, int] = {}  # by the folder that holds the checkpoints
        self._lock = threading.Lock()

    def after(self, parent: _Folder, number: int, limit: int) -> None:
        with self._lock:
            newest = self._newest_durable[parent] = max(number, self._newest_durable.get(parent, 0))
            found = _numbered(parent).items()
            ended = [path for n, path in found if n <= newest and path not in self.under_way]
            kept = [*filter(_writer_of, ended)][-max(limit, 1) :]
            for path in ended:
                if path not in kept:
                    _delete(path)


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
        """Returns the state to save or load, without the models."""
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
                # A save asks the wrapper, which knows which batches the loop has seen. A load goes
                # to the inner loader, since the wrapper would make the next iterator at once, and
                # so draw numbers from the restored generators.
                node = loader.base_dataloader if loading else loader
                state[_key("dataloader", number)] = RankLocal(node, own)
        if self.scaler is not None:
            state["scaler"] = self.scaler
        return state

    def _model_state(self, whole: list[Any]) -> dict[str, Any]:
        """Only the models in `whole` contribute their tensors. The others are included empty, so
        that their optimizers' states are still keyed by the names of the parameters."""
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
    ) -> pathlib.Path | str:
        """Saves what has been prepared and registered, and returns the folder or URL once the
        daemons hold it all. Every rank calls it. `total_limit` is applied once the save is durable.

        The other arguments are accepted for compatibility with Accelerate, and have no effect.
        """
        project = self.project_configuration
        number, automatic = project.iteration, project.automatic_checkpoint_naming
        if automatic:
            folder = _child(self._checkpoints_folder(), f"checkpoint_{number}")
            if _writer_of(folder):
                raise ValueError(
                    f"{folder} holds a checkpoint; set project_configuration.iteration to a "
                    "number that is free"
                )
        elif output_dir is None:
            raise ValueError("give save_state() a folder, or set automatic_checkpoint_naming")
        else:
            folder = _as_folder(output_dir)
        if isinstance(folder, pathlib.Path):
            folder.mkdir(parents=True, exist_ok=True)

        state, hooked = self._state(loading=False), None
        if hooks := self._save_model_state_pre_hook.values():
            # As in Accelerate, hooks may remove or change the weights of unsharded models. The
            # weights that remain on the main process are the ones that are saved.
            unsharded = self.distributed_type != DistributedType.FSDP
            weights = [bare_model(self, model).state_dict() for model in self._models if unsharded]
            with _local_folder_to_write(folder) as local:
                for hook in hooks:
                    hook(self._models, weights, local)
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
        absolute = folder if isinstance(folder, str) else folder.absolute()
        finished = threading.Event()
        self._rotation.under_way.add(absolute)

        def finish(_: object) -> None:
            self._rotation.under_way.discard(absolute)
            try:
                if pending.report and limit is not None:
                    self._rotation.after(_as_folder(os.path.dirname(absolute)), number, limit)
            except Exception as error:
                tell(f"an old checkpoint was not removed: {error}", logging.WARNING)
            finally:
                finished.set()

        self._unfinished = [save for save in self._unfinished if not save[1].is_set()]
        self._unfinished.append((pending, finished))
        pending.add_done_callback(finish)
        return folder

    def _needs_pickle(self) -> bool:
        """Registered objects may hold anything, since Accelerate itself pickles them."""
        return bool(self._custom_objects)

    def wait_for_saves(self) -> None:
        """Returns once all saves so far are durable, or raises their failure."""
        saves, self._unfinished = self._unfinished, []
        finish_saves([pending for pending, _ in saves])
        for _, finished in saves:
            finished.wait()

    def end_training(self) -> None:
        """Waits for the saves, and then ends training as Accelerate does."""
        try:
            self.wait_for_saves()
        finally:
            super().end_training()

    def _read_header(self, folder: _Folder) -> dict[str, Any] | None:
        """Returns None for a checkpoint that Accelerate itself has written. The load waits for the
        saves that the daemons are still making to the folder, even for trainers that have died."""
        state: dict[str, Any] = {"accelerator": {"step": 0, "custom": 0, "hooked": None}}
        if _writer_of(folder) == "accelerate":
            return None
        try:
            load(state, folder)
        except CheckpointError:
            if _writer_of(folder) == "dcpd":
                raise
            # The load's own error may be about files that a hook has written.
            raise _Unfinished(
                f"{folder} holds no checkpoint; its save did not finish", errno.ENOENT
            ) from None
        header: dict[str, Any] = state["accelerator"]
        return header

    def _checkpoints_folder(self) -> _Folder:
        return _child(_as_folder(self.project_dir), "checkpoints")

    def _find_newest(self) -> tuple[_Folder, dict[str, Any] | None]:
        parent = self._checkpoints_folder()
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
        """Loads a dcpd checkpoint, under any world size, or one that Accelerate has written.
        Without a folder or URL, it loads the newest complete one of the automatically named
        checkpoints. Every rank calls it."""
        self.wait_for_saves()
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            folder, header = self._find_newest()
        elif url := _bucket.as_url(input_dir):
            folder, header = url, self._read_header(url)
        elif input_dir is not None and os.path.isdir(os.path.expanduser(input_dir)):
            folder = pathlib.Path(input_dir).expanduser()
            header = self._read_header(folder)
        else:
            # Accelerate raises its usual error for a missing folder.
            super().load_state(input_dir, load_kwargs, **load_model_func_kwargs)
            return
        if header is None:
            with _local_folder_to_read(folder) as local:
                super().load_state(local, load_kwargs, **load_model_func_kwargs)
            return
        if header["custom"] != len(self._custom_objects):
            raise CheckpointError(
                f"{folder} has {header['custom']} registered objects, but this Accelerator has "
                f"{len(self._custom_objects)}; register the same ones, in the same order"
            )

        sharded = self.distributed_type == DistributedType.FSDP
        models = [] if sharded else list(self._models)
        if hooks := self._load_model_state_pre_hook.values():
            with _local_folder_to_read(folder) as local:
                for hook in hooks:
                    hook(models, local)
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
