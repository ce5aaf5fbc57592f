"""Loading what libdcp offers for a resume, or else the weights that a run starts from."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _native
from ._errors import CheckpointError
from ._job import Job
from ._messages import warn
from ._paths import dotted, unwrapped

Load = Callable[[Any, _native.Folder], object]


def restore(job: Job, state: Any, step: int | None, load: Load) -> _native.Offer | None:
    with job.calling():
        with job.preparing():
            pass
        job.client.begin_resume(step)
        offer = job.client.next_offer()
        while offer:
            try:
                load(state, offer.folder)
                break
            except CheckpointError as error:
                failed, damaged = offer, job.client.count_damaged()
                offer = job.client.next_offer()
                if not offer:
                    raise
                if job.client.count_damaged() > damaged:
                    warn(
                        f"DAMAGED CHECKPOINT: {failed.describe()} does not load, so the run goes "
                        f"back to {offer.describe()}. The cause: {error}",
                        RuntimeWarning,
                        stacklevel=3,
                    )
        job.client.end_resume()
    return offer


def _models_in(state: Any) -> dict[Any, Any]:
    if isinstance(state, Mapping):
        modules = {key: item for key, item in state.items() if isinstance(item, torch.nn.Module)}
        if models := modules or {key: state[key] for key in ("model",) if key in state}:
            return models
    raise CheckpointError(
        "`initial` is loaded into the state's modules, or else its key 'model', and it has neither"
    )


def load_initial(job: Job, state: Any, path: _native.Folder, load: Load) -> None:
    """The weights are under the state's keys in a checkpoint, and bare in a model's own folder."""
    if isinstance(state, torch.nn.Module):
        load(state, path)
        return
    with job.calling(), job.preparing():
        models = _models_in(state)
        described = job.client.describe(_native.encode_folder(path), None)
        saved = {unwrapped(dotted(key)) for key, _ in described.leaves()}
    (key, model), *others = models.items()
    names = [unwrapped(str(name)) for name in _names_of(model)]
    bare = sum(name in saved for name in names) > sum(f"{key}.{name}" in saved for name in names)
    load(model if bare and not others else models, path)


def _names_of(model: Any) -> list[Any]:
    if isinstance(model, torch.nn.Module):
        return [name for name, _ in model.named_parameters()]
    return list(model) if isinstance(model, Mapping) else []
