"""Which checkpoints stay."""

import errno
import os
import signal

import dcpd
import pytest
from harness import Ranks, assert_same, on_ranks, raises, wait_until
from runs import assert_stored, move_to, run, state_at, train


def test_the_newest_the_multiples_and_the_pinned_stay(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path, state, every=1, keep=2, keep_every=5) as saver:
            for step in range(1, 10):
                train(saver, state, step, step)
                if step in (2, 3):
                    saver.save(step, pin="best")
                if step == 1:
                    saver.save(step, pin="warm")

    assert_stored(tmp_path, [1, 3, 5, 8, 9])
    assert dcpd.steps(tmp_path, pin="best") == [3] and dcpd.steps(tmp_path, pin="other") == []
    run(1, tmp_path, 12, every=1, keep=1, keep_every=5)
    assert sorted(os.listdir(tmp_path)) == ["root.dcpd", *(f"step-{n}" for n in (1, 10, 12, 3, 5))]


def test_a_full_disk_costs_no_checkpoint_and_no_pin(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        state = state_at(1)
        with dcpd.Checkpointer(tmp_path, state, keep=1) as saver:
            saver.save(1, pin="best").result()
            for step, pattern in ((2, "step-2"), (3, "-4294967294.")):
                daemon.fail("pwrite", errno.ENOSPC, pattern)
                move_to(state, step)
                with raises("No space left"):
                    saver.save(step, pin="best").result()

    assert_stored(tmp_path, [1])
    assert dcpd.steps(tmp_path, pin="best") == [1]


def test_only_what_dcpd_wrote_is_deleted(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        for name in ("step-100.backup", "old-step-1", "step-007", "elsewhere", "step-2"):
            dcpd.save(state_at(2), tmp_path / name)

    (tmp_path / "step-1").symlink_to("elsewhere")
    (tmp_path / "step-2/notes.txt").write_text("mine")
    (tmp_path / "step-0").write_text("a file")
    before = {path for path in tmp_path.rglob("*") if path.parent.name != "step-2"}
    assert run(1, tmp_path, 10, every=1, keep=1) == (2, "storage")
    assert dcpd.steps(tmp_path) == [1, 10] and before < set(tmp_path.rglob("*"))
    assert os.listdir(tmp_path / "step-2") == ["notes.txt"]


def test_unfinished_saves_are_cleared_away(daemon, tmp_path):
    daemon.stall("fsync", "step-3")

    def kill_the_daemon(rank):
        wait_until(lambda: dcpd.steps(tmp_path) == [1, 2] and any(tmp_path.glob("step-3/.*")))
        os.kill(daemon.pid, signal.SIGKILL)

    run(1, tmp_path, 3, every=1, killed=True, before_end=kill_the_daemon)
    daemon.process.wait()
    daemon.mend()
    daemon.start()
    assert run(1, tmp_path, 2) == (2, "storage")
    assert sorted(os.listdir(tmp_path)) == ["root.dcpd", "step-1", "step-2"]


def test_a_folder_that_the_trainer_is_deleting_is_left_to_it(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        with dcpd.Checkpointer(tmp_path, state_at(3)) as saver:
            for step in (1, 2):
                saver.save(step).result()
                for file in list((tmp_path / f"step-{step}").iterdir()):
                    file.unlink()
            saver.save(3).result()
        (tmp_path / "step-1").rmdir()

    run(1, tmp_path, 3)
    assert sorted(os.listdir(tmp_path)) == ["root.dcpd", "step-3"]


def test_a_slow_save_is_not_taken_for_an_unfinished_one(daemon, tmp_path):
    daemon.stall("pwrite", "step-1")

    def overtake(rank):
        wait_until(lambda: dcpd.steps(tmp_path) == [3, 4])
        daemon.mend()

    run(1, tmp_path, 4, every=1, keep=2, before_end=overtake)
    assert sorted(os.listdir(tmp_path)) == ["root.dcpd", "step-3", "step-4"]


@pytest.mark.filterwarnings("ignore:DAMAGED")
def test_a_damaged_later_step_does_not_count_as_the_newest(daemon, tmp_path):
    run(1, tmp_path, 20, every=10)
    next((tmp_path / "step-20").glob("shard-*")).unlink()
    run(1, tmp_path, 12, every=1, keep=1)
    assert dcpd.steps(tmp_path) == [12, 20]


def test_what_another_job_is_reading_stays_until_it_is_done(start_daemon, tmp_path):
    readers, _ = start_daemon(), start_daemon()
    run(1, tmp_path, 1, every=1)
    readers.stall("pread", "shard-")

    def read(rank):
        state = state_at(0)
        dcpd.load(state, tmp_path / "step-1")
        assert_same(state, state_at(1))

    reader = Ranks(1, read, lambda rank: {"DCPD_ADDRESS": readers.address})
    wait_until(lambda: readers.status()["memory"]["busy"])
    run(1, tmp_path, 3, every=1, keep=1)
    assert_stored(tmp_path, [1, 3])
    readers.mend()
    reader.results()
    run(1, tmp_path, 4, every=1, keep=1)
    assert dcpd.steps(tmp_path) == [4]
