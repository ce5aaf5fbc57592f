"""What is remembered from one call to the next must never outlive a change of the state."""

import random

import dcpd
import torch
import torch.distributed as dist
from harness import assert_same, numbered, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def swap_data(tensor, data):
    tensor.data = data
    return tensor


# Most of these changes keep the object, the address, or the number of bytes.
CHANGES = {
    "nothing": lambda t: t,
    "in place": lambda t: t.add_(1),
    "new object": lambda t: t.detach(),
    "new memory": lambda t: swap_data(t, t + 1),
    "new storage": lambda t: t.set_(t + 2),
    "transposed in place": lambda t: t.t_(),
    "reshaped in place": lambda t: swap_data(t, t.reshape(t.shape[::-1])),
    "other dtype": lambda t: t.view(torch.int32 if t.is_floating_point() else torch.float32),
    "shifted": lambda t: swap_data(t, torch.cat([t, t + 3])[1 : len(t) + 1]),
    "with gaps": lambda t: swap_data(t, t.repeat_interleave(2, 1)[:, ::2]),
    "negated lazily": torch._neg_view,
    "copied lazily": lambda t: t.resolve_neg()._lazy_clone(),
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=False),
}


def change(draw, state):
    key = draw.choice(list(state))
    what = draw.choice([*CHANGES, "renamed", "moved last", "swapped"])
    if what == "renamed":
        state.update({f"{k}x" if k == key else k: state.pop(k) for k in list(state)})
    elif what == "moved last":
        state[key] = state.pop(key)
    elif what == "swapped":
        other = draw.choice(list(state))
        state[key], state[other] = state[other], state[key]
    else:
        tensor = state[key]
        state[key] = CHANGES[what](tensor.resolve_neg() if what == "other dtype" else tensor)


def plain(state):
    return {key: tensor.detach().resolve_neg().clone() for key, tensor in state.items()}


def test_saves_and_loads_follow_every_change_of_a_tensor(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        draw = random.Random(8)
        state = {f"t{n}": numbered(4, 4 + n // 2, start=100 * n).float() for n in range(4)}
        for _ in range(150):
            change(draw, state)
            expected = plain(state)
            dcpd.save({"model": state}, tmp_path)
            # A twin that still shares the memory must not be written to.
            twins = {key: tensor.resolve_neg()._lazy_clone() for key, tensor in state.items()}
            dcpd.save({"model": {k: t + 5 for k, t in expected.items()}}, tmp_path / "other")
            dcpd.load({"model": state}, tmp_path / "other")
            assert_same(plain(state), {k: t + 5 for k, t in expected.items()})
            assert_same(plain(twins), expected)
            dcpd.load({"model": state}, tmp_path)
            assert_same(plain(state), expected)
            dcpd.save({"model": state}, tmp_path)


def test_a_sharding_may_change_while_the_local_tensor_stays(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        forward = init_device_mesh("cpu", (2,))
        backward = dist.DeviceMesh("cpu", [1, 0])
        parts = [numbered(3, 3, start=100 * n) for n in range(2)]
        for mesh, placement, whole in [
            (forward, Shard(0), torch.cat(parts)),
            (forward, Shard(0), torch.cat(parts)),
            (forward, Shard(1), torch.cat(parts, 1)),
            (backward, Shard(1), torch.cat(parts[::-1], 1)),
            (forward, Replicate(), parts[0]),
        ]:
            dcpd.save({"w": DTensor.from_local(parts[rank], mesh, [placement])}, tmp_path)
            assert_same(dcpd.read(tmp_path), {"w": whole})

        # The same local shape at another offset.
        for rows in (6, 5, 6):
            whole = numbered(rows, 3, start=rows)
            dcpd.save({"w": distribute_tensor(whole, forward, [Shard(0)])}, tmp_path)
            assert_same(dcpd.read(tmp_path), {"w": whole})
