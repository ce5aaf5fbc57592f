"""Exporting a checkpoint's tensors, unsharded, as a Hugging Face folder."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from . import _native
from ._errors import CheckpointError
from ._job import find_job
from ._progress import has_terminal, wait_with_progress


@dataclass(frozen=True)
class Export:
    """The arguments of `export`, for the `export=` of a save."""

    __module__ = "dcpd"

    out: _native.Folder
    _: KW_ONLY
    key: str | None = None
    dtype: torch.dtype | None = None
    max_file_size: int | str = "5GB"
    fqn_to_index_mapping: Mapping[str, int] | None = None
    rename: Mapping[str, str] | None = None
    copy_from: _native.Folder | None = None

    def native(self, flags: int = 0) -> _native.ExportOptions:
        size = self.max_file_size
        size = _native.parse_size(size, "max_file_size") if isinstance(size, str) else int(size)
        if not 0 < size < 2**64:
            raise CheckpointError(f"max_file_size is {self.max_file_size!r}, but must be positive")
        return _native.export_options(
            _native.encode_folder(self.out),
            self.key,
            _native.float_dtype(self.dtype),
            size,
            self.rename or {},
            self.fqn_to_index_mapping or {},
            None if self.copy_from is None else _native.encode_folder(self.copy_from),
            flags,
        )


def export(
    checkpoint_id: _native.Folder,
    out: _native.Folder,
    *,
    key: str | None = None,
    dtype: torch.dtype | None = None,
    max_file_size: int | str = "5GB",
    fqn_to_index_mapping: Mapping[str, int] | None = None,
    rename: Mapping[str, str] | None = None,
    copy_from: _native.Folder | None = None,
    adapter: Any = None,
    assume_complete: bool = False,
    progress: bool | None = None,
) -> None:
    """Writes a checkpoint's tensors, whole, to safetensors files with an index, and atomically
    replaces a model that is in `out`. Involves no other rank.

    `key` selects a sub-tree, and is left out of the names, as are the levels that wrappers add.
    `rename` then maps names, or levels that they start with. Floating-point and quantized tensors
    become `dtype`. Files are split by `fqn_to_index_mapping` if that is given, or else by size.
    Config and tokenizer files come from the folder `copy_from`. A terminal shows the `progress`.
    `assume_complete` is as in `read`.

    With `adapter`, a `PeftModel` like the one that was saved, it writes that model's adapters as
    the checkpoint has them, for `PeftModel.from_pretrained`. The model does not change.
    """
    if adapter is not None:
        if fqn_to_index_mapping or rename or copy_from is not None:
            raise CheckpointError(
                "PEFT decides an adapter's names and files; with `adapter`, give only key and dtype"
            )
        # _adapter imports _load, which imports this module.
        from ._adapter import export_adapter

        _native.float_dtype(dtype)
        job = find_job(None, no_dist=True)
        export_adapter(job, checkpoint_id, os.fsdecode(out), key, dtype, adapter)
        return
    options = Export(
        out,
        key=key,
        dtype=dtype,
        max_file_size=max_file_size,
        fqn_to_index_mapping=fqn_to_index_mapping,
        rename=rename,
        copy_from=copy_from,
    ).native(_native.ASSUME_COMPLETE if assume_complete else 0)
    request = find_job(None, no_dist=True).client.export(
        _native.encode_folder(checkpoint_id), options
    )
    if has_terminal() if progress is None else progress:
        wait_with_progress(request, "exporting")
    else:
        request.wait_or_cancel(_native.DONE)
