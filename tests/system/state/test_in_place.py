"""A load restores the caller's own objects, with their own types, or says what it lacks."""

import argparse
import collections
import dataclasses
import enum
import itertools
import random
import types
import typing

import dcpd
import ml_dtypes
import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import assert_same, inspect, numbered, on_ranks, raises, sharded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

pytestmark = [
    pytest.mark.usefixtures("daemon"),
    pytest.mark.filterwarnings("ignore:steps .* were not saved", "ignore:torch.distributed is dis"),
]


class Phase(enum.Enum):
    WARM = 1
    DECAY = 2


@dataclasses.dataclass
class Progress:
    tokens: int = 0
    phase: Phase = Phase.WARM
    weight: object = None


class Point(typing.NamedTuple):
    x: object
    y: object


class Settings(dict):
    __getattr__ = dict.__getitem__


class Holder:
    """Assigns what it is given, as most objects do."""

    def __init__(self, **state):
        vars(self).update(state)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_loop_goes_on_with_its_own_objects(tmp_path):
    def run(root, last):
        losses, counter, progress = [], numpy.zeros(2, int), Progress()
        draws = torch.Generator(), random.Random(0), numpy.random.default_rng(0)
        recent, seen, options = collections.deque(maxlen=2), set(), argparse.Namespace(n=0)
        inner, history = [], [numbered(1)]
        state = {"losses": losses, "counter": counter, "progress": progress, "draws": draws}
        state |= {"recent": recent, "seen": seen, "options": options, "log": Holder(inner=inner)}
        state |= {"history": history}
        with dcpd.Checkpointer(root, state, every=1) as checkpointer:
            for step in range(checkpointer.resume() + 1, last + 1):
                losses.append(torch.rand((), generator=draws[0]).item() + draws[1].random())
                counter += draws[2].integers(9, size=2)
                progress.tokens += step
                progress.phase = Phase.DECAY if step == 2 else progress.phase
                recent.append(numbered(2, start=step))
                seen.add(step)
                inner.append(step)
                history.append(history[-1] + step)
                options.n += 1
                checkpointer.step(step)
        saved = dcpd.read(root / f"step-{last}")
        assert (saved["losses"], saved["log"]) == (losses, {"inner": inner})
        return repr([losses, counter, progress, recent, seen, options, inner, history])

    @on_ranks(1)
    def _(rank):
        run(tmp_path / "resumed", 2)
        assert run(tmp_path / "resumed", 5) == run(tmp_path / "undisturbed", 5)


def test_a_strict_load_names_every_key_that_it_cannot_fill(tmp_path):
    def template():
        return {
            "meta": {"step": 0, "tokens": 0},
            "object": Holder(step=0, epoch=0),
            "record": types.SimpleNamespace(step=0, best=0),
            "model": {"w": numbered(2) * 0, "u": numbered(1), "v": numbered(1)},
        }

    @on_ranks(1)
    def _(rank):
        saved = {key: {"step": 7} for key in ("meta", "object", "record")}
        dcpd.save(saved | {"model": {"w": numbered(2)}}, tmp_path)
        lacking = ["meta.tokens", "model.u", "model.v", "object.epoch", "record.best"]
        state = template()
        with raises("has no") as caught:
            dcpd.load(state, tmp_path)
        assert all(f"'{name}'" in str(caught.value) for name in lacking)
        assert state["meta"] == {"step": 0, "tokens": 0} and not state["model"]["w"].any()
        with raises("has no 'model.u', 'model.v'"):
            dcpd.load({"model": state["model"]}, tmp_path)

        assert sorted(dcpd.load(state, tmp_path, strict=False).missing_keys) == lacking
        assert state["meta"] == {"step": 7, "tokens": 0}
        assert vars(state["object"]) == {"step": 7, "epoch": 0}
        assert vars(state["record"]) == {"step": 7, "best": 0}


def test_classes_come_back_without_pickle(tmp_path):
    def state(n):
        return {
            "settings": Settings(rate=n, deep=Settings(w=numbered(2) * n)),
            "point": Point(n, [n]),
            "tensors": Point(numbered(2) * n, n),
            "frozen": types.MappingProxyType({"n": n}),
            "history": [Point(step, Phase.DECAY) for step in range(n)],
            "by_phase": collections.defaultdict(list, {Phase.DECAY: [n]} if n else {}),
        }

    @on_ranks(1)
    def _(rank):
        dcpd.save(state(3) | {"progress": Progress(5)}, tmp_path)
        loaded = state(0)
        inner = loaded["point"].y
        dcpd.load(loaded, tmp_path)
        assert repr(loaded) == repr(state(3))
        assert type(loaded["settings"]) is type(loaded["settings"].deep) is Settings
        assert loaded["point"].y is inner and loaded["by_phase"].default_factory is list

        assert dcpd.read(tmp_path, "progress")["progress"] == vars(Progress(5))
        with raises("'progress'.*test_in_place.Progress.*put one there.*allow_pickle=True"):
            dcpd.load({"progress": None}, tmp_path)
        dcpd.load(loaded := {"progress": None}, tmp_path, allow_pickle=True)
        assert loaded["progress"] == Progress(5)
        turned = collections.namedtuple("Point", "y x")
        with raises(r"'point'.*saved with the fields \('x', 'y'\)"):
            dcpd.load({"point": turned(0, 0)}, tmp_path)


