"""Conversions between checkpoints and files of torch.save, as in PyTorch's module of this name."""

import argparse
from typing import Any

import torch

from . import _native, _passthrough
from ._load import read
from ._save import save


def dcp_to_torch_save(
    dcp_checkpoint_dir: _native.Folder, torch_save_path: Any, *, allow_pickle: bool = False
) -> None:
    """Writes all of a checkpoint, with whole tensors, as one file. Involves no other rank."""
    torch.save(read(dcp_checkpoint_dir, allow_pickle=allow_pickle), torch_save_path)


def torch_save_to_dcp(
    torch_save_path: _native.Folder,
    dcp_checkpoint_dir: _native.Folder,
    *,
    allow_pickle: bool = False,
) -> None:
    """Saves the dict in a file as a checkpoint of dcpd's. Involves no other rank."""
    state = read(torch_save_path, allow_pickle=allow_pickle)
    save(state, dcp_checkpoint_dir, no_dist=True, allow_pickle=allow_pickle)


def __getattr__(name: str) -> Any:
    return _passthrough.fetch("format_utils", name)


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dcpd.format_utils", description=__doc__)
    parser.add_argument("mode", choices=["torch_to_dcp", "dcp_to_torch"])
    parser.add_argument("src")
    parser.add_argument("dst")
    parser.add_argument("--allow-pickle", action="store_true", help="run code from a trusted src")
    given = parser.parse_args()
    convert = torch_save_to_dcp if given.mode == "torch_to_dcp" else dcp_to_torch_save
    convert(given.src, given.dst, allow_pickle=given.allow_pickle)


if __name__ == "__main__":
    _main()
