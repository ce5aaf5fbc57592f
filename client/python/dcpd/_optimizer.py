"""An optimizer's state, keyed by parameter name so that it means the same in every process."""

import errno
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ._errors import CheckpointError
from ._paths import Key, Path, dotted, unwrapped
from ._rank_local import RankLocal
from ._shards import loaded_class
from ._tree import as_key, check_depth

Groups = Sequence[dict[str, Any]]


def _modules(node: Any, path: Path) -> Iterator[tuple[Path, torch.nn.Module]]:
    if isinstance(node, torch.nn.Module):
        yield path, node
    elif isinstance(node, RankLocal):
        check_depth(path)
        yield from _modules(node.value, path)
    elif isinstance(node, Mapping | list | tuple):
        check_depth(path)
        for key, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            if not isinstance(item, torch.Tensor | int | float | str):
                yield from _modules(item, (*path, as_key(key) or str(key)))


def _find_names(parameters: Sequence[torch.Tensor], scopes: Sequence[Any]) -> dict[int, str]:
    """Names by id(), from the modules in the states around the optimizer, the nearest first."""
    wanted = set(map(id, parameters))
    found: dict[int, tuple[Path, str]] = {}
    for scope in reversed(scopes):
        for path, module in _modules(scope, ()):
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                module = module.module
            for name, parameter in module.named_parameters():
                if id(parameter) in wanted:
                    found.setdefault(id(parameter), (path, unwrapped(name)))
    # The same name in two modules needs the module's key in front.
    clash = len({name for _, name in found.values()}) < len(found)
    return {key: dotted((*path, name)) if clash else name for key, (path, name) in found.items()}


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_standard(state: Any, optimizer: torch.optim.Optimizer) -> bool:
    if not isinstance(state, dict) or not {"state", "param_groups"} <= state.keys():
        return False
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    count = len(_parameters_of(optimizer))
    return numbers == list(range(count)) and state["state"].keys() <= set(numbers)


class OptimizerState:
    """A saved optimizer state as the target of a load, with the tensors to shard it like."""

    def __init__(self, parameters: Mapping[Any, torch.Tensor]) -> None:
        self.parameters = parameters

    def key_for(self, saved: Key) -> Key | None:
        """What a parameter's saved key becomes; None if that is another rank's parameter."""
        return saved if saved in self.parameters or str(saved).isdigit() else None

    def present(self) -> Any:
        """The state as it is, by the keys of key_for(), whose tensors a load fills in place."""
        return {}

    def restored(self, saved: Any, noted: Groups, path: Path, missing: list[Path]) -> Any:
        """What the load results in. `noted` has the parameter groups of all ranks."""
        if not isinstance(saved, dict) or "param_groups" not in saved:
            raise CheckpointError(f"'{dotted(path)}' was not saved as an optimizer", errno.ENOKEY)
        return {"state": {}} | saved


class NamedOptimizer(OptimizerState):
    def __init__(
        self, optimizer: torch.optim.Optimizer, numbered: dict[str, Any], scopes: Sequence[Any]
    ) -> None:
        self._numbered = numbered
        parameters = _parameters_of(optimizer)
        found = _find_names(parameters, scopes)
        own = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
        # A parameter that nothing names keeps PyTorch's number.
        self._names: list[str | int] = [
            found.get(id(parameter), own[number] if own else number)
            for number, parameter in enumerate(parameters)
        ]
        if len(set(self._names)) < len(self._names):
            self._names = list(range(len(parameters)))
        super().__init__(dict(zip(self._names, parameters, strict=True)))

    def key_for(self, saved: Key) -> Key | None:
        if saved in self.parameters:
            return saved
        # The result of the optimizer's own state_dict() was saved.
        if str(saved).isdecimal() and int(str(saved)) < len(self._names):
            return self._names[int(str(saved))]
        return None

    def named(self) -> dict[str, Any]:
        """A parameter without state gets an empty entry, which tells it from an unknown one."""
        state = self._numbered["state"]
        return self._numbered | {
            "state": {name: state.get(number, {}) for number, name in enumerate(self._names)},
            "param_groups": [
                group | {"params": [self._names[number] for number in group["params"]]}
                for group in self._numbered["param_groups"]
            ],
        }

    def present(self) -> Any:
        return self.named()

    def restored(self, saved: Any, noted: Groups, path: Path, missing: list[Path]) -> Any:
        """What load_state_dict() takes. Parameters that were not saved keep their state."""
        saved = super().restored(saved, noted, path, missing)
        groups, saved_groups = self._numbered["param_groups"], saved["param_groups"]
        group_of = {
            self.key_for(key): group for group in noted or saved_groups for key in group["params"]
        }
        by_name = [
            next(filter(None, (group_of.get(self._names[n]) for n in group["params"])), None)
            for group in groups
        ]
        # Groups go by position unless the ranks had different ones.
        if len(saved_groups) != len(groups) and not (noted and all(by_name)):
            raise CheckpointError(
                f"'{dotted(path)}' was saved with {len(saved_groups)} parameter groups, "
                f"and the optimizer has {len(groups)}"
            )
        chosen = [found or saved_groups[number] for number, found in enumerate(by_name)]

        listed = {self.key_for(key) for group in saved_groups for key in group["params"]}
        state = {}
        for number, name in enumerate(self._names):
            if name in saved["state"] or name in listed:
                entry = saved["state"].get(name)
            else:
                missing.append((*path, "state", name))
                entry = self._numbered["state"].get(number)
            if entry:
                state[number] = entry
        return saved | {
            "state": state,
            "param_groups": [
                theirs | {key: ours[key] for key in ("params", "param_names") if key in ours}
                for ours, theirs in zip(groups, chosen, strict=True)
            ],
        }


def _own_slice(value: Any, mesh: Any) -> Any:
    """This rank's tensor-parallel slice, sharded over FSDP1's `mesh` alone. Given the whole tensor,
    optim_state_dict_to_load() would hand the first elements to every slice."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    if not isinstance(value, DTensor) or mesh is None or value.device_mesh.ndim <= mesh.ndim:
        return value
    replicas = [Replicate()] * mesh.ndim
    own = value.redistribute(placements=[*replicas, *value.placements[mesh.ndim :]]).to_local()
    sharded = [*replicas[1:], Shard(0)]
    return DTensor.from_local(own, mesh, replicas).redistribute(placements=sharded)


class FlatOptimizer(OptimizerState):
    """That of an FSDP1 model, which alone knows what its flat parameters hold. Collective."""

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

    def present(self) -> Any:
        with self._sharded():
            self.parameters = {unwrapped(k): v for k, v in self._model.state_dict().items()}
        return {}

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


def named_optimizer(
    node: Any, state: Any, scopes: Sequence[Any], path: Path
) -> NamedOptimizer | FlatOptimizer | None:
    """None unless `node` is an optimizer whose `state` has PyTorch's usual form."""
    if not isinstance(node, torch.optim.Optimizer) or not _is_standard(state, node):
        return None
    flat = loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel") and [
        parameter for parameter in _parameters_of(node) if hasattr(parameter, "_fsdp_flattened")
    ]
    if not flat:
        return NamedOptimizer(node, state, scopes)
    for scope in reversed(scopes):
        for _, module in _modules(scope, ()):
            if any(parameter is flat[0] for parameter in module.parameters()):
                return FlatOptimizer(node, module)
    raise CheckpointError(
        f"'{dotted(path)}' optimizes an FSDP model; put that model in the same state, or give the "
        "result of FSDP.optim_state_dict()"
    )
