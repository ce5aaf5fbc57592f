"""Loads model files into a transformers model, with the renames and conversions that
from_pretrained would apply."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from . import _native
from ._errors import CheckpointError
from ._job import Job
from ._paths import Path, dotted, is_under, listed, unwrapped
from ._rename import Renames
from ._shards import ShardedLeaf, ShardFinder, loaded_class, narrow_to
from ._template import Template
from ._torch_dcp import Source, holds_checkpoint
from ._values import torch_dtype

if TYPE_CHECKING:
    from ._transformers import Conversion, Rules

# The levels that PEFT adds to the names of a layer that it adapts, and of its copy of a layer that
# it trains in full.
_PEFT_LEVELS = re.compile(r"(?<![^.])(base_layer|original_module)\.")
_PEFT_COPY = re.compile(r"(?<![^.])modules_to_save\.[^.]+\.")
_INDEPENDENT_INITIALIZATIONS = (True, False, "gaussian", "orthogonal", "eva")


def _outermost(module: torch.nn.Module, kind: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(module, kind):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost(child, kind, f"{prefix}{name}.")


def _derived_adapters(node: Any) -> list[str]:
    """Returns the PEFT adapters that were computed from the base weights, as DoRA's and PiSSA's
    are. Other base weights under such an adapter would give a wrong model."""
    return [
        name
        for name, config in getattr(node, "peft_config", {}).items()
        if getattr(config, "use_dora", False)
        or getattr(config, "init_lora_weights", True) not in _INDEPENDENT_INITIALIZATIONS
    ]


class _Model:
    """A module of the state that is, or wraps, exactly one transformers model."""

    def __init__(self, template: Template, path: Path, node: Any, prefix: str, model: Any) -> None:
        self.model = model
        self.above = unwrapped(f"{dotted(path)}.") if path else ""
        self.paths: dict[str, Path] = {}
        """The paths of the model's tensors, by the names that transformers has for them."""
        self.copies: dict[Path, str] = {}
        """The paths of PEFT's copies of tensors, each with the name of its original."""
        self.adapters: list[Path] = []
        self.derived_adapters = _derived_adapters(node)
        adapter_levels = {
            level
            for module in node.modules()
            for group in ("adapter_layer_names", "other_param_names")
            for level in getattr(type(module), group, ())
        } | ({"prompt_encoder"} if hasattr(node, "peft_config") else set())
        prefix = unwrapped(prefix)
        for own in (*dict(template.tensors), *template.slots):
            if len(own) != len(path) + 1 or not is_under(own, path):
                continue
            key = unwrapped(str(own[-1]))
            name = key.removeprefix(prefix)
            if adapter_levels:
                name = _PEFT_LEVELS.sub("", name)
            if _PEFT_COPY.search(name):
                self.copies[own] = _PEFT_COPY.sub("", name)
            elif not adapter_levels.isdisjoint(key.split(".")[:-1]):
                self.adapters.append(own)
            elif key.startswith(prefix):
                self.paths[name] = own


def _only_model(node: Any) -> tuple[str, Any] | None:
    """Returns the prefix of its names, and the one transformers model that a node is or wraps; or
    None."""
    kind = loaded_class("transformers.modeling_utils", "PreTrainedModel")
    # transformers exposes its conversion rules from version 5 on.
    if (
        kind
        and "transformers.core_model_loading" in sys.modules
        and isinstance(node, torch.nn.Module)
    ):
        found = list(_outermost(node, kind))
        return found[0] if len(found) == 1 else None
    return None


def _is_model_file(path: bytes) -> bool:
    """Whether a path has model files. It is false for checkpoints of dcpd and of torch DCP, which
    use the names of the program that saved them, and need no conversion."""
    if os.path.basename(path) in (b"manifest.dcpd", b".metadata"):
        return False
    is_folder = os.path.isdir(path) or _native.is_url(path)
    return os.path.isfile(path) or (is_folder and not holds_checkpoint(path))


def weights_for(nodes: Iterable[Any], path: bytes) -> bytes:
    """Returns the file that transformers would open in a folder, if one of the nodes is a
    transformers model. Otherwise it returns `path`."""
    if not (any(map(_only_model, nodes)) and os.path.isdir(path) and _is_model_file(path)):
        return path
    from ._transformers import choose_file

    return os.fsencode(choose_file(os.fsdecode(path)) or path)


