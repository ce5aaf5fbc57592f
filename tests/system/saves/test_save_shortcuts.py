"""What a rank remembers or skips in order to save quickly never changes what is saved."""

import dcpd
import pytest
import torch
from harness import on_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def test_each_save_has_the_keys_and_tensors_of_its_own_call(daemon, tmp_path):
    a, b, c = (torch.full((3,), float(number)) for number in range(3))
    states = [
        {"m": {"a": a, "b": b}, "c": c},
        {"m": {"b": b, "a": a}, "c": c},
        {"m": {"b": a, "a": b}, "c": c},
        {"n": {"b": a, "a": b}, "c": c[:2]},
        {"n": {"b": {"a": torch._neg_view(c)}}},
        {"n": {"b": {"a": c}}, "m": {"a": a, "b": b}},
    ]

    @on_ranks(1)
    def _(rank):
        for number, state in enumerate(states):
            dcpd.save(state, tmp_path / str(number))
            torch.testing.assert_close(dcpd.read(tmp_path / str(number)), state, rtol=0, atol=0)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_changing_fsdp2_model_is_saved_as_its_state_dict_has_it(daemon, tmp_path, lazy):
    def add_doubled_weight(module, state, prefix, metadata):
        assert not any(tensor.requires_grad for tensor in state.values())
        state[f"{prefix}doubled"] = state[f"{prefix}weight"] * 2

    @on_ranks(2)
    def _(rank):
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (2,))
        model = nn.Sequential(nn.Linear(4, 4), checkpoint_wrapper(nn.Linear(4, 4)))
        fully_shard(model, mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters())
        changes = [
            lambda: None,
            lambda: model(torch.ones(4)),  # This leaves the parameters unsharded.
            lambda: model[0].register_buffer("count", torch.tensor(7)),
            lambda: model.append(fully_shard(nn.Linear(4, 4), mesh=mesh)),
            lambda: model[0].register_state_dict_post_hook(add_doubled_weight),
        ]
        state = {"model": model, "optimizer": optimizer}
        with dcpd.Checkpointer(tmp_path, state, lazy=lazy) as checkpointer:
            for step, change in enumerate(changes, 1):
                if step <= 2:
                    model(torch.ones(4)).sum().backward()
                optimizer.step()
                change()
                checkpointer.save(step).result()
                expected = {
                    name: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
                    for name, tensor in model.state_dict().items()
                }
                saved = dcpd.read(tmp_path / f"step-{step}")
                torch.testing.assert_close(saved["model"], expected, rtol=0, atol=0)
                assert set(saved["optimizer"]["state"]) == {
                    "0.weight",
                    "0.bias",
                    "1.weight",
                    "1.bias",
                }
