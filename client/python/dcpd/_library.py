"""The declarations of dcp.h, for ctypes, which releases the GIL in every call."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint32, c_void_p
from typing import Any

from ._paths import MAX_DEPTH


class COptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("rank", c_uint32),
        ("world_size", c_uint32),
        ("attempt", c_char_p),
        ("job", c_char_p),
        ("address", c_char_p),
        ("timeout_ms", ctypes.c_uint64),
        ("coordinator", c_char_p),
        ("many_nodes", c_int),
        ("attempt_repeats", c_int),
    )


class CRootOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("snapshots", c_int),
        ("replicas", c_int),
        ("replica_rate", ctypes.c_uint64),
        ("keep", c_uint32),
        ("keep_every", ctypes.c_uint64),
        ("reader", c_int),
    )


class COffer(ctypes.Structure):
    _fields_ = (("step", c_int64), ("in_memory", c_int), ("folder", c_char_p))


class CReport(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("bytes", ctypes.c_uint64),
        ("rank_bytes", ctypes.c_uint64),
        ("plan", ctypes.c_double),
        ("copy", ctypes.c_double),
        ("write", ctypes.c_double),
        ("commit", ctypes.c_double),
    )


class CKey(ctypes.Structure):
    _fields_ = (("kind", c_int), ("name", c_char_p), ("number", c_int64))


class CKeyRead(ctypes.Structure):
    _fields_ = (("kind", c_int), ("name", c_void_p), ("number", c_int64))


class CShard(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("offset", c_void_p),
        ("extent", c_void_p),
        ("strides", c_void_p),
        ("memory", c_int),
        ("stream", c_void_p),
    )


class CValue(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("integer", c_int64),
        ("real", ctypes.c_double),
        ("data", c_void_p),
        ("size", c_size_t),
    )


class CLeaf(ctypes.Structure):
    _fields_ = (
        ("dtype", c_int),
        ("dims", c_size_t),
        ("shape", POINTER(ctypes.c_uint64)),
        ("depth", c_size_t),
        ("path", CKeyRead * MAX_DEPTH),
    )


class CRename(ctypes.Structure):
    _fields_ = (("old", c_char_p), ("new", c_char_p))


class CFileIndex(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("index", c_uint32))


class CExport(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("out", c_char_p),
        ("key", c_char_p),
        ("dtype", c_int),
        ("max_file_size", ctypes.c_uint64),
        ("renames", POINTER(CRename)),
        ("rename_count", c_size_t),
        ("indexes", POINTER(CFileIndex)),
        ("index_count", c_size_t),
        ("copy_from", c_char_p),
        ("flags", c_uint),
    )


def open_beside(name: str, kind: type[ctypes.CDLL], instead: str | None = None) -> ctypes.CDLL:
    try:
        return kind(
            instead or os.path.join(os.path.dirname(os.path.abspath(__file__)), "lib", name)
        )
    except OSError as error:
        raise ImportError(f"dcpd cannot load {name} ({error}); install it with pip") from error


def _open_library() -> ctypes.CDLL:
    library = open_beside("libdcp.so", ctypes.CDLL, os.environ.get("DCPD_LIBRARY"))
    p = c_void_p
    signatures: dict[str, tuple[Any, ...]] = {
        "version": (c_char_p,),
        "last_error": (c_char_p,),
        "connect": (c_int, p, p),
        "disconnect": (c_int, p),
        "ticket": (c_char_p, p),
        "parse_time": (c_int, c_char_p, p),
        "steps_begin": (c_int, p),
        "steps_end": (None, p),
        "step": (c_int, p, c_int64),
        "ask_save": (c_int, p),
        "request_save": (c_int, p, c_uint),
        "dtype_by_name": (c_int, c_char_p),
        "dtype_name": (c_char_p, c_int),
        "state_new": (c_int, p),
        "state_free": (None, p),
        "state_add_tensor": (c_int, p, p, c_size_t, c_int, c_size_t, p),
        "state_add_value": (c_int, p, p, c_size_t, p),
        "state_add_shard": (c_int, p, c_int, p),
        "state_set_data": (c_int, p, p, c_size_t),
        "state_set_value": (c_int, p, c_int, p),
        "state_get_encoded": (c_int, p, c_int, p),
        "state_leaf_count": (c_size_t, p),
        "state_get_leaf": (c_int, p, c_int, p),
        "state_set_frozen": (c_int, p, c_int, c_int),
        "state_missing": (c_size_t, p, p),
        "state_saved_world_size": (c_uint32, p),
        "state_set_scaling": (c_int, p, c_uint32, c_int),
        "parse_size": (c_int, c_char_p, p),
        "save_and_export": (c_int, p, p, c_char_p, c_uint, p, p),
        "export": (c_int, p, c_char_p, p, p),
        "request_progress": (None, p, p, p),
        "request_names": (c_size_t, p, p),
        "load": (c_int, p, p, c_char_p, c_uint, p, p),
        "list": (c_int, p, c_char_p, p),
        "refuse": (c_int, p, c_char_p),
        "describe": (c_int, p, p, c_char_p, p, c_size_t, c_int, p),
        "root_open": (c_int, p, c_char_p, p),
        "root_save": (c_int, p, p, c_int64, c_uint, c_char_p, p),
        "root_close": (c_int, p, c_uint, p),
        "root_steps": (c_int, c_char_p, c_char_p, p, c_size_t),
        "resume_damaged": (c_size_t, p),
        "resume_begin": (c_int, p, c_int64, p),
        "resume_next": (c_int, p, p),
        "resume_end": (c_int, p, p),
        "request_step": (c_int64, p),
        "request_skipped": (c_int, p),
        "request_warnings": (c_size_t, p, p),
        "request_notices": (c_size_t, p, p),
        "request_report": (c_int, p, p),
        "keep_notices": (None, p),
        "wait": (c_int, p, c_int, c_int64),
        "request_confirm": (None, p, c_char_p),
        "request_free": (None, p),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, f"dcp_{name}")
        function.restype, function.argtypes = result, arguments
    return library


lib = _open_library()
