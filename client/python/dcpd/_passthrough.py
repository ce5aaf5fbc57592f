"""The names and submodules of torch.distributed.checkpoint, under dcpd's name. That package is slow
to import, so each is fetched when it is first asked for."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import types
from typing import Any

import torch

from ._errors import derive_from_pytorchs

_THEIRS = "torch.distributed.checkpoint"

# Where dcpd has its own, wherever PyTorch has that name.
_OURS = {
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
    """An attribute of dcpd, or of one of its submodules."""
    shown = f"dcpd.{submodule}".rstrip(".")
    if not submodule and _is_submodule(name):
        return importlib.import_module(f"dcpd.{name}")
    if name == "__all__" or not name.startswith("__" if submodule else "_"):
        theirs = importlib.import_module(f"{_THEIRS}.{submodule}".rstrip("."))
        derive_from_pytorchs()
        if hasattr(theirs, name):
            home = importlib.import_module(_OURS[name], "dcpd") if name in _OURS else theirs
            return getattr(home, name)
    raise AttributeError(f"module {shown!r} has no attribute {name!r}")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It comes last, so dcpd's own modules are found before it is asked."""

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
