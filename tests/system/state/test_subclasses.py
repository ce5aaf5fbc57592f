"""Tensor subclasses, as torchao makes them."""

import dcpd
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import assert_same, on_ranks, raises
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

pytestmark = [pytest.mark.usefixtures("daemon", "eager"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def eager():
    """torchao's optimizers compile their step. Importing it here spares each rank that."""
    import torchao.float8
    import torchao.optim  # noqa: F401

    with torch.compiler.set_stance("force_eager"):
        yield


def build(seed, optimizer, float8=False):
    import torchao.optim
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 96), nn.Linear(96, 48))
    if float8:
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        convert_to_float8_training(model, config=config)
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    kind = getattr(torchao.optim, optimizer, None) or getattr(torch.optim, optimizer)
    return {"model": model, "optim": kind(model.parameters())}


def train(state, steps):
    losses = []
    for _ in range(steps):
        loss = state["model"](torch.linspace(-1, 1, 16 * 256).view(16, 256)).square().mean()
        loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
        losses.append(loss.item())
    return losses


def inner_tensors(node):
    if isinstance(node, dict):
        return {key: inner_tensors(item) for key, item in node.items()}
    if hasattr(node, "__tensor_flatten__"):
        names, context = node.__tensor_flatten__()
        return [type(node), context, {name: getattr(node, name) for name in names}]
    return node


@pytest.mark.parametrize(
    ("optimizer", "float8"), [("AdamW8bit", False), ("AdamW4bit", False), ("AdamW", True)]
)
def test_training_resumes_and_moves_between_world_sizes(tmp_path, optimizer, float8):
    @on_ranks(2)
    def _(rank):
        train(state := build(0, optimizer, float8), 2)
        dcpd.save(state, tmp_path / "2")
        model, moments = get_state_dict(state["model"], state["optim"])
        dcp.save({"model": model, "optim": moments}, checkpoint_id=tmp_path / "torch_dcp")
        expected = train(state, 3)
        for folder in ("2", "torch_dcp"):
            for target in (build(1, optimizer, float8), state):
                assert dcpd.load(target, tmp_path / folder) == dcpd.LoadResult([], [])
                assert train(target, 3) == expected

    for count, source in ((3, "torch_dcp"), (1, "3"), (3, "1")):

        @on_ranks(count)
        def _(rank, count=count, source=source):
            dcpd.load(state := build(1, optimizer, float8), tmp_path / source)
            dcpd.save(state, tmp_path / str(count))
            first, again = (dcpd.read(tmp_path / name) for name in ("2", str(count)))
            moment = first["optim"]["state"]["0.weight"]["exp_avg"]
            assert type(moment).__name__.startswith("Tensor" if float8 else "OptimState")
            for key in ("state", "param_groups"):
                again["optim"][key] = in_order(again["optim"][key], first["optim"][key])
            assert_same(inner_tensors(again), inner_tensors(first))
            assert type(first["model"]["0.weight"]) is torch.Tensor
            train(state, 1)


def in_order(found, like):
    if isinstance(like, dict):
        assert found.keys() == like.keys()
        return {key: in_order(found[key], item) for key, item in like.items()}
    return list(map(in_order, found, like)) if isinstance(like, list) else found


def test_a_subclass_is_filled_only_if_all_else_about_it_fits(tmp_path):
    from torchao.optim.subclass_8bit import OptimState8bit

    @on_ranks(1)
    def _(rank):
        saved, own = OptimState8bit.zeros((2, 256)), OptimState8bit.zeros((2, 256))
        saved.copy_(torch.randn(2, 256))
        dcpd.save({"x": saved, "plain": torch.ones(2, 256)}, tmp_path)
        dcpd.load({"x": own}, tmp_path)
        assert_same(own.dequantize(), saved.dequantize())
        with raises(r"'x' was saved as a tensor subclass with the context \[True.* has \[False"):
            dcpd.load({"x": OptimState8bit.zeros((2, 256), signed=False)}, tmp_path)
        with raises("'plain' was saved as a plain tensor.*convert it then"):
            dcpd.load({"plain": own}, tmp_path)
