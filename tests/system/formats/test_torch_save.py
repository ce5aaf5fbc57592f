"""Files of torch.save, with torch.load as the oracle."""

import argparse
import collections
import os
import random

import dcpd
import numpy
import pytest
import torch
from harness import assert_same, inspect, numbered, on_ranks, raises, sharded

FORMATS = {"zip": {}, "before 1.6": {"_use_new_zipfile_serialization": False}}


@pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
def test_a_file_reads_as_torch_load_reads_it(daemon, tmp_path, options):
    shared = numbered(40, 30)
    state = {
        "tensors": {
            "whole": shared,
            "tied": shared,
            "turned": shared.T,
            "slice": shared[3:9, 2:5],
            "image": numbered(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
            "odd": numbered(3).byte(),
            "half": numbered(7).bfloat16(),
            "scalar": torch.tensor(1.5, dtype=torch.double),
            "none": numbered(0, 2),
        },
        3: [numbered(1), {"a": (numbered(2), None)}, {1, 2}],
        "values": {"empty": {}, "big": -(2**70), "bytes": b"\xff", "rates": [0.1, "é", True]},
        "kinds": (torch.Size([2]), torch.half, collections.OrderedDict(a=1), 1 + 2j),
        "milestones": collections.Counter([3, 3, 5]),
        "python": random.Random(1).getstate(),
        "long": "x" * 2**21,
    }
    torch.save(state, file := tmp_path / "last.ckpt", **options)

    @on_ranks(2)
    def _(rank):
        assert_same(dcpd.read(file), torch.load(file, weights_only=False))
        whole = {name: t for name, t in state["tensors"].items() if t.dim() > 1}
        target = {name: sharded(t.contiguous() * 0, 1) for name, t in whole.items()}
        dcpd.load({"tensors": target | {"half": (cast := torch.zeros(7))}}, file, strict=False)
        assert_same(target, {name: sharded(t, 1) for name, t in whole.items()})
        assert_same(cast, numbered(7).float())

    assert inspect(file)["format"] == "torch.save"


def trainer(seed, steps):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1 + seed, 30])
    for _ in range(steps):
        model(torch.randn(3, 2)).pow(3).sum().backward()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def test_training_resumes_from_a_file(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        saved = {key: item.state_dict() for key, item in trainer(0, 2).items()}
        torch.save(saved | {"epoch": 4}, tmp_path / "a.pt")
        state = trainer(1, 0) | {"epoch": 0}
        assert dcpd.load(state, tmp_path / "a.pt") == dcpd.LoadResult([], [])
        assert state["epoch"] == 4
        for key, expected in saved.items():
            assert_same(state[key].state_dict(), expected)


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_runs_and_each_entry_stands_alone(daemon, tmp_path):
    sign, file = tmp_path / "ran", tmp_path / "a.pt"
    state = {
        "w": numbered(2),
        "bad": Command(str(sign)),
        "args": argparse.Namespace(rate=0.5, start=numbered(3)),
        "array": numpy.arange(3.0),
        "sparse": torch.eye(2).to_sparse(),
        "expanded": numbered(3).expand(2, 3),
    }
    torch.save(state, file)

    @on_ranks(1)
    def _(rank):
        found = dcpd.read(file, ["w", "array", "sparse", "expanded"])
        assert (found["array"] == state["array"]).all()
        assert_same(
            [found["w"], found["sparse"].to_dense(), found["expanded"]],
            [numbered(2), torch.eye(2), state["expanded"]],
        )
        for key in ("bad", "args"):
            with raises(f"cannot load '{key}': it is pickled with .* allow_pickle=True"):
                dcpd.read(file, key)
        assert_same(vars(dcpd.read(file, "args", allow_pickle=True)["args"]), vars(state["args"]))
        assert not sign.exists()
        with raises("'sparse' is a sparse, .* only dcpd.read"):
            dcpd.export(file, tmp_path / "out")
        torch.save(torch.nn.Linear(1, 1), file)
        with raises("a.pt: it holds no dict"):
            dcpd.read(file)


@pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
def test_random_damage_harms_no_daemon(daemon, tmp_path, options):
    state = {"w": numbered(3, 2).T, "d": collections.OrderedDict(a=numbered(2)), "s": [{2**70}]}
    torch.save(state | {"e": numbered(2).expand(2, 2)}, file := tmp_path / "a.pt", **options)
    good = file.read_bytes()

    @on_ranks(1)
    def _(rank):
        draw, refused = random.Random(0), 0
        for _ in range(300):
            damaged = bytearray(good[: len(good) - (draw.random() < 0.1)])
            for _ in range(2):
                damaged[draw.randrange(len(damaged))] = draw.choice((0, 1, 255, draw.choice(good)))
            file.write_bytes(damaged)
            os.utime(file, ns=(0, draw.getrandbits(50)))
            try:
                dcpd.load({"w": numbered(2, 3)}, file, strict=False)
            except dcpd.CheckpointError:
                refused += 1
        assert 30 < refused < 300
        file.write_bytes(good)
        assert_same(dcpd.read(file, "w"), {"w": state["w"]})
