"""The states that are timed: fp32 weights with Adam's state, sharded by rows."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, empty


def llama(layers, width, inner, words):
    yield from (("embed", (words, width)), ("head", (words, width)), ("norm", (width,)))
    layer = dict.fromkeys("qkvo", (width, width))
    layer |= {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    layer |= {"n1": (width,), "n2": (width,)}
    for number in range(layers):
        yield from ((f"layers.{number}.{name}", shape) for name, shape in layer.items())


def experts(count):
    for number in range(count):
        yield f"layers.{number // 100}.experts.{number % 100}.w", (64, 64)


# The optimizer's state makes four tensors of each weight.
WORKLOADS = {
    "dense": lambda: llama(12, 1024, 2816, 32000),  # 444 tensors, 2.64 GB
    "many": lambda: experts(5000),  # 20,000 tensors, 0.25 GB
    "small": lambda: llama(2, 48, 128, 288),  # 84 tensors, 1 MB
}


def shapes_of(name, scale):
    """A `scale` below 1 takes that share of the weights, and one above repeats them."""
    shapes = list(WORKLOADS[name]())
    count = max(1, round(len(shapes) * scale))
    copies = -(-count // len(shapes))
    return [(f"{copy or ''}{key}", shape) for copy in range(copies) for key, shape in shapes][
        -count:
    ]


def bytes_of(name, scale=1):
    return sum(12 * torch.Size(shape).numel() + 4 for _, shape in shapes_of(name, scale))


def build(name, scale, dim=0):
    """Returns a state of zeros."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shapes = shapes_of(name, scale)

    def tensor(shape):
        made = empty(shape, device_mesh=mesh, placements=[Shard(min(dim, len(shape) - 1))])
        made._local_tensor.zero_()
        return made

    return {
        "model": {key: tensor(shape) for key, shape in shapes},
        "optim": {
            key: {"exp_avg": tensor(shape), "exp_avg_sq": tensor(shape), "step": torch.tensor(0.0)}
            for key, shape in shapes
        },
    }


def named_leaves(node, name=""):
    for key, item in node.items():
        if isinstance(item, dict):
            yield from named_leaves(item, f"{name}{key}.")
        else:
            yield f"{name}{key}", item


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def named_locals(state):
    return ((name, local(tensor)) for name, tensor in named_leaves(state))


def local_tensors(state):
    return [tensor for _, tensor in named_locals(state)]


def _expected(state, version):
    """Each shard's bits, which follow from its tensor, its place and the version. So any sharding
    can be checked, without a second copy. They are those of finite numbers."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for number, (_, tensor) in enumerate(named_leaves(state)):
        own = local(tensor)
        bits = torch.tensor(
            (number * 1_000_003 + version * 7919) % (1 << 29) + 1, dtype=torch.int32
        )
        for dim, stride in enumerate(tensor.stride()):
            cut = tensor.placements[0].dim == dim
            start = -(-tensor.shape[dim] // ranks) * rank if cut else 0
            places = torch.arange(start, start + own.shape[dim], dtype=torch.int32) * stride
            bits = bits[..., None] + places
        yield own.view(torch.int32), bits


def fill(state, version=0):
    for own, bits in _expected(state, version):
        own.copy_(bits)


def holds(state, version=0):
    return all(torch.equal(own, bits) for own, bits in _expected(state, version))


def as_objects(state):
    """A model and an optimizer with these tensors, for the time of their state_dict()."""
    model = torch.nn.Module()
    parameters = {}
    for key, tensor in state["model"].items():
        *path, last = key.split(".")
        module = model
        for name in path:
            if name not in module._modules:
                module.add_module(name, torch.nn.Module())
            module = module._modules[name]
        parameters[key] = torch.nn.Parameter(tensor)
        module.register_parameter(last, parameters[key])
    optimizer = torch.optim.Adam(parameters.values())
    optimizer.state.update((parameters[key], entry) for key, entry in state["optim"].items())
    return model, optimizer
