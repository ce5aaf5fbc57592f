"""Snapshots in one node's memory, and their flush."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import dcpd
import pytest
import torch
from harness import FORK, Ranks, assert_same, dcpctl, die, on_ranks, raises, started_in
from runs import assert_stored, await_root, folders_in, move_to, root_of, run, state_at, train
from waiting import is_running, not_before, outlast, wait_until


def test_snapshots_write_nothing_until_the_close(daemon, tmp_path):
    def look(rank):
        await_root(daemon, snapshots=[7], taken=7, skipped=0)
        status = daemon.status()
        assert status["bytes_written"] == 0 and not folders_in(tmp_path)
        assert status["memory"]["held"] == 2 * status["roots"][0]["bytes"]
        assert "IN MEMORY" in dcpctl("status").stdout

    assert run(2, tmp_path, 7, memory_every=1, before_end=look) == (0, None)
    wait_until(lambda: daemon.status()["memory"]["held"] == 0 and not root_of(daemon))
    assert_stored(tmp_path, [7])
    dcpctl("verify", tmp_path / "step-7")
    assert run(1, tmp_path, 7) == (7, "storage")


@pytest.mark.parametrize(("ranks", "dim"), [(2, 0), (3, 1), (1, 0)])
def test_a_kill_loses_no_step_under_any_sharding(daemon, tmp_path, ranks, dim):
    run(2, tmp_path, 5, memory_every=1, killed=True)
    assert run(ranks, tmp_path, 8, memory_every=1, dim=dim) == (5, "memory")
    assert daemon.status()["bytes_read"] == 0
    assert_stored(tmp_path, [5, 8])


def test_a_resume_needs_no_storage_and_the_flush_is_tried_again(daemon, tmp_path):
    daemon.fail("pwrite", errno.ENOSPC, "step-")
    run(2, tmp_path, 3, memory_every=1, killed=True)
    wait_until(lambda: "No space left" in (root_of(daemon)["flush_error"] or ""))
    assert not folders_in(tmp_path)
    assert "No space left" in dcpctl("flush", check=False).stderr
    with pytest.raises(pytest.fail.Exception, match=r"step 4 from memory.*No space left"):
        run(2, tmp_path, 4, memory_every=1)
    daemon.mend()
    assert dcpctl("flush").stdout == f"{tmp_path}/step-4 is durable\n"
    assert_stored(tmp_path, [4])


def test_a_new_attempt_waits_for_the_flush(daemon, tmp_path):
    daemon.stall("pwrite", "step-")
    run(1, tmp_path, 3, memory_every=1, killed=True)

    def resume(rank):
        with dcpd.Checkpointer(tmp_path, state_at(-1), memory_every=1) as saver:
            return saver.resume(), dcpd.steps(tmp_path)

    ranks = Ranks(1, resume)
    wait_until(lambda: any(job["in_flight"] for job in daemon.status()["jobs"]))
    daemon.mend()
    assert ranks.results() == [(3, [3])]


def test_a_budget_that_cannot_hold_two_is_refused_at_the_start(start_daemon, tmp_path):
    start_daemon("--memory", "4M")

    @on_ranks(1)
    def _(rank):
        with dcpd.Checkpointer(tmp_path, state_at(0), memory_every=100) as saver:
            with raises("snapshots need 5.0 MiB of memory.*may use 4.0 MiB"):
                saver.resume()
            saver.save(1).result()
        state = {"w": torch.zeros(1)}
        with dcpd.Checkpointer(tmp_path / "grows", state, memory_every=100) as saver:
            saver.resume()
            state |= state_at(1)
            with raises("snapshots need 5.0 MiB"):
                saver.step(1)
            saver.save(1)


def test_a_snapshot_without_room_is_skipped_and_the_last_one_stays(start_daemon, tmp_path):
    daemon = start_daemon("--memory", "5M")

    @on_ranks(1, killed=True)
    def _(rank):
        state = state_at(0)
        saver = dcpd.Checkpointer(tmp_path, state, every=3, memory_every=1)
        train(saver, state, 1, 2)
        daemon.stall("pwrite", "step-")
        with pytest.warns(match="a snapshot was skipped"):
            train(saver, state, 3, 5)
            wait_until(lambda: saver.skipped == 2)
        await_root(daemon, snapshots=[2], skipped=2)
        daemon.fail("pwrite", errno.EIO, "step-3")
        die()

    assert run(1, tmp_path, 2, memory_every=1) == (2, "memory")
    assert daemon.status()["memory"]["held"] <= 5 << 20


def test_a_save_stops_waiting_for_memory_once_the_last_is_durable(start_daemon, tmp_path):
    """The earlier save's buffer is never released, since it stays as a snapshot."""
    daemon = start_daemon("--memory", "5M")

    def loop(rank):
        state = state_at(1)
        with dcpd.Checkpointer(tmp_path, state, memory_every=100) as saver:
            saver.save(1)
            state |= state_at(2, rows=900)
            saver.save(2).result()

    daemon.stall("pwrite", "step-")
    ranks = Ranks(1, loop)
    wait_until(lambda: [job["waits"] for job in daemon.status()["jobs"]] == [1])
    daemon.mend()
    ranks.results()
    assert dcpd.steps(tmp_path) == [1, 2]


