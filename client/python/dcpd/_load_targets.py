"""Collects the tensors that a load fills, and creates those that the state lacks."""

import errno
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._annotations import Sharding
from ._bound_state import Leaf
from ._checkpoint_index import CheckpointIndex, Entry
from ._errors import CheckpointError
from ._job import Job
from ._module_finder import ModuleFinder
from ._native import SavedTensor
from ._paths import Path, dotted
from ._shards import ShardedLeaf, ShardFinder, is_dtensor, is_sharded, narrow_to, sharded_like
from ._values import torch_dtype


def dtype_of(entry: Entry) -> torch.dtype:
    content = entry.content
    assert not isinstance(content, bytes)
    return torch_dtype(content.dtype) if isinstance(content, SavedTensor) else content.dtype


def shape_of(entry: Entry) -> tuple[int, ...]:
    assert not isinstance(entry.content, bytes)
    return tuple(entry.content.shape)


def default_device() -> str:
    """The one that the ranks communicate on, as in PyTorch's own load."""
    on_gpu = dist.is_available() and dist.is_initialized() and dist.get_backend() == "nccl"
    return "cuda" if on_gpu else "cpu"


class LoadTargets:
    """`known` lists the state's own tensors, from which new tensors may take their meshes and
    shardings."""

    def __init__(
        self,
        job: Job,
        saved: CheckpointIndex,
        known: Sequence[tuple[Path, Any]] = (),
        *,
        assume_complete: bool = False,
    ) -> None:
        self._job, self._saved, self._known = job, saved, known
        self._shapes_known = assume_complete or not saved.described.shapes_inferred()
        self._leaves: dict[Path, Any] = {}
        self._marked: dict[Path, Any] = {}
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._modules = ModuleFinder()
        self.names: dict[Path, Path] = {}
        """Maps each leaf's stored path to its path in the state."""

    def leaves(self) -> list[Leaf]:
        return list((self._marked | self._leaves).items())

    def mark(self, entry: Entry) -> None:
        """Lists a leaf without reading anything of it, so that it is not reported as unused."""
        if isinstance(entry.content, bytes):
            self._marked[entry.path] = b"N"
        else:
            self._marked[entry.path] = ShardedLeaf(dtype_of(entry), shape_of(entry), ())

    def add_by_path(self, stored: Path, tensor: Any, path: Path) -> None:
        """Adds a tensor by its stored path. libdcp finds the leaf, or reports it as missing."""
        if stored in self._leaves and self._leaves[stored] is not tensor:
            if not isinstance(tensor, torch.Tensor):
                raise CheckpointError(f"'{dotted(path)}' is in the state twice; load it once")
            self._copies.append((tensor, self._leaves[stored]))
        else:
            self._leaves[stored], self.names[stored] = tensor, path

    def add(self, entry: Entry, tensor: Any, path: Path) -> None:
        if isinstance(entry.content, ShardedLeaf):
            self._add_copies(entry.content, tensor, path)
            return
        own = self._saved.of_rank(entry, None if is_sharded(tensor) else self._saved.rank)
        if own is None and not self.may_take_lowest(entry, tensor):
            raise self._differs(entry, path)
        if own and own.path != entry.path:
            self.mark(entry)
        self.add_by_path((own or entry).path, tensor, path)

    def may_take_lowest(self, entry: Entry, tensor: Any = None) -> bool:
        """Whether every rank may load the lowest rank's content of a leaf that differed by rank.
        That holds for buffers, which DDP treats the same way, and for DTensors, whose replicas are
        declared to be equal."""
        name, annotations = dotted(entry.path), self._saved.tensor_annotations
        if name in annotations.buffers or name in annotations.shardings:
            return True
        return bool(self._modules.find_buffers([(entry.path, tensor)]))

    def _differs(self, entry: Entry, path: Path) -> CheckpointError:
        theirs, ours = self._saved.world_size, self._job.world_size
        now = f"the world size is now {ours}"
        return CheckpointError(
            f"{os.fsdecode(self._saved.folder)}: '{dotted(path)}' differed between the {theirs} "
            f"ranks that saved it, and {now if theirs != ours else 'is laid out otherwise now'}; "
            'wrap it, or the object that has it, in dcpd.RankLocal with on_resize="keep" or a '
            "function",
            errno.ERANGE,
        )

    def _unknown_shape(self, entry: Entry) -> CheckpointError:
        return CheckpointError(
            f"{os.fsdecode(self._saved.folder)} holds shards of PyTorch's "
            "HuggingFaceStorageWriter, which do not show whether the last ranks' files are "
            "missing, so "
            f"'{dotted(entry.path)}' may be larger than {list(shape_of(entry))}; load it into a "
            "tensor of its true shape, or make sure that all files are there and give read() "
            "assume_complete=True",
            errno.ENODATA,
        )

    def _add_copies(self, source: ShardedLeaf, tensor: Any, path: Path) -> None:
        shape, shards = ShardFinder(True, None).find(path, tensor)
        if tuple(shape) != tuple(source.shape):
            raise CheckpointError(
                f"'{dotted(path)}' was saved with the shape {list(source.shape)}, and cannot be "
                f"loaded into {list(shape)}"
            )
        origin = (0,) * len(shape)
        for target, start in shards:
            covered, start = 0, start or origin
            for piece, offset in source.shards:
                offset = offset or origin
                first = [max(pair) for pair in zip(start, offset, strict=True)]
                ends = zip(start, target.shape, offset, piece.shape, first, strict=True)
                extent = [min(a + m, b + n) - at for a, m, b, n, at in ends]
                if all(length > 0 for length in extent):
                    covered += math.prod(extent)
                    pair = (
                        narrow_to(
                            whole, [at - o for at, o in zip(first, corner, strict=True)], extent
                        )
                        for whole, corner in ((target, start), (piece, offset))
                    )
                    self._copies.append((next(pair), next(pair)))
            if covered != target.numel():
                raise CheckpointError(f"the checkpoint lacks a part of '{dotted(path)}'")

    def copy_what_is_in_memory(self) -> None:
        with torch.inference_mode():
            for target, source in self._copies:
                target.copy_(source)

    def new_tensor(self, entry: Entry, old: Any, parameter: Any) -> torch.Tensor:
        """Creates the tensor for an entry, where the state has none of its shape and dtype. `old`
        is the node that the state has there. For an optimizer's state, `parameter` is the parameter
        that it belongs to."""
        shape, dtype = shape_of(entry), dtype_of(entry)
        near = parameter if parameter is not None else old
        if not isinstance(near, torch.Tensor) or torch.nn.parameter.is_lazy(near):
            near = None
        same_shape = near is not None and tuple(near.size()) == shape
        if not (same_shape or self._shapes_known):
            raise self._unknown_shape(entry)
        if same_shape and (near is parameter or is_sharded(near)):
            return sharded_like(near, dtype)
        if near is not None and not is_dtensor(near):
            return torch.empty(shape, dtype=dtype, device="cpu" if near.is_meta else near.device)
        sharding = self._saved.tensor_annotations.shardings.get(dotted(entry.path))
        made = self.sharded(entry.path, shape, dtype, sharding, near)
        return torch.empty(shape, dtype=dtype, device="cpu") if made is None else made

    @functools.cached_property
    def _sharded_known(self) -> list[tuple[str, Any]]:
        return [(dotted(path), t) for path, t in self._known if is_dtensor(t) or is_sharded(t)]

    @functools.cached_property
    def _meshes(self) -> list[Any]:
        meshes = (tensor.device_mesh for _, tensor in self._sharded_known if is_dtensor(tensor))
        return list({id(mesh): mesh for mesh in meshes}.values())

    @functools.cached_property
    def _by_ending(self) -> dict[tuple[str, tuple[int, ...]], Any]:
        return {
            (name.split(".", cut)[-1], tuple(tensor.size())): tensor
            for name, tensor in reversed(self._sharded_known)
            for cut in range(name.count(".") + 1)
        }

    def _find_similar(self, name: str, shape: tuple[int, ...]) -> Any:
        """Returns the state's sharded tensor of this shape whose name shares the longest ending
        with `name`. That finds, for example, the weight that a moving average belongs to."""
        endings = (name.split(".", cut)[-1] for cut in range(name.count(".") + 1))
        found = (self._by_ending.get((ending, shape)) for ending in endings)
        return next((tensor for tensor in found if tensor is not None), None)

    def sharded(
        self, path: Path, shape: tuple[int, ...], dtype: torch.dtype, saved: Any, near: Any = None
    ) -> torch.Tensor | None:
        """Creates an empty tensor with the `saved` sharding, as far as this job's meshes allow.
        Returns None if the tensor is not to be sharded."""
        sharding = Sharding(*saved) if saved else None
        meshes = self._meshes if near is None else [near.device_mesh]
        if sharding and (mesh := _mesh_for(sharding, meshes)):
            return _empty_dtensor(shape, dtype, mesh, sharding.placements)
        # torch DCP checkpoints do not record which tensors were sharded.
        unknown = not self._saved.world_size
        if near is not None:
            replicas = ((-1, 1),) * near.device_mesh.ndim
            # A tensor that is combined with a DTensor must be a DTensor too. Examples are an
            # optimizer's statistics of rows and of columns.
            mixes = sharding or len(shape) == near.ndim
            return _empty_dtensor(shape, dtype, near.device_mesh, replicas) if mixes else None
        if (sharding or unknown) and (
            similar := self._find_similar(dotted(path), shape)
        ) is not None:
            return sharded_like(similar, dtype)
        alone = self._job.world_size == 1 and not meshes
        if not sharding or (alone and not (self._job.is_distributed and self._saved.rank == 0)):
            return None
        if sharding.mesh_shape == (self._saved.world_size,):
            self._meshes.append(
                DeviceMesh.from_group(
                    self._job.group(), default_device(), mesh_dim_names=sharding.mesh_names or None
                )
            )
            return _empty_dtensor(shape, dtype, self._meshes[-1], sharding.placements)
        if alone:
            return None
        raise CheckpointError(
            f"'{dotted(path)}' was saved sharded, and the state has neither that tensor nor "
            "another on such a mesh; create it before the load, or read() it whole",
            errno.ENOKEY,
        )


def _mesh_for(sharding: Sharding, meshes: list[Any]) -> Any:
    """Returns a mesh whose dimensions have the saved names, or None. With a split factor, the mesh
    must also have the saved shape."""
    names, shape = sharding.mesh_names, sharding.mesh_shape
    alike = [m for m in meshes if (tuple(m.mesh_dim_names or ()), m.ndim) == (names, len(shape))]
    same = [mesh for mesh in alike if tuple(mesh.shape) == shape]
    strided = any(factor != 1 for _, factor in sharding.placements)
    return next(iter(same if strided else same + alike), None)


def _empty_dtensor(
    shape: tuple[int, ...], dtype: torch.dtype, mesh: Any, placements: Sequence[tuple[int, int]]
) -> torch.Tensor:
    from torch.distributed.tensor import Replicate, Shard, empty
    from torch.distributed.tensor.placement_types import _StridedShard

    def placement(dim: int, factor: int) -> Any:
        if factor != 1:
            return _StridedShard(dim, split_factor=factor)
        return Replicate() if dim < 0 else Shard(dim)

    made = [placement(*pair) for pair in placements]
    return empty(shape, dtype=dtype, device_mesh=mesh, placements=made)
