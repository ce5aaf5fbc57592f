"""An optimizer's state, keyed by parameter name so that it means the same in every process."""

import contextlib
import errno
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ._checkpoint_index import ABSENT
from ._classes import SCALARS, fields_of
from ._errors import CheckpointError
from ._module_state import named_parameters
from ._param_groups import MEMBERS, Group, Regrouping, find_origins, regrouping_of
from ._paths import Key, Path, dotted, unwrapped
from ._rank_local import RankLocal
from ._rename import Renames
from ._restore import EXACT, Apply, RestoreMode, RestorePlanner, content_of
from ._shards import loaded_class
from ._tree import as_key, check_depth, is_container

Scopes = tuple[tuple[Path, Any], ...]
"""The states that enclose a node, outermost first, each with its path: the whole state, then the
state_dict() of each object that the node is inside of."""


def _modules(node: Any, path: Path) -> Iterator[tuple[Path, torch.nn.Module]]:
    if isinstance(node, torch.nn.Module):
        yield path, node
    elif isinstance(node, RankLocal):
        check_depth(path)
        yield from _modules(node.value, path)
    elif is_container(node):
        check_depth(path)
        if isinstance(node, Sequence):
            node = dict(enumerate(node))
        for key, item in (node if isinstance(node, Mapping) else fields_of(node)).items():
            if type(item) not in SCALARS and not isinstance(item, torch.Tensor):
                yield from _modules(item, (*path, as_key(key) or str(key)))


class _Location(NamedTuple):
    """Where a parameter is: the path of the scope, the module's path within the scope, and the name
    within the module."""

    scope: Path
    module: Path
    name: str


def _locate_parameters(parameters: Sequence[torch.Tensor], scopes: Scopes) -> dict[int, _Location]:
    """Locates parameters in the modules of the states that enclose the optimizer, nearest first.
    The result's keys are the parameters' ids."""
    wanted = set(map(id, parameters))
    found: dict[int, _Location] = {}
    for above, scope in reversed(scopes):
        for path, module in _modules(scope, ()):
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                module = module.module
            for name, parameter in named_parameters(module):
                if id(parameter) in wanted and id(parameter) not in found:
                    found[id(parameter)] = _Location(above, path, unwrapped(name))
    return found


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_standard(state: Any, optimizer: torch.optim.Optimizer) -> bool:
    """Whether an optimizer's state_dict() has PyTorch's usual form, with parameters numbered in
    order."""
    if not isinstance(state, dict) or not {"state", "param_groups"} <= state.keys():
        return False
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    others = state["state"].keys() - set(numbers)
    count = len(_parameters_of(optimizer))
    return numbers == list(range(count)) and all(isinstance(key, str) for key in others)


class SavedOptimizer(NamedTuple):
    tree: Any
    groups: list[Group]
    """The parameter groups of all ranks."""
    dtypes: Any
    """The dtypes of the parameters; None if the checkpoint does not record them."""
    renames: Renames


def _sections(saved: SavedOptimizer, path: Path) -> tuple[dict[Any, Any], list[Group], Any]:
    """Splits a saved optimizer into the states of its parameters, its groups, and its other
    keys."""
    tree = content_of(saved.tree)
    if not isinstance(tree, dict) or "param_groups" not in tree:
        raise CheckpointError(f"'{dotted(path)}' was not saved as an optimizer", errno.ENOKEY)
    rest = {key: item for key, item in tree.items() if key not in ("state", "param_groups")}
    groups = [content_of(group) for group in tree["param_groups"]]
    return content_of(tree.get("state", {})), groups, rest


class OptimizerState:
    """The target of a load of an optimizer's state. Each parameter's state is sharded like its
    tensor in `parameters`."""

    regrouping: Regrouping | None = None

    def __init__(self, parameters: Mapping[Any, torch.Tensor]) -> None:
        self.parameters = parameters

    def plan(self, saved: SavedOptimizer, restorer: RestorePlanner, path: Path) -> Apply:
        """Plans to build the saved state, without the parameters that only other ranks have."""
        entries, groups, rest = _sections(saved, path)
        state = {
            key: restorer.plan(
                None,
                entry,
                (*path, "state", key),
                EXACT._replace(parameter=self.parameters.get(key)),
            )
            for key, entry in entries.items()
            if key in self.parameters or str(key).isdigit()
        }
        others = restorer.plan(None, {"param_groups": groups} | rest, path, EXACT)
        return lambda: {"state": {key: entry() for key, entry in state.items()}} | others()


