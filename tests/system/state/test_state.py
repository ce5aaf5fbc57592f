"""What a state may hold, and that it comes back as it was."""

import collections
import pathlib
import random
import warnings

import dcpd
import numpy
import pytest
import torch
from harness import assert_same, numbered, on_ranks, raises

pytestmark = pytest.mark.usefixtures("daemon")


def test_every_dtype(tmp_path):
    @on_ranks(1)
    def _(rank):
        warnings.simplefilter("ignore")
        dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
        state = {
            str(dtype): torch.randint(0, 256, (3, 5 * dtype.itemsize), dtype=torch.uint8).view(
                dtype
            )
            for dtype in sorted(dtypes, key=str)
            if not str(dtype).startswith("torch.q")
        }
        assert len(state) > 30
        dcpd.save(state, tmp_path)
        assert_same(dcpd.read(tmp_path), state)


def views(base):
    return {
        "transposed": base[0].t(),
        "permuted": base[1:3].permute(2, 0, 1),
        "stepped": base[3, ::2, 1::3],
        "column": base[4, :, 5],
        "scalar": base[5, 6, 7],
        "empty": base[6, :0],
        "channels_last": base[7].view(2, 4, 5, 50).permute(0, 3, 1, 2),
    }


def test_every_stride_in_both_directions(tmp_path):
    @on_ranks(1)
    def _(rank):
        base = numbered(8, 40, 50, start=1)
        dcpd.save(views(base), tmp_path)
        assert_same(dcpd.read(tmp_path), views(base))
        target, expected = torch.zeros_like(base), torch.zeros_like(base)
        dcpd.load(views(target), tmp_path)
        for name, view in views(expected).items():
            view.copy_(views(base)[name])
        assert torch.equal(target, expected)


def test_views_that_are_more_than_strides(tmp_path):
    @on_ranks(1)
    def _(rank):
        z = torch.randn(4, dtype=torch.complex64)
        dcpd.save(
            {"wide": numbered(3).expand(4, 3), "conj": z.conj(), "neg": z.conj().imag}, tmp_path
        )
        expected = {"wide": numbered(3).repeat(4, 1), "conj": z.conj_physical(), "neg": -z.imag}
        assert_same(dcpd.read(tmp_path), expected)
        target = torch.zeros_like(z).conj()
        dcpd.load({"conj": target}, tmp_path)
        assert torch.equal(target, z.conj())
        with raises("'wide' is expanded"):
            dcpd.load({"wide": numbered(3).expand(4, 3)}, tmp_path)


VALUES = [
    *(None, True, 0, -(2**63), 2**200, float("nan"), -0.0, 1e-320, 1 + 2j, "", "né\0\udc80", b"\0"),
    *([], (), {}, [1, (2, [3, {"a": None}])], {(1, 2): 3, None: 4, 0.5: 5}, {3}, frozenset({4})),
    *(bytearray(b"x"), range(1, 9, 2), collections.deque([1], 3), [collections.Counter("aab")]),
    *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2]), pathlib.Path("/a")),
    *(numpy.float32(0.1), numpy.arange(6).reshape(2, 3).T, random.Random(1).getstate()),
    numpy.random.RandomState(1).get_state(),
]


def test_values_and_containers(tmp_path):
    state = {
        "values": dict(enumerate(VALUES)),
        "mixed": [numbered(2), [33, numbered(3), [44, 55]], (numbered(1), "x")],
        "a.b": numbered(2, start=1),
        "a": {"b": numbered(2, start=2), 7: numbered(2, start=3), "7": 4},
        '"odd"\\\n\0é': numbered(1),
        "__metadata__": numbered(1),
    }

    @on_ranks(1)
    def _(rank):
        dcpd.save(state, tmp_path)
        assert_same(dcpd.read(tmp_path), state)
        template = {"values": None, "mixed": [numbered(2) * 0, [0, numbered(3) * 0, []], 0]}
        dcpd.load(template, tmp_path)
        assert_same(template, {key: state[key] for key in template})


