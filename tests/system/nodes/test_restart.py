"""Daemons that are killed or stopped, and started again, under a job that goes on."""

import errno
import json
import os
import signal

import dcpd
import pytest
import torch.distributed as dist
from cluster import spread_over
from harness import (
    FORK,
    Ranks,
    assert_same,
    dcpctl,
    kill_embedded_daemon,
    numbered,
    on_ranks,
    raises,
    sharded,
    started_in,
)
from runs import assert_stored, await_root, root_of, run, state_at, train
from waiting import wait_until


def save_and_check(folder, start):
    dcpd.save({"w": sharded(numbered(6, 5, start=start))}, folder)
    state = {"w": sharded(numbered(6, 5))}
    dcpd.load(state, folder)
    assert_same(state["w"], sharded(numbered(6, 5, start=start)))


def stop(daemon, how):
    if how == signal.SIGKILL:
        daemon.kill()
    else:
        daemon.process.send_signal(how)
        assert daemon.process.wait(30) == 0, daemon.log.read_text()


def restart(daemon, how):
    stop(daemon, how)
    daemon.start()


def save_across_restarts(daemons, folder, ranks_each):
    """The ranks call at once, before anyone has noticed, and while the daemon is away."""
    turns = [(daemon, how) for daemon in daemons for how in (signal.SIGKILL, signal.SIGTERM)]
    barrier = FORK.Barrier(len(daemons) * ranks_each + 1)

    def loop(rank):
        for turn in range(len(turns)):
            save_and_check(folder, turn)
            barrier.wait(60)
            barrier.wait(60)
        save_and_check(folder, 100)

    ranks = Ranks(len(daemons) * ranks_each, loop, spread_over(daemons, ranks_each))
    try:
        for daemon, how in turns:
            barrier.wait(60)
            stop(daemon, how)
            barrier.wait(60)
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
            kill_embedded_daemon(runtime, first)
            wait_until(lambda: dcpctl("save", check=False).returncode == 0)
            saver.step(2)
        assert dcpd.steps(tmp_path) == [1, 2]


def test_a_call_that_only_one_rank_has_given_up_on_fails_on_all(daemon, tmp_path):
    barrier = FORK.Barrier(3)

    def loop(rank):
        save_and_check(tmp_path, 1)
        barrier.wait(60)
        barrier.wait(60)
        if rank == 0:
            with raises("has exited"):
                dcpd.save({"w": sharded(numbered(4))}, tmp_path)
        barrier.wait(60)
        if rank == 1:
            with raises("restarted during this call"):
                dcpd.save({"w": sharded(numbered(4))}, tmp_path)
        save_and_check(tmp_path, 2)

    ranks = Ranks(2, loop, lambda rank: {"DCPD_SILENCE": "6s" if rank == 0 else "30s"})
    try:
        barrier.wait(60)
        daemon.kill()
        barrier.wait(60)
        wait_until(lambda: barrier.n_waiting == 2)
        daemon.start()
        wait_until(lambda: [job["connected"] for job in daemon.status()["jobs"]] == [2])
        barrier.wait(60)
    finally:
        ranks.results()


HOW = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["crash", "restart"])


@HOW
@pytest.mark.filterwarnings("ignore:a snapshot was skipped")
@pytest.mark.parametrize("turns", [1, pytest.param(20, marks=pytest.mark.long)])
def test_training_goes_on_across_restarts(nodes, tmp_path, how, turns):
    stop_at = FORK.Value("q", 10**9)

    def loop(rank):
        state, step = state_at(0), 0
        with dcpd.Checkpointer(tmp_path, state, memory_every=1) as saver:
            while step < stop_at.value:
                train(saver, state, step := step + 1, step)

    ranks = Ranks(2, loop, spread_over(nodes))
    try:
        for daemon in [nodes[1], nodes[0]] * turns + [None]:
            for node in nodes[:2]:
                wait_until(lambda node=node: root_of(node).get("replicated") is not None)
            if daemon:
                restart(daemon, how)
    finally:
        stop_at.value = max(root_of(nodes[0]).get("snapshots") or [0]) + 100
        ranks.results()
    steps = dcpd.steps(tmp_path)
    assert len(steps) == 2 * turns + 1 and steps[-1] == stop_at.value
    assert_stored(tmp_path, steps)


