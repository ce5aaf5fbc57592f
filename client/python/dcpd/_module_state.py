"""Quicker ways to a module's state and parameters, for the modules where they give the same result.

Nothing is kept from one save to the next, so no result can be stale.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from ._shards import loaded_class

# PyTorch's own hooks that neither look at `keep_vars` nor use the tensors: FSDP2's, which reshards
# the parameters, and that of activation checkpointing, which renames keys.
_HARMLESS_HOOKS = (
    "FSDPParamGroup._register_state_dict_hooks.<locals>.to_sharded_hook",
    "ActivationWrapper._post_state_dict_hook",
)


def _overrides_state_dict(kind: type[Module]) -> bool:
    return (
        kind.state_dict is not Module.state_dict
        or kind._save_to_state_dict is not Module._save_to_state_dict
        or kind.get_extra_state is not Module.get_extra_state
        or kind.named_modules is not Module.named_modules
    )


def _is_harmless(hook: Any) -> bool:
    name = getattr(hook, "__qualname__", None)
    return name in _HARMLESS_HOOKS and hook.__module__.startswith("torch.")


def _has_default_state_dict(modules: list[Module]) -> bool:
    """Whether these modules' state_dict() calls run no code but PyTorch's."""
    if any(map(_overrides_state_dict, set(map(type, modules)))):
        return False
    for module in modules:
        own = vars(module)
        if "state_dict" in own or "_save_to_state_dict" in own:
            return False
        for hooks in (module._state_dict_pre_hooks, module._state_dict_hooks):
            if hooks and not all(map(_is_harmless, hooks.values())):
                return False
    return True


def state_for_save(module: Module, submodules: list[Module]) -> Any:
    """Returns `module.state_dict()`, except that DTensors may not be detached. Detaching a DTensor
    goes through its dispatcher, which takes most of the time of an FSDP2 model's state_dict().
    `submodules` is the result of `module.modules()`."""
    dtensor = loaded_class("torch.distributed.tensor", "DTensor")
    if not dtensor or not _has_default_state_dict(submodules):
        return module.state_dict()
    state = module.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if type(tensor) is not dtensor or type(tensor._local_tensor) is not torch.Tensor:
            state[name] = tensor.detach()
    return state


def named_parameters(module: Module) -> Iterable[tuple[str, Any]]:
    """Like `module.named_parameters()`, but a shared parameter may be listed again under its other
    names. PyTorch's removal of duplicates hashes each parameter twice, in Python."""
    if getattr(module.named_parameters, "__func__", None) is not Module.named_parameters:
        return module.named_parameters()
    return [
        (f"{prefix}.{name}" if prefix else name, parameter)
        for prefix, submodule in module.named_modules()
        for name, parameter in submodule._parameters.items()
        if parameter is not None
    ]
