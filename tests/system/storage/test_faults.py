"""Damage, bad storage and lost processes: a clear error, and nothing lost."""

import errno
import os
import random
import shutil
import signal
import subprocess

import dcpd
import pytest
import torch
import torch.distributed as dist
from harness import FORK, Ranks, assert_same, dcpctl, die, numbered, on_ranks, raises, sharded
from waiting import is_running, not_before, outlast, wait_until

SECOND = "shard-00002-model-00001-of-00001."


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        *(
            (torch.zeros(shape).int(), rf"'w' was saved as .*\[4, 4\] .* into .*\{list(shape)}")
            for shape in [(4, 3), (4, 5), (2, 8)]
        ),
        (torch.zeros(4, 4).bool(), "'w' was saved as a tensor of int32 .* of bool"),
    ],
)
def test_a_mismatch_on_one_rank_changes_nothing_on_any(daemon, tmp_path, wrong, message):
    @on_ranks(2)
    def _(rank):
        dcpd.save({"first": numbered(9, start=1), "step": 5, "w": numbered(4, 4)}, tmp_path)
        state = {"first": numbered(9) * 0, "step": 0, "w": wrong if rank else numbered(4, 4) * 0}
        with raises(message):
            dcpd.load(state, tmp_path)
        assert not state["first"].any() and not state["w"].any() and state["step"] == 0


def test_a_missing_key_is_an_error_unless_the_load_is_not_strict(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        dcpd.save({"w": numbered(3)}, tmp_path)
        for extra in (numbered(2), 7):
            state = {"w": numbered(3) * 0, "more": {"x": extra, "w": None}}
            with raises("the checkpoint has no 'more"):
                dcpd.load(state, tmp_path)
            assert not state["w"].any()
            missing = dcpd.load(state, tmp_path, strict=False).missing_keys
            assert missing in (["more.x", "more.w"], ["more"])
            assert_same(state, {"w": numbered(3), "more": {"x": extra, "w": None}})


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage", "known_beforehand"),
    [
        (SECOND, lambda file, other: flip(file, -5), False),
        (SECOND, lambda file, other: flip(file, 20), False),
        (SECOND, lambda file, other: os.truncate(file, 300000), True),
        (SECOND, lambda file, other: file.unlink(), True),
        (SECOND, lambda file, other: shutil.copy(other, file), False),
        ("manifest.dcpd", lambda file, other: flip(file, -5), True),
        ("manifest.dcpd", lambda file, other: os.truncate(file, 30), True),
        ("manifest.dcpd", lambda file, other: file.unlink(), True),
    ],
    ids=[
        "bit",
        "header",
        "cut",
        "deleted",
        "swapped",
        "manifest-bit",
        "manifest-cut",
        "no-manifest",
    ],
)
def test_damage_is_an_error_that_names_the_file(daemon, tmp_path, name, damage, known_beforehand):
    @on_ranks(2)
    def _(rank):
        for step in (1, 2):
            dcpd.save({"w": sharded(numbered(500, 500, start=step))}, tmp_path / str(step))
        if rank == 0:
            damage(*(next((tmp_path / step).glob(f"{name}*")) for step in "21"))
        dist.barrier()
        state = {"w": sharded(numbered(500, 500) * 0)}
        with raises(f"{name}.*tensor 'w'" if name == SECOND else name):
            dcpd.load(state, tmp_path / "2")
        assert not (known_beforehand and state["w"].to_local().any())
        dcpd.load(state, tmp_path / "1")
        assert_same(state["w"], sharded(numbered(500, 500, start=1)))

    verdict = dcpctl("verify", tmp_path / "2", check=False)
    assert verdict.returncode == 1 and name in verdict.stdout + verdict.stderr
    assert "is sound" in dcpctl("verify", tmp_path / "1").stdout


