"""Turns a checkpoint into the weight files that save_pretrained() would have written."""

import contextlib
import json
import os
import pathlib
from collections.abc import Iterator, Sized
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .. import _native
from .._adapter import adapter_files, adapter_names, origins, placeholder_state, read_tensors
from .._export import Export
from .._job import Job
from .._paths import unwrapped
from .._rendezvous import job_name
from . import _bucket

KEY = "model"
# This is the default of save_pretrained().
_FILE_SIZE = "50GB"
_ADAPTER_FILE = "adapter_model.safetensors"
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@contextlib.contextmanager
def _own_job() -> Iterator[Job]:
    """Opens a separate connection to the daemon. In a single process, the default connection is
    the training thread's too, and an export would block it."""
    job = Job(_native.Client(f"{job_name()}-export", None, 0, 1), 0, 1)
    try:
        yield job
    finally:
        job.client.close()


def _tied_copies(model: Any) -> set[str]:
    state = model.state_dict(keep_vars=True)
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    return {
        copy
        for copy, original in ties.items()
        if copy in state and original not in ties and state[copy] is state.get(original)
    }


class ModelFiles:
    """The weight files of one model. `custom` says that a subclass of the Trainer writes them with
    its own code."""

    def __init__(self, model: Any, custom: bool) -> None:
        self._model = model
        self._adapters: dict[str, dict[str, str | None]] = {}
        self._renames: dict[str, str] | None = {}
        """Maps the model's names to those in the files. None if the files also split, join or
        transpose tensors."""
        own_save = getattr(type(model), "save_pretrained", None)
        is_from_transformers = getattr(own_save, "__module__", "transformers.").startswith(
            "transformers."
        )
        self.has_adapters = bool(getattr(model, "peft_config", None))
        if self.has_adapters:
            self.left_out = self._frozen()
            self.in_background = not custom and self._is_plain_lora()
        else:
            self.left_out = _tied_copies(model)
            self.in_background = is_from_transformers and not (
                custom or getattr(model, "hf_quantizer", None)
            )
        self._plan()
        self.signature = json.dumps([self.in_background, sorted(map(unwrapped, self._like))])
        """Tells whether a checkpoint that an earlier run has left is of this model."""
        self._is_wrapped = False

    def _plan(self) -> None:
        self._like = {
            n: t for n, t in placeholder_state(self._model).items() if n not in self.left_out
        }
        if self.in_background and isinstance(self._model, transformers.PreTrainedModel):
            self._find_renames()

    def note_wrapped(self) -> None:
        """Sharding may have undone a tie, and then both tensors are trained."""
        if not (self._is_wrapped or self.has_adapters) and (
            untied := self.left_out - _tied_copies(self._model)
        ):
            self.left_out -= untied
            self._plan()
        self._is_wrapped = True

    def _frozen(self) -> set[str]:
        """Returns the names of the base model's tensors. As with the Trainer's own checkpoints, the
        script loads those itself."""
        self._adapters = adapter_files(self._model)
        kept = adapter_names(self._model, self._adapters)
        return {
            name
            for name, tensor in self._model.state_dict(keep_vars=True).items()
            if name not in kept
            and not name.endswith(_STATISTICS)
            and not getattr(tensor, "requires_grad", False)
        }

    def _is_plain_lora(self) -> bool:
        """Other PEFT methods compute their files from the live model, which rules out writing them
        in the background."""
        from peft import PeftModel

        return (
            isinstance(self._model, PeftModel)
            and all(config.peft_type == "LORA" for config in self._model.peft_config.values())
            and all(all(file.values()) for file in self._adapters.values())
        )

    def _find_renames(self) -> None:
        given = {name: tensor.to("meta") for name, tensor in self._like.items()}
        found = origins(revert_weight_conversion(self._model, dict(given)), given)
        self._renames = {unwrapped(old): new for new, old in found.items() if old and old != new}
        if set(found.values()) != set(given):
            self._renames = None

    def placeholders(self) -> dict[str, torch.Tensor]:
        """Returns a state dict with which save_pretrained() writes all files, but no weights."""
        names = self._model.state_dict() if self.has_adapters else ()
        return {name: torch.empty(0, device="cpu") for name in names}

    def describe(self, args: Any, tokenizer: Any) -> str:
        """Returns a text that changes whenever the configs, arguments or tokenizer files would."""
        configs = (getattr(self._model, name, None) for name in ("config", "generation_config"))
        settings = (*configs, *getattr(self._model, "peft_config", {}).values(), args)
        size = len(tokenizer) if isinstance(tokenizer, Sized) else 0
        template = getattr(tokenizer, "chat_template", None)
        return repr(
            [[getattr(one, "__dict__", one) for one in settings], tokenizer, size, template]
        )

    def write(self, checkpoint: str, out: str, url: str | None = None) -> None:
        """Writes the files to the folder `out`, except that those which the daemon exports go
        straight to `url` if that is given. Uses none of the model's tensors, so training may
        continue meanwhile."""
        if not self.in_background:
            return
        with _own_job() as job:
            if self.has_adapters:
                self._write_adapters(read_tensors(job, checkpoint, KEY, self._like), out)
            elif self._renames is None:
                tensors = read_tensors(job, checkpoint, KEY, self._like)
                tensors = revert_weight_conversion(self._model, tensors)
                _save(tensors, os.path.join(out, SAFE_WEIGHTS_NAME))
            else:
                self._export(job, checkpoint, url or out)

    def _write_adapters(self, tensors: dict[str, torch.Tensor], out: str) -> None:
        for adapter, file in self._adapters.items():
            folder = out if adapter == "default" else os.path.join(out, adapter)
            content = {name: tensors[origin] for name, origin in file.items() if origin}
            _save(content, os.path.join(folder, _ADAPTER_FILE))

    def _export(self, job: Job, checkpoint: str, out: str) -> None:
        options = Export(out, key=KEY, rename=self._renames, max_file_size=_FILE_SIZE)
        # The wrappers have been removed already, and a submodule named "module" must keep its name.
        flags = 0 if any(unwrapped(n) != n for n in self._like) else _native.KEEP_WRAPPERS
        request = job.client.export(_native.encode_folder(checkpoint), options.native(flags))
        try:
            request.wait(_native.DONE)
        finally:
            request.close()
        _name_single_file(out)


def _name_single_file(out: str) -> None:
    """Scripts expect a model that fits in one file to be in model.safetensors, without an index."""
    is_url = _bucket.as_url(out)
    index = os.path.join(out, SAFE_WEIGHTS_INDEX_NAME)
    content = _bucket.read(index) if is_url else pathlib.Path(index).read_bytes()
    files = set(json.loads(content)["weight_map"].values())
    if len(files) != 1:
        return
    source, target = os.path.join(out, files.pop()), os.path.join(out, SAFE_WEIGHTS_NAME)
    if is_url:
        _bucket.rename_file(source, target)
        _bucket.remove_file(index)
    else:
        os.replace(source, target)
        os.remove(index)


def _save(tensors: dict[str, torch.Tensor], path: str) -> None:
    save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})
