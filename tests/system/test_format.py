"""A checkpoint of each format version, which every later release must open whole."""

import collections

import dcpd
import torch
from harness import ROOT, assert_same, dcpctl, numbered, on_ranks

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
