"""Helpers that the integrations of Transformers and Accelerate share."""

import errno
import inspect
from collections.abc import Callable, Collection
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType

from .._errors import CheckpointError


class Weights(torch.nn.Module):
    """A view of a model with the same keys, without the tensors whose names `leaves_out` accepts.
    It is a module so that dcpd keys an optimizer's state by the names of the parameters."""

    def __init__(self, model: torch.nn.Module, leaves_out: Callable[[str], bool]) -> None:
        super().__init__()
        vars(self).update(
            _whole=model,
            _leaves_out=leaves_out,
            _modules=model._modules,
            _parameters=model._parameters,
            _buffers=model._buffers,
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        own = vars(self)
        state = own["_whole"].state_dict(*args, **kwargs)
        for name in [*filter(own["_leaves_out"], state)]:
            del state[name]
        return state

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        return vars(self)["_whole"].load_state_dict(state_dict, strict=False)


def bare_model(accelerator: Any, model: torch.nn.Module) -> Any:
    """Removes the wrappers of DDP and torch.compile, so that no checkpoint depends on them."""
    return accelerator.unwrap_model(model, keep_torch_compile=False)


def bare_optimizer(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def check_engine(accelerator: Any, save_on_each_node: bool) -> None:
    """Refuses the engines that keep part of the state where dcpd cannot see it."""
    engine = accelerator.distributed_type
    others = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)
    if engine in others or (engine == DistributedType.FSDP and not accelerator.is_fsdp2):
        name = "FSDP1" if engine == DistributedType.FSDP else engine.value
        raise CheckpointError(
            f"dcpd's class works on one device, with DDP and with FSDP2, but not with {name}; use "
            "one of those, or the framework's own class",
            errno.ENOTSUP,
        )
    if save_on_each_node:
        raise CheckpointError(
            "dcpd writes one checkpoint to a folder that all nodes share; turn save_on_each_node "
            "off",
            errno.ENOTSUP,
        )


def unsupported_release(framework: Any, what: str) -> CheckpointError:
    return CheckpointError(
        f"dcpd does not work with {framework.__name__} {framework.__version__}, in which {what}; "
        f"upgrade dcpd, or install an earlier {framework.__name__}",
        errno.ENOTSUP,
    )


def names_used_by(function: Any) -> Collection[str]:
    """Returns the names of the attributes and globals that the function's code uses."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()


def gather(value: Any) -> list[Any]:
    """Returns every rank's value, and so also acts as a barrier."""
    return list(accelerate.utils.gather_object([value]))
