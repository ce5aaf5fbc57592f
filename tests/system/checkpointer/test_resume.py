"""Which step a resume takes, rolling back, and jobs that meet on one root."""

import errno
import logging
import os
import shutil

import dcpd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import FORK, Ranks, assert_same, on_ranks, raises, write_hugging_face
from programs import INSTRUMENTED, Trap
from runs import assert_stored, await_root, folders_in, run, state_at, train
from waiting import wait_until


def flip_a_bit(folder):
    with next(folder.glob("shard-*")).open("r+b") as file:
        os.pwrite(file.fileno(), b"\xff", 300_000)


DAMAGES = {
    "bit": flip_a_bit,
    "manifest": lambda folder: (folder / "manifest.dcpd").write_text("damaged"),
    "missing": lambda folder: next(folder.glob("shard-*")).unlink(),
    "short": lambda folder: os.truncate(next(folder.glob("shard-*")), 5000),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_passed_over_loudly_but_never_leads_to_a_fresh_start(daemon, tmp_path, damage):
    run(2, tmp_path, 4, every=2)
    DAMAGES[damage](tmp_path / "step-4")

    @on_ranks(2)
    def _(rank):
        # Only rank 1 has to ask what is there.
        state = state_at(-1) if rank else {"w": state_at(-1)["w"]}
        with dcpd.Checkpointer(tmp_path, state) as saver:
            with pytest.warns(match="DAMAGED.*step-4 does not load.*goes back to.*step-2"):
                assert saver.resume() == 2
            assert_same(state["w"], state_at(2)["w"])

    DAMAGES[damage](tmp_path / "step-2")

    @on_ranks(2)
    def _(rank):
        with (
            pytest.warns(match="DAMAGED"),
            raises("2 checkpoints or snapshots to resume from, and none loads.*step-4"),
            dcpd.Checkpointer(tmp_path, state_at(-1)) as saver,
        ):
            saver.resume(initial=tmp_path)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_io_error_at_any_read_is_tried_again(start_daemon, tmp_path):
    trap = Trap.make(tmp_path)
    start_daemon(program=INSTRUMENTED, DCPD_TEST_FAULTS=str(tmp_path))
    run(1, tmp_path / "run", 2, every=1)

    @on_ranks(1)
    def _(rank):
        for nth in range(1, 1000):
            trap.set(nth, "read open list status open_folder", errno.EIO)
            state = state_at(0)
            with dcpd.Checkpointer(tmp_path / "run", state) as reader:
                assert reader.resume() == 2
            assert_same(state, state_at(2))
            if not trap.clear():
                break
        assert 20 < nth < 999


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("file", ["shard-", "manifest"])
def test_an_io_error_that_lasts_is_an_error_and_no_damage(daemon, tmp_path, file):
    run(1, tmp_path, 2, every=1)
    daemon.fail("pread", errno.EIO, f"step-2/{file}")

    @on_ranks(1)
    def _(rank):
        with dcpd.Checkpointer(tmp_path, state_at(0), every=1, keep=1) as saver:
            with raises("step-2.*Input/output error"):
                saver.resume()
            assert dcpd.steps(tmp_path) == [1, 2]
            daemon.mend()
            assert saver.resume() == 2


def test_a_resume_waits_for_saves_to_its_own_root_only(daemon, tmp_path):
    daemon.stall("pwrite", "/other/")
    saving = Ranks(1, lambda rank: dcpd.save(state_at(1), tmp_path / "other" / "step-1").bytes)
    wait_until(lambda: daemon.status()["memory"]["busy"])
    assert run(1, tmp_path / "run", 1, every=1) == (0, None)
    resuming = Ranks(1, lambda rank: dcpd.Checkpointer(tmp_path / "other", state_at(0)).resume())
    wait_until(lambda: sum(job["in_flight"] for job in daemon.status()["jobs"]) == 2)
    daemon.mend()
    assert saving.results() and resuming.results() == [1]


def test_a_state_that_does_not_match_is_an_error_and_no_damage(daemon, tmp_path):
    run(1, tmp_path, 2, every=1)

    @on_ranks(1)
    def _(rank):
        for state, message in ((state_at(0, rows=7), "shape"), ({"x": 0}, "has no 'x'")):
            with raises(f"step-2.*{message}"), dcpd.Checkpointer(tmp_path, state) as saver:
                saver.resume()


def test_a_resume_in_mid_run_logs_its_source(daemon, tmp_path, capfd):
    @on_ranks(2)
    def _(rank):
        logging.getLogger().handlers.clear()
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path, state, memory_every=2) as saver:
            for first in (1, 3):
                train(saver, state, first, first + 2)
                assert saver.resume() == first + 1 and saver.resumed_from == "memory"
                assert_same(state, state_at(first + 1))
            assert dcpd.steps(tmp_path) == []
            torch.distributed.barrier()

    assert capfd.readouterr().err.count(f"dcpd: resumed step 4 of {tmp_path} from memory\n") == 1
    assert_stored(tmp_path, [4])