def test_slow_storage_makes_the_trainer_wait_and_says_so(start_daemon, tmp_path):
    daemon = start_daemon("--memory", "5M")

    def loop(rank):
        state = state_at(0)
        with (
            pytest.warns(match="training waits for storage"),
            dcpd.Checkpointer(tmp_path, state, every=1) as saver,
        ):
            train(saver, state, 1, 2)
            train(saver, state, 3, 3)
            saver.save(3).result()

    daemon.stall("pwrite", "step-")
    ranks = Ranks(1, loop)
    wait_until(lambda: [job["waits"] for job in daemon.status()["jobs"]] == [1])
    daemon.mend()
    ranks.results()
    assert_stored(tmp_path, [1, 2, 3])


def test_a_flush_while_training_goes_on(daemon, tmp_path):
    stop = FORK.Event()

    def loop(rank):
        state, step = state_at(0), 0
        with dcpd.Checkpointer(tmp_path, state, memory_every=1) as saver:
            while not stop.is_set():
                train(saver, state, step := step + 1, step)
        return step

    ranks, flushed = Ranks(1, loop), set()
    try:
        wait_until(lambda: root_of(daemon).get("taken"))
        for _ in range(5):
            path = json.loads(dcpctl("flush", "--json").stdout)["path"]
            flushed.add(int(path.rpartition("-")[2]))
    finally:
        stop.set()
    assert_stored(tmp_path, sorted(flushed | set(ranks.results())))


def test_sigterm_flushes_before_the_daemon_exits(daemon, tmp_path):
    def preempt(rank):
        os.kill(daemon.pid, signal.SIGTERM)
        wait_until(lambda: not is_running(daemon.pid))

    run(1, tmp_path, 4, memory_every=1, killed=True, before_end=preempt)
    assert daemon.process.wait() == 0
    daemon.start()
    assert_stored(tmp_path, [4])


@pytest.mark.parametrize("phase", ["copying", "writing"])
def test_a_kill_in_mid_save_and_a_successor_that_saves_at_once(daemon, tmp_path, phase):
    @on_ranks(1, killed=True)
    def _(rank):
        state = state_at(0, rows=40000)
        saver = dcpd.Checkpointer(tmp_path, state, memory_every=1, lazy=True)
        train(saver, state, 1, 1)
        await_root(daemon, snapshots=[1])
        move_to(state, 2)
        daemon.stall("pwrite", "step-2")
        if phase == "writing":
            saver.save(2).wait_staged()
        else:
            optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(50_000_000))])
            state["lazy"] = {"optim": optimizer, "w": optimizer.param_groups[0]["params"][0]}
            held = daemon.status()["memory"]["held"]
            saver.save(2)
            wait_until(lambda: daemon.status()["memory"]["held"] > held)
        die()

    def succeed(rank):
        state = state_at(3, rows=40000)
        with dcpd.Checkpointer(tmp_path, state, memory_every=1) as saver:
            saver.step(3)

    ranks = Ranks(1, succeed)
    daemon.mend()
    ranks.results()
    steps = dcpd.steps(tmp_path)
    assert steps == [2, 3] if phase == "writing" else steps in ([1, 3], [2, 3])

    @on_ranks(1)
    def _(rank):
        for step in steps:
            saved = dcpd.read(tmp_path / f"step-{step}", "w")["w"]
            assert_same(saved, state_at(step, rows=40000)["w"])