class NamedOptimizer(OptimizerState):
    """An optimizer whose state is saved and loaded under the names of its parameters, instead of
    their numbers."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, numbered: dict[str, Any], scopes: Scopes
    ) -> None:
        self.optimizer, self._numbered = optimizer, numbered
        self._keeps_dtypes = False
        parameters = _parameters_of(optimizer)
        locations = _locate_parameters(parameters, scopes)
        self._locations = [locations.get(id(parameter)) for parameter in parameters]
        # If two modules have parameters of the same name, all names get their module's key as a
        # prefix.
        clash = len({location.name for location in locations.values()}) < len(locations)
        own = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
        # A parameter that has no name anywhere keeps PyTorch's number.
        self._names: list[str | int] = [
            (dotted((*location.module, location.name)) if clash else location.name)
            if location
            else (own[number] if own else number)
            for number, location in enumerate(self._locations)
        ]
        if len(set(self._names)) < len(self._names):
            self._names = list(range(len(parameters)))
        super().__init__(dict(zip(self._names, parameters, strict=True)))

    def _numbers(self) -> Sequence[int]:
        """Returns the numbers of the parameters whose state this rank keeps."""
        return range(len(self._names))

    def dtypes(self) -> list[str]:
        return sorted(map(str, {parameter.dtype for parameter in self.parameters.values()}))

    def named(self) -> dict[str, Any]:
        """Returns the state_dict() with names for numbers. A parameter without state gets an empty
        entry, so that a load can tell it from a parameter that was not saved."""
        state = self._numbered["state"]
        named = {self._names[number]: state.get(number, {}) for number in self._numbers()}
        return self._numbered | {
            "state": named | {key: item for key, item in state.items() if isinstance(key, str)},
            "param_groups": [
                group | {"params": [self._names[number] for number in group["params"]]}
                for group in self._numbered["param_groups"]
            ],
        }

    def _key_for(self, saved: Key) -> Key | None:
        """Returns the current name for a parameter's saved key, or None if the parameter is another
        rank's."""
        if saved in self.parameters:
            return saved
        # A number means that the program saved the result of the optimizer's own state_dict().
        if str(saved).isdecimal() and int(str(saved)) < len(self._names):
            return self._names[int(str(saved))]
        return None

    def parameter_for(self, saved: Key) -> torch.Tensor | None:
        return self.parameters.get(self._key_for(saved))

    def _former_names(self, renames: Renames, path: Path) -> tuple[dict[Key, Key], dict[Key, Key]]:
        """Returns two maps from saved names to current ones. The first has the renames that apply
        to the optimizer's own keys, and the second those that apply to the parameters in their
        modules."""

        def former(above: Path, name: str) -> str | None:
            full = renames.old_names(dotted((*above, name)))[:1]
            starts = [f"{old}." for old in renames.old_names(dotted(above))] if above else [""]
            found = (old.removeprefix(s) for old in full for s in starts if old.startswith(s))
            return next((old for old in found if old != name), None)

        own: dict[Key, Key] = {}
        in_modules: dict[Key, Key] = {}
        for name, location in zip(self._names, self._locations, strict=True) if renames else ():
            if old := former((*path, "state"), str(name)):
                own[old] = name
            elif location and isinstance(name, str):
                above = (
                    (*location.scope, *location.module) if name == location.name else location.scope
                )
                in_modules |= {old: name} if (old := former(above, name)) else {}
        return own, in_modules

    def plan(self, saved: SavedOptimizer, restorer: RestorePlanner, path: Path) -> Apply:
        """Plans to build the argument of load(). Parameters that were not saved keep their
        state."""
        entries, saved_groups, rest = _sections(saved, path)
        self._keeps_dtypes = saved.dtypes == self.dtypes()
        own, in_modules = self._former_names(saved.renames, path)
        replaced = {*own.values(), *in_modules.values()}

        def key_for(key: Key) -> Key | None:
            return (
                own.get(key)
                or in_modules.get(key)
                or (None if key in replaced else self._key_for(key))
            )

        groups = self._numbered["param_groups"]
        members = [[self._names[number] for number in group["params"]] for group in groups]
        origins = find_origins(members, saved_groups, saved.groups, key_for, path)
        self.regrouping = regrouping_of(origins, len(saved_groups), path, self.optimizer)

        listed = [key for group in (*saved_groups, *saved.groups) for key in group["params"]]
        by_name: dict[Any, Any] = {key_for(key): {} for key in listed}
        renamed = set(own.values())
        by_name |= {key if key in renamed else key_for(key): e for key, e in entries.items()}
        state: dict[Any, Apply] = {}
        for number in self._numbers():
            name, present = self._names[number], self._numbered["state"].get(number)
            mode = RestoreMode(in_place=False, exact=True, parameter=self.parameters[name])
            if name not in by_name:
                restorer.missing.append((*path, "state", name))
            entry = by_name.get(name, ABSENT)
            state[number] = restorer.plan(present, entry, (*path, "state", name), mode)
        # Some optimizers keep counters of their own beside the parameters' states.
        for key in entries.keys() - {*listed, *map(str, listed), *self.parameters}:
            if isinstance(key, str) and entries[key] != {}:
                state[key] = restorer.plan(None, entries[key], (*path, "state", key), EXACT)

        settings = [
            self._plan_group(group, origin.group, restorer, (*path, "param_groups", number))
            for number, (group, origin) in enumerate(zip(groups, origins, strict=True))
        ]
        others = restorer.plan(None, rest, path, EXACT)
        return lambda: (
            self._numbered
            | others()
            | {
                "state": {key: entry for key, apply in state.items() if _is_set(entry := apply())},
                "param_groups": [apply() for apply in settings],
            }
        )

    def _plan_group(
        self, ours: Group, saved: Group | None, restorer: RestorePlanner, path: Path
    ) -> Apply:
        if saved is None:
            return lambda: ours
        # A newer PyTorch has options that an older one has not saved.
        absent = ours.keys() - saved.keys() - self.optimizer.defaults.keys() - set(MEMBERS)
        restorer.missing += [(*path, key) for key in sorted(absent)]
        settings = {key: item for key, item in saved.items() if key not in MEMBERS}
        apply = restorer.plan(ours, settings, path, RestoreMode(in_place=False, exact=True))
        return lambda: ours | apply()

    def load(self, state: dict[str, Any]) -> None:
        self._load_into(self.optimizer, state)

    def _load_into(self, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        """Calls load_state_dict(), and undoes two of its effects: it copies the tensors in the
        groups, and it casts all state to the parameter's dtype. The cast is kept only if the
        parameters' dtypes have changed since the save."""
        preserving = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)
        with preserving(self._keeps_dtypes):
            optimizer.load_state_dict(state)
        for group, given in zip(optimizer.param_groups, state["param_groups"], strict=False):
            group |= {key: item for key, item in given.items() if isinstance(item, torch.Tensor)}
        for number, parameter in enumerate(_parameters_of(optimizer) if self._keeps_dtypes else ()):
            given, loaded = state["state"].get(number), optimizer.state.get(parameter)
            if isinstance(given, dict) and isinstance(loaded, dict):
                for key in given.keys() & loaded.keys() - {"step"}:
                    tensors = all(isinstance(e[key], torch.Tensor) for e in (given, loaded))
                    if tensors and given[key].dtype != loaded[key].dtype:
                        loaded[key] = given[key].to(loaded[key].device)