@HOW
def test_snapshots_outlive_the_daemon_in_the_fd_store(new_fd_store, start_daemon, tmp_path, how):
    stores = [new_fd_store(), new_fd_store()]
    daemons = [start_daemon(store=store) for store in stores]
    for daemon in daemons:
        daemon.fail("pwrite", errno.ENOSPC, "step-3")
    options = {"memory_every": 1, "replicas": 0}
    run(2, tmp_path, 3, spread_over(daemons), killed=True, **options)
    for daemon in daemons * 2:
        await_root(daemon, in_use=False)
        restart(daemon, how)
        assert root_of(daemon)["snapshots"] == [3]
    assert run(2, tmp_path, 4, spread_over(daemons), dim=1, **options) == (3, "memory")
    assert_stored(tmp_path, [4])
    wait_until(lambda: not any(store.entries for store in stores))


def test_restarted_daemons_flush_what_a_crash_has_left(new_fd_store, start_daemon, tmp_path):
    daemons = [start_daemon(store=new_fd_store()) for _ in range(2)]

    crash = (
        lambda rank: await_root(daemons[rank], snapshots=[3]),
        lambda rank: os.kill(daemons[rank].pid, signal.SIGSTOP),
    )
    run(
        2,
        tmp_path,
        3,
        spread_over(daemons),
        memory_every=1,
        replicas=0,
        killed=True,
        before_end=crash,
    )
    for daemon in daemons[::-1]:
        restart(daemon, signal.SIGKILL)
    wait_until(lambda: dcpd.steps(tmp_path))
    assert_stored(tmp_path, [3])


def test_an_fd_store_that_was_too_small_gives_no_half_snapshot(
    new_fd_store, start_daemon, tmp_path
):
    store = new_fd_store()
    daemon = start_daemon(store=store)
    daemon.fail("pwrite", errno.ENOSPC, "step-")
    run(2, tmp_path, 1, memory_every=1, killed=True)
    await_root(daemon, in_use=False)
    store.lose("image-")
    restart(daemon, signal.SIGKILL)
    assert "step 1 is lost: a staging buffer is missing" in daemon.log.read_text()
    assert run(1, tmp_path, 0) == (0, None)
    wait_until(lambda: not store.entries)


def test_a_node_that_counts_restarts_anew_meets_the_others(nodes, tmp_path):
    def environment(rank):
        return {"DCPD_ADDRESS": nodes[rank].address, "TORCHELASTIC_RESTART_COUNT": "30"[rank]}

    @on_ranks(2, environment)
    def _(rank):
        store = dist.distributed_c10d._get_process_group_store(dist.group.WORLD)
        if rank == 0:
            stale = {"job": "j", "attempt": "dead", "restarts": "2", "answers": True}
            store.set("dcpd/calls/0", json.dumps(stale))
        dist.barrier()
        if rank == 0:
            wait_until(lambda: store.check(["dcpd/dead/asked"]))
        save_and_check(tmp_path, 1)


@pytest.mark.filterwarnings("ignore:a snapshot was skipped")
def test_what_the_last_job_has_left_does_not_crowd_out_new_snapshots(start_daemon, tmp_path):
    daemons = [start_daemon("--memory", "6400K") for _ in range(2)]

    def loop(rank):
        state = state_at(0)
        saver = dcpd.Checkpointer(tmp_path, state, memory_every=1, replica_rate="640KiB")
        train(saver, state, 1, 1)
        await_root(daemons[rank], replicated=1)
        train(saver, state, 2, 3)
        await_root(daemons[rank], snapshots=[1, 2, 3])
        barrier.wait(60)
        barrier.wait(60)
        train(saver, state, 4, 6)
        saver.close()

    barrier = FORK.Barrier(3)
    ranks = Ranks(2, loop, spread_over(daemons))
    try:
        barrier.wait(60)
        restart(daemons[1], signal.SIGKILL)
        barrier.wait(60)
    finally:
        ranks.results()
    assert_stored(tmp_path, [1, 6])