def test_a_snapshot_buffer_that_has_changed_is_neither_flushed_nor_loaded(daemon, tmp_path):
    def overwrite(rank):
        await_root(daemon, snapshots=[3])
        for descriptor in os.scandir(f"/proc/{daemon.pid}/fd"):
            if "dcpd-staging" in os.readlink(descriptor):
                with open(descriptor, "r+b") as buffer:
                    os.pwrite(buffer.fileno(), b"oops", 500_000)

    run(1, tmp_path, 3, every=2, memory_every=1, killed=True, before_end=overwrite)
    wait_until(lambda: "has changed in memory" in (root_of(daemon)["flush_error"] or ""))

    @on_ranks(1)
    def _(rank):
        state = state_at(-1)
        with dcpd.Checkpointer(tmp_path, state, every=2) as saver:
            with pytest.warns(match="snapshot of .*step-3 does not load.*wrong checksum"):
                assert saver.resume() == 2
            assert_same(state, state_at(2))

    assert_stored(tmp_path, [2])


@pytest.mark.parametrize("deleted", ["root", "contents", "newest"])
@pytest.mark.parametrize("flushed", [True, False], ids=["flushed", "unflushed"])
def test_a_snapshot_is_dropped_when_the_steps_before_it_are_deleted(
    daemon, tmp_path, deleted, flushed
):
    root = tmp_path / "run"
    if not flushed:
        daemon.fail("pwrite", errno.ENOSPC, "step-5")
    run(1, root, 5, every=2, memory_every=1, killed=True)
    await_root(daemon, in_use=False, durable=5 if flushed else 4)
    daemon.mend()
    doomed = {"root": [root], "contents": root.glob("[!.]*")}.get(deleted)
    for path in list(doomed or [root / f"step-{dcpd.steps(root)[-1]}"]):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    left = dcpd.steps(root)
    dcpctl("flush", check=False)
    assert run(1, root, 0, memory_every=1) == ((left[-1], "storage") if left else (0, None))
    assert dcpd.steps(root) == left


def test_snapshots_count_again_after_a_deletion_in_mid_run(daemon, tmp_path):
    @on_ranks(1, killed=True)
    def _(rank):
        state = state_at(0)
        saver = dcpd.Checkpointer(tmp_path, state, memory_every=1)
        saver.save(0).result()
        for path in list(tmp_path.iterdir()):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        step = 0
        while not (tmp_path / "root.dcpd").exists():
            train(saver, state, step := step + 1, step)
        train(saver, state, 10**6, 10**6)
        die()

    assert run(1, tmp_path, 0, memory_every=1) == (10**6, "memory")


def test_snapshots_go_some_time_after_a_kill_or_when_room_is_short(start_daemon, tmp_path):
    daemon, last_alive = start_daemon("--linger", "2s"), FORK.Value("d")

    def note_the_time(rank):
        await_root(daemon, snapshots=[2])
        last_alive.value = time.monotonic()

    run(1, tmp_path / "a", 2, memory_every=1, killed=True, before_end=note_the_time)
    wait_until(lambda: not root_of(daemon))
    assert time.monotonic() - last_alive.value >= 2, "the snapshot went before its time"

    daemon = start_daemon("--memory", "5M")
    run(1, tmp_path / "b", 2, memory_every=1, killed=True)
    await_root(daemon, in_use=False, durable=2)
    run(1, tmp_path / "c", 4, memory_every=1, before_end=lambda _: await_root(daemon, taken=4))


def test_an_embedded_daemon_stays_for_the_next_attempt(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("DCPD_LINGER", "5min")
    run(1, tmp_path, 2, memory_every=1, killed=True)
    # The fixture sets DCPD_IDLE_EXIT to a second.
    outlast(1)
    assert is_running(started_in(runtime)[0])
    assert run(1, tmp_path, 2, memory_every=1) == (2, "memory")


def test_a_script_that_never_closes_leaves_its_last_step(daemon, tmp_path):
    script = (
        f"import dcpd; dcpd.Checkpointer({str(tmp_path)!r}, {{'a': 1}}, memory_every=1).step(1)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert dcpd.steps(tmp_path) == [1]
    # After a kill, the snapshot would stay for ten minutes.
    wait_until(lambda: not root_of(daemon))


def test_a_close_does_not_wait_for_ever_on_storage_that_hangs(daemon, tmp_path):
    @on_ranks(1, lambda rank: {"DCPD_TIMEOUT": "4s"})
    def _(rank):
        saver = dcpd.Checkpointer(tmp_path, state_at(1), memory_every=1)
        saver.step(1)
        daemon.stall("fsync", "manifest.unfinished")
        with not_before(4), raises("the flush to .* made no progress for 4"):
            saver.close()

    daemon.mend()
    wait_until(lambda: dcpd.steps(tmp_path))
    assert_stored(tmp_path, [1])
