"""Which checkpoints stay."""

import errno
import os
import shutil
import threading

import dcpd
import pytest
import torch.distributed as dist
from harness import Ranks, assert_same, dcpctl, on_ranks, raises
from runs import assert_stored, folders_in, move_to, run, state_at, train
from waiting import wait_until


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
    assert folders_in(tmp_path) == [f"step-{n}" for n in (1, 10, 12, 3, 5)]


def test_a_full_disk_costs_no_checkpoint_and_no_pin(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        state = state_at(1)
        with dcpd.Checkpointer(tmp_path, state, keep=1) as saver:
            saver.save(1, pin="best").result()
            for step, pattern in ((2, "step-2"), (3, "manifest.unfinished")):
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
        daemon.kill()

    run(1, tmp_path, 3, every=1, killed=True, before_end=kill_the_daemon)
    daemon.mend()
    daemon.start()
    assert run(1, tmp_path, 2, every=1) == (2, "storage")
    assert folders_in(tmp_path) == ["step-1", "step-2"]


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

    run(1, tmp_path, 3, every=1)
    assert folders_in(tmp_path) == ["step-3"]


def test_a_slow_save_is_not_taken_for_an_unfinished_one(daemon, tmp_path):
    daemon.stall("pwrite", "step-1")

    def overtake(rank):
        wait_until(lambda: dcpd.steps(tmp_path) == [3, 4])
        daemon.mend()

    run(1, tmp_path, 4, every=1, keep=2, before_end=overtake)
    assert folders_in(tmp_path) == ["step-3", "step-4"]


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


@pytest.mark.filterwarnings("ignore:DAMAGED")
@pytest.mark.parametrize("found_by", ["this-run", "an-earlier-run"])
def test_a_damaged_step_does_not_count_towards_keep(daemon, tmp_path, found_by):
    run(1, tmp_path, 20, every=10, keep=2)
    os.truncate(next((tmp_path / "step-20").glob("shard-*")), 5000)

    @on_ranks(1)
    def _(rank):
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path, state, keep=2) as saver:
            assert saver.resume() == 10
            move_to(state, 25)
            if found_by == "this-run":
                saver.save(25)
        if found_by != "this-run":
            with dcpd.Checkpointer(tmp_path, state, keep=2) as saver:
                saver.save(25)

    assert dcpd.steps(tmp_path) == [10, 20, 25] and "damaged" in dcpctl("list", tmp_path).stdout
    run(1, tmp_path, 26, every=1, keep=2)
    assert folders_in(tmp_path) == ["step-25", "step-26"]


def test_keep_bounds_the_disk_when_saves_come_back_to_back(daemon, tmp_path):
    most, done = 0, threading.Event()

    def watch():
        nonlocal most
        while not done.wait(0.002):
            # Newest first, so that two steps that never existed together are not both counted.
            steps = sorted(int(name[5:]) for name in folders_in(tmp_path))[::-1]
            most = max(most, sum(has_files(tmp_path / f"step-{step}") for step in steps))

    def has_files(folder):
        try:
            return bool(os.listdir(folder))
        except FileNotFoundError:
            return False

    def loop(rank):
        state = state_at(0, rows=2500)
        with dcpd.Checkpointer(tmp_path, state, keep=1) as saver:
            for step in range(1, 61):
                saver.save(step)

    ranks = Ranks(1, loop)
    (watcher := threading.Thread(target=watch)).start()
    try:
        ranks.results()
    finally:
        done.set()
        watcher.join()
    assert 1 < most <= 3 and folders_in(tmp_path) == ["step-60"]


@pytest.mark.parametrize("options", [{}, {"memory_every": 1}], ids=["saves", "snapshots"])
def test_lowering_keep_frees_space_on_a_full_disk(daemon, small_disk, options):
    run(1, small_disk, 3, every=1, keep=3, **options)
    with (
        pytest.raises(OSError, match="No space left"),
        (small_disk / "other").open("wb", 0) as file,
    ):
        while file.write(bytes(4096)):
            continue
    assert run(1, small_disk, 5, every=1, keep=1, **options) == (3, "storage")
    assert_stored(small_disk, [5])


@pytest.mark.parametrize("change", ["moved", "deleted"])
def test_a_root_that_is_moved_or_deleted_under_a_running_job(daemon, tmp_path, change):
    root = tmp_path / "run"

    @on_ranks(2)
    def _(rank):
        state = state_at(0)
        with dcpd.Checkpointer(root, state, memory_every=1, keep=1) as saver:
            move_to(state, 1)
            saver.save(1).result()
            if rank == 0:
                dcpctl("flush")
                root.rename(tmp_path / "run.bak") if change == "moved" else shutil.rmtree(root)
            dist.barrier()
            for step in (2, 3):
                move_to(state, step)
                saver.save(step)
            train(saver, state, 4, 5)

    assert_stored(root, [5])
    assert dcpd.steps(tmp_path / "run.bak") == [1] * (change == "moved")


def test_snapshots_of_a_deleted_root_are_an_error(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        state = state_at(0)
        with (
            raises(f"taking the lease of {tmp_path}/run: No such file"),
            dcpd.Checkpointer(tmp_path / "run", state, memory_every=1) as saver,
        ):
            train(saver, state, 1, 1)
            shutil.rmtree(tmp_path / "run")
            train(saver, state, 2, 10**6)