def _is_set(entry: Any) -> bool:
    return entry is not None and not (isinstance(entry, dict) and not entry)


class ZeroOptimizer(NamedOptimizer):
    """A ZeroRedundancyOptimizer. Each rank saves and loads the state that its inner optimizer has,
    and the checkpoint is that of one optimizer with all parameters."""

    def __init__(self, optimizer: Any, scopes: Scopes, path: Path) -> None:
        self._inner = getattr(optimizer, "optim", None)
        if not isinstance(self._inner, torch.optim.Optimizer):
            raise CheckpointError(
                f"'{dotted(path)}' has a functional optimizer, whose state dcpd cannot reach; make "
                "it without overlap_with_ddp"
            )
        number_of = {id(p): number for number, p in enumerate(_parameters_of(optimizer))}
        self._own = [number_of[id(parameter)] for parameter in _parameters_of(self._inner)]
        inner = self._inner.state_dict()["state"]
        state = {k if isinstance(k, str) else self._own[k]: item for k, item in inner.items()}
        numbered = torch.optim.Optimizer.state_dict(optimizer) | {"state": state}
        super().__init__(optimizer, numbered, scopes)

    def _numbers(self) -> Sequence[int]:
        return self._own

    def load(self, state: dict[str, Any]) -> None:
        assert self._inner
        inner_number = {number: inner for inner, number in enumerate(self._own)}
        groups = self._inner.state_dict()["param_groups"]
        for outer, inner, saved in zip(
            self.optimizer.param_groups, groups, state["param_groups"], strict=True
        ):
            settings = {key: item for key, item in saved.items() if key not in MEMBERS}
            outer |= settings
            inner |= settings
        entries = {inner_number.get(key, key): entry for key, entry in state["state"].items()}
        self._load_into(self._inner, {"state": entries, "param_groups": groups})


