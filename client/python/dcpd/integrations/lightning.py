"""Lightning's checkpoints, for the Trainer and for Fabric, written in the background.

Trainer(plugins=CheckpointIO())            # one device, or DDP
Trainer(strategy=ModelParallelStrategy())  # or FSDPStrategy()
"""

import contextlib
import errno
import io
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from lightning.fabric.plugins.io.torch_io import TorchCheckpointIO
from lightning.fabric.strategies import fsdp, model_parallel, parallel
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch import strategies as trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

from .._errors import CheckpointError
from .._load import load
from .._messages import warn
from .._paths import listed, unwrapped
from .._tree import is_stateful
from . import _lightning_folders as folders
from . import _lightning_last, _release
from ._lightning_folders import wait_for_saves
from ._lightning_state import Archive, read_whole, to_state

__all__ = [
    "CheckpointIO",
    "FSDPStrategy",
    "FabricFSDPStrategy",
    "FabricModelParallelStrategy",
    "ModelParallelStrategy",
    "load_from_checkpoint",
    "wait_for_saves",
]

Loaded = TypeVar("Loaded", bound=LightningModule | LightningDataModule)

_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"
_FABRIC_HOOKS = ("save_checkpoint", "load_checkpoint", "teardown")
_TRAINER_HOOKS = (
    *_FABRIC_HOOKS,
    *("remove_checkpoint", "lightning_module_state_dict", "optimizer_state"),
)


# This happens on import, since a spawned rank unpickles its plugin without calling __init__().
_lightning_last.install()


def _require(owner: Any, *names: str) -> None:
    _release.require("lightning", "2.6.6", owner, *names)


def _can_save_to(path: Any) -> bool:
    if folders.is_unsupported_url(path):
        warn("dcpd takes no URLs but s3://, so Lightning itself saves to this one", stacklevel=3)
    return not folders.is_unsupported_url(path)


class CheckpointIO(TorchCheckpointIO):
    """For one device and for DDP. A save returns once the daemon holds it, and leaves a folder
    where Lightning would leave a file. Lightning's own files load as before."""

    def __init__(self) -> None:
        _require(TorchCheckpointIO, *_FABRIC_HOOKS, "remove_checkpoint")

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if storage_options is None and _can_save_to(path):
            folders.save(to_state(checkpoint), path)
        else:
            super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = folders.resolve(path)
        if not folders.is_dcpd_folder(path):
            return super().load_checkpoint(path, map_location or "cpu", weights_only)  # type: ignore[arg-type]
        checkpoint = read_whole(path, weights_only)
        if isinstance(map_location, str | torch.device):
            checkpoint = move_data_to_device(checkpoint, map_location)
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        if folders.is_unsupported_url(path):
            super().remove_checkpoint(path)
        else:
            folders.remove(path)

    def teardown(self) -> None:
        wait_for_saves()


def load_from_checkpoint(
    cls: type[Loaded], checkpoint_path: Any, *, weights_only: bool | None = None, **options: Any
) -> Loaded:
    """Like `cls.load_from_checkpoint()`, but also opens dcpd's checkpoints, sharded or not. It
    involves no other rank. The weights go to the CPU unless `map_location` says otherwise."""
    source = checkpoint_path
    if not hasattr(source, "read") and folders.is_dcpd_folder(source := folders.resolve(source)):
        # The optimizers are most of the bytes, so they are read only if a hook might use them.
        hook = getattr(cls, "on_load_checkpoint", None)
        left_out = [_OPTIMIZERS] * (hook in (None, LightningModule.on_load_checkpoint))
        folder, source = source, io.BytesIO()
        torch.save(Archive.of(folder, weights_only).read_without(folder, left_out), source)
        source.seek(0)
    return cast(Loaded, cls.load_from_checkpoint(source, weights_only=weights_only, **options))


def _has_fsdp1(entry: Any) -> bool:
    return isinstance(entry, torch.nn.Module) and bool(FullyShardedDataParallel.fsdp_modules(entry))


def _sharded(*entries: Any) -> contextlib.ExitStack:
    """Within this context, the state dicts of FSDP1 modules hold shards on their own devices."""
    stack = contextlib.ExitStack()
    for entry in filter(_has_fsdp1, entries):
        kind = StateDictType.SHARDED_STATE_DICT
        stack.enter_context(FullyShardedDataParallel.state_dict_type(entry, kind))
    return stack


