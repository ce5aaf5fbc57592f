"""Random states: each is saved and loaded into a twin that has its form and other contents."""

import argparse
import collections
import dataclasses
import enum
import random
import types
import typing

import dcpd
import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import LONG, on_ranks

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.filterwarnings("ignore")]


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Level(enum.IntEnum):
    LOW = 11
    HIGH = 12


class Pair(typing.NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Record:
    first: object
    second: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: object
    second: object


class OwnDict(dict):
    pass


class OwnList(list):
    pass


class OwnTuple(tuple):
    pass


class Stateful:
    def __init__(self, content):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


MAPPINGS = (
    *(dict, dict, OwnDict, collections.OrderedDict, collections.UserDict),
    lambda items: collections.defaultdict(list, items),
)
SEQUENCES = (list, list, tuple, OwnList, OwnTuple, lambda items: collections.deque(items, 5))
RECORDS = (Pair, Record, Frozen, argparse.Namespace, types.SimpleNamespace)
KEYS = ("a", "b", "é", "", 7, -1, 0.5, None, True, ("a", 2), Colour.RED, Level.LOW, 2**70)
# PyTorch takes each of these for one of the keys above.
COLLIDING_KEYS = ("7", "0.5", "None", "a.b", "a.0", "a.first")
MUTABLE = (dict, collections.UserDict, list, collections.deque, set, bytearray, numpy.ndarray)
MUTABLE += (torch.Tensor, Record, argparse.Namespace, types.SimpleNamespace, Stateful)
MUTABLE += (torch.Generator, random.Random)


class Maker:
    """`form` draws what a state and its twin share, and `content` what they do not."""

    def __init__(self, seed, is_twin, for_pytorch):
        self.form, self.content = random.Random(seed), random.Random(f"{seed} {is_twin}")
        self.for_pytorch = for_pytorch

    def array(self):
        shape = self.form.choice([(), (0,), (3,), (2, 3)])
        dtype = self.form.choice(["f4", "i8", "u1", "f2"])
        numbers = numpy.random.default_rng(self.content.getrandbits(32)).integers(99, size=shape)
        return numpy.array(numbers, dtype).T

    def leaf(self):
        draw = self.content
        return self.form.choice(
            [
                *[lambda: torch.from_numpy(self.array())] * 4,
                self.array,
                lambda: draw.choice([None, True, -(2**70), 0.1, "", "x", b"\0", numpy.float32(3)]),
                lambda: draw.choice([*Colour, *Level]) if not self.for_pytorch else draw.random(),
                lambda: [draw.random() for _ in range(draw.randrange(3))],
                lambda: set(draw.sample(range(9), draw.randrange(3))),
                lambda: collections.Counter({3: draw.randrange(1, 9), 5: 1}),
                lambda: bytearray(draw.randbytes(draw.randrange(3))),
                lambda: torch.Generator().manual_seed(draw.getrandbits(9)),
                lambda: random.Random(draw.random()),
            ]
        )()

    def node(self, depth):
        form = self.form
        kind = form.choice(["mapping", "mapping", "sequence", "record", "object", "leaf"])
        if depth == 0 or kind == "leaf":
            return self.leaf()
        count = form.randrange(4)
        if kind == "mapping":
            keys = form.sample(KEYS + COLLIDING_KEYS * (not self.for_pytorch), count)
            return form.choice(MAPPINGS)({key: self.node(depth - 1) for key in keys})
        if kind == "sequence":
            return form.choice(SEQUENCES)([self.node(depth - 1) for _ in range(count)])
        # PyTorch would pickle an object anywhere but at the top.
        if kind == "object" and (depth == 3 or not self.for_pytorch):
            return Stateful(self.node(depth - 1))
        return form.choice(RECORDS)(first=self.node(depth - 1), second=self.node(depth - 1))

    def state(self):
        return {f"key{number}": self.node(3) for number in range(4)} | {"step": self.leaf()}


def items_of(node):
    if isinstance(node, dict | collections.UserDict):
        return list(node.items())
    if isinstance(node, list | tuple | collections.deque):
        return list(enumerate(node))
    if isinstance(node, Frozen):
        return [("first", node.first), ("second", node.second)]
    if isinstance(node, Record | argparse.Namespace | types.SimpleNamespace | Stateful):
        return list(vars(node).items())
    return None


def describe(node):
    """Returns a value that is equal only for the same types, keys, order and bytes."""
    if (items := items_of(node)) is not None:
        extra = [getattr(node, name, None) for name in ("maxlen", "default_factory")]
        return type(node), extra, [(repr(key), describe(item)) for key, item in items]
    if isinstance(node, torch.Tensor | numpy.ndarray):
        array = numpy.asarray(node)
        return type(node), array.dtype, array.shape, array.tobytes()
    if isinstance(node, torch.Generator):
        return type(node), node.get_state().numpy().tobytes()
    if isinstance(node, random.Random):
        return type(node), node.getstate()
    return type(node), repr(sorted(node) if isinstance(node, set) else node)


def mutable_objects(node, path=()):
    """Leaves out the objects inside a Stateful, whose load_state_dict() may replace them."""
    found = {path: node} if isinstance(node, MUTABLE) else {}
    for key, item in () if isinstance(node, Stateful) else items_of(node) or ():
        found |= mutable_objects(item, (*path, repr(key)))
    return found


def check(seed, folder, for_pytorch):
    state, twin = (Maker(seed, is_twin, for_pytorch).state() for is_twin in (False, True))
    before = mutable_objects(twin)
    if for_pytorch:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcpd.save(state, folder)
    assert dcpd.load(twin, folder, allow_pickle=for_pytorch) == dcpd.LoadResult([], [])
    assert describe(twin) == describe(state)
    after = mutable_objects(twin)
    assert [path for path, node in before.items() if after[path] is not node] == []


@pytest.mark.parametrize("for_pytorch", [False, True], ids=["dcpd", "PyTorch"])
@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=LONG)])
def test_a_twin_becomes_the_state_in_its_own_objects(tmp_path, for_pytorch, count):
    @on_ranks(1, seconds=3000)
    def _(rank):
        for seed in range(count):
            try:
                check(seed, tmp_path, for_pytorch)
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
