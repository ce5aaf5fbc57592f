"""Listing, deleting and copying the files around checkpoints in an S3 bucket.

The daemon saves and loads checkpoints. The frameworks also treat them as folders, and those
operations go through s3fs, which Lightning and torchtitan need for a URL in any case. Only the
single-file functions of s3fs are used, since the others expand wildcards in names."""

import contextlib
import datetime
import errno
import os
import pathlib
import re
import urllib.parse
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._errors import CheckpointError

MANIFEST = "manifest.dcpd"
_CONCURRENT_REQUESTS = 16


def as_url(path: Any) -> str | None:
    """Returns "s3://BUCKET/PREFIX", or None if `path` is no S3 URL. It also accepts a URL in which
    pathlib has merged the two slashes."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or text[:4].lower() != "s3:/":
        return None
    return "s3://" + "/".join(filter(None, text[4:].split("/")))


def file_system() -> Any:
    try:
        import s3fs
    except ImportError as error:
        raise CheckpointError(
            "dcpd's framework integrations need s3fs for an s3:// URL; install dcpd[s3]",
            errno.ENOTSUP,
        ) from error
    if not s3fs.__version__.startswith("20"):
        raise CheckpointError(
            f"s3fs {s3fs.__version__} is too old for dcpd's integrations; install dcpd[s3]",
            errno.ENOTSUP,
        )
    # The daemon changes the bucket without s3fs knowing, so a cached listing would be wrong.
    return s3fs.S3FileSystem(use_listings_cache=False)


def _request(operation: str, url: str, **arguments: Any) -> Any:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return file_system().call_s3(operation, Bucket=bucket, Key=key, **arguments)


def _for_each(function: Callable[[str], Any], names: Iterable[str]) -> None:
    remaining = list(names)
    try:
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS, "dcpd-s3") as pool:
            results = [pool.submit(function, name) for name in remaining]
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        for name in remaining:
            function(name)
        return
    for result in results:
        result.result()


def entries(url: str) -> dict[str, datetime.datetime | None]:
    """Maps each name directly under `url` to its modification time, or to None for a folder."""
    prefix = url.removeprefix("s3://") + "/"
    try:
        listed = file_system().ls(url, detail=True)
    except FileNotFoundError:
        return {}
    return {
        entry["name"].removeprefix(prefix): entry.get("LastModified")
        for entry in listed
        if entry["name"].startswith(prefix) and entry["name"] != prefix
    }


def files_under(url: str) -> list[str]:
    """Returns the relative paths of all objects under `url`, at any depth."""
    prefix = url.removeprefix("s3://") + "/"
    try:
        keys = file_system().find(url)
    except FileNotFoundError:
        return []
    return [key.removeprefix(prefix) for key in keys if key.startswith(prefix) and key[-1] != "/"]


def modified(url: str) -> datetime.datetime | None:
    """Returns the modification time of an object, or None if there is no such object."""
    if url.count("/") < 3:
        return None
    try:
        time: datetime.datetime = _request("head_object", url)["LastModified"]
    except FileNotFoundError:
        return None
    return time


def read(url: str, size: int | None = None) -> bytes:
    """With a `size`, reads only the start of the object."""
    content: bytes = file_system().cat_file(url, start=0 if size else None, end=size)
    return content


def write(url: str, content: bytes) -> None:
    _request("put_object", url, Body=content)


def remove_file(url: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _request("delete_object", url)


def rename_file(source: str, target: str) -> None:
    """Copies the object on the server, and then deletes it."""
    file_system().cp_file(source, target)
    remove_file(source)


def upload(folder: pathlib.Path, url: str, wanted: Callable[[str], bool] = bool) -> None:
    """Uploads the files under `folder` whose relative paths are `wanted`."""
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    _for_each(
        lambda name: file_system().put_file(str(folder / name), f"{url}/{name}"),
        filter(wanted, names),
    )


def download(url: str, folder: pathlib.Path, wanted: Callable[[str], bool] = bool) -> list[str]:
    """Downloads the objects under `url` whose relative paths are `wanted`, and returns those."""

    def download_file(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        file_system().get_file(f"{url}/{name}", str(folder / name))

    names = [name for name in files_under(url) if wanted(name)]
    # A key is any text, and must not lead out of the folder.
    names = [name for name in names if not {"", ".."} & set(name.split("/"))]
    _for_each(download_file, names)
    return names


def is_checkpoint_file(name: str) -> bool:
    """Whether the daemon writes a file of this name as part of a checkpoint."""
    return name in (MANIFEST, ".metadata") or bool(re.match(r"shard-\d+-model-|\.dcpd-", name))


def _unfinished_uploads(url: str, names: Iterable[str]) -> list[tuple[str, str]]:
    """Returns the URL and the id of each multipart upload that the daemon has recorded among these
    names. common/store/s3/upload.c writes the records."""
    uploads = []
    for name in names:
        folder, _, base = f"{url}/{name}".rpartition("/")
        if base.startswith(".dcpd-") and base.endswith(".unfinished"):
            with contextlib.suppress(FileNotFoundError):
                record = re.fullmatch(r"uploadId=(.*)\n(.+)", read(f"{url}/{name}").decode())
                if record:
                    uploads.append((f"{folder}/{record[2]}", urllib.parse.unquote(record[1])))
    return uploads


def upload_progress(url: str) -> int:
    """Returns how many parts the unfinished uploads in a folder have so far. Listings do not show
    parts. Uploads whose parts may not be listed count as having none."""
    count = 0
    for target, upload_id in _unfinished_uploads(url, entries(url)):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            page = {"IsTruncated": True, "NextPartNumberMarker": 0}
            while page.get("IsTruncated"):
                marker = page["NextPartNumberMarker"]
                parts = _request("list_parts", target, UploadId=upload_id, PartNumberMarker=marker)
                count, page = count + len(parts.get("Parts", ())), parts
    return count


def remove_folder(url: str, wanted: Callable[[str], bool] = bool) -> None:
    """Deletes the objects under `url` whose relative paths are `wanted`. At no point does the
    remainder look like a checkpoint.

    Unfinished uploads are aborted first, so that a paused daemon can no longer commit a manifest
    whose shards are gone. Then the manifests go, and only then the other files."""
    names = [*filter(wanted, files_under(url))]
    if uploads := _unfinished_uploads(url, names):
        for target, upload_id in uploads:
            with contextlib.suppress(FileNotFoundError):
                _request("abort_multipart_upload", target, UploadId=upload_id)
        names = [*filter(wanted, files_under(url))]
    for marker in (".metadata", MANIFEST):
        for name in [name for name in names if name.rpartition("/")[2] == marker]:
            remove_file(f"{url}/{name}")
            names.remove(name)
    _for_each(lambda name: remove_file(f"{url}/{name}"), names)


def copy_checkpoint(source: str, target: str) -> None:
    """Copies a checkpoint on the server, the manifest last."""

    def copy(name: str) -> None:
        file_system().cp_file(f"{source}/{name}", f"{target}/{name}")

    _for_each(copy, (name for name in entries(source) if name.startswith("shard-")))
    copy(MANIFEST)