def _save_shards(strategy: Any, checkpoint: dict[str, Any], sharded: list[str], path: Any) -> None:
    """Entries that are not `sharded` are saved from rank 0, as in Lightning's own checkpoints."""
    is_leader = strategy.is_global_zero
    state = (
        to_state(checkpoint, sharded) if is_leader else {key: checkpoint[key] for key in sharded}
    )
    folders.save(state, path, strategy.broadcast, is_leader)


def _agree_on(strategy: Any, path: Any) -> tuple[Any, bool]:
    """Returns, on all ranks, the path that rank 0 resolves and whether it is a dcpd folder."""
    wait_for_saves()
    found: Any = None
    if strategy.is_global_zero:
        try:
            path = folders.resolve(path)
            found = path, folders.is_dcpd_folder(path)
        except Exception as error:
            found = str(error), getattr(error, "errno", None) or errno.EIO, None
    found = strategy.broadcast(found)
    if len(found) > 2:
        raise CheckpointError(*found[:2])
    return found[0], found[1]


def _load_unsharded(model: torch.nn.Module, optimizer: Any, saved: dict[str, Any]) -> None:
    """FSDP1 needs an optimizer's state keyed by parameter names, but an unsharded optimizer saves
    it keyed by numbers."""
    names = {parameter: unwrapped(name) for name, parameter in model.named_parameters()}
    groups: list[dict[str, Any]] = []
    name_of: dict[int, str] = {}
    for own, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        groups.append(group | {"params": [names[parameter] for parameter in own["params"]]})
        name_of |= dict(zip(group["params"], groups[-1]["params"], strict=True))
    named = {
        "state": {name_of[n]: one for n, one in saved["state"].items()},
        "param_groups": groups,
    }
    optimizer.load_state_dict(
        FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, named)
    )


def _load_shards(
    targets: dict[str, Any], folder: str, archive: Archive, strict: bool, weights_only: bool | None
) -> None:
    if whole := [".".join(map(str, place)) for place in archive.objects if place[0] in targets]:
        raise CheckpointError(
            f"{folder} has objects under {listed(whole)}, which do not load into shards; load it "
            "with the CheckpointIO that saved it"
        )
    flat = None if archive.sharded else next(filter(_has_fsdp1, targets.values()), None)
    optimizers = {
        k: v for k, v in targets.items() if flat is not None and not isinstance(v, torch.nn.Module)
    }
    targets = {key: entry for key, entry in targets.items() if key not in optimizers}
    with _sharded(*targets.values()):
        result = load(targets, folder, strict=strict, allow_pickle=weights_only is False)
    # Lightning's `strict` applies only to the weights, so any other missing key is an error.
    modules = tuple(f"{key}." for key, one in targets.items() if isinstance(one, torch.nn.Module))
    if absent := [key for key in result.missing_keys if not key.startswith(modules)]:
        raise CheckpointError(f"{folder} has no {listed(absent)}", errno.ENOKEY)
    for key, entry in optimizers.items():
        assert flat is not None
        saved = archive.read_without(folder, set(archive.keys) - {key})[key]
        for pair in zip(entry, saved, strict=True) if key == _OPTIMIZERS else [(entry, saved)]:
            _load_unsharded(flat, *pair)


class _TrainerStrategy(trainer.ParallelStrategy):
    """A mixin for Lightning's two sharded strategies. It leaves to them the checkpoints that
    Lightning has written, URLs other than s3://, and saves to a single file."""

    _saves_shards: bool

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._saves_shards and storage_options is None and _can_save_to(filepath):
            sharded = [key for key in (_WEIGHTS, _OPTIMIZERS) if key in checkpoint]
            _save_shards(self, checkpoint, sharded, filepath)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path, is_dcpd = _agree_on(self, checkpoint_path)
        if not is_dcpd:
            return super().load_checkpoint(path, weights_only)
        module = self.lightning_module
        assert module is not None
        archive = Archive.of(path, weights_only)
        targets: dict[str, Any] = {_WEIGHTS: self.model}
        if module.trainer.state.fn == "fit" and self.optimizers:
            if _OPTIMIZERS not in archive.keys:
                raise CheckpointError(
                    f"{path} has only weights, so training cannot go on from it", errno.ENOKEY
                )
            targets[_OPTIMIZERS] = list(self.optimizers)
        _load_shards(targets, path, archive, module.strict_loading, weights_only)
        return archive.read_without(path, (_WEIGHTS, _OPTIMIZERS))

    def remove_checkpoint(self, filepath: Any) -> None:
        if folders.is_unsupported_url(filepath):
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            folders.remove(filepath)

    def teardown(self) -> None:
        try:
            wait_for_saves()
        finally:
            super().teardown()


