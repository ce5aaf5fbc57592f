"""A checkpoint of each format version, which every later release must open whole."""

import collections
import shutil

import dcpd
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
