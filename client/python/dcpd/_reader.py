"""PyTorch's FileSystemReader, for folders that may hold a checkpoint of dcpd's."""

import os
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.futures import Future

from ._storage import StorageReader


class FileSystemReader(filesystem.FileSystemReader):
    """Programs call `read_metadata()` to see what a checkpoint holds, and may pass the reader to
    PyTorch's own load. This subclass makes both work on dcpd's checkpoints too."""

    __module__ = "dcpd"

    _ours: StorageReader | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        is_ours = os.path.exists(os.path.join(self.path, "manifest.dcpd"))
        self._ours = StorageReader(self.path) if is_ours else None
        return self._ours.read_metadata() if self._ours else super().read_metadata(*args, **kwargs)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if not self._ours:
            super().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        return (self._ours.read_data if self._ours else super().read_data)(plan, planner)
