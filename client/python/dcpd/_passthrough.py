"""Offers the names and submodules of torch.distributed.checkpoint under `dcpd`. That package is
slow to import, so each name is fetched on first use."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import types
from typing import Any

import torch

from ._errors import derive_from_torch_exception

_TORCH_DCP = "torch.distributed.checkpoint"

# The names for which dcpd has a replacement, with its module. They are replaced in every submodule.
_REPLACEMENTS = {
    "FileSystemReader": "._reader",
    "async_save": "._save",
    "load": "._load",
    "load_sharded_optimizer_state_dict": "._load",
    "load_state_dict": "._deprecated",
    "save": "._save",
    "save_state_dict": "._deprecated",
}


def _is_submodule(name: str) -> bool:
    folder = os.path.join(os.path.dirname(torch.__file__), "distributed", "checkpoint")
    return not name.startswith("_") and os.path.isfile(os.path.join(folder, f"{name}.py"))


def fetch(submodule: str, name: str) -> Any:
    """Returns the attribute `name` of `dcpd.submodule`, or of `dcpd` if `submodule` is empty."""
    shown = f"dcpd.{submodule}".rstrip(".")
    if not submodule and _is_submodule(name):
        return importlib.import_module(f"dcpd.{name}")
    if name == "__all__" or not name.startswith("__" if submodule else "_"):
        torch_module = importlib.import_module(f"{_TORCH_DCP}.{submodule}".rstrip("."))
        derive_from_torch_exception()
        if hasattr(torch_module, name):
            home = (
                importlib.import_module(_REPLACEMENTS[name], "dcpd")
                if name in _REPLACEMENTS
                else torch_module
            )
            return getattr(home, name)
    raise AttributeError(f"module {shown!r} has no attribute {name!r}")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports `dcpd.NAME` for PyTorch's submodules. It is the last finder, so dcpd's own modules
    take precedence."""

    def find_spec(
        self, fullname: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package == "dcpd" and _is_submodule(name):
            return importlib.util.spec_from_loader(fullname, self)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        submodule = module.__name__.partition(".")[2]
        vars(module)["__getattr__"] = lambda name: fetch(submodule, name)


sys.meta_path.append(_Finder())
