"""State that differs by rank, on purpose or not."""

import logging
import random

import dcpd
import numpy
import pytest
import torch
import torch.distributed as dist
from dcpd._module_finder import ModuleFinder
from driver import connect, views
from harness import assert_same, dcpctl, die, numbered, on_ranks, raises, sharded
from safetensors.torch import load_file
from simulator import simulated_gpu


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


def unmarked(rank, large_differ=True):
    """The large tensors differ everywhere, in their last element, and in one row."""
    large = {key: numbered(300, 300, start=1) for key in "abcd"}
    if large_differ:
        large["a"] += rank
        large["b"] = (large["b"] + rank).T.contiguous().T
        large["c"][-1, -1] += rank
        large["d"][100:103] += rank // 2
    return large | {
        "value": min(rank, 1),
        "small": numbered(3, start=rank // 2),
        "array": numpy.arange(3) + rank,
        "history": [{"loss": rank}] * (1 + rank),
        "same": numbered(301, 200) if rank else numbered(301, 200).T.contiguous().T,
        **({"late": rank} if rank else {}),
    }


def zeroed(state):
    return {key: [] if key == "history" else item * 0 for key, item in state.items()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("apart", [False, True], ids=["one node", "three nodes"])
def test_what_differs_unmarked_is_kept_for_each_rank(nodes, tmp_path, apart):
    @on_ranks(3, lambda rank: {"DCPD_ADDRESS": nodes[rank * apart].address})
    def _(rank):
        # The layout stays the same, while what differs changes.
        for large_differ in (False, True, True, False, True):
            saved = unmarked(rank, large_differ)
            size = dcpd.save(saved, tmp_path).bytes
            assert size // 360_000 == (12 if large_differ else 4)
            state = zeroed(saved)
            assert dcpd.load(state, tmp_path) == dcpd.LoadResult([], [])
            assert (state.pop("array") == saved.pop("array")).all()
            assert_same(state, saved)

        found = dcpd.read(tmp_path, ["value", "late", "a", "same"])
        by_rank = {n: unmarked(n)["a"] for n in range(3)}
        assert_same(found, {"a": by_rank, "value": 0, "same": numbered(301, 200), "late": 1})
        with raises("'a' differed between the 3 ranks.*laid out otherwise"):
            dcpd.load({"a": sharded(numbered(300, 300))}, tmp_path)

    dcpctl("verify", tmp_path)

    @on_ranks(2)
    def _(rank):
        dcpd.load(state := {"value": None, "late": None, "same": numbered(301, 200) * 0}, tmp_path)
        assert_same(state, {"value": 0, "late": 1, "same": numbered(301, 200)})
        for key in ("a", "small", "array"):
            with raises(f"'{key}' differed between the 3 ranks.* now 2; .*RankLocal.*on_resize"):
                dcpd.load({key: zeroed(unmarked(0))[key]}, tmp_path, strict=False)
        own = numbered(300, 300) * 0
        state = {"a": dcpd.RankLocal(own, sum), "small": dcpd.RankLocal(numbered(3), "keep")}
        assert dcpd.load(state, tmp_path).kept_keys == ["small"]
        assert_same(own, 3 * numbered(300, 300, start=2))


def test_a_single_element_that_differs_is_kept(daemon, tmp_path):
    def tables(seed, rank):
        """Each spans several of the parts in which libdcp hashes."""
        rng, state = random.Random(seed), {}
        for key in ("dense", "transposed", "sliced", "same"):
            table = numbered(700, 600)
            table[rng.randrange(700), rng.randrange(500)] += rank * (key != "same")
            transposed = key == "transposed" or (key == "same" and rank)
            state[key] = table.T.contiguous().T if transposed else table
        return state | {"sliced": state["sliced"][:, :500]}

    @on_ranks(2)
    def _(rank):
        for seed in range(6):
            saved = tables(seed, rank)
            dcpd.async_save(saved, tmp_path, lazy=seed % 2).result()
            dcpd.load(state := zeroed(saved), tmp_path)
            assert_same(state, saved)
            assert_same(dcpd.read(tmp_path, "same"), {"same": numbered(700, 600)})


def test_only_tensors_of_a_parameters_shape_are_compared_by_a_sample():
    model = torch.nn.Sequential(torch.nn.Linear(200, 300), torch.nn.LazyLinear(3))
    leaves = [
        (("weight",), model[0].weight),
        (("moment",), torch.zeros(300, 200)),
        (("replay",), torch.zeros(200, 300)),
        (("step",), b""),
    ]
    assert ModuleFinder().find_sparsely_updated(leaves) == [2]


@pytest.mark.parametrize("kind", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_an_embedding_that_each_rank_trains_by_itself_is_kept(daemon, tmp_path, kind):
    def build():
        torch.manual_seed(0)
        model = kind(20011, 16)
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    @on_ranks(2)
    def _(rank):
        for row in (77, 9001, 15002):
            state = build()
            state["model"](torch.tensor([[row + rank]])).sum().backward()
            state["optim"].step()
            dcpd.save(state, tmp_path)
            dcpd.load(loaded := build(), tmp_path)
            assert_same(loaded["model"].weight.data, state["model"].weight.data)
            assert_same(loaded["optim"].state_dict()["state"], state["optim"].state_dict()["state"])

        # A sample is enough where the ranks cannot train different rows.
        own, frozen, averaged = kind(5003, 8), kind(5009, 8).requires_grad_(False), kind(5011, 8)
        wrapper = torch.nn.parallel.DistributedDataParallel(averaged)
        leaves = [((n,), m.weight) for n, m in enumerate((own, frozen, wrapper.module))]
        assert ModuleFinder().find_sparsely_updated(leaves) == [0]


@pytest.mark.parametrize("form", ["module", "state_dict"])
def test_the_buffers_of_modules_come_from_the_lowest_rank_after_a_resize(daemon, tmp_path, form):
    def build(seen):
        model = torch.nn.BatchNorm1d(2)
        model.running_mean += seen
        return model, {"model": model if form == "module" else model.state_dict()}

    @on_ranks(2)
    def _(rank):
        model, state = build(1 + rank)
        with dcpd.Checkpointer(tmp_path, state, every=1, lazy=True) as checkpointer:
            checkpointer.step(1)
        dcpd.async_save(state, tmp_path / "lazy", lazy=True).result()
        model, state = build(0)
        dcpd.load(state, tmp_path / "step-1")
        assert model.running_mean.tolist() == [1 + rank] * 2

    @on_ranks(3)
    def _(rank):
        for folder in ("step-1", "lazy"):
            assert dcpd.read(tmp_path / folder)["model"]["running_mean"].tolist() == [1, 1]
            model, state = build(0)
            dcpd.load(state, tmp_path / folder)
            assert model.running_mean.tolist() == [1, 1]


def test_a_snapshot_keeps_what_differs(daemon, tmp_path):
    def run(rank, state):
        with dcpd.Checkpointer(tmp_path, state, memory_every=1) as checkpointer:
            if not checkpointer.resume():
                checkpointer.step(1)
                dist.barrier()
                die()
        assert_same(state, {"w": numbered(300, 300, start=rank), "n": rank})

    on_ranks(2, killed=True)(
        lambda rank: run(rank, {"w": numbered(300, 300, start=rank), "n": rank})
    )
    on_ranks(2)(lambda rank: run(rank, {"w": numbered(300, 300), "n": None}))


def test_tensors_on_the_simulated_gpu_are_compared(simulator, daemon, tmp_path):
    """Rank 0 has some of them on the host, and rank 1's differences are still queued."""

    def tensors(block):
        return (
            views(block)
            | {f"step{n}": block[1050, n] for n in range(70)}
            | {"wide": block.T[:9]}
            | {"table": block[1200:1600], "same": block[1600:2000, 5:]}
        )

    def block_of(rank):
        block = numbered(2100, 2000)
        block[899, -1] += rank
        block[1050, 3] += rank
        block[-1, 8] += rank
        block[1456, 789] += rank
        return block

    @on_ranks(2)
    def names(rank):
        gpu, block = simulated_gpu(), block_of(0)
        address = gpu.put(block)
        gpu.put_later(address, block_of(rank), 200_000)
        on_gpu = tensors(block)
        on_host = {
            key: on_gpu.pop(key) for key in ("columns", "scalar", "wide", "same") if rank == 0
        }
        native = gpu.state(address, on_gpu, on_host)
        for number, (path, _) in enumerate(native.leaves()):
            if path[0] in ("table", "same"):
                native.compare_all_bytes(number)
        request = connect("attempt", rank, 2).save(native, bytes(tmp_path))
        request.wait(dcpd._native.DONE)
        state = {key: torch.zeros_like(view) for key, view in tensors(block).items()}
        dcpd.load(state, tmp_path)
        assert_same(state, tensors(block_of(rank)))
        return request.names()

    assert sorted(names[0]) == ["dense", "step3", "table", "wide"]


def test_a_function_makes_a_ranks_state_of_all_ranks(daemon, tmp_path, capfd):
    @on_ranks(3)
    def _(rank):
        dcpd.save(own(rank), tmp_path)

    @on_ranks(2)
    def _(rank):
        def share(states):
            return {"order": torch.cat([state["order"] for state in states])[rank::2]}

        logging.getLogger("dcpd").propagate = False
        state = fresh(on_resize=lambda saved: saved[-1 - rank])
        state["loader"].on_resize, state["nested"]["count"].on_resize = share, "keep"
        tensor = state["tensor"].value
        result = dcpd.load(state, tmp_path)
        assert (result.unused_keys, result.kept_keys) == ([], ["nested.count"])
        order = torch.cat([numbered(3), numbered(4), numbered(5)])[rank::2]
        assert_same(contents(state), [{"order": order}, numbered(2, start=2 - rank), None])
        assert state["tensor"].value is tensor

    assert capfd.readouterr().err.count("has left 'nested.count' as it was") == 1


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