def test_an_object_that_clears_its_containers_first_loses_nothing(tmp_path):
    class Careful(Holder):
        def load_state_dict(self, state):
            for name, own in vars(self).items():
                own.clear()
                own.update(state[name]) if isinstance(own, dict) else own.extend(state[name])

    @on_ranks(1)
    def _(rank):
        saved = {"counts": {"a": 1}, "log": [1, 2], "weights": {"w": numbered(2)}}
        dcpd.save({"x": Careful(**saved)}, tmp_path)
        fresh = Careful(counts={}, log=[], weights={"w": numbered(2) * 0})
        dcpd.load({"x": fresh}, tmp_path)
        assert_same(vars(fresh), saved)


def test_a_resume_with_a_loader_and_dropout_is_exact(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def run(root, last, by_epoch, workers):
        torch.manual_seed(0)
        data, position, losses = torch.arange(24.0).view(6, 4), {"epoch": 0}, []
        model = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
        sampler = StatefulDistributedSampler(data, 1, 0) if by_epoch else None
        loader = StatefulDataLoader(data, 2, not by_epoch, sampler, num_workers=workers)
        state = {"a_rng": dcpd.RNG(), "model": model, "data": dcpd.RankLocal(loader)}
        state |= {"at": position, "losses": losses}
        with dcpd.Checkpointer(root, state, memory_every=1000) as checkpointer:
            step = checkpointer.resume()
            for epoch in itertools.count(position["epoch"]):
                position["epoch"] = epoch
                if sampler:
                    sampler.set_epoch(epoch)
                for batch in loader:
                    losses.append(model(batch).sum().item())
                    if (step := step + 1) == last:
                        checkpointer.save(step)
                        return losses

    @on_ranks(1)
    def _(rank):
        for number, options in enumerate([(False, 0), (True, 0), (True, 1)]):
            undisturbed = run(tmp_path / f"undisturbed-{number}", 8, *options)
            for last in (3, 4, 8):
                losses = run(tmp_path / str(number), last, *options)
            assert losses == undisturbed, options


def test_objects_are_asked_in_one_order_on_all_ranks(tmp_path):
    class Summed:
        def __init__(self, number):
            self.number = number

        def state_dict(self):
            dist.all_reduce(total := torch.tensor(self.number))
            return {"total": total.item()}

        def load_state_dict(self, state):
            dist.all_reduce(total := torch.tensor(state["total"]))
            self.number = total.item()

    @on_ranks(2)
    def _(rank):
        def turned(mapping):
            return dict(reversed(mapping.items())) if rank else mapping

        inner = turned({"x": Summed(100), 3: Summed(1000)})
        state = turned({"a": Summed(1), "b": Summed(10), "c": inner})
        dcpd.save(state, tmp_path)
        dcpd.load(state, tmp_path)
        found = [part.number for part in (state["a"], state["b"], inner["x"], inner[3])]
        assert found == [4, 40, 400, 4000]


def test_what_a_fresh_object_lacks_comes_back_sharded(tmp_path):
    def placed(whole, *placements):
        shape = (dist.get_world_size(), 1)[: len(placements)]
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(placements)])
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)

    def shadow():
        return {"w": placed(numbered(5, 4), Shard(1)), "n": numbered(3)}

    def on_two_dimensions():
        return {"w": placed(numbered(5, 4), Shard(0), Replicate())}

    @on_ranks(2)
    def _(rank):
        state = {"model": {"v": placed(numbered(4), Shard(0))}, "other": on_two_dimensions()}
        dcpd.save(state | {"ema": Holder(shadow=shadow())}, tmp_path)

    @on_ranks(3)
    def _(rank):
        for others in ({"model": {"v": placed(numbered(4), Shard(0))}}, {}):
            ema = Holder(shadow={})
            dcpd.load(others | {"ema": ema}, tmp_path)
            assert_same(ema.shadow, shadow())
            assert ema.shadow["w"].placements == (Shard(1),)
            assert ema.shadow["w"].full_tensor().equal(numbered(5, 4))
        with raises("'other.w' was saved sharded.*create it before the load"):
            dcpd.load({"other": {}}, tmp_path)


class Plain:
    def __init__(self, weight, n):
        self.weights, self.n = [weight], n


