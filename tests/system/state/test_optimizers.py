"""Every optimizer and scheduler of torch.optim resumes bit for bit."""

import functools
import inspect
import warnings

import dcpd
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import assert_same, on_ranks, raises
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.filterwarnings("ignore")]


def subclasses_in(module, base):
    found = (item for name, item in vars(module).items() if not name.startswith("_"))
    return [c for c in found if inspect.isclass(c) and issubclass(c, base) and c is not base]


def warm_up(step, length):
    return min(1, (step + 1) / length)


def steps_down(optimizer):
    return lr.MultiStepLR(optimizer, [2, 3])


OPTIMIZERS = subclasses_in(optim, optim.Optimizer)
OPTIONS = {
    optim.SGD: {"momentum": 0.9},
    optim.RMSprop: {"momentum": 0.9, "centered": True},
    optim.AdamW: {"amsgrad": True},
    optim.LBFGS: {"max_iter": 2},
}
SCHEDULERS = {
    # As transformers makes its schedules, whose state has an empty dict for each group.
    lr.LambdaLR: lambda o: lr.LambdaLR(o, functools.partial(warm_up, length=5)),
    lr.MultiplicativeLR: lambda o: lr.MultiplicativeLR(o, lambda step: 0.9),
    lr.StepLR: lambda o: lr.StepLR(o, 2),
    lr.MultiStepLR: lambda o: lr.MultiStepLR(o, [2, 4]),
    lr.ConstantLR: lr.ConstantLR,
    lr.LinearLR: lr.LinearLR,
    lr.ExponentialLR: lambda o: lr.ExponentialLR(o, 0.9),
    lr.SequentialLR: lambda o: lr.SequentialLR(o, [lr.LinearLR(o), steps_down(o)], [2]),
    lr.ChainedScheduler: lambda o: lr.ChainedScheduler([lr.LinearLR(o), lr.MultiStepLR(o, [4])]),
    lr.PolynomialLR: lambda o: lr.PolynomialLR(o, 9),
    lr.CosineAnnealingLR: lambda o: lr.CosineAnnealingLR(o, 9),
    lr.CosineAnnealingWarmRestarts: lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    lr.ReduceLROnPlateau: lambda o: lr.ReduceLROnPlateau(o, "max", patience=1),
    lr.CyclicLR: lambda o: lr.CyclicLR(o, 0.001, 0.01, 2),
    lr.OneCycleLR: lambda o: lr.OneCycleLR(o, 0.01, 9),
    SWALR: lambda o: SWALR(o, 0.001, 5),
}


def build(seed, kind=optim.SGD, schedule=lr.LinearLR, dtype=torch.float32, rate=0.01):
    torch.manual_seed(seed)
    if kind is optim.SparseAdam:
        model = nn.Sequential(nn.Embedding(7, 4, sparse=True))
    else:
        # LBFGS takes only even shards.
        rows = 8 if kind is optim.LBFGS else 7
        model = nn.Sequential(nn.Embedding(rows, 4), nn.Linear(4, 6, bias=False))
    model.to(dtype)
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = kind(model.parameters(), lr=rate, **OPTIONS.get(kind, {}))
    return {"model": model, "optim": optimizer, "lr": schedule(optimizer)}


def train(state, steps):
    """Returns all that later steps depend on."""

    def closure():
        state["optim"].zero_grad()
        loss = state["model"](torch.arange(5)).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        loss = state["optim"].step(closure)
        state["lr"].step(*[loss.item()] * isinstance(state["lr"], lr.ReduceLROnPlateau))
    rates = [float(group["lr"]) for group in state["optim"].param_groups]
    return [rates, [parameter.detach().clone() for parameter in state["model"].parameters()]]


def resumed_by_pytorch(make, folder):
    """Follows PyTorch's recipe, since its load fills only the state that an optimizer has."""
    state = make(1)
    model, moments = get_state_dict(state["model"], state["optim"])
    dicts = {"model": model, "optim": moments, "lr": state["lr"]}
    dcp.load(dicts, checkpoint_id=folder)
    set_state_dict(
        state["model"], state["optim"], model_state_dict=model, optim_state_dict=dicts["optim"]
    )
    return state


