"""Asks the installed transformers how it would open a folder: which files it chooses, and how it
renames and converts tensors. This module is imported only once a state has a transformers model."""

import copy
import dataclasses
import json
import os
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from transformers import modeling_utils, utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


def choose_file(folder: str) -> str | None:
    """The file or index that from_pretrained would open."""
    try:
        with open(os.path.join(folder, utils.CONFIG_NAME), "rb") as file:
            named = json.load(file).get("transformers_weights")
        files, index = modeling_utils._get_resolved_checkpoint_files(
            folder,
            variant=None,
            gguf_file=None,
            use_safetensors=None,
            user_agent=None,
            is_remote_code=False,
            transformers_explicit_filename=named,
        )
    except (OSError, ValueError, KeyError, AttributeError):
        # from_pretrained would not open this folder. dcpd may still load it, and otherwise reports
        # what is wrong.
        return None
    if not files or not index:
        return files[0] if files else None
    has_safe = os.path.isfile(os.path.join(folder, utils.SAFE_WEIGHTS_INDEX_NAME))
    usual = utils.SAFE_WEIGHTS_INDEX_NAME if has_safe else utils.WEIGHTS_INDEX_NAME
    return os.path.join(folder, named or usual)


def _as_built(model: Any) -> Any:
    """Returns a new model of the same config, on the meta device. transformers finds a model's
    rules by the classes and names of its modules, which FSDP, PEFT and other wrappers change."""
    kind = next(k for k in type(model).__mro__ if not k.__module__.startswith("torch."))
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return kind(copy.deepcopy(model.config))
    except TypeError:
        # The model's class needs more arguments than a config.
        return model


@dataclasses.dataclass
class Conversion:
    """Stored tensors that become one or more of the model's."""

    converter: Any
    model: Any
    target: str
    """The model's name for the first result."""
    sources: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """The stored names, each with the converter's pattern that it matches."""

    def run(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources:
            converter.add_tensor(self.target, name, pattern, tensors[name])
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}


class Rules:
    """How stored names and tensors become those of a model, which has the given `names`."""

    def __init__(self, model: Any, names: Iterable[str], stored: Iterable[str]) -> None:
        self._model = _as_built(model)
        # A rank may hold only a stage of the model.
        known = dict.fromkeys((*self._model.state_dict(), *names), True)
        transforms = get_model_conversion_mapping(self._model)
        renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        prefix = self._model.base_model_prefix

        self.renamed: dict[str, str] = {}
        """Maps the model's names to the stored ones."""
        self.conversions: dict[str, Conversion] = {}
        self.unexpected: dict[str, str] = {}
        """Maps each stored name that the model has no tensor for to its name after renaming."""
        for name in sorted(stored, key=dot_natural_key):
            new, pattern = rename_source_key(name, renamings, converters, prefix, known)
            if new not in known and name in known:
                new, pattern = rename_source_key(name, [], [], prefix, known)
            if new not in known:
                self.unexpected[name] = new
            elif pattern is None:
                self.renamed.setdefault(new, name)
            else:
                first = Conversion(by_pattern[pattern], self._model, new)
                self.conversions.setdefault(new, first).sources.append((name, pattern))

    @property
    def ties(self) -> Mapping[str, str]:
        """Maps each name that the config ties to another name to that other name."""
        return getattr(self._model, "all_tied_weights_keys", None) or {}

    def ignored(self, missing: set[str]) -> tuple[set[str], set[str]]:
        """Returns the `missing` names, and the unexpected stored names, that from_pretrained
        ignores."""
        info = types.SimpleNamespace(
            missing_keys=set(missing), unexpected_keys=set(self.unexpected.values())
        )
        self._model._adjust_missing_and_unexpected_keys(info)
        stored = {name for name, new in self.unexpected.items() if new not in info.unexpected_keys}
        return missing - info.missing_keys, stored
