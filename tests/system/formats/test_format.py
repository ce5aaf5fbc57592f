"""A checkpoint of each format version, which every later release must open whole."""

import argparse
import collections
import shutil

import dcpd
import numpy
import torch
from harness import ROOT, assert_same, dcpctl, numbered, on_ranks
from runs import folders_in

# Saved by 2 ranks, with "rows" sharded, and "own" as a RankLocal.
VERSION_1 = {
    "model": {"rows": numbered(5, 3), "half": numbered(4).bfloat16(), "none": numbered(0, 2)},
    "wide": numbered(2).to(torch.complex128),
    "a.b": torch.tensor(1.5),
    "a": {"b": torch.tensor(True), 3: [numbered(1), (numbered(2), "x")], "empty": {}},
    "values": [None, True, -7, 2**70, 0.1, "é", b"\0", {1.5: {2}}, collections.Counter("aa")],
    "own": {0: numbered(1), 1: numbered(1, start=1)},
}


def test_version_1(daemon):
    folder = ROOT / "tests" / "formats" / "1"
    dcpctl("verify", folder)

    @on_ranks(1)
    def _(rank):
        assert_same(dcpd.read(folder), VERSION_1)


def objects_of_release_0_3(n):
    """Saved with n = 1 and allow_pickle. That release pickled the first two, stored the array as a
    value, and noted the classes of mappings in another way."""
    model = torch.nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.full((1, 1), n), "bias": torch.full((1,), n)})
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1 + n, 9])
    for _ in range(n):
        model(torch.ones(1)).backward()
        optimizer.step()
        scheduler.step()
    return {
        "options": argparse.Namespace(rate=n, weight=torch.full((2,), n)),
        "generator": torch.Generator().manual_seed(n),
        "counts": numpy.arange(3) * n,
        "ordered": collections.OrderedDict(b=n, a=n) if n else None,
        "model": model,
        "optim": optimizer,
        "lr": scheduler,
    }


def test_the_objects_of_release_0_3_are_restored_in_place(daemon):
    @on_ranks(1)
    def _(rank):
        own, saved = objects_of_release_0_3(0), objects_of_release_0_3(1)
        weight, state = own["options"].weight, dict(own)
        result = dcpd.load(state, ROOT / "tests" / "formats" / "1-objects", allow_pickle=True)
        assert result == dcpd.LoadResult([], [])
        assert_same(
            [vars(own["options"]), state["ordered"]], [vars(saved["options"]), saved["ordered"]]
        )
        assert own["options"].weight is weight and own["counts"].tolist() == [0, 1, 2]
        assert own["generator"].initial_seed() == 1
        for key in ("model", "optim", "lr"):
            assert_same(own[key].state_dict(), saved[key].state_dict())


def root_state(step):
    return {
        "w": numbered(2, 3, start=step),
        "wide": torch.full((1,), step, dtype=torch.complex128),
        "step": step,
    }


def test_a_root_of_version_1(daemon, tmp_path):
    """dcpd 0.3 wrote it. Step 10 has the pin "best", 30 was saved over, and 40 was flushed."""
    root = shutil.copytree(ROOT / "tests" / "formats" / "1-root", tmp_path / "root")
    assert dcpd.steps(root) == [10, 20, 30, 40] and dcpd.steps(root, pin="best") == [10]

    @on_ranks(1)
    def _(rank):
        state = root_state(0)
        with dcpd.Checkpointer(root, state, memory_every=1, keep=3) as saver:
            assert saver.resume() == 40
            assert_same(state, root_state(40))
            for step in (10, 20, 30):
                assert dcpd.read(root / f"step-{step}")["w"].equal(root_state(step)["w"])
            state.update(root_state(50))
            saver.step(50)
        assert folders_in(root) == ["step-10", "step-30", "step-40", "step-50"]
        dcpd.save(root_state(41), root / "step-40")
        assert len(list((root / "step-40").glob("shard-*"))) == 2
        with dcpd.Checkpointer(root, state, keep=1) as saver:
            saver.save(60, pin="best")

    assert folders_in(root) == ["step-60"]
