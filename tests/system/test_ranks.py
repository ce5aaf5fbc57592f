"""State that differs by rank, on purpose or not."""

import random
import warnings

import dcpd
import numpy
import pytest
import torch
from harness import assert_same, numbered, on_ranks, raises
from safetensors.torch import load_file


class Loader:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def own(rank):
    return {
        "loader": dcpd.RankLocal(Loader({"order": numbered(3 + rank), "seen": {rank: "x"}})),
        "tensor": dcpd.RankLocal(numbered(2, start=rank)),
        "nested": {"count": dcpd.RankLocal(10 + rank)},
        "shared": numbered(2),
    }


def fresh(**options):
    return {
        "loader": dcpd.RankLocal(Loader({"order": numbered(0), "fresh": True}), **options),
        "tensor": dcpd.RankLocal(numbered(2) * 0, **options),
        "nested": {"count": dcpd.RankLocal(None, **options)},
        "shared": numbered(2) * 0,
    }


def contents(state):
    return [state["loader"].value.state, state["tensor"].value, state["nested"]["count"].value]


@pytest.mark.filterwarnings("error")
def test_each_rank_gets_its_own_back(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        dcpd.save(own(rank), tmp_path)
        state = fresh()
        assert dcpd.load(state, tmp_path) == dcpd.LoadResult([], [])
        assert_same(contents(state), contents(own(rank)))
        assert_same(dcpd.read(tmp_path, "nested"), {"nested": {"count": {0: 10, 1: 11}}})

    assert [name for file in tmp_path.glob("*.safetensors") for name in load_file(file)] == [
        "shared"
    ]

    for count in (1, 3):

        @on_ranks(count)
        def _(rank, count=count):
            state = fresh()
            with raises(f"'loader' is rank-local .* size 2, .* now {count}; pass on_resize"):
                dcpd.load(state, tmp_path)
            assert not state["shared"].any()
            state = fresh(on_resize="keep")
            assert dcpd.load(state, tmp_path) == dcpd.LoadResult([], [])
            assert_same([*contents(state), state["shared"]], [*contents(fresh()), numbered(2)])


def test_random_numbers_go_on_as_they_would_have(daemon, tmp_path):
    def draw():
        return [random.gauss(0, 1), numpy.random.randn(), torch.rand(()).item()]

    @on_ranks(2)
    def drawn(rank):
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(rank)
        draw()
        dcpd.save({"rng": dcpd.RNG()}, tmp_path)
        return draw()

    @on_ranks(2)
    def resumed(rank):
        dcpd.load({"rng": dcpd.RNG()}, tmp_path)
        return draw()

    assert resumed == drawn
    assert drawn[0] != drawn[1]


@pytest.mark.parametrize("apart", [False, True], ids=["one node", "three nodes"])
def test_unmarked_differences_get_one_warning(nodes, tmp_path, apart):
    @on_ranks(3, lambda rank: {"DCPD_ADDRESS": nodes[rank * apart].address})
    def told(rank):
        state = {
            "value": min(rank, 1),
            "tensor": numbered(128, 128, start=rank // 2),
            "same": numbered(3, 2) if rank else numbered(3, 2).T.contiguous().T,
            "alone": {rank: rank},
            **({"late": rank} if rank else {}),
        }
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dcpd.async_save(state, tmp_path).result()
            dcpd.save(state, tmp_path)
        found = dcpd.read(tmp_path, ["value", "tensor", "late"])
        assert_same(found, {"value": 0, "tensor": numbered(128, 128), "late": 1})
        return [str(warning.message) for warning in caught]

    assert [len(messages) for messages in told] == [1, 0, 0]
    assert sorted(told[0][0].split("'")[1:6:2]) == ["late", "tensor", "value"]
    assert "same" not in told[0][0] and "RankLocal" in told[0][0]


@pytest.mark.filterwarnings("error")
def test_ranks_with_keys_of_their_own(nodes, tmp_path):
    @on_ranks(3, lambda rank: {"DCPD_ADDRESS": nodes[rank].address})
    def _(rank):
        experts = {f"e{rank}": numbered(2, start=rank)}
        dcpd.save({"loader": {f"rank{rank}": rank}, "experts": experts, "step": 1}, tmp_path)
        state = {"loader": {f"rank{rank}": None}, "experts": {f"e{rank}": numbered(2) * 0}}
        assert dcpd.load(state, tmp_path) == dcpd.LoadResult([], ["step"])
        assert state["loader"][f"rank{rank}"] == rank
        assert_same(state["experts"], experts)
