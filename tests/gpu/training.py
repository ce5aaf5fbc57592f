"""The parts of the GPU check that use PyTorch's tensors."""

import copy

import dcpd
import torch


def assert_equal(actual, expected, name):
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert_equal(actual[key], item, f"{name}.{key}")
    else:
        assert torch.equal(actual.cpu(), expected.cpu()), f"{name} differs"


def check_tensors(folder):
    def build(fill):
        block = fill(3000, 3000)
        return {
            "large": fill(9000, 4000),
            "small": {str(n): fill(n).bfloat16() for n in range(50)},
            "rows": block[5:2000],
            "columns": block[2000:, 7:900],
            "turned": fill(300, 500).T,
            "image": fill(8, 16, 3, 3).contiguous(memory_format=torch.channels_last),
            "step": fill(1).cpu(),
        }

    with torch.cuda.stream(torch.cuda.Stream()):
        state = build(lambda *shape: torch.rand(shape, device="cuda"))
        torch.cuda._sleep(200_000_000)
        state["large"].add_(1)
        pending = dcpd.async_save(state, folder)
        expected = copy.deepcopy(state)
        state["large"].zero_()
        pending.result()
        assert_equal(dcpd.read(folder), expected, "saved")
        target = build(lambda *shape: torch.zeros(shape, device="cuda"))
        dcpd.load(target, folder)
        assert_equal(target, expected, "loaded")

    torch.cuda.synchronize()
    free = torch.cuda.mem_get_info()[0]
    del state, target, expected
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert torch.cuda.mem_get_info()[0] - free > 9000 * 4000 * 4, "GPU memory was not freed"


class Trainer:
    def __init__(self, device, width, layers, batch):
        torch.manual_seed(0)
        with torch.device(device):
            linear = (torch.nn.Linear(width, width, bias=False) for _ in range(layers))
            self.model = torch.nn.Sequential(torch.nn.BatchNorm1d(width), *linear)
            self.batch = torch.randn(batch, width)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.state = {"model": self.model, "optim": self.optimizer}

    def step(self):
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self):
        moments = {name: self.optimizer.state[p] for name, p in self.model.named_parameters()}
        return {"model": self.model.state_dict(), "optim": {"state": moments}}


def check_lazy_saves(folder, device):
    """Steps are far shorter than the copy, so that only the fence keeps them apart."""
    trainer, expected = Trainer(device, 2048 if device == "cuda" else 256, 8, 4), {}
    with dcpd.Checkpointer(folder, trainer.state, every=1, lazy=True) as checkpointer:
        for step in range(1, 5):
            trainer.step()
            expected[step] = copy.deepcopy(trainer.tensors())
            checkpointer.step(step)
    for step, tensors in expected.items():
        assert_equal(dcpd.read(folder / f"step-{step}"), tensors, f"step {step}")


def check_fsdp(folder, device):
    """On each rank of a process group: lazy snapshots under FSDP2, and a resume from memory."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def local_tensors():
        moments = (state["exp_avg"] for state in trainer.optimizer.state.values())
        return [t.to_local().detach().clone() for t in (*trainer.model.parameters(), *moments)]

    trainer = Trainer(device, 2048 if device == "cuda" else 64, 8, 4)
    mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
    for module in (*trainer.model[1:], trainer.model):
        fully_shard(module, mesh=mesh)
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), fused=device == "cuda")
    state = {"model": trainer.model, "optim": trainer.optimizer}
    with dcpd.Checkpointer(folder, state, memory_every=1, lazy=True) as checkpointer:
        for step in range(1, 4):
            trainer.step()
            expected = local_tensors()
            checkpointer.step(step)
        trainer.step()
        assert checkpointer.resume() == 3 and checkpointer.resumed_from == "memory"
        assert all(map(torch.equal, local_tensors(), expected)), "the resume gave other bytes"
