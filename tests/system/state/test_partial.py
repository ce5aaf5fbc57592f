"""Loads of a part of a checkpoint, or into other dtypes and containers."""

import collections
import io

import dcpd
import pytest
import torch
from harness import assert_same, assert_same_numbers, numbered, on_ranks, raises, sharded

FLOATS = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]


def samples(dtype):
    """Every number of a narrow dtype. Of a wide one, every tie and the neighbours of each."""
    if dtype.itemsize <= 2:
        codes = torch.arange(256**dtype.itemsize)
        return codes.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    bits = (torch.arange(2**20) << 12)[:, None] + torch.tensor([-1, 0, 1])
    numbers = bits.to(torch.int32).view(torch.float32)
    return numbers if dtype == torch.float32 else numbers[::7].double() * (1 + 2.0**-30)


def test_floats_convert_as_copy_does(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        saved = {str(dtype): samples(dtype) for dtype in FLOATS}
        dcpd.save(saved, tmp_path)
        for dtype in FLOATS:
            loaded = dcpd.read(tmp_path, dtype=dtype)
            for name, numbers in saved.items():
                expected = torch.empty_like(numbers, dtype=dtype).copy_(numbers)
                kept = torch.ones_like(numbers, dtype=torch.bool)
                # Older releases round float64 twice, give NaN past the range of e4m3fn,
                # and round what is below e8m0's otherwise.
                if torch.__version__ < "2.16":
                    kept &= ~(numbers.float().abs() > 448) | (dtype != torch.float8_e4m3fn)
                    kept &= numbers.dtype != torch.float64
                    kept &= ~(numbers.float().abs() < 2.0**-126) | (dtype != torch.float8_e8m0fnu)
                assert_same_numbers(loaded[name][kept], expected[kept], f"{name} to {dtype}")


def test_a_cast_into_shards_and_strides_is_checked(daemon, tmp_path):
    whole = torch.randn(700, 301).bfloat16()

    @on_ranks(2)
    def _(rank):
        dcpd.save({"a": sharded(whole), "b": sharded(whole), "n": numbered(2)}, tmp_path)
        state = {"a": sharded(torch.zeros(700, 301), 1), "b": torch.zeros(301, 700).half().T}
        dcpd.load(state, tmp_path)
        assert_same(state, {"a": sharded(whole.float(), 1), "b": whole.half()})
        with raises("'n' was saved as a tensor of int32 .* into a tensor of float32"):
            dcpd.load({"n": torch.zeros(2)}, tmp_path)

    file = next(tmp_path.glob("shard-00002*"))
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)

    @on_ranks(1)
    def _(rank):
        with raises(f"{file.name} is damaged"):
            dcpd.read(tmp_path, dtype=torch.float32)


def test_a_partial_load_reports_keys_and_reads_only_its_bytes(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        model = {"w": numbered(100), "extra": numbered(1), "n": 3}
        dcpd.save({"model": model, "optim": {"m": numbered(2**22)}}, tmp_path)
        state = {"model": {"w": numbered(100) * 0, "new": numbered(1), "name": "x"}}
        result = dcpd.load(state, tmp_path, strict=False)
        assert result.missing_keys == ["model.new", "model.name"]
        assert result.unused_keys == ["model.extra", "model.n", "optim.m"]
        assert_same(state, {"model": {"w": numbered(100), "new": numbered(1), "name": "x"}})
        with pytest.warns(UserWarning, match="also has 'model.extra', 'model.n', which no rank"):
            dcpd.load({"model": {"w": numbered(100)}}, tmp_path)

    assert 0 < daemon.status()["bytes_read"] <= 2 * 256 * 1024


class Extra(torch.nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def test_structure_and_types_come_back(daemon, tmp_path):
    extra = {"scale": numbered(2), "steps": [3, 4.5], "recipe": ("a", numbered(1))}
    state = {
        "ordered": collections.OrderedDict(b=numbered(1), a=collections.Counter({30: 1, "x": 2})),
        "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}, [{}, {1: None}], 7],
    }

    @on_ranks(1)
    def _(rank):
        module = Extra(1, 1)
        module.extra = extra
        dcpd.save(state | {"module": module, "stream": io.BytesIO(b"abc")}, tmp_path)
        assert_same(dcpd.read(tmp_path, ["ordered", "groups"]), state)
        assert list(dcpd.read(tmp_path)) == [*state, "module", "stream"]
        assert dcpd.read(tmp_path, "groups.0.lr") == {"groups": [{"lr": 0.1}]}

        target = {"ordered": None, "groups": [], "module": Extra(1, 1), "stream": None}
        dcpd.load(target, tmp_path)
        assert_same(target.pop("module").extra, extra)
        assert target.pop("stream").read() == b"abc"
        assert_same(target, state)


def test_meta_tensors_in_plain_containers_get_memory(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        saved = {"plain": numbered(3), "more": [sharded(numbered(5, 2))]}
        dcpd.save(saved, tmp_path)
        state = {"plain": numbered(3).to("meta"), "more": [sharded(numbered(5, 2).to("meta"))]}
        dcpd.load(state, tmp_path)
        assert_same(state, saved)


def test_a_compiled_model_loads_what_a_plain_one_saved(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        saved, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        dcpd.save({"model": saved}, tmp_path)
        dcpd.load({"model": torch.compile(model)}, tmp_path)
        assert_same(model.state_dict(), saved.state_dict())
