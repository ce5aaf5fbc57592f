"""dcpd as the storage of torch.distributed.checkpoint's own save and load."""

import dataclasses
import io
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    SavePlan,
    SavePlanner,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from . import _native
from ._bound_state import Leaf
from ._checkpoint_index import CheckpointIndex, Subtree
from ._classes import AllowedClasses
from ._errors import CheckpointError
from ._flatten import Flattener
from ._job import Job, find_job
from ._load import fill
from ._load_targets import LoadTargets, dtype_of
from ._paths import LIST, TUPLE, Path, Position, dotted
from ._rename import Renames
from ._restore import EXACT, RestorePlanner
from ._shards import ShardedLeaf
from ._values import torch_dtype

# The ranks of the last save, by how many they were. A cached plan does not carry them.
_last_ranks: dict[int, list[int]] = {}


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _job_of(ranks: list[int] | None) -> Job:
    """Returns the job of a process group with these ranks. PyTorch does not tell a writer its
    process group, and any group of the same ranks works."""
    if not ranks:
        raise CheckpointError("dcpd.StorageWriter needs use_collectives=True; or call dcpd.save")
    if len(ranks) == 1:
        return find_job(None, no_dist=True)
    groups = dist.distributed_c10d._world.pg_group_ranks
    group = next(group for group, members in groups.items() if sorted(members) == sorted(ranks))
    return find_job(group, no_dist=False, channel="writer")


class _Storage:
    def __init__(self, path: _native.Folder, *, allow_pickle: bool = False) -> None:
        self.path, self.allow_pickle = path, allow_pickle

    def reset(self, checkpoint_id: str | os.PathLike[Any] | None = None) -> None:
        if checkpoint_id:
            self.path = checkpoint_id

    @property
    def checkpoint_id(self) -> _native.Folder:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[Any]) -> bool:
        return "://" not in os.fsdecode(checkpoint_id)


class StorageWriter(_Storage, storage.StorageWriter):
    """Has PyTorch's `save` and `async_save` write a checkpoint of dcpd's, through the daemons."""

    __module__ = "dcpd"

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._collective = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return dataclasses.replace(
            plan, storage_data=dist.get_rank() if dist.is_initialized() else 0
        )

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        ranks = [plan.storage_data for plan in plans]
        if all(isinstance(rank, int) for rank in ranks):
            _last_ranks[len(plans)] = ranks
        ranks = _last_ranks.get(len(plans), list(range(len(plans))))
        return [dataclasses.replace(plan, storage_data=ranks) for plan in plans]

    def _leaves(self, job: Job, plan: SavePlan, planner: SavePlanner) -> list[Leaf]:
        flattener = Flattener(
            job.rank, job.world_size, self.allow_pickle, False, job.saves.walk_cache
        )
        tensors: dict[Path, Any] = {}
        for item in plan.items:
            keys = getattr(planner, "mappings", {}).get(item.index.fqn, (item.index.fqn,))
            path = tuple(Position(LIST, key) if isinstance(key, int) else key for key in keys)
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                # Unpickling is safe here: the planner has just pickled this value, in this process.
                flattener.add(torch.load(io.BytesIO(data.getvalue()), weights_only=False), path)
            else:
                assert item.tensor_data
                described = item.tensor_data
                pieces = tensors.setdefault(
                    path, ShardedLeaf(data.dtype, tuple(described.size), [])
                )
                if data.numel():
                    pieces.shards.append((data, tuple(described.chunk.offsets)))
        return [*tensors.items(), *flattener.leaves]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        job = _job_of(plan.storage_data if self._collective else None)
        with job.calling():
            with job.preparing():
                folder = _native.encode_folder(self.path)
                bound = job.saves.bind(self._leaves(job, plan, planner))
            request = job.client.save(bound.state, folder)
            request.wait_or_cancel(_native.STAGED)
        request.wait(_native.DONE)
        return _done([WriteResult(i.index, i.tensor_storage_size() or 0, None) for i in plan.items])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """There is nothing to do, since the daemons have committed the checkpoint in
        write_data()."""