def check_resume(make, folder):
    """Returns whether PyTorch can resume from its own checkpoint, and dcpd has then done so too."""
    state = make(0)
    train(state, 3)
    dcpd.save(state, folder / "ours")
    model, moments = get_state_dict(state["model"], state["optim"])
    dcp.save({"model": model, "optim": moments, "lr": state["lr"]}, checkpoint_id=folder / "named")
    dcp.save(state, checkpoint_id=folder / "numbered")
    expected, sources = train(state, 4), ["ours"]
    try:
        assert_same(train(resumed_by_pytorch(make, folder / "named"), 4), expected)
        sources += ["named", "numbered"]
    except (Exception, dcp.CheckpointException):
        pass
    for source in sources:
        fresh = make(1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert dcpd.load(fresh, folder / source) == dcpd.LoadResult([], [])
        assert_same(train(fresh, 4), expected)
    return len(sources) > 1


def check_all(makers, folder):
    """Returns the names of those that were checked against PyTorch's checkpoints too."""
    both = []
    for name, make in makers.items():
        try:
            both += [name] * check_resume(make, folder / name)
        except BaseException as error:
            raise AssertionError(name) from error
    return both


def test_every_optimizer_and_scheduler(tmp_path):
    assert set(subclasses_in(lr, lr.LRScheduler)) == set(SCHEDULERS) - {SWALR}
    makers = {kind.__name__: functools.partial(build, kind=kind) for kind in OPTIMIZERS}
    makers |= {k.__name__: functools.partial(build, schedule=s) for k, s in SCHEDULERS.items()}
    # NAdam's mu_product is float32, which load_state_dict() alone would round.
    makers["narrow"] = functools.partial(build, kind=optim.NAdam, dtype=torch.bfloat16)
    makers["tensor"] = lambda seed: build(seed, optim.Adam, rate=torch.tensor(0.01 * (1 + seed)))

    @on_ranks(1)
    def both(rank):
        return check_all(makers, tmp_path)

    assert makers.keys() - both[0] <= {"LBFGS", "SparseAdam"}


def test_every_optimizer_that_trains_under_fsdp(tmp_path):
    def trains(kind):
        try:
            return train(build(0, kind), 2)
        except Exception:
            return False

    @on_ranks(2)
    def names(rank):
        makers = {k.__name__: functools.partial(build, kind=k) for k in OPTIMIZERS if trains(k)}
        check_all(makers, tmp_path)
        return set(makers)

    assert {kind.__name__ for kind in OPTIMIZERS} - names[0] <= {"Adafactor", "SparseAdam"}


def test_what_pytorchs_format_forgets_comes_from_the_template(tmp_path):
    from transformers.optimization import get_linear_schedule_with_warmup

    @on_ranks(1)
    def _(rank):
        linear = functools.partial(
            get_linear_schedule_with_warmup, num_warmup_steps=4, num_training_steps=9
        )
        for schedule in (linear, SCHEDULERS[lr.SequentialLR]):
            saved, fresh = build(0, schedule=schedule), build(1, schedule=schedule)
            train(saved, 3)
            dcp.save(saved | {"scaler": torch.GradScaler(enabled=False)}, checkpoint_id=tmp_path)
            dcpd.load(fresh | {"scaler": torch.GradScaler(enabled=False)}, tmp_path)
            assert_same(fresh["lr"].state_dict(), saved["lr"].state_dict())
            assert_same(train(fresh, 3), train(saved, 3))


def grouped(*names, schedule=lambda o: lr.CosineAnnealingLR(o, 9)):
    """Each group's settings go by its first parameter."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 6))
    parameters = dict(zip("ewb", model.parameters(), strict=True))
    groups = [
        {"params": [parameters[name] for name in group]}
        | ({"weight_decay": 0, "lr": 0.1} if group[0] == "b" else {"weight_decay": 0.5})
        for group in names
    ]
    optimizer = optim.AdamW(groups)
    return {"model": model, "optim": optimizer, "lr": schedule(optimizer)}


def test_settings_follow_their_parameters_or_the_load_fails(tmp_path):
    class Own(lr.StepLR):
        def __init__(self, optimizer):
            self.floors = [group["lr"] / 9 for group in optimizer.param_groups]
            super().__init__(optimizer, 1)

    @on_ranks(1)
    def _(rank):
        for schedule in (SCHEDULERS[lr.LambdaLR], SCHEDULERS[lr.SequentialLR]):
            train(saved := grouped("ew", "b", schedule=schedule), 1)
            dcpd.save(saved, tmp_path)
            expected = train(saved, 4)[1]
            for names in (("b", "we"), ("e", "b", "w")):
                dcpd.load(state := grouped(*names, schedule=schedule), tmp_path)
                assert_same(train(state, 4)[1], expected)

        with raises("'optim' has '1.bias' and '1.weight' in one .* differ in weight_decay"):
            dcpd.load(grouped("e", "bw", schedule=schedule), tmp_path)
        for names, message in ((("e", "bw"), "differ in weight_decay"), (("b", "ew"), "'lr'")):
            state = grouped(*names, schedule=schedule)
            with raises(message):
                moments = get_state_dict(state["model"], state["optim"])[1]
                dcpd.load({"optim": moments, "lr": state["lr"]}, tmp_path)
        dcpd.save(grouped("ew", "b", schedule=Own), tmp_path)
        with raises("cannot tell what 'lr.floors' should then have"):
            dcpd.load(grouped("b", "ew", schedule=Own), tmp_path)
        state = grouped("b", "ew", schedule=Own)
        with raises("cannot tell what 'lr' should then have"):
            dcpd.load(state | {"lr": state["lr"].state_dict()}, tmp_path)

        dcpd.save(grouped("ew"), tmp_path)
        result = dcpd.load(state := grouped("b", "ew"), tmp_path, strict=False)
        assert result.missing_keys == ["optim.state.1.bias"]
        assert state["lr"].base_lrs == [0.1, 0.001]


def test_an_optimizer_that_shards_itself(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 6), nn.Linear(6, 2))
        *most, last = model.parameters()
        groups = [{"params": most}, {"params": [last], "lr": 0.1}]
        if dist.is_initialized():
            optimizer = ZeroRedundancyOptimizer(groups, optim.Adam, lr=0.01)
        else:
            optimizer = optim.Adam(groups, lr=0.01)
        return {"model": model, "optim": optimizer, "lr": lr.CosineAnnealingLR(optimizer, 9)}

    def as_lists(result):
        return [result[0], [parameter.tolist() for parameter in result[1]]]

    @on_ranks(2)
    def expected(rank):
        train(state := make(0), 3)
        dcpd.save(state, tmp_path)
        return as_lists(train(state, 3))

    for count in (2, 3, 1):

        @on_ranks(count)
        def resumed(rank):
            state = make(1)
            assert dcpd.load(state, tmp_path) == dcpd.LoadResult([], [])
            return as_lists(train(state, 3))

        assert resumed == expected[:1] * count