def test_tensors_are_found_wherever_they_are(tmp_path):
    def state(n):
        return {
            "record": Progress(n, weight=sharded(numbered(6, 2) * n)),
            "keys": {0.999: numbered(2) * n, ("a", "b"): sharded(numbered(6) * n), "0.999": n},
            "queue": collections.deque([sharded(numbered(6) * n)]),
        }

    @on_ranks(2)
    def _(rank):
        plain = Plain(sharded(numbered(6)), 1)
        dcpd.save(state(1) | {"plain": plain}, tmp_path, allow_pickle=True)
        plain.itself = plain
        with raises("'plain'.*holds a sharded tensor.*give it state_dict"):
            dcpd.save({"plain": plain}, tmp_path, allow_pickle=True)

    @on_ranks(3)
    def _(rank):
        loaded, plain = state(0), Plain(sharded(numbered(6) * 0), 0)
        record = loaded["record"]
        dcpd.load(loaded | {"plain": plain}, tmp_path)
        assert_same(vars(record), vars(state(1)["record"]))
        assert_same([loaded["keys"], *loaded["queue"]], [state(1)["keys"], *state(1)["queue"]])
        assert_same(vars(plain), vars(Plain(sharded(numbered(6)), 1)))
        assert list(dcpd.read(tmp_path, "keys")["keys"]) == [0.999, ("a", "b"), "0.999"]


class Extra(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


@pytest.mark.filterwarnings("ignore")
def test_a_module_may_resize_its_own_state(tmp_path):
    from torch.ao.quantization import PerChannelMinMaxObserver

    def build(size):
        extra = torch.arange(size, dtype=torch.uint8)
        modules = Extra(extra), Extra({"bytes": extra}), PerChannelMinMaxObserver()
        return nn.Sequential(*modules, nn.LazyLinear(3))

    @on_ranks(1)
    def _(rank):
        saved, fresh = build(13), build(0)
        saved(torch.randn(5, 2))
        dcpd.save({"model": saved, "buffer": Holder(items=numbered(4))}, tmp_path)
        dcpd.load({"model": fresh, "buffer": (buffer := Holder(items=numbered(0)))}, tmp_path)
        assert_same([fresh.state_dict(), buffer.items], [saved.state_dict(), numbered(4)])
        fresh[3] = nn.Linear(2, 4)
        with raises(r"'model.3.weight' was saved as .*\[3, 2\]"):
            dcpd.load({"model": fresh}, tmp_path)


def test_arrays_are_stored_as_tensors(start_daemon, tmp_path):
    daemon = start_daemon("--memory", "16M")

    def peak():
        with open(f"/proc/{daemon.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

    def arrays(n):
        base = numpy.arange(12).reshape(3, 4) * n
        names = ("bfloat16", "float8_e5m2", "float8_e4m3", "int4")
        dtypes = [
            *(getattr(ml_dtypes, name) for name in names),
            ">i2",
            "M8[s]",
            "U3",
            "c16",
            "i1,f8",
        ]
        views = [base.T, base[::-1, ::2], base[:0], numpy.array(n)]
        return [*views, *(base.astype(dtype) for dtype in dtypes)]

    before = peak()

    @on_ranks(1)
    def _(rank):
        large = numpy.arange(25_000_000, dtype=numpy.float32)
        large.flags.writeable = False
        dcpd.save({"large": large, "kinds": arrays(1), "one": ml_dtypes.bfloat16(3)}, tmp_path)
        own, fresh = arrays(0), numpy.zeros_like(large)
        dcpd.load({"large": fresh, "kinds": list(own)}, tmp_path)
        assert (fresh == large).all()
        read = dcpd.read(tmp_path, ["kinds", "one"])
        assert type(read["one"]) is ml_dtypes.bfloat16 and read["one"] == 3
        for found in (own, read["kinds"]):
            for array, saved in zip(found, arrays(1), strict=True):
                assert (array.dtype, array.shape) == (saved.dtype, saved.shape)
                assert array.tobytes() == saved.tobytes()

    assert peak() - before < 80 * 2**20
    assert "large" in str(inspect(tmp_path)["tensors"])


def test_a_lazy_save_captures_arrays_at_the_call(tmp_path):
    @on_ranks(2)
    def _(rank):
        counts = numpy.arange(3)
        if rank == 1:
            dist.barrier()
        pending = dcpd.async_save({"counts": counts}, tmp_path, lazy=True)
        counts += 1
        if rank == 0:
            dist.barrier()
        pending.result()
        assert dcpd.read(tmp_path)["counts"].tolist() == [0, 1, 2]


def test_what_pytorch_pickled_is_restored_in_place(tmp_path):
    @on_ranks(1)
    def _(rank):
        def state(n):
            return {
                "progress": Progress(n, Phase(1 + n), numbered(2) * n),
                "options": argparse.Namespace(rate=n),
                "point": Point(numbered(2) * n, n),
                "counter": numpy.arange(3) * n,
                "generator": torch.Generator().manual_seed(n),
            }

        dcp.save(state(1), checkpoint_id=tmp_path)
        own, saved = state(0), state(1)
        weight = own["progress"].weight
        dcpd.load(loaded := dict(own), tmp_path)
        assert own["progress"].weight is weight and own.pop("generator").initial_seed() == 1
        assert repr(own | {"point": loaded["point"]}) == repr({key: saved[key] for key in own})