class StorageReader(_Storage, storage.StorageReader):
    """Has PyTorch's `load` read whatever `dcpd.load` can, through the node's daemon. Quantized
    tensors come as they are stored."""

    __module__ = "dcpd"

    def _place_of(self, path: Path) -> Path:
        """Returns the path of the item that contains this leaf in PyTorch's view. PyTorch treats
        anything but a tensor, a mapping or a list as one value."""
        for depth, key in enumerate(path):
            in_tuple = isinstance(key, Position) and key.kind == TUPLE
            if in_tuple or self._saved.is_object(path[:depth]):
                return path[:depth]
        return path

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self._source = _native.Source(_native.encode_folder(self.path), dequantize=False)
        self._saved = CheckpointIndex(
            find_job(None, True), self._source.folder, None, Renames(None)
        )
        # The keys are PyTorch's dotted names.
        self._subtrees: dict[str, Subtree] = {}
        entries: dict[str, Any] = {}
        paths = {}
        for path, entry in self._saved.leaves.items():
            place, leaf = self._place_of(path), entry.content
            name = dotted(place)
            subtree = self._subtrees.setdefault(name, Subtree(place, []))
            subtree.leaves.append((path[len(place) :], entry))
            paths[name] = tuple(
                key.number if isinstance(key, Position) else str(key) for key in place
            )
            if isinstance(leaf, bytes) or place != path or self._saved.is_object(path):
                entries[name] = BytesStorageMetadata()
                continue
            shape = torch.Size(leaf.shape)
            whole = ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
            entries[name] = TensorStorageMetadata(TensorProperties(dtype_of(entry)), shape, [whole])
        return Metadata(entries, planner_data=paths)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """There is nothing to do, since read_metadata() has set the reader up."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        tensors: dict[Path, Any] = {}
        values, targets = [], []
        job, classes = find_job(None, no_dist=True), AllowedClasses(self.allow_pickle)
        restorer = RestorePlanner(
            classes, LoadTargets(job, self._saved), drops_empty_mappings=False
        )
        for item in plan.items:
            subtree = self._subtrees[item.storage_index.fqn]
            if item.type == LoadItemType.BYTE_IO:
                tree = self._saved.tree(subtree, classes)
                values.append((item, restorer.plan(None, tree, subtree.above, EXACT)))
                continue
            path, saved = subtree.above, subtree.leaves[0][1].content
            assert isinstance(saved, _native.SavedTensor)
            target = planner.resolve_tensor(item).detach()
            floats = target.is_floating_point() and torch_dtype(saved.dtype).is_floating_point
            dtype = target.dtype if floats else torch_dtype(saved.dtype)
            pieces = tensors.setdefault(path, ShardedLeaf(dtype, saved.shape, []))
            # A custom planner may return the same buffer for several items, or a tensor of another
            # class or dtype. Then the item is loaded into a temporary.
            direct = (
                type(planner).resolve_tensor is DefaultLoadPlanner.resolve_tensor
                and type(planner).commit_tensor is DefaultLoadPlanner.commit_tensor
                and (type(target), target.dtype) == (torch.Tensor, pieces.dtype)
            )
            buffer = (
                target if direct else torch.empty(item.lengths, dtype=pieces.dtype, device="cpu")
            )
            pieces.shards.append((buffer, tuple(item.storage_offsets)))
            targets.append((item, target, buffer))

        with job.calling():
            with job.preparing():
                bound = job.loads.bind([*tensors.items(), *restorer.targets.leaves()])
            fill(job, bound, self._source, self._saved.described)
        for item, target, buffer in targets:
            planner.commit_tensor(item, target if buffer is target else target.copy_(buffer))
        for item, value in values:
            stream = io.BytesIO()
            torch.save(value(), stream)
            stream.seek(0)
            planner.load_bytes(item, stream)
        return _done(None)
