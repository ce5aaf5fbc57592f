"""Makes `ckpt_path="last"` find checkpoints in an S3 bucket.

Lightning drops the scheme from the URLs that it lists, so it finds nothing and starts a new run. It
also asks s3fs for each candidate's modification time, which a folder in a bucket does not have.
Neither a plugin nor a strategy has a say in that search, so two of Lightning's functions are
wrapped. For anything but an S3 URL, the wrappers change nothing."""

import datetime
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.connectors import checkpoint_connector

from . import _bucket, _release
from ._lightning_folders import wait_for_other_process, wait_for_saves

_RESOLVE_FOLDER = "_ModelCheckpoint__resolve_ckpt_dir"


class _CheckpointTimes:
    """Takes the place of s3fs in the search, and sees only complete checkpoints."""

    def exists(self, url: str) -> bool:
        wait_for_saves()
        wait_for_other_process(str(_bucket.as_url(url)))
        return self.modified(url) is not None

    def modified(self, url: str) -> datetime.datetime | None:
        url = str(_bucket.as_url(url))
        times = map(_bucket.modified, (url, f"{url}/{_bucket.MANIFEST}"))
        return max(filter(None, times), default=None)


def install() -> None:
    _release.require(
        "lightning", "2.6.6", ModelCheckpoint, "_find_last_checkpoints", _RESOLVE_FOLDER
    )
    find_in_folder = ModelCheckpoint._find_last_checkpoints

    def find_last_checkpoints(callback: ModelCheckpoint, trainer: Any) -> set[str]:
        url = _bucket.as_url(getattr(callback, _RESOLVE_FOLDER)(trainer))
        if not url:
            return find_in_folder(callback, trainer)
        callback._fs = get_filesystem(url)
        callback._fs.invalidate_cache()
        return {f"s3://{path}" for path in find_in_folder(callback, trainer)}

    def file_system_of(path: Any) -> Any:
        return _CheckpointTimes() if _bucket.as_url(path) else get_filesystem(path)

    ModelCheckpoint._find_last_checkpoints = find_last_checkpoints  # type: ignore[assignment, method-assign]
    vars(checkpoint_connector)["get_filesystem"] = file_system_of