def test_a_full_or_read_only_disk(daemon, small_disk):
    @on_ranks(2)
    def _(rank):
        dcpd.save({"w": sharded(numbered(1000, 500))}, small_disk)
        before = sorted(os.listdir(small_disk))
        dist.barrier()
        with raises("No space left on device; free some space") as caught:
            dcpd.save({"w": sharded(numbered(1000, 2000))}, small_disk)
        assert caught.value.errno == errno.ENOSPC
        assert sorted(os.listdir(small_disk)) == before
        dist.barrier()
        if rank == 0:
            subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
        dist.barrier()
        for folder in (small_disk, small_disk / "new"):
            with raises(f"cannot save to the folder {folder}: Read-only file system"):
                dcpd.save({}, folder)
        assert_same(dcpd.read(small_disk), {"w": numbered(1000, 500)})


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        ("pwrite", "-1-0."),
        ("fsync", "-1-0."),
        ("pwrite", "manifest.unfinished"),
        ("fsync", "manifest.unfinished"),
        ("pwrite", "metadata.unfinished"),
    ],
    ids=["write", "sync", "manifest-write", "manifest-sync", "marker-write"],
)
def test_a_failed_overwrite_leaves_the_folder_as_it_was(daemon, tmp_path, call, pattern):
    @on_ranks(2)
    def errors(rank):
        dcpd.save({"w": sharded(numbered(99))}, tmp_path)
        before = sorted(os.listdir(tmp_path))
        dist.barrier()
        if rank == 0:
            daemon.fail(call, errno.ENOSPC, pattern)
        with raises("No space left") as caught:
            dcpd.save({"w": sharded(numbered(99, start=1))}, tmp_path)
        assert sorted(os.listdir(tmp_path)) == before
        assert_same(dcpd.read(tmp_path), {"w": numbered(99)})
        dist.barrier()
        daemon.mend()
        dcpd.save({"w": sharded(numbered(99, start=2))}, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": numbered(99, start=2)})
        return str(caught.value)

    assert errors[0] == errors[1]


def test_paths_that_lead_nowhere(daemon, tmp_path):
    (tmp_path / "file").touch()

    @on_ranks(1)
    def _(rank):
        with raises(f"cannot save to the folder {tmp_path}/file/x: Not a directory"):
            dcpd.save({}, tmp_path / "file" / "x")
        with raises(f"there is no checkpoint at {tmp_path}/nowhere") as caught:
            dcpd.load({"w": numbered(1)}, tmp_path / "nowhere")
        assert caught.value.errno == errno.ENOENT and not (tmp_path / "nowhere").exists()
        with raises(f"there is no checkpoint in {tmp_path}: it has no manifest.dcpd, no"):
            dcpd.read(tmp_path)
        with raises("gs://bucket/run is a URL"):
            dcpd.save({}, "gs://bucket/run")
        with raises("path is empty"):
            dcpd.save({}, "")
        with raises("checkpoint_id must be the path of a folder, not int"):
            dcpd.save({}, 5)


def test_a_path_means_what_the_trainer_means_and_other_files_stay(daemon, tmp_path):
    folder = tmp_path / "a b" / "é"
    others = ["config.json", "model.safetensors", "shard-00001-model-00001-of-00001.safetensors"]

    @on_ranks(1)
    def _(rank):
        os.chdir(tmp_path)
        os.umask(0o027)
        dcpd.save({"step": 0}, "a b/é/")
        for name in others:
            (folder / name).write_text("the user's")
        for step in (1, 2):
            dcpd.save({"w": numbered(step)}, "a b/é")
        assert_same(dcpd.read(folder), {"w": numbered(2)})

    assert all((folder / name).read_text() == "the user's" for name in others)
    ours = [file for file in folder.iterdir() if file.name not in others]
    assert [file.stat().st_mode & 0o777 for file in ours] == [0o640] * 3


def test_a_rank_that_never_calls_is_named_and_the_next_save_works(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("DCPD_TIMEOUT", "5s")

    @on_ranks(2)
    def _(rank):
        dcpd.save({"step": 0}, tmp_path / "0")
        for skipped, then in (("1", "2"), ("3", "3")):
            if rank == 0:
                with not_before(5), raises("rank 1 did not call within 5 s"):
                    dcpd.save({"step": 1}, tmp_path / skipped)
            dist.barrier()
            if rank == 1 and skipped == then:
                with raises("rank 1 did not call"):
                    dcpd.save({"step": 1}, tmp_path / skipped)
            dcpd.save({rank: then}, tmp_path / then)
            assert dcpd.read(tmp_path / then) == {0: then, 1: then}


def test_a_rank_that_dies_fails_the_others_at_once(start_daemon, tmp_path):
    daemon = start_daemon("--memory", "4M")

    def save(rank):
        dcpd.save({"w": sharded(numbered(8))}, tmp_path)
        state = {"w": sharded(numbered(2000, 2000))}
        if rank == 1:
            daemon.stall()
            dcpd.async_save(state, tmp_path, lazy=True)
            daemon.await_stall()
            die()
        for _ in range(2):
            with raises(r"rank 1 \(pid \d+\) has exited"):
                dcpd.save(state, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": numbered(8)})

    ranks = Ranks(2, save, killed=[1])
    wait_until(lambda: not is_running(ranks.processes[1].pid))
    wait_until(lambda: all(job["connected"] < 2 for job in daemon.status()["jobs"]))
    daemon.mend()
    ranks.results()
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "has exited"), (signal.SIGSTOP, "silent for 4 s")]
)
def test_a_daemon_that_dies_or_pauses(start_daemon, tmp_path, monkeypatch, number, message):
    monkeypatch.setenv("DCPD_SILENCE", "4s")
    daemon = start_daemon()

    @on_ranks(1)
    def _(rank):
        dcpd.save({"w": numbered(3)}, tmp_path)
        daemon.stall()
        pending = dcpd.async_save({"w": numbered(4)}, tmp_path)
        wait_until(lambda: len(list(tmp_path.glob(".*.unfinished"))) == 2)
        if number == signal.SIGKILL:
            daemon.kill()
        else:
            # Slow storage alone does not trip the peer timeout.
            outlast(4)
            assert not pending.done()
            os.kill(daemon.pid, number)
        with raises(rf"dcpd \(pid {daemon.pid}\).*{message}"):
            pending.result()

    daemon.kill()
    assert len(list(tmp_path.glob(".*.unfinished"))) == 2
    start_daemon()

    @on_ranks(1)
    def _(rank):
        assert_same(dcpd.read(tmp_path), {"w": numbered(3)})
        dcpd.save({"w": numbered(5)}, tmp_path)

    assert len(os.listdir(tmp_path)) == 3


