"""Quantized safetensors, with PyTorch's reader as the oracle."""

import json

import dcpd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import (
    assert_same,
    assert_same_numbers,
    on_ranks,
    raises,
    respellings,
    sharded,
    write_hugging_face,
)

FP8 = torch.float8_e4m3fn


def reader(folder, dtype, **options):
    return dcp.QuantizedHuggingFaceStorageReader(str(folder), target_dtype=dtype, **options)


def by_pytorch(folder, shapes, dtype, **options):
    state = {name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()}
    dcp.load(state, storage_reader=reader(folder, dtype, **options), no_dist=True)
    return state


def random_bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


@pytest.mark.parametrize("block", [128, 48])
def test_blocks_are_scaled_as_pytorch_scales_them(daemon, tmp_path, block):
    torch.manual_seed(block)
    weights = {
        "big.weight": random_bytes(1100, 2050).view(FP8),
        "ragged.weight": random_bytes(130, 97).view(torch.float8_e5m2),
        "wide.weight": torch.randn(50, 200).bfloat16(),
    }
    scales = {
        f"{name}_scale_inv": torch.rand([-(-size // block) for size in weight.shape]) + 0.01
        for name, weight in weights.items()
    }
    scales["wide.weight_scale_inv"] = scales["wide.weight_scale_inv"].bfloat16()
    write_hugging_face(tmp_path, weights | {"norm.weight": torch.randn(9, 2)}, scales)
    shapes = {name: weight.shape for name, weight in weights.items()} | {"norm.weight": (9, 2)}
    options = {} if block == 128 else {"block_size": block}

    @on_ranks(3)
    def _(rank):
        for dim, dtype in enumerate((torch.bfloat16, torch.float32)):
            expected = by_pytorch(tmp_path, shapes, dtype, **options)
            state = {name: sharded(torch.zeros_like(t), dim) for name, t in expected.items()}
            assert dcpd.load(state, tmp_path, **options) == dcpd.LoadResult([], [])
            found = dcpd.read(tmp_path, dtype=dtype, **options)
            assert found.keys() == expected.keys()
            for name, tensor in expected.items():
                assert_same_numbers(state[name].to_local(), sharded(tensor, dim).to_local(), name)
                assert_same_numbers(found[name], tensor, name)

        # The reader's dtype comes between the product and the tensor's.
        ours, theirs = ({"wide.weight": torch.zeros(50, 200)} for _ in range(2))
        dcpd.load(ours, storage_reader=reader(tmp_path, torch.half, **options))
        dcp.load(theirs, storage_reader=reader(tmp_path, torch.half, **options), no_dist=True)
        assert_same(ours, theirs)


@pytest.mark.xfail(torch.__version__ < "2.16", reason="its reader differs from later ones")
def test_mxfp4_is_unpacked_as_pytorch_unpacks_it(daemon, tmp_path):
    torch.manual_seed(0)
    data = {"up_blocks": random_bytes(3, 70, 5, 16), "o.weight_packed": random_bytes(9, 48)}
    scales = {"up_scales": random_bytes(3, 70, 5), "o.weight_scale": random_bytes(9, 3)}
    scales["up_scales"][0, 0] = torch.tensor([0, 1, 127, 254, 255])
    write_hugging_face(tmp_path, data, scales)

    @on_ranks(3)
    def _(rank):
        for dtype in (torch.bfloat16, torch.float32):
            expected = by_pytorch(tmp_path, {"up_blocks": (3, 70, 160)}, dtype)["up_blocks"]
            for name, dim in (("up_blocks", 2), ("up", 1)):
                state = {name: sharded(torch.zeros_like(expected), dim)}
                dcpd.load(state, tmp_path)
                assert_same_numbers(state[name].to_local(), sharded(expected, dim).to_local())
            assert_same_numbers(dcpd.read(tmp_path, "up", dtype=dtype)["up"], expected)

        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.double)
        codes = torch.stack([data["o.weight_packed"] & 15, data["o.weight_packed"] >> 4], -1)
        factors = 2 ** (scales["o.weight_scale"].double() - 127).repeat_interleave(32, 1)
        expected = (torch.cat([sizes, -sizes])[codes.view(9, 96).long()] * factors).float()
        assert_same_numbers(dcpd.read(tmp_path, dtype=torch.float32)["o.weight"], expected)


def test_the_stored_bytes_are_there_for_who_asks(daemon, tmp_path):
    stored = {
        "a.weight": torch.randn(4, 4).to(FP8),
        "a.weight_scale_inv": torch.full((1, 1), 3.0),
        "up_blocks": random_bytes(1, 2, 1, 16),
        "up_scales": random_bytes(1, 2, 1),
    }
    write_hugging_face(tmp_path, stored)
    unscaled = stored["a.weight"].float()

    @on_ranks(1)
    def _(rank):
        assert_same(dict(sorted(dcpd.read(tmp_path).items())), stored)
        state = {"a": {"weight": torch.zeros(4, 4), "weight_scale_inv": torch.zeros(1, 1)}}
        dcpd.load(state, tmp_path)
        assert_same(state["a"], {"weight": unscaled, "weight_scale_inv": torch.full((1, 1), 3.0)})
        plain = dcp.HuggingFaceStorageReader(str(tmp_path))
        for options in ({"dequantize": False}, {"storage_reader": plain}):
            state = {"a.weight": torch.zeros(4, 4)}
            dcpd.load(state, tmp_path, **options)
            assert_same(state["a.weight"], unscaled)


def test_the_block_size_comes_from_the_config(daemon, tmp_path):
    weight, scale = torch.randn(2, 5, 9).to(FP8), torch.rand(2, 3, 3)
    config = {"limit": float("inf"), "quantization_config": {"weight_block_size": [2, 4]}}
    write_hugging_face(tmp_path, {"x.weight": weight, "x.weight_scale_inv": scale})
    spread = scale.repeat_interleave(2, 1).repeat_interleave(4, 2)[:, :5, :9]

    @on_ranks(1)
    def _(rank):
        with raises("'x.weight_scale_inv' in model-0.* 128 by 128 .*give the right block_size"):
            dcpd.read(tmp_path, dtype=torch.float32)
        for spelling in respellings(json.dumps(config)):
            (tmp_path / "config.json").write_bytes(spelling)
            found = dcpd.read(tmp_path, dtype=torch.float32)
            assert_same(found, {"x.weight": weight.float() * spread})
        (tmp_path / "config.json").write_text("{")
        with raises("config.json: it is not valid JSON"):
            dcpd.read(tmp_path, dtype=torch.float32)


def test_a_missing_scale_is_an_error(daemon, tmp_path):
    stored = {"x.weight": torch.randn(2, 2).to(FP8), "up_blocks": random_bytes(1, 1, 1, 16)}
    (file,) = write_hugging_face(tmp_path, stored)

    @on_ranks(1)
    def _(rank):
        with raises(f"'x.weight' in {file.name} .* scale 'x.weight_scale_inv' is missing"):
            dcpd.load({"x.weight": torch.zeros(2, 2)}, tmp_path)
        with raises(f"'up_blocks' in {file.name} .* scale 'up_scales' is missing"):
            dcpd.load({"up_blocks": torch.zeros(1, 1, 32)}, tmp_path)
        found = dcpd.read(tmp_path, dtype=torch.float32, dequantize=False)
        assert_same(found["x.weight"], stored["x.weight"].float())


def spread(scale, shape):
    """Each scale over its block."""
    for dim, size in enumerate(shape):
        scale = scale.repeat_interleave(-(-size // scale.shape[dim]), dim).narrow(dim, 0, size)
    return scale


SCALES = [
    # The weight's name and shape, the scale's, and the scale's shape with all dimensions.
    ("experts.gate_up_proj", (3, 4, 6), "experts.gate_up_proj_scale", (3, 1, 6), None),
    ("experts.down_proj", (3, 4, 6), "experts.down_proj_scale", (3, 4, 1), None),
    ("experts.w1", (3, 4, 6), "experts.w1_scale", (3,), (3, 1, 1)),
    ("experts.w10", (3, 4, 6), "experts.w10_scale_inv", (3, 1, 1), None),
    ("rows.weight", (5, 5), "rows.weight_scale", (5, 1), None),
    ("flat.weight", (5, 5), "flat.weight_scale", (5,), (5, 1)),
    ("one.weight", (5, 3), "one.weight_scale", (), (1, 1)),
    ("groups.weight", (3, 256), "groups.weight_scale", (3, 2), None),
    ("blocks.weight", (256, 256), "blocks.scale", (2, 2), None),
    ("conv.weight", (4, 2, 3, 3), "conv.scale_weight", (4, 1, 1, 1), None),
    ("wq.weight", (2, 3), "wq.qscale_weight", (1,), (1, 1)),
]


def write_as(kind, tensors, place):
    if kind == "safetensors":
        write_hugging_face(place, tensors)
    elif kind == "torch.save":
        torch.save(tensors, place)
    else:
        (dcpd.save if kind == "dcpd" else dcp.save)(tensors, checkpoint_id=place, no_dist=True)


KINDS = ("safetensors", "torch.save", "dcpd", "torch_dcp")


def test_fp8_is_scaled_whatever_its_scale_is_called_and_shaped(daemon, tmp_path):
    torch.manual_seed(0)
    stored, expected = {}, {}
    for name, shape, scale_name, scale_shape, full in SCALES:
        stored |= {name: torch.randn(shape).to(FP8), scale_name: torch.rand(scale_shape) / 1000}
        scale = stored[scale_name].reshape(full or scale_shape)
        expected[name] = stored[name].float() * spread(scale, shape)

    @on_ranks(2)
    def _(rank):
        for kind in KINDS:
            if rank == 0:
                write_as(kind, stored, tmp_path / kind)
            torch.distributed.barrier()
            state = {name: sharded(torch.zeros_like(t), 1) for name, t in expected.items()}
            assert dcpd.load(state, tmp_path / kind) == dcpd.LoadResult([], [])
            assert_same(state, {name: sharded(t, 1) for name, t in expected.items()})
            dcpd.export(tmp_path / kind, tmp_path / f"out{rank}", dtype=torch.float32)
            found = dcpd.read(tmp_path / f"out{rank}")
            assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))


@pytest.mark.parametrize("kind", KINDS)
def test_fp8_that_cannot_be_scaled_is_refused(daemon, tmp_path, kind):
    cases = [
        ({"a.w_scaling_factor": torch.ones(1)}, "does not know how 'a.w_scaling_factor' applies"),
        ({"a.w_scale": torch.ones(1), "a.w_zero_point": torch.ones(1)}, "how 'a.w_zero_point'"),
        ({"a.w_scale": torch.ones(1), "a.w_scale_inv": torch.ones(1)}, "does not know how"),
        ({"a.w_scale": torch.ones(4)}, "the scale 'a.w_scale'"),  # of the rows, or the columns?
        ({"a.w_scale": torch.ones(2, 2)}, "give the right block_size"),
        ({"a.w_scale": torch.ones(4, 1).byte()}, "call for floats"),
    ]
    if kind in ("safetensors", "torch.save"):
        cases.append(({"a.alpha": torch.ones(1)}, "has a name that dcpd does not know"))
    weight = torch.randn(4, 4).to(FP8)

    @on_ranks(1)
    def _(rank):
        for number, (others, cause) in enumerate(cases):
            write_as(kind, {"a.w": weight} | others, place := tmp_path / str(number))
            state = {"a.w": torch.zeros(4, 4)}
            with raises(f"{cause}.*dequantize=False"):
                dcpd.load(state, place)
            with raises(cause):
                dcpd.read(place, dtype=torch.float32)
            with raises(cause):
                dcpd.export(place, tmp_path / "out", dtype=torch.bfloat16)
            dcpd.load(state, place, dequantize=False)
            assert_same(state["a.w"], weight.float())
