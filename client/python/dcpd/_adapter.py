"""Exporting the adapters of a PEFT model. The installed PEFT decides which tensors belong to an
adapter and what its files call them, since that differs by method and by release."""

import errno
import os
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from . import _native
from ._errors import CheckpointError
from ._job import Job
from ._load import load_with
from ._paths import listed
from ._torch_dcp import source_of


def placeholder_state(model: Any) -> dict[str, torch.Tensor]:
    """Returns the model's state with full shapes, but with the memory of one element for each
    tensor."""
    return {
        name: torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, torch.Tensor)
    }


def origins(
    made: Mapping[str, torch.Tensor], given: Mapping[str, torch.Tensor]
) -> dict[str, str | None]:
    """Maps the name of each tensor in `made`, which a library has derived from `given`, to its name
    in `given`. A tensor that the library has computed maps to None."""
    names = {id(tensor): name for name, tensor in given.items()}
    return {name: names.get(id(tensor)) for name, tensor in made.items()}


def adapter_files(model: Any) -> dict[str, dict[str, str | None]]:
    """Maps each adapter to the `origins` of the tensors in its file: their names in the model's
    state."""
    from peft import get_peft_model_state_dict

    given = placeholder_state(model)
    return {
        adapter: origins(get_peft_model_state_dict(model, dict(given), adapter), given)
        for adapter in model.peft_config
    }


def adapter_names(model: Any, files: Mapping[str, Mapping[str, str | None]]) -> set[str]:
    """Returns the names in the model's state of the tensors that the adapters' `files` are made
    from."""
    copied = {name for file in files.values() for name in file.values() if name}
    return copied | {name for name in model.state_dict() if files.keys() & name.split(".")}


def read_tensors(
    job: Job, folder: _native.Folder, key: str | None, like: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Reads whole tensors onto the CPU, with the names, shapes and dtypes of those in `like`."""
    tensors = {name: torch.empty(t.shape, dtype=t.dtype, device="cpu") for name, t in like.items()}
    state = {key: tensors} if key else tensors
    result = load_with(job, state, lambda: source_of(folder, None, None, False, True, None))
    if result.missing_keys:
        raise CheckpointError(
            f"{os.fsdecode(folder)} has no {listed(result.missing_keys)}; `dcpctl inspect` lists "
            "its keys",
            errno.ENOKEY,
        )
    return tensors


def sync(paths: Iterable[str]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some file systems cannot sync a folder.
            if error.errno != errno.EINVAL:
                raise
        finally:
            os.close(descriptor)


def export_adapter(
    job: Job,
    checkpoint_id: _native.Folder,
    out: str,
    key: str | None,
    dtype: torch.dtype | None,
    model: Any,
) -> None:
    from peft import PeftModel

    if not isinstance(model, PeftModel):
        raise CheckpointError(
            f"adapter is a {type(model).__name__}, but must be a PeftModel, without DDP or "
            "torch.compile around it"
        )
    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise CheckpointError(
            "PEFT makes the file of a learned prompt by running the model; load the checkpoint "
            "into it, and call save_pretrained()",
            errno.ENOTSUP,
        )
    if os.path.exists(os.path.join(out, "config.json")):
        raise CheckpointError(
            f"{out} holds a model, and transformers would open the adapter in its place; give "
            "another folder",
            errno.EEXIST,
        )
    state, names = placeholder_state(model), adapter_names(model, adapter_files(model))
    like = {name: tensor for name, tensor in state.items() if name in names}
    for name, tensor in read_tensors(job, checkpoint_id, key, like).items():
        state[name] = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    os.makedirs(out, exist_ok=True)
    # PEFT writes its files in place, so a crash would damage an adapter that is already in `out`.
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=out) as unfinished:
        model.save_pretrained(unfinished, state_dict=state)
        for folder, _, files in os.walk(unfinished):
            target = os.path.join(out, os.path.relpath(folder, unfinished))
            os.makedirs(target, exist_ok=True)
            sync(os.path.join(folder, file) for file in files)
            for file in files:
                # The model card may be the user's own work.
                if file != "README.md" or not os.path.exists(os.path.join(target, file)):
                    os.replace(os.path.join(folder, file), os.path.join(target, file))
            sync([target])
    sync([out])
