"""NumPy's arrays are saved as tensors that share their memory, and its scalars as values."""

import sys
import types
from typing import Any

import torch

ARRAY = "numpy:ndarray"
"""The class name in the annotation of a tensor that was a NumPy array."""


def is_array(node: Any) -> bool:
    """Whether the node is a NumPy array whose bytes are all of its content, so that it holds no
    objects."""
    numpy = sys.modules.get("numpy")
    return bool(numpy and type(node) in (numpy.ndarray, numpy.memmap) and _is_bytes(node.dtype))


def _is_extension(dtype: Any) -> bool:
    return bool(dtype.type.__module__ == "ml_dtypes")


def _is_bytes(dtype: Any) -> bool:
    known = dtype.type.__module__ == "numpy" or _is_extension(dtype)
    return bool(known and dtype.itemsize and not dtype.hasobject)


def describe_dtype(dtype: Any) -> Any:
    """Returns a plain value from which `find_dtype` can make the dtype again."""
    if _is_extension(dtype):
        return f"ml_dtypes.{dtype.name}"
    if dtype.subdtype:
        return describe_dtype(dtype.subdtype[0]), dtype.subdtype[1]
    if dtype.names is None:
        return dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": list(dtype.names),
        "formats": [describe_dtype(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }


def find_dtype(described: Any) -> Any:
    import numpy

    if isinstance(described, tuple):
        described = find_dtype(described[0]), described[1]
    elif isinstance(described, dict):
        described = described | {"formats": [find_dtype(part) for part in described["formats"]]}
    elif described.startswith("ml_dtypes."):
        described = getattr(__import__("ml_dtypes"), described.removeprefix("ml_dtypes."))
    dtype = numpy.dtype(described)
    if not _is_bytes(dtype):
        raise ValueError(f"an array in it has the dtype {dtype}, which bytes cannot stand for")
    return dtype


def _torch_dtype(dtype: Any) -> torch.dtype | None:
    # torch also has dtypes for integers of a few bits, but packs them differently.
    named = dtype.kind in "biufc" or "float" in dtype.name
    found = getattr(torch, dtype.name, None) if named and dtype.isnative else None
    return found if isinstance(found, torch.dtype) and found.itemsize == dtype.itemsize else None


def can_share(array: Any) -> bool:
    """Whether a tensor can have the array's strides."""
    unit = array.itemsize if _torch_dtype(array.dtype) else 1
    return bool(array.flags.aligned and all(n >= 0 and n % unit == 0 for n in array.strides))


def as_tensor(array: Any) -> torch.Tensor:
    """Returns a view of the array if `can_share` allows it, and otherwise a copy. If torch lacks
    the dtype, each element becomes its bytes, in an extra last dimension."""
    import numpy

    if not can_share(array):
        array = array.copy()
    dtype, shape, strides = _torch_dtype(array.dtype), array.shape, array.strides
    if dtype is None:
        code, shape, strides = "|u1", (*shape, array.itemsize), (*strides, 1)
    else:
        code = "=c16" if array.itemsize == 16 else f"=i{array.itemsize}"
    # The memory gets a new description, since torch warns about read-only arrays and converts few
    # of NumPy's dtypes.
    interface = {"data": (array.ctypes.data, False), "shape": shape, "strides": strides}
    owner = types.SimpleNamespace(
        array=array, __array_interface__=interface | {"typestr": code, "version": 3}
    )
    return torch.from_numpy(numpy.asarray(owner)).view(dtype or torch.uint8)


def array_shape(dtype: Any, tensor_shape: tuple[int, ...]) -> tuple[int, ...]:
    return tensor_shape if _torch_dtype(dtype) else tensor_shape[:-1]


def reduce(value: Any) -> tuple[str, Any] | None:
    """Returns the type name and parts with which a NumPy scalar, or an array in a place where no
    tensor can be, is encoded as a value. Returns None for anything else."""
    numpy = sys.modules.get("numpy")
    scalar = numpy and isinstance(value, numpy.generic) and _is_bytes(value.dtype)
    if not scalar and not is_array(value):
        return None
    parts = describe_dtype(value.dtype), tuple(value.shape), value.tobytes()
    return "numpy.scalar" if scalar else "numpy.ndarray", parts


def rebuild(name: str, parts: Any) -> Any:
    import numpy

    dtype, shape, data = parts
    found = numpy.frombuffer(data, find_dtype(dtype)).reshape(shape).copy()
    return found if name == "numpy.ndarray" else found[()]
