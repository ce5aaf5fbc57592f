"""An optimizer's state, keyed by parameter name so that it means the same in every process."""

import errno
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ._errors import CheckpointError
from ._paths import Path, dotted
from ._tree import as_key, check_depth

# Levels that wrappers add to named_parameters(), which should not tie a checkpoint to them.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def _modules(node: Any, path: Path) -> Iterator[tuple[Path, torch.nn.Module]]:
    if isinstance(node, torch.nn.Module):
        yield path, node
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
                    found.setdefault(id(parameter), (path, _WRAPPERS.sub("", name)))
    # The same name in two modules needs the module's key in front.
    clash = len({name for _, name in found.values()}) < len(found)
    return {key: dotted((*path, name)) if clash else name for key, (path, name) in found.items()}


def _is_standard(state: Any, optimizer: torch.optim.Optimizer) -> bool:
    if not isinstance(state, dict) or not {"state", "param_groups"} <= state.keys():
        return False
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    return numbers == list(range(count)) and state["state"].keys() <= set(numbers)


class NamedOptimizer:
    def __init__(
        self, optimizer: torch.optim.Optimizer, numbered: dict[str, Any], scopes: Sequence[Any]
    ) -> None:
        self._numbered = numbered
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        found = _find_names(parameters, scopes)
        own = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
        # A parameter that nothing names keeps PyTorch's number.
        self._names: list[str | int] = [
            found.get(id(parameter), own[number] if own else number)
            for number, parameter in enumerate(parameters)
        ]
        if len(set(self._names)) < len(self._names):
            self._names = list(range(len(parameters)))
        self.parameters = dict(zip(self._names, parameters, strict=True))

    @classmethod
    def of(cls, node: Any, state: Any, scopes: Sequence[Any]) -> "NamedOptimizer | None":
        """None unless `node` is an optimizer whose `state` has PyTorch's usual form."""
        if isinstance(node, torch.optim.Optimizer) and _is_standard(state, node):
            return cls(node, state, scopes)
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

    def numbered(self, saved: Any, path: Path, missing: list[Path]) -> dict[str, Any]:
        """What load_state_dict() takes. Parameters that were not saved keep their state."""
        groups = self._numbered["param_groups"]
        if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
            raise CheckpointError(f"'{dotted(path)}' was not saved as an optimizer", errno.ENOKEY)
        if len(saved["param_groups"]) != len(groups):
            raise CheckpointError(
                f"'{dotted(path)}' was saved with {len(saved['param_groups'])} parameter groups, "
                f"and the optimizer has {len(groups)}"
            )
        listed = {name for group in saved["param_groups"] for name in group["params"]}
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
                for ours, theirs in zip(groups, saved["param_groups"], strict=True)
            ],
        }
