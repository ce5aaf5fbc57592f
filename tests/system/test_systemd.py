"""The descriptor store of a real systemd."""

import contextlib
import os

import dcpd
import pytest
from harness import FORK, Ranks, assert_same, wait_until
from runs import assert_stored, await_root, state_at, train
from systemd import Service


@pytest.fixture
def service(monkeypatch):
    with contextlib.closing(Service()) as service:
        service.await_start(1)
        monkeypatch.setenv("DCPD_ADDRESS", service.address)
        yield service


def test_snapshots_outlive_a_crash_and_a_restart_and_a_stop_flushes(service, tmp_path):
    meeting = FORK.Barrier(3)

    def loop(rank):
        state = state_at(0)
        saver = dcpd.Checkpointer(tmp_path, state, memory_every=1)
        for last in (20, 40, 60):
            train(saver, state, last - 19, last)
            meeting.wait(60)
            meeting.wait(60)
            if last == 60:
                os._exit(0)
            state |= state_at(-1)
            assert (saver.resume(), saver.resumed_from) == (last, "memory")
            assert_same(state, state_at(last))

    ranks = Ranks(2, loop)
    try:
        for turn, command in enumerate((["kill", "--signal=KILL"], ["restart"], ["stop"]), 1):
            meeting.wait(60)
            await_root(service, snapshots=[20 * turn])
            # The root, two images, a manifest and a record: none of an earlier step.
            wait_until(lambda: service.control("show", "-P", "NFileDescriptorStore") == "5")
            service.control(*command)
            service.await_start(min(turn + 1, 3))
            meeting.wait(60)
    finally:
        ranks.results()
    service.control("start")
    service.await_start(4)
    assert not service.status()["roots"] and "Sanitizer" not in service.log.read_text()
    assert_stored(tmp_path, [20, 40, 60])
