"""Loading and resuming after the program has changed."""

import warnings

import dcpd
import pytest
import torch
from harness import assert_same, numbered, on_ranks, raises, sharded, write_hub
from torch import nn

pytestmark = [
    pytest.mark.usefixtures("daemon"),
    pytest.mark.filterwarnings("ignore:steps .* were not saved"),
]


def trained(*names, steps=1):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        sum(layer(torch.randn(2)).sum() for layer in model.values()).backward()
        optimizer.step()
    return model, optimizer


def test_a_rename_maps_names_and_the_levels_that_they_start_with(tmp_path):
    @on_ranks(2)
    def _(rank):
        weights = {"net": {"enc.w": sharded(numbered(4)), "enc.b": numbered(1), "encore": 1}}
        dcpd.save(weights | {"ema": {"w": numbered(2)}, "meta": {"old": 3, "n": 4}}, tmp_path)
        rename = {"net": "model", "net.enc": "model.body", "meta.old": "meta.new"}
        model = {"body.w": sharded(numbered(4) * 0), "body": {"b": numbered(1) + 1}, "encore": 0}
        state = {"model": model, "meta": {"new": 0}}
        assert dcpd.load(state, tmp_path, rename=rename) == dcpd.LoadResult([], ["ema.w"])
        expected = {"body.w": sharded(numbered(4)), "body": {"b": numbered(1)}, "encore": 1}
        assert_same(state, {"model": expected, "meta": {"new": 3, "n": 4}})
        assert_same(
            dcpd.read(tmp_path, "model.body", rename=rename),
            {"model": {"body.w": numbered(4), "body.b": numbered(1)}},
        )
        assert_same(dcpd.read(tmp_path, "w", rename={"ema": ""}), {"w": numbered(2)})

        with raises("has no 'ema.w'"):
            dcpd.load({"ema": {"w": numbered(2)}}, tmp_path, rename={"ema": "other"})
        with raises("has 'ema.w' of the shape of 'model.w'.*pass rename=") as caught:
            dcpd.load({"model": {"w": numbered(2)}}, tmp_path)
        assert "strict=False" not in str(caught.value)
        with raises("rename gives both 'meta.old' and 'meta.n' the name 'x'"):
            dcpd.read(tmp_path, rename={"meta.old": "x", "meta.n": "x"})
        with raises("must map old names to new ones"):
            dcpd.read(tmp_path, rename="model")


def test_what_is_renamed_takes_the_place_of_what_had_the_name(tmp_path):
    @on_ranks(1)
    def _(rank):
        model, ema, fresh = (nn.Linear(2, 2) for _ in range(3))
        dcpd.save({"model": model, "ema": ema}, tmp_path / "run")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            dcpd.load({"model": fresh}, tmp_path / "run", rename={"ema": "model"})
        assert_same(fresh.state_dict(), ema.state_dict())
        write_hub(tmp_path / "hub", model.state_dict())
        dcpd.load({"model": fresh}, tmp_path / "hub", rename={"": "model"})
        assert_same(fresh.state_dict(), model.state_dict())


def test_an_optimizers_state_follows_renamed_parameters(tmp_path):
    @on_ranks(1)
    def _(rank):
        model, optimizer = trained("a", "b")
        dcpd.save({"net": model, "optim": optimizer}, tmp_path)
        for first, second in (("c", "b"), ("b", "a")):
            fresh, moments = trained(first, second, steps=0)
            rename = {"net": "model", "net.a": f"model.{first}", "net.b": f"model.{second}"}
            result = dcpd.load({"model": fresh, "optim": moments}, tmp_path, rename=rename)
            assert result == dcpd.LoadResult([], [])
            assert_same(list(fresh.parameters()), list(model.parameters()))
            assert_same(moments.state_dict(), optimizer.state_dict())
