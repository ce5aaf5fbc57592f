"""Daemons that are killed or stopped, and started again, under a job that goes on."""

import os
import signal

import dcpd
from cluster import spread_over
from harness import (
    FORK,
    Ranks,
    assert_same,
    dcpctl,
    is_running,
    numbered,
    on_ranks,
    raises,
    sharded,
    started_in,
    wait_until,
)


def save_and_check(folder, start):
    dcpd.save({"w": sharded(numbered(6, 5, start=start))}, folder)
    state = {"w": sharded(numbered(6, 5))}
    dcpd.load(state, folder)
    assert_same(state["w"], sharded(numbered(6, 5, start=start)))


def save_across_restarts(daemons, folder, ranks_each):
    """The ranks call at once, before anyone has noticed, and while the daemon is away."""
    turns = [(daemon, how) for daemon in daemons for how in (signal.SIGKILL, signal.SIGTERM)]
    meeting = FORK.Barrier(len(daemons) * ranks_each + 1)

    def loop(rank):
        for turn in range(len(turns)):
            save_and_check(folder, turn)
            meeting.wait(60)
            meeting.wait(60)
        save_and_check(folder, 100)

    ranks = Ranks(len(daemons) * ranks_each, loop, spread_over(daemons, ranks_each))
    try:
        for daemon, how in turns:
            meeting.wait(60)
            daemon.process.send_signal(how)
            assert daemon.process.wait(30) in (0, -signal.SIGKILL), daemon.log.read_text()
            meeting.wait(60)
            daemon.start()
    finally:
        ranks.results()


def test_the_next_save_works_on_one_node(daemon, tmp_path):
    save_across_restarts([daemon], tmp_path, 2)


def test_the_next_save_works_with_the_key_of_a_ticket(nodes, tmp_path):
    save_across_restarts(nodes[:2], tmp_path, 2)


def test_the_next_save_works_among_services(start_services, tmp_path):
    save_across_restarts(start_services(), tmp_path, 1)


def test_an_embedded_daemon_is_started_again_and_can_be_asked_for_saves(runtime, tmp_path):
    @on_ranks(1)
    def _(rank):
        with dcpd.Checkpointer(tmp_path, {"w": numbered(3)}) as saver:
            saver.save(1).result()
            (first,) = started_in(runtime)
            os.kill(first, signal.SIGKILL)
            wait_until(lambda: not is_running(first))
            wait_until(lambda: dcpctl("save", check=False).returncode == 0)
            saver.step(2)
        assert dcpd.steps(tmp_path) == [1, 2]


def test_a_call_that_only_one_rank_has_given_up_on_fails_on_all(daemon, tmp_path):
    meeting = FORK.Barrier(3)

    def loop(rank):
        save_and_check(tmp_path, 1)
        meeting.wait(60)
        meeting.wait(60)
        if rank == 0:
            with raises("has exited"):
                dcpd.save({"w": sharded(numbered(4))}, tmp_path)
        meeting.wait(60)
        if rank == 1:
            with raises("restarted during this call"):
                dcpd.save({"w": sharded(numbered(4))}, tmp_path)
        save_and_check(tmp_path, 2)

    ranks = Ranks(2, loop, lambda rank: {"DCPD_SILENCE": "1s" if rank == 0 else "30s"})
    try:
        meeting.wait(60)
        daemon.process.kill()
        daemon.process.wait()
        meeting.wait(60)
        wait_until(lambda: meeting.n_waiting == 2)
        daemon.start()
        wait_until(lambda: [job["connected"] for job in daemon.status()["jobs"]] == [2])
        meeting.wait(60)
    finally:
        ranks.results()