def _own_slice(value: Any, mesh: Any) -> Any:
    """Returns this rank's tensor-parallel slice, sharded over FSDP1's `mesh` alone. Given the whole
    tensor, optim_state_dict_to_load() would give the tensor's first elements to every slice."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    if not isinstance(value, DTensor) or mesh is None or value.device_mesh.ndim <= mesh.ndim:
        return value
    replicas = [Replicate()] * mesh.ndim
    own = value.redistribute(placements=[*replicas, *value.placements[mesh.ndim :]]).to_local()
    sharded = [*replicas[1:], Shard(0)]
    return DTensor.from_local(own, mesh, replicas).redistribute(placements=sharded)


class FlatOptimizer(OptimizerState):
    """The optimizer of an FSDP1 model. Only the model knows what its flat parameters hold, so these
    methods go through it, and are collective."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
        from torch.distributed import fsdp

        self._optimizer, self._model = optimizer, model
        self._fsdp = fsdp.FullyShardedDataParallel
        self._kind = fsdp.StateDictType.SHARDED_STATE_DICT
        super().__init__({})

    def _sharded(self) -> Any:
        return self._fsdp.state_dict_type(self._model, self._kind)

    def named(self) -> dict[str, Any]:
        with self._sharded():
            return self._fsdp.optim_state_dict(self._model, self._optimizer)

    def find_parameters(self) -> None:
        with self._sharded():
            self.parameters = {unwrapped(k): v for k, v in self._model.state_dict().items()}

    def load(self, saved: dict[str, Any]) -> None:
        mesh = self._fsdp.fsdp_modules(self._model)[0]._device_mesh
        saved["state"] = {
            name: {key: _own_slice(value, mesh) for key, value in entry.items()}
            for name, entry in saved["state"].items()
            if entry
        }
        with self._sharded():
            flat = self._fsdp.optim_state_dict_to_load(self._model, self._optimizer, saved)
        self._optimizer.load_state_dict(flat)


def optimizer_view(
    node: Any, scopes: Scopes, path: Path
) -> tuple[Any, NamedOptimizer | FlatOptimizer | None]:
    """Returns an object's state_dict(), and a view of it by parameter names. The view is None
    unless the object is an optimizer whose state has PyTorch's usual form."""
    zero = loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer")
    if zero and isinstance(node, zero):
        return None, ZeroOptimizer(node, scopes, path)
    state = node.state_dict()
    if not isinstance(node, torch.optim.Optimizer) or not _is_standard(state, node):
        return state, None
    flat = loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel") and [
        parameter for parameter in _parameters_of(node) if hasattr(parameter, "_fsdp_flattened")
    ]
    if not flat:
        return state, NamedOptimizer(node, state, scopes)
    for _, scope in reversed(scopes):
        for _, module in _modules(scope, ()):
            if any(parameter is flat[0] for parameter in module.parameters()):
                return state, FlatOptimizer(node, module)
    raise CheckpointError(
        f"'{dotted(path)}' optimizes an FSDP model; put that model in the same state, or give the "
        "result of FSDP.optim_state_dict()"
    )
