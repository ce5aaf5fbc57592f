"""Loads the initial weights of a run whose root has no step yet."""

import errno
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _native
from ._errors import CheckpointError
from ._job import Job
from ._object_order import sort_key
from ._paths import dotted, listed, unwrapped
from ._pretrained import recognizes, weights_for

Load = Callable[[Any, _native.Folder], object]
Initial = _native.Folder | Mapping[Any, _native.Folder]


def _models_in(state: Any) -> dict[Any, Any]:
    if isinstance(state, Mapping):
        modules = {key: item for key, item in state.items() if isinstance(item, torch.nn.Module)}
        if models := modules or {key: state[key] for key in ("model",) if key in state}:
            return dict(sorted(models.items(), key=lambda pair: sort_key(pair[:1])))
    raise CheckpointError(
        "`initial` is loaded into the state's modules, or else its key 'model', and it has neither"
    )


def _names_of(model: Any) -> list[str]:
    if isinstance(model, torch.nn.Module):
        names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    else:
        names = list(model) if isinstance(model, Mapping) else []
    return [unwrapped(str(name)) for name in names]


def _load_models(job: Job, models: dict[Any, Any], folder: _native.Folder, load: Load) -> list[Any]:
    """Loads modules from one folder, and returns the keys of those that it has no weights for. In a
    checkpoint the names of weights start with the module's key; in a model's own folder they are
    bare."""
    with job.calling(), job.preparing():
        path = weights_for(models.values(), _native.encode_folder(folder))
        described = job.client.describe(path, None)
        saved = {unwrapped(dotted(key)) for key, _ in described.leaves()}
    bare, absent = [], []
    for key, model in models.items():
        names = _names_of(model)
        keyed = sum(f"{key}.{name}" in saved for name in names)
        plain = sum(name in saved for name in names)
        if plain > keyed or (not keyed and recognizes(model, path, saved)):
            bare.append(key)
        elif not keyed and not any(name.startswith(f"{key}.") for name in saved):
            absent.append(key)
    # If the folder has none of the models, the load is made anyway, so that its error lists the
    # missing keys.
    if len(absent) == len(models):
        absent = []
    if not bare:
        load({key: model for key, model in models.items() if key not in absent}, folder)
        return absent
    # All ranks must make the same number of loads, even if their pipeline stage has no part of a
    # model.
    for key, model in models.items():
        try:
            load(model if key in bare else {} if key in absent else {key: model}, folder)
        except CheckpointError as error:
            if len(models) == 1 or error.errno not in (errno.ENOKEY, errno.EINVAL):
                raise
            raise CheckpointError(
                f"loading '{key}': {error}. To choose the modules, give `initial` a dict from "
                "their keys to folders",
                error.errno,
            ) from None
    return absent


def load_initial(job: Job, state: Any, initial: Initial, load: Load) -> str:
    """Returns a phrase that says what was loaded, for a message."""
    if not isinstance(initial, Mapping) and isinstance(state, torch.nn.Module):
        load(state, initial)
        return f"loaded the model from {os.fsdecode(initial)}"
    with job.calling(), job.preparing():
        if not isinstance(initial, Mapping):
            models = _models_in(state)
        elif unknown := [
            key for key in initial if not isinstance(state, Mapping) or key not in state
        ]:
            raise CheckpointError(
                f"`initial` has {listed([*map(str, unknown)])}, which the state lacks; give it "
                "keys of the state"
            )
    if isinstance(initial, Mapping):
        keys = sorted(initial, key=lambda key: sort_key((key,)))
        for key in keys:
            _load_models(job, {key: state[key]}, initial[key], load)
        return "loaded " + ", ".join(f"'{key}' from {os.fsdecode(initial[key])}" for key in keys)
    absent = _load_models(job, models, initial, load)
    loaded = [str(key) for key in models if key not in absent]
    done = (
        f"loaded {'the model' if len(models) == 1 else listed(loaded)} from {os.fsdecode(initial)}"
    )
    return done + (f", which has nothing of {listed([*map(str, absent)])}" if absent else "")
