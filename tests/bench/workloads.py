"""The two states that are timed: fp32 weights with Adam's state, sharded by rows."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, empty


def dense():
    """The shape of a 12-layer Llama: 444 tensors and 2.64 GB with the optimizer's."""
    width, inner, words = 1024, 2816, 32000
    yield from (("embed", (words, width)), ("head", (words, width)), ("norm", (width,)))
    layer = dict.fromkeys("qkvo", (width, width))
    layer |= {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    layer |= {"n1": (width,), "n2": (width,)}
    for number in range(12):
        yield from ((f"layers.{number}.{name}", shape) for name, shape in layer.items())


def many():
    """A mixture of experts: 20,000 small tensors with the optimizer's."""
    for number in range(5000):
        yield f"layers.{number // 100}.experts.{number % 100}.w", (64, 64)


WORKLOADS = {"dense": dense, "many": many}


def build(name, scale):
    """With `scale` below 1, only that share of the weights."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shapes = list(WORKLOADS[name]())
    shapes = shapes[-max(1, round(len(shapes) * scale)) :]

    def tensor(shape):
        made = empty(shape, device_mesh=mesh, placements=[Shard(0)])
        made.to_local().uniform_()
        return made

    return {
        "model": {key: tensor(shape) for key, shape in shapes},
        "optim": {
            key: {"exp_avg": tensor(shape), "exp_avg_sq": tensor(shape), "step": torch.tensor(7.0)}
            for key, shape in shapes
        },
    }


def local_tensors(node):
    if isinstance(node, dict):
        return [tensor for item in node.values() for tensor in local_tensors(item)]
    return [node.to_local() if isinstance(node, DTensor) else node]
