"""Loading and resuming after the program has changed."""

import warnings

import dcpd
import pytest
import torch
from harness import assert_same, numbered, on_ranks, raises, sharded, write_hugging_face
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
        write_hugging_face(tmp_path / "hugging_face", model.state_dict())
        dcpd.load({"model": fresh}, tmp_path / "hugging_face", rename={"": "model"})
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


def test_a_resume_that_is_not_strict_keeps_what_is_new(tmp_path):
    @on_ranks(1)
    def _(rank):
        model, optimizer = trained("a")
        dcpd.save({"model": model, "optim": optimizer, "meta": {"step": 5}}, tmp_path / "step-5")
        grown, moments = trained("a", "b", steps=0)
        state = {"model": grown, "optim": moments, "meta": {"step": 0, "tokens": 9}}
        with dcpd.Checkpointer(tmp_path, state, every=1) as checkpointer:
            with raises("has no .*'meta.tokens'.*strict=False"):
                checkpointer.resume()
            assert checkpointer.resume(strict=False) == 5
            added = [
                f"{at}.b.{name}" for at in ("model", "optim.state") for name in ("weight", "bias")
            ]
            assert sorted(checkpointer.missing_keys) == sorted(["meta.tokens", *added])
            assert state["meta"] == {"step": 5, "tokens": 9}
            assert_same(moments.state[grown.a.weight], optimizer.state[model.a.weight])
            checkpointer.step(6)
        assert dcpd.load(state, tmp_path / "step-6") == dcpd.LoadResult([], [])


def test_initial_weights_go_into_each_module_that_they_are_for(tmp_path, caplog):
    @on_ranks(2)
    def _(rank):
        def resume(initial, **modules):
            with dcpd.Checkpointer(tmp_path / "run", modules, every=9) as checkpointer:
                assert checkpointer.resume(initial=initial) == 0
            return {key: module.state_dict() for key, module in modules.items()}

        def fresh(*names):
            return trained(*names, steps=0)[0]

        torch.manual_seed(0)
        caplog.set_level("INFO", "dcpd")
        base, head = fresh("a").state_dict(), fresh("b").state_dict()
        dcpd.save(base, tmp_path / "base")
        dcpd.save({"critic": head}, tmp_path / "head")
        critic = fresh("b")
        before = {key: tensor.clone() for key, tensor in critic.state_dict().items()}
        found = resume(tmp_path / "base", actor=fresh("a"), teacher=fresh("a"), critic=critic)
        assert_same([found["actor"], found["teacher"], {**found["critic"]}], [base, base, before])
        assert rank or "loaded 'actor', 'teacher' from" in caplog.text
        assert rank or "which has nothing of 'critic'" in caplog.text

        folders = {"actor": tmp_path / "base", "critic": tmp_path / "head"}
        found = resume(folders, actor=fresh("a"), critic=critic)
        assert_same(found, {"actor": base, "critic": head})
        with raises("loading 'critic': .*has no 'b.weight'.*give `initial` a dict"):
            resume(tmp_path / "base", actor=fresh("a"), critic=fresh("a", "b"))
        with raises("has no 'critic.b.weight'"):
            resume(tmp_path / "base", critic=critic)


@pytest.mark.parametrize("count", [1, 2])
def test_several_checkpointers_in_one_process(tmp_path, count):
    def run(rank, last):
        states = {name: {"w": sharded(numbered(4) * 0)} for name in ("actor", "critic")}
        with (
            dcpd.Checkpointer(tmp_path / "actor", states["actor"], every=2) as actor,
            dcpd.Checkpointer(tmp_path / "critic", states["critic"], memory_every=1) as critic,
        ):
            first = actor.resume()
            assert critic.resume() == first
            for step in range(first + 1, last + 1):
                states["actor"]["w"] += 1
                states["critic"]["w"] += 10
                actor.step(step)
                critic.step(step)
        assert_same(states["critic"]["w"], states["actor"]["w"] * 10)
        return first

    assert on_ranks(count)(lambda rank: [run(rank, 2), run(rank, 4)]) == [[0, 2]] * count


@pytest.mark.parametrize("options", [{"every": 1}, {"memory_every": 1}, {}], ids=str)
def test_a_notebook_cell_may_be_run_again(tmp_path, options):
    def cell():
        state = {"n": 0}
        checkpointer = dcpd.Checkpointer(tmp_path, state, **options)
        state["n"] = step = checkpointer.resume() + 1
        checkpointer.step(step) if options else checkpointer.save(step).result()
        return checkpointer, step

    @on_ranks(2)
    def _(rank):
        first, _ = cell()
        assert [cell()[1], cell()[1]] == [2, 3]
        with raises("closed, since a later one of this process writes to its root"):
            first.step(9)
        last, _ = cell()
        with dcpd.Checkpointer(tmp_path, {"n": 0}) as reader:
            assert reader.resume() >= 3
        last.save(5).result()
        last.close()


@pytest.mark.parametrize("options", [{"every": 1000}, {}], ids=str)
def test_a_state_that_cannot_be_saved_fails_at_the_first_step(tmp_path, options):
    @on_ranks(2)
    def _(rank):
        for state, message in [
            ({"x": object() if rank else 0}, "'x' holds a builtins.object"),
            ({"x": numbered(2 + rank)}, r"'x'.*\[2\].*\[3\]"),
        ]:
            with dcpd.Checkpointer(tmp_path, state, **options) as checkpointer:
                checkpointer.resume()
                with raises(message):
                    checkpointer.step(1)
        with dcpd.Checkpointer(tmp_path, {"x": numbered(2)}, **options) as checkpointer:
            checkpointer.step(1)

    assert [file.name for file in tmp_path.iterdir() if not options or "step" in file.name] == []