def recognizes(node: Any, path: bytes, stored: Iterable[str]) -> bool:
    """Whether transformers would load any of a file's names into this node."""
    if not (found := _only_model(node)) or not _is_model_file(path):
        return False
    from ._transformers import Rules

    rules = Rules(found[1], (), stored)
    return bool(rules.renamed or rules.conversions)


class Pretrained:
    """Adapts a load's template, `source` and `renames` to the model files. It changes nothing for a
    state without a transformers model."""

    def __init__(self, job: Job, template: Template, source: Source, renames: Renames) -> None:
        self.source, self.renames = source, renames
        self.left: list[str] = []
        """The keys that are left unchanged because from_pretrained does not expect them in the
        files either, such as a PEFT adapter's."""
        self._template = template
        self._later: list[Callable[[], object]] = []
        if "transformers" not in sys.modules:
            return
        models = [
            _Model(template, path, asked.node, *found)
            for (path, _), asked in template.objects.items()
            if (found := _only_model(asked.node))
        ]
        if models and _is_model_file(source.folder):
            self.source = source._replace(folder=weights_for([models[0].model], source.folder))
            self._match(job, models)

    def finish(self) -> None:
        """Computes the tensors that could not be read directly into place. Call it after the
        load."""
        with torch.no_grad():
            for step in self._later:
                step()

    def _match(self, job: Job, models: list[_Model]) -> None:
        from . import _transformers

        path = os.path.abspath(self.source.folder)
        is_pretrained = path == weights_for([models[0].model], os.path.dirname(path))

        # MXFP4 tensors have other names and shapes once they are scaled.
        self._stored: dict[str, tuple[Path, _native.SavedTensor]] = {}
        for dtype in (0, _native.float_dtype(torch.float32))[: 1 + self.source.dequantize]:
            for stored, leaf in job.client.describe(self.source.folder, None, dtype).leaves():
                if not isinstance(leaf, bytes):
                    self._stored.setdefault(dotted(stored), (stored, leaf))
        self._tensors = dict(self._template.tensors)
        self._rules = dict(self.renames.rules)
        self._inputs: dict[str, ShardedLeaf] = {}
        self._taken: set[Path] = set()
        named = {self.renames.new_name(name): name for name in self._stored}
        for model in models:
            below = {
                name.removeprefix(model.above): stored
                for name, stored in named.items()
                if name.startswith(model.above)
            }
            own = (unwrapped(str(path[-1])) for path in model.paths.values())
            # A file of the program's own state_dict() needs no conversion.
            if below and (is_pretrained or not all(name in below for name in own)):
                self._match_model(
                    model, _transformers.Rules(model.model, model.paths, below), below
                )

        template = self._template
        template.tensors = [pair for pair in template.tensors if pair[0] not in self._taken]
        for number, (name, pieces) in enumerate(self._inputs.items()):
            # The input gets an alias, since another tensor may be renamed to its stored name.
            self._rules[name] = alias = f"converted {number}"
            template.tensors.append(((alias,), pieces))
        self.renames = Renames(self._rules)

    def _match_model(self, model: _Model, rules: "Rules", stored: dict[str, str]) -> None:
        """`stored` maps names relative to the model to the full names in the files."""
        filled = set()
        for conversion in rules.conversions.values():
            filled |= self._plan_conversion(model, conversion, stored)
        for name, old in rules.renamed.items():
            if name in model.paths and name not in filled:
                filled.add(name)
                if (new := unwrapped(dotted(model.paths[name]))) != self.renames.new_name(
                    stored[old]
                ):
                    self._rules[stored[old]] = new

        def is_saved(path: Path) -> bool:
            return unwrapped(str(path[-1])) in stored

        names = {path: name for name, path in model.paths.items()}
        for paths in self._template.ties:
            if found := [path for path in paths if names.get(path) in filled]:
                filled.update(names[path] for path in paths if path in names)
                self._taken.update(paths if self._taken.intersection(found) else ())
        pairs = [*rules.ties.items(), *((other, name) for name, other in rules.ties.items())]
        for name, other in pairs:
            if name in model.paths and name not in filled and other in filled:
                self._plan_copy(model.paths[name], model.paths[other])
                filled.add(name)
        for path, name in model.copies.items():
            if name in filled and not is_saved(path):
                self._plan_copy(path, model.paths[name])

        if self.source.strict and model.derived_adapters and not all(map(is_saved, model.adapters)):
            raise CheckpointError(
                f"{os.fsdecode(self.source.folder)} has base weights, but the adapter "
                f"{listed(model.derived_adapters)} was computed from the model's present ones; "
                "load the base model before get_peft_model(), or pass strict=False if you load "
                "the adapter next"
            )
        absent = {name for name, path in model.paths.items() if not is_saved(path)} - filled
        optional, unexpected = rules.ignored(absent)
        for path in (*(model.paths[name] for name in sorted(optional)), *model.adapters):
            if path in self._tensors and not is_saved(path):
                self._taken.add(path)
                self.left.append(dotted(path))
        own = {unwrapped(str(path[-1])) for path in self._tensors}
        for name in sorted(unexpected - own):
            self._input(stored[name], None)

    def _plan_copy(self, path: Path, original: Path) -> None:
        if path in self._tensors and original in self._tensors:
            self._taken.add(path)
            self._later.append(lambda: self._tensors[path].copy_(self._tensors[original]))

    def _input(self, name: str, dtype: torch.dtype | None) -> list[Any]:
        """Marks a stored tensor as used. Returns its list of shards, to which the caller adds those
        to load."""
        leaf = self._stored[name][1]
        shards: list[Any] = []
        self._inputs[name] = ShardedLeaf(dtype or torch_dtype(leaf.dtype), leaf.shape, shards)
        return shards

    def _plan_conversion(
        self, model: _Model, conversion: "Conversion", stored: dict[str, str]
    ) -> set[str]:
        """Plans one conversion, and returns the model's names that it fills."""
        from ._conversion_tracing import Tracer

        first = self._tensors.get(model.paths.get(conversion.target, ()))
        if first is None:
            return set()
        tracer, inputs = Tracer(), {}
        for name, _ in conversion.sources:
            leaf = self._stored[stored[name]][1]
            floats = first.is_floating_point() and torch_dtype(leaf.dtype).is_floating_point
            dtype = first.dtype if floats else torch_dtype(leaf.dtype)
            inputs[name] = tracer.new_input(name, tuple(leaf.shape), dtype)
        what = f"{os.fsdecode(self.source.folder)}: transformers makes"
        sources = listed([stored[name] for name in inputs])
        try:
            with tracer:
                made = conversion.run(inputs)
        except (RuntimeError, ValueError, LookupError, AttributeError) as error:
            raise CheckpointError(
                f"{what} '{conversion.target}' of {sources}, and that fails: {error}; check that "
                "the files are complete, and of this model"
            ) from error

        made = {n: t for n, t in made.items() if model.paths.get(n, ()) in self._tensors}
        shards, direct = {}, True
        for name, result in made.items():
            path = model.paths[name]
            shape, shards[name] = ShardFinder(True, None).find(path, self._tensors[path])
            if tuple(shape) != tuple(result.shape):
                raise CheckpointError(
                    f"{what} '{name}' of {sources} with the shape {list(result.shape)}, but the "
                    f"model has {list(shape)}; check that the files are complete, and of this model"
                )
            direct &= tracer.blocks_of(result) is not None
            direct &= self._tensors[path].dtype == result.dtype
            self._taken.add(path)

        wanted = {name: self._input(stored[name], meta.dtype) for name, meta in inputs.items()}
        if direct:
            for name, result in made.items():
                for block in tracer.blocks_of(result) or ():
                    wanted[block.source] += block.within(shards[name])
            return set(made)

        whole = {name: torch.empty_like(meta, device="cpu") for name, meta in inputs.items()}
        for name, tensor in whole.items():
            wanted[name].append((tensor, None))

        def convert() -> None:
            results = conversion.run(whole)
            for name, own in shards.items():
                for local, offset in own:
                    part = narrow_to(results[name], offset or [0] * local.dim(), local.shape)
                    local.detach().copy_(part)

        self._later.append(convert)
        return set(made)