def test_values_replace_whatever_the_template_held(tmp_path):
    @on_ranks(1)
    def _(rank):
        dcpd.save(
            {"meta": {"a": 1, "b": {"c": 2}}, "other": {"b": 3}, "pair": (numbered(1), 5)}, tmp_path
        )
        meta = collections.OrderedDict(b=7)
        template = {"meta": meta, "other": meta, "pair": (numbered(1), None)}
        dcpd.load(template, tmp_path)
        assert template["meta"] is meta and meta == {"a": 1, "b": {"c": 2}}
        assert template["other"] == {"b": 3} and template["pair"][1] == 5


def test_flat_and_nested_keys_find_each_other(tmp_path):
    @on_ranks(1)
    def _(rank):
        dcpd.save({"a": {"w": numbered(3), "n": 1}}, tmp_path)
        template = {"a.w": numbered(3) * 0, "a.n": 0}
        dcpd.load(template, tmp_path)
        assert_same(template, {"a.w": numbered(3), "a.n": 1})


def test_read_selects_and_casts(tmp_path):
    @on_ranks(1)
    def _(rank):
        weight = torch.randn(5)
        dcpd.save({"model": {"w": weight, "n": numbered(2)}, "model2": 1, "step": 3}, tmp_path)
        assert_same(
            dcpd.read(tmp_path, "model", dtype=torch.bfloat16),
            {"model": {"w": weight.bfloat16(), "n": numbered(2)}},
        )
        assert_same(dcpd.read(tmp_path, ["step", "model.w"]), {"model": {"w": weight}, "step": 3})
        with raises("has no 'mod'"):
            dcpd.read(tmp_path, ["step", "mod"])


def test_an_empty_state(tmp_path):
    @on_ranks(1)
    def _(rank):
        dcpd.save({}, tmp_path)
        assert dcpd.read(tmp_path) == {}
        assert dcpd.load({}, tmp_path).missing_keys == []


class Loader:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_objects_are_asked_anew_at_any_depth(tmp_path):
    @on_ranks(1)
    def _(rank):
        loader = Loader(1)
        state = {"data": [{"train": loader}]}
        dcpd.save(state, tmp_path)
        loader.position = {"epoch": 2, "order": numbered(4)}
        dcpd.save(state, tmp_path)
        fresh = Loader(None)
        dcpd.load({"data": [{"train": fresh}]}, tmp_path)
        assert_same(fresh.position, loader.position)


class Config:
    def __init__(self, rate):
        self.rate = rate


def test_pickle_needs_consent_at_both_ends(tmp_path):
    @on_ranks(1)
    def _(rank):
        dcpd.save({"w": numbered(2), "config": Config(0.5)}, tmp_path, allow_pickle=True)
        template = {"w": numbered(2) * 0, "config": None}
        with raises("'config'.*pickled.*allow_pickle=True"):
            dcpd.load(template, tmp_path)
        with raises("pickled"):
            dcpd.read(tmp_path)
        assert not template["w"].any()
        dcpd.load(template, tmp_path, allow_pickle=True)
        assert vars(template["config"]) == {"rate": 0.5}


def containing_itself():
    loop = {"w": numbered(1)}
    loop["again"] = loop
    return loop


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Config(1)], r"'x' holds a test_state.Config.*allow_pickle=True"),
        (lambda: numbered(2, 2).to_sparse(), "'x' is a sparse_coo tensor"),
        (lambda: torch.empty(2, device="meta"), "'x' is on the meta device"),
        (lambda: torch.nn.LazyLinear(2), "'x.weight' is not initialized"),
        (lambda: {numbered(1): numbered(1)}, "'x' has a tensor for a key"),
        (containing_itself, "contains itself"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_earlier_checkpoint_stays(tmp_path, make, message):
    @on_ranks(1)
    def _(rank):
        dcpd.save({"x": 1}, tmp_path)
        with raises(message):
            dcpd.save({"x": make()}, tmp_path)
        assert dcpd.read(tmp_path) == {"x": 1}


def test_a_load_is_a_change_that_autograd_notices(tmp_path):
    @on_ranks(1)
    def _(rank):
        weight = torch.nn.Parameter(torch.ones(2))
        dcpd.save({"w": weight}, tmp_path)
        before = weight._version
        dcpd.load({"w": weight}, tmp_path)
        assert weight._version > before
        with torch.inference_mode():
            frozen = torch.zeros(2)
        dcpd.load({"w": frozen}, tmp_path)
        assert frozen.all()
