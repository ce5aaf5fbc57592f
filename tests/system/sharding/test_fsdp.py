"""Models and optimizers under PyTorch's ways of parallelism."""

import warnings

import dcpd
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import assert_same, on_ranks, raises
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def build(wrap, seed, steps, width=10):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, 3)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 / (1 + seed), foreach=False)
    for _ in range(steps):
        train(model, optimizer)
    return model, optimizer


def train(model, optimizer):
    loss = model(torch.arange(12.0).view(2, 6)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def whole(model, optimizer):
    options = StateDictOptions(full_state_dict=True)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    moments = {name: dict(sorted(entry.items())) for name, entry in sorted(state["state"].items())}
    weights = dict(sorted(get_model_state_dict(model, options=options).items()))
    return weights, moments, state["param_groups"][0]["lr"]


def flat(model, **options):
    warnings.simplefilter("ignore")
    return FSDP1(model, device_id=torch.device("cpu"), **options)


def flat_with_names(model):
    return flat(model, use_orig_params=True)


def per_parameter(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def two_dimensional(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


@pytest.mark.xfail(torch.__version__ < "2.16", reason="its own state_dict() raises with offload")
def test_the_state_dict_types_of_fsdp1(daemon, tmp_path):
    kinds = [
        (StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig),
        (StateDictType.LOCAL_STATE_DICT, fsdp.LocalStateDictConfig),
        (StateDictType.SHARDED_STATE_DICT, fsdp.ShardedStateDictConfig),
    ]

    @on_ranks(2)
    def _(rank):
        saved = build(flat, 0, 1)
        for kind, config in kinds:
            for offload in (False, True):
                fresh = build(flat, 1, 1)
                with FSDP1.state_dict_type(saved[0], kind, config(offload_to_cpu=offload)):
                    dcpd.async_save({"model": saved[0]}, tmp_path, lazy=offload).result()
                with FSDP1.state_dict_type(fresh[0], kind, config(offload_to_cpu=offload)):
                    dcpd.load({"model": fresh[0]}, tmp_path)
                assert_same(whole(*fresh)[0], whole(*saved)[0])

        expected = whole(*saved)[0]
        only_first = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
        with FSDP1.state_dict_type(saved[0], StateDictType.FULL_STATE_DICT, only_first):
            state = saved[0].state_dict()
        assert bool(state) == (rank == 0)
        dcpd.save({"model": state}, tmp_path)
        assert_same(dict(sorted(dcpd.read(tmp_path)["model"].items())), expected)
        dcpd.save(state, tmp_path)
        target = {name: torch.zeros_like(tensor) for name, tensor in sorted(state.items())}
        assert dcpd.load(target, tmp_path) == dcpd.LoadResult([], [])
        assert_same(target, expected if rank == 0 else {})


def with_sharded_state(model):
    if isinstance(model, FSDP1):
        FSDP1.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    return model


def test_an_optimizer_loads_under_any_other_layout(daemon, tmp_path):
    wraps = [flat, flat_with_names, per_parameter, two_dimensional, lambda model: model]

    @on_ranks(4)
    def _(rank):
        for number, wrap in enumerate(wraps):
            model, optimizer = build(wrap, 0, 2)
            dcpd.save({"model": with_sharded_state(model), "optim": optimizer}, tmp_path)
            expected = whole(model, optimizer)
            for steps, other in enumerate(wraps):
                model, optimizer = build(other, 1, (steps + number) % 2)
                result = dcpd.load(
                    {"model": with_sharded_state(model), "optim": optimizer}, tmp_path
                )
                assert result == dcpd.LoadResult([], [])
                assert_same(whole(model, optimizer), expected)
                train(model, optimizer)


@pytest.mark.parametrize("width", [8, 10, 14])
def test_fsdp_over_tensor_parallelism_holds_the_rows_that_dcpd_says(daemon, tmp_path, width):
    @on_ranks(4)
    def _(rank):
        dcpd.save({"model": build(two_dimensional, 0, 0, width)[0]}, tmp_path)
        expected = dict(build(lambda model: model, 0, 0, width)[0].state_dict())
        assert_same(dcpd.read(tmp_path)["model"], expected)


def flat_over_tensor_parallelism(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model[2] = nn.Linear(model[2].in_features, 4)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return with_sharded_state(flat(model, device_mesh=mesh["dp"], use_orig_params=True))


def test_fsdp1_over_tensor_parallelism_gives_each_slice_its_own_moments(daemon, tmp_path):
    @on_ranks(4)
    def _(rank):
        model, optimizer = build(flat_over_tensor_parallelism, 0, 2, 8)
        dcpd.save({"model": model, "optim": optimizer}, tmp_path)
        resumed, fresh = build(flat_over_tensor_parallelism, 1, 0, 8)
        dcpd.load({"model": resumed, "optim": fresh}, tmp_path)
        assert_same(fresh.state_dict()["state"], optimizer.state_dict()["state"])
        for _ in range(2):
            assert train(resumed, fresh) == train(model, optimizer)


def test_an_optimizer_without_a_template(daemon, tmp_path):
    @on_ranks(4)
    def _(rank):
        model, optimizer = build(two_dimensional, 0, 2)
        state = {"model": model, "optim": get_optimizer_state_dict(model, optimizer)}
        dcpd.save(state, tmp_path / "ours")
        dcp.save(state, checkpoint_id=tmp_path / "torch_dcp")
        expected = whole(model, optimizer)[1:]

        for source in (tmp_path / "ours", dcp.FileSystemReader(tmp_path / "torch_dcp")):
            model, optimizer = build(per_parameter, 1, 0)
            found = dcpd.load_sharded_optimizer_state_dict(model.state_dict(), "optim", source)
            assert (
                found["optim"]["state"]["0.weight"]["exp_avg"].placements
                == model[0].weight.placements
            )
            set_optimizer_state_dict(model, optimizer, found["optim"])
            assert_same(whole(model, optimizer)[1:], expected)

            model, optimizer = build(flat, 1, 0)
            shards = with_sharded_state(model).state_dict()
            found = dcpd.load_sharded_optimizer_state_dict(shards, "optim", source)["optim"]
            moment = found["state"]["0.weight"]["exp_avg"]
            assert (
                moment.metadata().shards_metadata == shards["0.weight"].metadata().shards_metadata
            )
            optimizer.load_state_dict(FSDP1.optim_state_dict_to_load(model, optimizer, found))
            assert_same(whole(model, optimizer)[1:], expected)
        with raises("has no 'adam'"):
            dcpd.load_sharded_optimizer_state_dict(shards, "adam", source)


def test_an_fsdp1_optimizer_needs_its_model(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        with raises("'optim' optimizes an FSDP model"):
            dcpd.save({"optim": build(flat, 0, 1)[1]}, tmp_path)


def stage(layers, seed, steps):
    """Some layers of a pipeline, each a parameter group with a rate of its own."""
    model = nn.ModuleDict()
    for layer in layers:
        torch.manual_seed(seed + layer)
        model[f"layer{layer}"] = nn.Linear(2, 2)
    model[f"layer{layers[0]}"].bias.requires_grad_(layers[0] != 0)
    groups = [
        {"params": model[f"layer{layer}"].parameters(), "lr": (1 + seed + layer) / 100}
        for layer in layers
    ]
    optimizer = torch.optim.Adam(groups)
    for _ in range(steps):
        sum(layer(torch.ones(2)).square().sum() for layer in model.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model, "optim": optimizer}


@pytest.mark.filterwarnings("error:.*(different contents|no rank has loaded)")
def test_each_pipeline_stage_gets_its_moments_and_rates_back(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        dcpd.save(stage([[0], [1, 2, 3]][rank], 0, 2), tmp_path)

    for split in ([[0], [1, 2, 3]], [[0, 1], [2], [3]]):

        @on_ranks(len(split))
        def _(rank, split=split):
            state, expected = stage(split[rank], 7, 0), stage(split[rank], 0, 2)
            dcpd.load(state, tmp_path)
            for key in state:
                assert_same(state[key].state_dict(), expected[key].state_dict())


def tied_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(1, 4), nn.Linear(4, 1, bias=False))
    model[1].weight = model[0].weight
    return per_parameter(model)


def test_tied_weights_load_from_either_name(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        saved = tied_model(0).state_dict()
        for names in (["0.weight", "1.weight"], ["0.weight"], ["1.weight"]):
            dcpd.save({name: saved[name] for name in names}, tmp_path)
            model = tied_model(1)
            assert dcpd.load(model, tmp_path) == dcpd.LoadResult([], [])
            assert model[0].weight is model[1].weight
            assert_same(model.state_dict(), saved)
        dcpd.save({"other": 1}, tmp_path)
        with raises("has no '0.weight'"):
            dcpd.load(model, tmp_path)