def test_rolling_back_sets_later_steps_aside(daemon, tmp_path):
    run(2, tmp_path, 7, every=2, memory_every=1, killed=True)
    with pytest.raises(pytest.fail.Exception, match="has no step 3, in memory or on storage"):
        run(1, tmp_path, 0, step=3, memory_every=1)
    assert run(2, tmp_path, 2, step=2, memory_every=1) == (2, "storage")
    aside = [f"step-{step}.set-aside-1" for step in (4, 6, 7)]
    assert folders_in(tmp_path) == ["step-2", *aside]

    assert run(1, tmp_path, 4, every=1, memory_every=1, keep=2) == (2, "storage")
    assert_stored(tmp_path, [3, 4])
    run(1, tmp_path, 3, step=3, every=1)
    assert {*aside, "step-4.set-aside-2"} < set(os.listdir(tmp_path))


def test_rolling_back_in_mid_run_drops_later_snapshots(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path, state, every=2, memory_every=1) as saver:
            train(saver, state, 1, 5)
            assert saver.resume(step=2) == 2
            await_root(daemon, snapshots=[])
            assert saver.resume() == 2

    assert_stored(tmp_path, [2])


def test_a_root_that_pytorch_wrote(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        for step in (9, 10):
            dcp.save(state_at(step), checkpoint_id=tmp_path / f"step-{step}")

    run(3, tmp_path, 11, memory_every=1, keep=1, killed=True)
    assert run(2, tmp_path, 13, every=1, memory_every=1, keep=1) == (11, "memory")
    assert_stored(tmp_path, [9, 10, 13])


@pytest.mark.parametrize("kind", ["hugging_face", "checkpoint"])
def test_the_initial_weights_are_loaded_only_while_there_is_no_step(daemon, tmp_path, kind):
    @on_ranks(1)
    def _(rank):
        def build():
            model = torch.nn.ModuleDict({"model": torch.nn.Linear(3, 3)})
            return {"model": model, "optim": torch.optim.Adam(model.parameters()), "step": 0}

        source = build()
        if kind == "hugging_face":
            write_hugging_face(tmp_path / "initial", source["model"].state_dict())
        else:
            dcpd.save(source | {"step": 99}, tmp_path / "initial")
        for origin in ("initial", "storage"):
            state = build()
            with dcpd.Checkpointer(tmp_path / "run", state) as saver:
                step = saver.resume(initial=tmp_path / "initial")
                assert (step, saver.resumed_from) == (origin == "storage", origin)
                assert state["step"] == 0
                assert_same(state["model"].state_dict(), source["model"].state_dict())
                source["model"]["model"].bias.data += 1
                state["model"]["model"].bias.data += 1
                saver.save(1)


def test_a_root_that_is_deleted_between_two_resumes(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path / "run", state, memory_every=1) as saver:
            train(saver, state, 1, 2)
            if rank == 0:
                shutil.rmtree(tmp_path / "run")
            torch.distributed.barrier()
            assert saver.resume() == 0
            train(saver, state, 1, 1)

    assert_stored(tmp_path / "run", [1])


@pytest.mark.parametrize("where", ["same-node", "other-node"])
def test_a_second_job_on_a_root_is_refused(start_daemon, tmp_path, where):
    first = start_daemon()
    second = first if where == "same-node" else start_daemon()
    barrier = FORK.Barrier(2)

    def live(rank):
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path, state, memory_every=1) as saver:
            saver.save(0).result()
            barrier.wait(60)
            barrier.wait(60)
            train(saver, state, 1, 1)

    ranks = Ranks(1, live, lambda rank: {"DCPD_ADDRESS": first.address})
    barrier.wait(60)
    try:

        @on_ranks(1)
        def _(rank):
            state = state_at(-1)
            with (
                raises("another job .*is running"),
                dcpd.Checkpointer(tmp_path, state, every=1) as saver,
            ):
                saver.resume()
            with dcpd.Checkpointer(tmp_path, state) as reader:
                reader.resume()
                assert_same(state, state_at(0))
                with raises("another job"):
                    reader.save(5)
    finally:
        barrier.wait(60)
        ranks.results()
    assert run(1, tmp_path, 1) == (1, "storage") and second.status()
    assert_stored(tmp_path, [0, 1])


def test_settings_and_steps_that_make_no_sense(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        for setting in ({"keep": 0}, {"memory_every": "soon"}, {"replicas": -1}):
            with raises(f"{next(iter(setting))} is .* but must be"):
                dcpd.Checkpointer(tmp_path, {}, **setting)
        with raises("replica_rate: 'fast'"):
            dcpd.Checkpointer(tmp_path, {}, replica_rate="fast")
        with raises("is a URL"):
            dcpd.Checkpointer("gs://bucket/run", {})
        with dcpd.Checkpointer(tmp_path, {}, memory_every=1) as saver:
            with raises("cannot name a pin"):
                saver.save(1, pin="../best")
            with raises("at another step"):
                saver.step(1 + rank)
            saver.step(3)
