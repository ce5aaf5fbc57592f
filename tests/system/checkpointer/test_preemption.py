"""Saves that a rank asks for, by request_save() or by a signal."""

import itertools
import random
import signal
import subprocess
import threading
import time

import dcpd
import pytest
import torch.distributed as dist
from cluster import free_port, spread_over
from harness import BUILD, FORK, Ranks, numbered, on_ranks, raises, sharded
from waiting import DAEMON_TICK, outlast, wait_until


def train_until_stopped(checkpointer, state, rank, has_trained=None):
    """Ranks of uneven speed that never wait for each other."""
    rng = random.Random(rank)
    for step in itertools.count(1):
        time.sleep(rng.random() * 0.003 * rank + 0.001)
        state["steps"][rank] = step
        checkpointer.step(step)
        if has_trained and step == 5:
            has_trained.release()
        if checkpointer.should_stop:
            return step


def new_state(rank):
    return {"steps": {rank: 0}, "w": sharded(numbered(9))}


def assert_all_stopped_at_the_only_step(root, stopped):
    (step,) = dcpd.steps(root)
    assert stopped == [step] * len(stopped)

    @on_ranks(1)
    def _(rank):
        assert dcpd.read(dcpd.latest(root), "steps") == {"steps": dict(enumerate(stopped))}


@pytest.mark.parametrize("signalled", [[2], [0, 1, 2]])
def test_a_signal_saves_one_step_on_all_ranks(nodes, tmp_path, signalled):
    has_trained = FORK.Semaphore(0)

    def loop(rank):
        state = new_state(rank)
        with dcpd.Checkpointer(tmp_path, state, stop_on=[signal.SIGTERM]) as checkpointer:
            return train_until_stopped(checkpointer, state, rank, has_trained)

    ranks = Ranks(3, loop, spread_over(nodes))
    try:
        assert all(has_trained.acquire(timeout=60) for _ in range(3))
        for rank in signalled:
            ranks.processes[rank].terminate()
    finally:
        stopped = ranks.results(30)
    assert_all_stopped_at_the_only_step(tmp_path, stopped)


def test_a_request_waits_for_a_rank_that_is_late_and_outlasts_the_resume(daemon, tmp_path):
    @on_ranks(2, seconds=30)
    def stopped(rank):
        state = new_state(rank)
        dcpd.save(state, tmp_path / "connected")
        if rank == 1:
            dist.barrier()
        with dcpd.Checkpointer(tmp_path, state, stop_on=signal.SIGUSR1) as checkpointer:
            if rank == 0:
                signal.raise_signal(signal.SIGUSR1)
                # The daemon finds the request while rank 1 is not counting steps.
                outlast(DAEMON_TICK)
                dist.barrier()
            # The daemon chooses a step in the count that the resume then ends.
            outlast(DAEMON_TICK)
            checkpointer.resume()
            return train_until_stopped(checkpointer, state, rank)

    assert_all_stopped_at_the_only_step(tmp_path, stopped)


def test_a_request_outlasts_the_daemon(daemon, tmp_path):
    barrier = FORK.Barrier(2)

    def loop(rank):
        state = new_state(rank)
        with dcpd.Checkpointer(tmp_path, state) as checkpointer:
            barrier.wait(60)
            barrier.wait(60)
            checkpointer.request_save(stop=True)
            barrier.wait(60)
            return train_until_stopped(checkpointer, state, rank)

    ranks = Ranks(1, loop)
    try:
        barrier.wait(60)
        daemon.kill()
        barrier.wait(60)
        barrier.wait(60)
        daemon.start()
    finally:
        stopped = ranks.results(30)
    assert_all_stopped_at_the_only_step(tmp_path, stopped)


def test_each_request_is_served_once_and_only_a_stop_stops(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        with dcpd.Checkpointer(tmp_path, {}) as checkpointer:
            for step in range(1, 10):
                if step == 2:
                    checkpointer.request_save()
                    checkpointer.request_save()
                elif step == 5:
                    thread = threading.Thread(target=checkpointer.request_save)
                    thread.start()
                    thread.join()
                elif step == 9:
                    checkpointer.request_save()
                    outlast(DAEMON_TICK)
                    checkpointer.request_save(stop=True)
                checkpointer.step(step)
                assert checkpointer.should_stop == (step == 9)
                if step == 2:
                    # The daemon must not serve the second of the two requests again.
                    outlast(DAEMON_TICK)
            checkpointer.request_save(stop=True)
        checkpointer.request_save(stop=True)
        with dcpd.Checkpointer(tmp_path, {}) as successor:
            outlast(DAEMON_TICK)
            successor.step(0)
            assert not successor.should_stop

    assert dcpd.steps(tmp_path) == [2, 5, 9]


def test_checkpointers_share_a_signal_and_give_its_handler_back(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        calls = []
        signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))
        both = [dcpd.Checkpointer(tmp_path / name, {}, stop_on=[signal.SIGUSR1]) for name in "ab"]
        for step, checkpointer in enumerate(both, 1):
            signal.raise_signal(signal.SIGUSR1)
            checkpointer.step(step)
            assert checkpointer.should_stop and not calls
            checkpointer.close()
        signal.raise_signal(signal.SIGUSR1)
        assert calls == [1]


def test_a_forked_worker_dies_of_sigterm_but_not_of_a_warning(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        def work():
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)

        with dcpd.Checkpointer(tmp_path, {}, stop_on=[signal.SIGTERM, signal.SIGUSR1]):
            worker = FORK.Process(target=work)
            worker.start()
            worker.join()
        assert worker.exitcode == -signal.SIGTERM


def test_what_cannot_work_is_refused_at_the_start(start_daemon, authority, tmp_path):
    address = f"tcp:127.0.0.1:{free_port()}"
    start_daemon("--listen", address, "--root", tmp_path, **authority.issue("node"))
    over_tcp = authority.issue("trainer") | {"DCPD_ADDRESS": address}

    @on_ranks(1, lambda rank: over_tcp)
    def _(rank):
        for wrong in (signal.SIGKILL, "SIGTERM", [0], True, None):
            with raises("signals that can be caught"):
                dcpd.Checkpointer(tmp_path, {}, stop_on=wrong)
        with raises("over TCP"):
            dcpd.Checkpointer(tmp_path, {}, stop_on=signal.SIGUSR1)
        assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
        with dcpd.Checkpointer(tmp_path, {}) as checkpointer, raises("over TCP"):
            checkpointer.request_save()


def test_the_c_example_saves_and_stops_on_a_signal(daemon, tmp_path):
    trainer = subprocess.Popen([BUILD / "bin" / "example-trainer", tmp_path, str(10**9)])
    try:
        wait_until((tmp_path / "manifest.dcpd").exists)
        trainer.send_signal(signal.SIGUSR1)
        assert trainer.wait(60) == 0
    finally:
        trainer.kill()