def _bare(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer


class FSDPStrategy(_TrainerStrategy, trainer.FSDPStrategy):
    """Lightning's FSDPStrategy for the Trainer. `state_dict_type` is "sharded" by default."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        _require(trainer.FSDPStrategy, *_TRAINER_HOOKS)
        self._saves_shards = options.setdefault("state_dict_type", "sharded") == "sharded"
        trainer.FSDPStrategy.__init__(self, *arguments, **options)

    # Lightning's versions of these two methods would first copy every shard to the CPU.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not self._saves_shards:
            return super().lightning_module_state_dict()
        assert self.model is not None
        with _sharded(self.model):
            return self.model.state_dict()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        if not self._saves_shards:
            return super().optimizer_state(optimizer)
        assert self.model is not None
        with _sharded(self.model):
            return FullyShardedDataParallel.optim_state_dict(self.model, _bare(optimizer))


class ModelParallelStrategy(_TrainerStrategy, trainer.ModelParallelStrategy):
    """Lightning's ModelParallelStrategy for the Trainer."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        _require(trainer.ModelParallelStrategy, *_TRAINER_HOOKS)
        trainer.ModelParallelStrategy.__init__(self, *arguments, **options)
        _require(self, "_save_distributed_checkpoint")
        self._saves_shards = self._save_distributed_checkpoint

    # Lightning's versions of these two methods would first copy every shard to the CPU.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not self._saves_shards:
            return super().lightning_module_state_dict()
        assert self.model is not None
        return get_model_state_dict(self.model)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        if not self._saves_shards:
            return super().optimizer_state(optimizer)
        assert self.model is not None
        return get_optimizer_state_dict(self.model, _bare(optimizer))


def _sharded_keys(state: Mapping[str, Any]) -> list[str]:
    kinds = torch.nn.Module | torch.optim.Optimizer
    return [key for key, entry in state.items() if isinstance(entry, kinds)]


class _FabricStrategy(parallel.ParallelStrategy):
    """The counterpart of `_TrainerStrategy` for Fabric's two sharded strategies."""

    _saves_shards: bool

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        if not (
            self._saves_shards and storage_options is None and filter is None and _can_save_to(path)
        ):
            super().save_checkpoint(path, state, storage_options, filter)
            return
        sharded = _sharded_keys(state)
        checkpoint = {
            key: entry.state_dict() if key not in sharded and is_stateful(entry) else entry
            for key, entry in state.items()
        }
        with _sharded(*state.values()):
            _save_shards(self, checkpoint, sharded, path)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path, is_dcpd = _agree_on(self, path)
        if not is_dcpd or not state or not isinstance(state, dict):
            return super().load_checkpoint(path, state, strict, weights_only)
        archive = Archive.of(path, weights_only)
        if strict and (absent := [str(key) for key in state if key not in archive.keys]):
            raise CheckpointError(f"{path} has no {listed(absent)}", errno.ENOKEY)
        targets = {key: state[key] for key in _sharded_keys(state) if key in archive.keys}
        _load_shards(targets, path, archive, strict, weights_only)
        rest = archive.read_without(path, [*targets, *archive.sharded])
        for key in [key for key in state if key in rest]:
            if is_stateful(state[key]):
                state[key].load_state_dict(rest.pop(key))
            else:
                state[key] = rest.pop(key)
        return rest


class FabricFSDPStrategy(_FabricStrategy, fsdp.FSDPStrategy):
    """Lightning's FSDPStrategy, for Fabric."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        _require(fsdp.FSDPStrategy, *_FABRIC_HOOKS)
        fsdp.FSDPStrategy.__init__(self, *arguments, **options)
        _require(self, "_state_dict_type")
        self._saves_shards = self._state_dict_type == "sharded"


class FabricModelParallelStrategy(_FabricStrategy, model_parallel.ModelParallelStrategy):
    """Lightning's ModelParallelStrategy, for Fabric."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        _require(model_parallel.ModelParallelStrategy, *_FABRIC_HOOKS)
        model_parallel.ModelParallelStrategy.__init__(self, *arguments, **options)
        _require(self, "_save_distributed_checkpoint")
        self._saves_shards = self._save_distributed_checkpoint
