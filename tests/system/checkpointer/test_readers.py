"""A job that only resumes changes nothing, and keeps no writer out."""

import errno
import os

import dcpd
import pytest
from cluster import served_by
from harness import FORK, LONG, Ranks, assert_same, dcpctl, on_ranks, raises
from runs import assert_stored, await_root, folders_in, move_to, run, state_at, train


def contents_of(root):
    return {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("saves", [60, pytest.param(1200, marks=LONG)])
@pytest.mark.parametrize("keep", [None, 1], ids=["plain-saves", "retention"])
def test_an_evaluator_beside_a_trainer(start_daemon, tmp_path, saves, keep):
    evaluators, trainers, done = start_daemon(), start_daemon(), FORK.Event()

    def evaluate(rank):
        state, seen = state_at(0, rows=4), [0]
        while not done.is_set():
            with dcpd.Checkpointer(tmp_path, state) as reader:
                seen.append(reader.resume())
            assert_same(state, state_at(seen[-1], rows=4))
            assert seen[-1] or not seen[-2]
        return len(set(seen))

    evaluator = Ranks(1, evaluate, served_by(evaluators))
    try:

        @on_ranks(1, served_by(trainers), seconds=1500)
        def _(rank):
            state = state_at(0, rows=4)
            saver = dcpd.Checkpointer(tmp_path, state, keep=keep) if keep else None
            for step in range(1, saves + 1):
                move_to(state, step)
                saver.save(step).result() if saver else dcpd.save(state, tmp_path / f"step-{step}")
            for step in [saves] if keep else range(1, saves + 1):
                assert_same(dcpd.read(tmp_path / f"step-{step}")["w"], state_at(step, rows=4)["w"])
    finally:
        done.set()
    assert evaluator.results()[0] > 2


@pytest.mark.parametrize("where", ["same-daemon", "own-daemon"])
@pytest.mark.parametrize("asked", [None, 10])
def test_an_evaluator_between_two_attempts(start_daemon, tmp_path, where, asked):
    """The evaluator stays open, and the flush of step 99 awaits its next try."""
    own = start_daemon()
    daemon = start_daemon() if where == "own-daemon" else own
    daemon.fail("pwrite", errno.ENOSPC, "step-99")

    @on_ranks(1)
    def _(rank):
        state = state_at(0)
        saver = dcpd.Checkpointer(tmp_path, state, memory_every=1)
        for step in (10, 20):
            move_to(state, step)
            saver.save(step).result()
        train(saver, state, 99, 99)
        with raises("No space left"):
            saver.close()

    await_root(daemon, in_use=False, snapshots=[99])
    before, barrier = contents_of(tmp_path), FORK.Barrier(2)

    def evaluate(rank):
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path, state) as reader:
            assert reader.resume(asked) == (asked or 20)
            assert_same(state, state_at(asked or 20))
            barrier.wait(60)
            barrier.wait(60)

    evaluator = Ranks(1, evaluate, served_by(own))
    barrier.wait(60)
    try:
        assert contents_of(tmp_path) == before
        daemon.mend()
        assert run(1, tmp_path, 100, memory_every=1) == (99, "memory")
    finally:
        barrier.wait(60)
    evaluator.results()
    assert_stored(tmp_path, [10, 20, 100])


def test_a_rollback_waits_for_the_first_save(daemon, tmp_path):
    run(2, tmp_path, 3, every=1)

    @on_ranks(2)
    def _(rank):
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path, state) as saver:
            assert saver.resume(step=1) == 1 and dcpd.steps(tmp_path) == [1, 2, 3]
            move_to(state, 2)
            saver.save(2)

    assert folders_in(tmp_path) == ["step-1", "step-2", "step-2.set-aside-1", "step-3.set-aside-1"]
    assert_stored(tmp_path, [1, 2])


def test_the_latest_step_and_a_load_of_a_root(daemon, tmp_path):
    assert dcpd.latest(tmp_path) is None and dcpd.latest(tmp_path / "nowhere") is None
    run(1, tmp_path, 10, every=1)
    (tmp_path / "step-11").mkdir()
    assert dcpd.latest(tmp_path) == str(tmp_path / "step-10")
    advice = "is a root and not one checkpoint; it has the steps 3, 4, .*, 10 and 2 earlier ones"

    @on_ranks(2)
    def _(rank):
        state = state_at(0)
        with raises(f"{tmp_path} {advice}.*{tmp_path}/step-10.*dcpd.latest"):
            dcpd.load(state, tmp_path)
        with raises(advice):
            dcpd.read(tmp_path)
        dcpd.load(state, dcpd.latest(tmp_path))
        assert_same(state, state_at(10))

    assert "it has the steps" in dcpctl("inspect", tmp_path, check=False).stderr


@pytest.mark.parametrize("url", ["az://bucket/run", "gs:/bucket"])
def test_a_url_is_never_taken_for_a_folder(daemon, tmp_path, url):
    @on_ranks(1)
    def _(rank):
        os.chdir(tmp_path)
        for call in (dcpd.steps, dcpd.latest, dcpd.read, lambda to: dcpd.save({}, to)):
            with raises("is a URL"):
                call(url)
        with raises("is a URL"):
            dcpd.Checkpointer(url, {})

    assert not os.listdir(tmp_path)
