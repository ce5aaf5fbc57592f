"""Annotations: what a checkpoint records under the key ANNOTATIONS, beside the state itself.
docs/format.md describes them."""

import json
import zlib
from typing import Any, NamedTuple

from ._errors import CheckpointError
from ._paths import ANNOTATIONS, Key, Path, Position, dotted
from ._shards import is_dtensor, is_sharded

NODES = (ANNOTATIONS, "nodes")
"""The facts about a node that its leaves do not show: its class, its original key, its length, or
the dtypes of an optimizer's parameters."""
GROUPS = (ANNOTATIONS, "groups")
"""Each rank's parameter groups."""
TENSORS = (ANNOTATIONS, "tensors")
"""Which tensors were buffers of modules, and how DTensors were sharded."""
TYPES = (ANNOTATIONS, "types")
"""The classes of mappings by their dotted names. Only checkpoints that release 0.3 wrote have
this."""
# The coordinator adds DIFFERING and RANKS for a leaf whose content differs between the ranks.
DIFFERING = (ANNOTATIONS, "differing")
"""An empty leaf that names the lowest rank which holds the leaf. That rank's content is at the
usual path."""
RANKS = (ANNOTATIONS, "ranks")
"""The contents of the other ranks."""


def annotation_path(path: Path, aspect: str) -> Path:
    """Returns the path of a node's annotation. It contains the node's dotted name, so that a load
    can select both together, and the length or kind of each key, which tells the key "a.b" from the
    keys "a", "b"."""
    shape = (
        len(key) if isinstance(key, str) else "i" if isinstance(key, int) else f"p{key.kind}"
        for key in path
    )
    return (*NODES, dotted(path), ",".join(map(str, shape)), aspect)


def parse_annotation_path(annotation: Path) -> tuple[Path, str]:
    """Returns the path and the aspect that were given to annotation_path()."""
    try:
        name, shape, aspect = map(str, annotation[len(NODES) :])
        path: list[Key] = []
        for code in filter(None, shape.split(",")):
            text = name[: int(code)] if code.isdigit() else name.partition(".")[0]
            name = name[len(text) + 1 :]
            if code.isdigit():
                path.append(text)
            else:
                path.append(int(text) if code == "i" else Position(int(code[1:]), int(text)))
    except ValueError:
        raise CheckpointError(f"the annotation '{dotted(annotation)}' is malformed") from None
    return tuple(path), aspect


class Sharding(NamedTuple):
    """How a DTensor is sharded, without the ranks of its mesh."""

    mesh_shape: tuple[int, ...]
    mesh_names: tuple[str, ...]
    placements: tuple[tuple[int, int], ...]
    """For each dimension of the mesh: the tensor dimension that it shards, or -1, and the split
    factor."""


def sharding_of(tensor: Any) -> Sharding:
    """A ShardedTensor has no mesh, so the result's fields are empty for one."""
    if not is_dtensor(tensor):
        return Sharding((), (), ())
    mesh = tensor.device_mesh
    placements = ((getattr(p, "dim", -1), getattr(p, "split_factor", 1)) for p in tensor.placements)
    return Sharding(tuple(mesh.shape), tuple(mesh.mesh_dim_names or ()), tuple(placements))


class TensorAnnotations:
    """The decoded TENSORS annotations of one or several ranks."""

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
            raise CheckpointError(
                f"the annotation '{dotted(TENSORS)}' is malformed: {error}"
            ) from error


def pack_tensor_annotations(leaves: list[tuple[Path, Any]], buffers: list[Path]) -> bytes:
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
