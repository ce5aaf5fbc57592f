"""Reads the folder and the options out of torch DCP's writers, readers and planners. dcpd never
runs these objects."""

import errno
import os
import pathlib
from typing import Any, NamedTuple

from . import _native
from ._errors import CheckpointError
from ._export import Export
from ._job import find_job
from ._native import Source

__all__ = ["Destination", "Source", "destination_of", "source_of"]

# The subfolder for the temporary checkpoint from which the files of a plain
# HuggingFaceStorageWriter are exported.
_EXPORT_SOURCE = b".dcpd-staging"

_PATHS = (str, bytes, pathlib.PurePath)
_WRITERS = ("FileSystemWriter", "FsspecWriter", "HuggingFaceStorageWriter", "StorageWriter")
_READERS = ("FileSystemReader", "FsspecReader", "BroadcastingTorchSaveReader", "StorageReader")


class Destination(NamedTuple):
    folder: bytes
    export: _native.ExportOptions | None = None


def holds_checkpoint(folder: bytes) -> bool:
    """Whether a folder has a checkpoint of dcpd's or of torch DCP's. A folder that cannot be read
    counts as having one."""
    if _native.is_url(folder):
        try:
            names = find_job(None, no_dist=True).client.list_names(folder)
        except CheckpointError as error:
            # A snapshot that a resume offers cannot be listed, and is always a checkpoint.
            if error.errno not in (errno.ENOTSUP, errno.ESTALE):
                raise
            return True
        return "manifest.dcpd" in names or ".metadata" in names
    for name in (b"manifest.dcpd", b".metadata"):
        try:
            os.lstat(os.path.join(folder, name))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR):
                continue
        return True
    return False


def _kind_of(given: Any, argument: str, *known: str) -> str | None:
    """Returns the name of the object's class, which must be one of `known`. Subclasses are
    rejected, since dcpd would ignore what they override."""
    if given is None:
        return None
    kind = type(given)
    ours = kind.__module__ == "dcpd" or kind.__module__.startswith("torch.distributed.checkpoint.")
    if not ours or kind.__name__ not in known:
        raise CheckpointError(
            f"{argument} is a {kind.__module__}.{kind.__qualname__}, and dcpd takes only "
            f"{', '.join(known)}; to keep your own class, call PyTorch's function, with "
            "dcpd.StorageWriter or dcpd.StorageReader if the class is a planner",
            errno.ENOTSUP,
        )
    return kind.__name__


def _folder_of(checkpoint_id: _native.Folder | None, storage: Any, argument: str) -> bytes:
    path = checkpoint_id
    if path is None:
        path = getattr(storage, "path", None) or getattr(storage, "checkpoint_id", None)
    if path is None:
        raise CheckpointError(f"give a checkpoint_id or a {argument}")
    folder = _native.encode_folder(path)
    # fsspec has removed the scheme from the path.
    protocols = getattr(getattr(getattr(storage, "fs", None), "fs", None), "protocol", "file")
    if checkpoint_id is None and "file" not in protocols:
        scheme = protocols if isinstance(protocols, str) else protocols[0]
        return folder if b"://" in folder else scheme.encode() + b"://" + folder.lstrip(b"/")
    # pathlib has turned the URL into "s3:/bucket".
    scheme, separator, rest = folder.partition(b":/")
    if checkpoint_id is None and separator and scheme.isalnum() and not rest.startswith(b"/"):
        return scheme + b"://" + rest
    return folder


def destination_of(
    checkpoint_id: _native.Folder | None, writer: Any, planner: Any, export: Any
) -> Destination:
    no_options = writer is None and planner is None and export is None
    if no_options and isinstance(checkpoint_id, _PATHS):
        return Destination(_native.encode_folder(checkpoint_id))
    _kind_of(planner, "planner", "DefaultSavePlanner")
    if writer is None and hasattr(checkpoint_id, "write_data"):
        checkpoint_id, writer = None, checkpoint_id
    kind = _kind_of(writer, "storage_writer", *_WRITERS)
    folder = _folder_of(checkpoint_id, writer, "storage_writer")
    if extensions := getattr(getattr(writer, "transforms", None), "extensions", None):
        raise CheckpointError(f"dcpd does not apply the extension {type(extensions[0]).__name__}")
    if not getattr(writer, "overwrite", True) and holds_checkpoint(folder):
        raise CheckpointError(
            f"{os.fsdecode(folder)} holds a checkpoint, and the storage_writer has overwrite=False",
            errno.EEXIST,
        )

    if kind != "HuggingFaceStorageWriter" or (
        writer.save_distributed and not writer.enable_consolidation
    ):
        if export is not None and not isinstance(export, Export):
            export = Export(export)
        return Destination(folder, export and export.native())
    if export is not None:
        raise CheckpointError("export cannot be given with a storage_writer that exports already")
    out = writer.consolidated_output_path if writer.enable_consolidation else folder
    whole = Export(out, max_file_size=2**62, fqn_to_index_mapping=writer.fqn_to_index_mapping)
    if writer.enable_consolidation:
        return Destination(folder, whole.native(_native.KEEP_WRAPPERS))
    flags = _native.KEEP_WRAPPERS | _native.DISCARD_SOURCE
    return Destination(os.path.join(folder, _EXPORT_SOURCE), whole.native(flags))


def source_of(
    checkpoint_id: _native.Folder | None,
    reader: Any,
    planner: Any,
    strict: bool,
    dequantize: bool,
    block_size: int | None,
) -> Source:
    if reader is None and hasattr(checkpoint_id, "read_metadata"):
        checkpoint_id, reader = None, checkpoint_id
    if _kind_of(planner, "planner", "DefaultLoadPlanner", "DynamicMetaLoadPlanner"):
        strict = strict and not planner.allow_partial_load
    quantized, plain = "QuantizedHuggingFaceStorageReader", "HuggingFaceStorageReader"
    kind = _kind_of(reader, "storage_reader", *_READERS, plain, quantized)
    through = 0
    if kind == quantized:
        through = _native.float_dtype(reader.target_dtype)
        # The reader's default, 128, cannot be told from a user's choice, so config.json takes
        # precedence over it.
        block_size = block_size or (None if reader.block_size == 128 else reader.block_size)
    if block_size is not None and not (isinstance(block_size, int) and 0 < block_size < 2**32):
        raise CheckpointError(f"block_size is {block_size!r}, but must be a positive integer")
    return Source(
        _folder_of(checkpoint_id, reader, "storage_reader"),
        strict,
        dequantize and kind != plain,
        block_size or 0,
        through,
        getattr(reader, "allow_pickle", False),
    )
