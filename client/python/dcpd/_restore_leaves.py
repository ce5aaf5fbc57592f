"""The plans of _restore.py for tensors, arrays, and whatever else is restored as a whole."""

import io
from typing import Any

import torch

from . import _arrays
from ._checkpoint_index import Entry
from ._classes import AllowedClasses, ObjectParts
from ._errors import CheckpointError
from ._load_targets import LoadTargets, dtype_of, shape_of
from ._paths import Path, dotted
from ._restore_mode import Apply, RestoreMode, content_of, loading
from ._shards import is_dtensor, is_sharded
from ._subclass import SUBCLASS, Wrapper, build_wrapper, is_wrapper, unwrap


class LeafRestorePlanner:
    def __init__(self, classes: AllowedClasses, targets: LoadTargets, missing: list[Path]) -> None:
        self.classes, self.targets, self.missing = classes, targets, missing

    def plan_whole(self, old: Any, new: Any, path: Path, mode: RestoreMode) -> Apply:
        """Plans for a saved object that is already in memory, and that has no parts to plan for
        separately."""
        if is_sharded(new) and new is not old:
            raise CheckpointError(
                f"'{dotted(path)}' was pickled with one rank's shard, and the others were not saved"
            )
        tensors = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
        if tensors and mode.fill and old.shape == new.shape and not old.is_meta:
            if is_dtensor(old) and not is_dtensor(new):
                from torch.distributed.tensor import distribute_tensor

                new = distribute_tensor(new, old.device_mesh, old.placements, src_data_rank=None)
            if old.dtype == new.dtype or (old.is_floating_point() and new.is_floating_point()):
                return lambda: _copy_into(old, new)
        if _arrays.is_array(new) and mode.fill and _is_array_like(old, new.shape, new.dtype):
            return lambda: _copy_into(old, new)
        kinds = (set, bytearray, io.BytesIO)
        if mode.in_place and any(isinstance(old, k) and isinstance(new, k) for k in kinds):
            return lambda: _copy_into(old, new)
        return lambda: new

    def plan_tensor(self, old: Any, entry: Entry, path: Path, mode: RestoreMode) -> Apply:
        if mode.fill and _is_array_like(old, shape_of(entry), None):
            tensor = _arrays.as_tensor(old) if _arrays.can_share(old) else None
            if tensor is not None and tensor.shape == old.shape:
                self.targets.add(entry, tensor, path)
                return lambda: old
        own = mode.fill and isinstance(old, torch.Tensor) and not torch.nn.parameter.is_lazy(old)
        target = unwrap(Wrapper(old, path)) if own and is_wrapper(old) else old
        if isinstance(target, Wrapper) and mode.parameter is None:
            raise CheckpointError(
                f"'{dotted(path)}' was saved as a plain tensor, and the state has a "
                f"{type(target.local).__name__} there; load it first, and convert it then"
            )
        # An optimizer's moment of another shape is not replaced, so that libdcp rejects the load.
        fits = own and (mode.parameter is not None or tuple(old.size()) == shape_of(entry))
        if not fits or isinstance(target, Wrapper) or old.dtype != dtype_of(entry):
            parameter = None if path[-1] == "step" else mode.parameter
            old = target = self.targets.new_tensor(entry, old, parameter)
        self.targets.add(entry, target, path)
        return lambda: old

    def plan_array(self, old: Any, parts: ObjectParts, path: Path, mode: RestoreMode) -> Apply:
        with loading(path):
            import numpy

            dtype = _arrays.find_dtype(parts.detail["dtype"])
            shape = _arrays.array_shape(dtype, shape_of(parts.content))
        fits = mode.fill and _is_array_like(old, shape, dtype)
        target = old if fits and _arrays.can_share(old) else numpy.empty(shape, dtype)
        self.targets.add(parts.content, _arrays.as_tensor(target), path)
        return lambda: _copy_into(old, target) if fits and target is not old else target

    def plan_subclass(
        self, old: Any, parts: ObjectParts, path: Path, mode: RestoreMode
    ) -> Apply | None:
        """Returns None if the subclass is not rebuilt, and its inner tensors are to be loaded as
        plain ones."""
        saved, detail = parts.content, parts.detail
        has_one = isinstance(old, torch.Tensor) and is_wrapper(old) and mode.fill
        # If the subclass only wrapped its elements, it was saved as a plain tensor, and can be
        # loaded into one.
        is_plain = isinstance(saved, Entry)
        if is_plain and (isinstance(old, torch.Tensor) or self.classes.or_plain):
            return self.plan_tensor(old, saved, path, mode)
        tensor = old if has_one else self._new_subclass(old, parts, path, mode)
        if tensor is None and (is_plain or self.classes.or_plain):
            return None
        if tensor is None:
            raise CheckpointError(
                f"'{dotted(path)}' was saved as a {detail['class'].replace(':', '.')}, which dcpd "
                "cannot build here; import its module, or create the tensor before the load"
            )
        self._fill_subclass(Wrapper(tensor, path), parts, path)
        return lambda: tensor

    def _new_subclass(self, old: Any, parts: ObjectParts, path: Path, mode: RestoreMode) -> Any:
        detail, saved = parts.detail, parts.content
        inner = {detail["inner"][0]: saved} if isinstance(saved, Entry) else saved
        if list(inner) != detail["inner"] or not all(isinstance(e, Entry) for e in inner.values()):
            return None
        shape, like = tuple(detail["shape"]), mode.parameter if mode.parameter is not None else old
        if not isinstance(like, torch.Tensor) or tuple(like.shape) != shape:
            like = self.targets.sharded(path, shape, torch.uint8, detail["sharding"])
        whole = {
            name: torch.empty(shape_of(entry), dtype=dtype_of(entry), device="meta")
            for name, entry in inner.items()
        }
        with loading(path):
            return build_wrapper(detail, whole, like, self.classes, path)

    def _fill_subclass(self, target: Any, saved: Any, path: Path) -> None:
        target = unwrap(target)
        if not isinstance(target, Wrapper) and isinstance(content_of(saved), Entry):
            self.targets.add(content_of(saved), target, path)
            return
        is_one = isinstance(saved, ObjectParts) and saved.name == SUBCLASS
        if not (isinstance(target, Wrapper) and is_one and isinstance(saved.content, dict)):
            raise CheckpointError(
                f"'{dotted(path)}' was saved as another kind of tensor than the state has there; "
                "make it as it was made then"
            )
        target.check_fits(saved.detail)
        for name, part in target.parts().items():
            if name in saved.content:
                self._fill_subclass(part, saved.content[name], (*path, name))
            else:
                self.missing.append((*path, name))


def _is_array_like(old: Any, shape: tuple[int, ...], dtype: Any) -> bool:
    writable = _arrays.is_array(old) and old.flags.writeable
    return bool(writable and old.shape == shape and (dtype is None or old.dtype == dtype))


def _copy_into(old: Any, new: Any) -> Any:
    if old is new:
        return old
    if isinstance(old, torch.Tensor):
        with torch.inference_mode():
            old.copy_(new)
    elif isinstance(old, set):
        old.clear()
        old.update(new)
    elif isinstance(old, io.BytesIO):
        old.seek(0)
        old.truncate(old.write(new.getvalue()))
        old.seek(0)
    else:
        old[slice(None) if isinstance(old, bytearray) else ...] = new
    return old
