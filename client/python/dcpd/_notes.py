"""What a checkpoint has under NOTES, beside the state itself. docs/format.md describes it."""

import json
import zlib
from typing import Any, NamedTuple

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
