"""What a checkpoint has under NOTES, beside the state itself. docs/format.md describes it."""

import contextlib
import gc
import json
import weakref
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ._errors import CheckpointError
from ._paths import NOTES, Key, Path, Position, dotted
from ._shards import is_dtensor, is_sharded

NODES = (NOTES, "nodes")
"""What the paths and leaves do not tell of a node: its class, key, length or parameters' dtypes."""
GROUPS = (NOTES, "groups")
"""Each rank's parameter groups."""
TENSORS = (NOTES, "tensors")
"""Which tensors were buffers of modules, and how DTensors were sharded."""
TYPES = (NOTES, "types")
"""In checkpoints of release 0.3, the classes of mappings by their dotted names."""
# The coordinator adds these two for a leaf that the ranks hold with different contents.
DIFFERING = (NOTES, "differing")
"""An empty leaf under the lowest rank that holds it, whose content is at the usual path."""
RANKS = (NOTES, "ranks")
"""The contents of the other ranks."""


def node_note(path: Path, aspect: str) -> Path:
    """Its name lets a load select it with its node, and the shape tells "a.b" from "a", "b"."""
    shape = (
        len(key) if isinstance(key, str) else "i" if isinstance(key, int) else f"p{key.kind}"
        for key in path
    )
    return (*NODES, dotted(path), ",".join(map(str, shape)), aspect)


def noted_node(note: Path) -> tuple[Path, str]:
    """The reverse of node_note()."""
    try:
        name, shape, aspect = map(str, note[len(NODES) :])
        path: list[Key] = []
        for code in filter(None, shape.split(",")):
            text = name[: int(code)] if code.isdigit() else name.partition(".")[0]
            name = name[len(text) + 1 :]
            if code.isdigit():
                path.append(text)
            else:
                path.append(int(text) if code == "i" else Position(int(code[1:]), int(text)))
    except ValueError:
        raise CheckpointError(f"the note '{dotted(note)}' is malformed") from None
    return tuple(path), aspect


class Sharding(NamedTuple):
    """That of a DTensor, without the ranks of its mesh."""

    mesh_shape: tuple[int, ...]
    mesh_names: tuple[str, ...]
    placements: tuple[tuple[int, int], ...]
    """For each dimension of the mesh: the tensor's that it shards or -1, and the split factor."""


def sharding_of(tensor: Any) -> Sharding:
    """A ShardedTensor has no mesh, so its fields are empty."""
    if not is_dtensor(tensor):
        return Sharding((), (), ())
    mesh = tensor.device_mesh
    placements = ((getattr(p, "dim", -1), getattr(p, "split_factor", 1)) for p in tensor.placements)
    return Sharding(tuple(mesh.shape), tuple(mesh.mesh_dim_names or ()), tuple(placements))


class TensorNotes:
    """The content of TENSORS, of one rank or of several."""

    def __init__(self) -> None:
        self.buffers: set[str] = set()
        self.shardings: dict[str, Sharding] = {}

    def add(self, packed: bytes) -> None:
        try:
            found = json.loads(zlib.decompress(packed))
            self.buffers.update(found["buffers"])
            for (shape, names, placements), tensors in found["shardings"]:
                sharding = Sharding(tuple(shape), tuple(names), tuple(map(tuple, placements)))
                self.shardings |= dict.fromkeys(tensors, sharding)
        except (zlib.error, ValueError, TypeError, KeyError) as error:
            raise CheckpointError(f"the note '{dotted(TENSORS)}' is malformed: {error}") from error


def _storage_of(tensor: Any) -> int | None:
    with contextlib.suppress(RuntimeError, ValueError):
        return int(tensor.untyped_storage()._cdata)
    return None


class BufferFinder:
    """Tells the buffers of modules from other tensors. A state often has only the result of a
    state_dict(), which does not say so. Hence this looks at all modules of the process."""

    def __init__(self) -> None:
        self._modules: list[weakref.ref[torch.nn.Module]] = []
        self._searched_for: set[Key] = set()

    def among(self, leaves: Iterable[tuple[Path, Any]]) -> list[Path]:
        plain = [
            (path, leaf)
            for path, leaf in leaves
            if isinstance(leaf, torch.Tensor) and not is_dtensor(leaf)
        ]
        keys = {path[0] for path, _ in plain}
        # The search takes about 0.1 s, which a state that grows must not cost at each save.
        if not keys <= self._searched_for or any(known() is None for known in self._modules):
            self._searched_for |= keys
            found = (any_ for any_ in gc.get_objects() if issubclass(type(any_), torch.nn.Module))
            self._modules = [weakref.ref(m) for m in found if vars(m).get("_buffers")]
        modules = filter(lambda module: module is not None, (known() for known in self._modules))
        buffers = (b for module in modules for b in vars(module)["_buffers"].values())
        storages = {_storage_of(buffer) for buffer in buffers if buffer is not None} - {None}
        return [path for path, leaf in plain if storages and _storage_of(leaf) in storages]


def pack_tensor_notes(leaves: list[tuple[Path, Any]], buffers: list[Path]) -> bytes:
    by_spec: dict[Any, tuple[Any, list[str]]] = {}
    for path, leaf in leaves:
        if is_dtensor(leaf):
            key = id(leaf._spec.mesh), leaf._spec.placements
            by_spec.setdefault(key, (leaf, []))[1].append(dotted(path))
        elif is_sharded(leaf):
            by_spec.setdefault(None, (leaf, []))[1].append(dotted(path))
    found = {
        "buffers": sorted(map(dotted, buffers)),
        "shardings": sorted((sharding_of(one), sorted(names)) for one, names in by_spec.values()),
    }
    return zlib.compress(json.dumps(found).encode(), 1)