def test_storage_that_hangs_fails_its_own_job_only(daemon, tmp_path):
    daemon.stall(pattern="/hung/")
    other_done = FORK.Event()

    @on_ranks(2, lambda rank: {"DCPD_TIMEOUT": "60s" if rank else "1s"})
    def _(rank):
        if rank == 0:
            with not_before(1), raises("made no progress for 1 s, waiting for storage"):
                dcpd.save({"w": numbered(3)}, tmp_path / "hung", no_dist=True)
            assert other_done.wait(20)
        else:
            wait_until(lambda: daemon.status()["memory"]["busy"])
            dcpd.save({"w": numbered(3)}, tmp_path / "fine", no_dist=True)
            other_done.set()

    daemon.mend()
    wait_until(lambda: not os.listdir(tmp_path / "hung"))


@pytest.mark.parametrize("waiting_for", ["load", "read", "close"])
def test_a_busy_job_does_not_keep_a_hung_one_from_timing_out(daemon, tmp_path, waiting_for):
    daemon.stall(pattern="/hung/")
    timed_out, hung = FORK.Event(), tmp_path / "hung"

    def stay_busy(rank):
        pending = None if waiting_for == "close" else dcpd.async_save({"w": numbered(3)}, hung)
        while not timed_out.is_set():
            dcpd.save({"w": numbered(3)}, tmp_path / "fine")
        daemon.mend()
        if pending:
            pending.result()

    busy = Ranks(1, stay_busy)
    wait_until((tmp_path / "fine" / "manifest.dcpd").exists)
    try:

        @on_ranks(1, lambda rank: {"DCPD_TIMEOUT": "1s"}, seconds=30)
        def _(rank):
            with raises("made no progress for 1"):
                if waiting_for == "close":
                    daemon.stall(pattern="/hung/step-")
                    with dcpd.Checkpointer(hung, {"w": numbered(3)}, memory_every=1) as saver:
                        saver.step(1)
                dcpd.read(hung) if waiting_for == "read" else dcpd.load({"w": numbered(3)}, hung)
    finally:
        timed_out.set()
    busy.results()


@pytest.mark.parametrize("target", ["whole", "transposed", "cast"])
def test_damage_is_found_in_any_block_by_whoever_checks_it(daemon, tmp_path, target):
    """A block within one plain shard is checked by the rank's copy, any other by the daemon."""
    shapes = {"a": (1031, 257), "b": (7,), "c": (1024, 512)}
    state = {key: numbered(*shape).float() for key, shape in shapes.items()}
    make = {
        "whole": torch.zeros_like,
        "transposed": lambda t: torch.zeros(t.shape[::-1], dtype=t.dtype).t(),
        "cast": lambda t: torch.zeros_like(t, dtype=torch.float64),
    }[target]

    @on_ranks(1)
    def _(rank):
        dcpd.save(state, tmp_path)
        (file,) = tmp_path.glob("*.safetensors")
        good, draw = file.read_bytes(), random.Random(8)
        first = 8 + int.from_bytes(good[:8], "little")
        loaded = {key: make(tensor) for key, tensor in state.items()}
        for start in [*range(first, len(good), 1 << 17), len(good) - 1]:
            damaged = bytearray(good)
            damaged[draw.randrange(start, min(start + (1 << 17), len(good)))] ^= 16
            file.write_bytes(damaged)
            with raises(f"{file.name} is damaged"):
                dcpd.load(loaded, tmp_path)
        file.write_bytes(good)
        dcpd.load(loaded, tmp_path)
        assert all(torch.equal(loaded[key], tensor) for key, tensor in state.items())
