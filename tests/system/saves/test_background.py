"""Asynchronous saves: what is captured when, and what survives."""

import concurrent.futures
import errno
import os
import pathlib
import select
import signal
import subprocess
import sys
import threading

import dcpd
import pytest
import torch
import torch.distributed as dist
from harness import FORK, Ranks, assert_same, die, numbered, on_ranks, raises, sharded
from waiting import await_blocked, once_blocked, wait_until


def test_new_storage_under_the_same_name_is_saved_with_the_cached_plan(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        kept = []
        for step in range(3):
            kept.append({"w": sharded(numbered(90, 70, start=step)), "step": step})
            dcpd.save(kept[-1], tmp_path)
            assert_same(dcpd.read(tmp_path), {"w": numbered(90, 70, start=step), "step": step})
        job = next(job for job in daemon.status()["jobs"] if job["world_size"] == 2)
        assert (job["saves"], job["plans"]) == (3, 1)
        dist.barrier()
        # The same shape with other strides, and then another shape.
        for tensor in (numbered(70, 90).t(), numbered(70, 90).t().contiguous(), numbered(5)):
            dcpd.save({"w": tensor}, tmp_path)
            assert_same(dcpd.read(tmp_path), {"w": tensor})


@pytest.mark.parametrize("lazy", [False, True])
def test_a_save_holds_the_state_as_it_was_at_the_call(daemon, tmp_path, lazy):
    @on_ranks(1)
    def _(rank):
        norm = torch.nn.BatchNorm1d(2)
        state = {"w": numbered(2000, 2000), "step": torch.tensor(5), "seen": [1, 2], "norm": norm}
        daemon.stall()
        pending = dcpd.async_save(state, tmp_path, lazy=lazy)
        state["seen"].append(3)
        norm(torch.randn(4, 2))
        pending.wait_staged()
        state["w"] += 1
        state["step"] += 1
        assert isinstance(pending, concurrent.futures.Future) and not pending.cancel()
        daemon.await_stall()
        with pytest.raises(concurrent.futures.TimeoutError):
            pending.result(0.01)
        assert not (tmp_path / "manifest.dcpd").exists()
        daemon.mend()
        assert pending.result() is None
        found = dcpd.read(tmp_path)
        assert found.pop("norm")["num_batches_tracked"] == 0
        assert_same(found, {"w": numbered(2000, 2000), "step": torch.tensor(5), "seen": [1, 2]})


def test_a_staged_save_survives_its_trainers_and_a_load_waits_for_it(daemon, tmp_path):
    daemon.stall()

    @on_ranks(2, killed=True)
    def _(rank):
        dcpd.async_save({"w": sharded(numbered(999, 999))}, tmp_path)
        die()

    def reader_has_connected():
        return any(job["world_size"] == 1 for job in daemon.status()["jobs"])

    @on_ranks(1)
    def _(rank):
        with once_blocked(daemon.mend, after=reader_has_connected):
            found = dcpd.read(tmp_path)
        assert_same(found, {"w": numbered(999, 999)})


def test_saves_to_one_folder_commit_in_their_order(daemon, tmp_path, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")

    @on_ranks(1)
    def _(rank):
        daemon.stall(pattern="-0-0.unfinished")
        slow = dcpd.async_save({"w": numbered(9)}, tmp_path)
        quick = dcpd.async_save({"step": 2}, tmp_path)
        # A later save of the same kind overtakes both, so only the folder holds the second back.
        dcpd.save({"step": 3}, elsewhere)
        assert not slow.done() and not quick.done()
        daemon.mend()
        assert dcpd.read(tmp_path) == {"step": 2}
        assert sorted(os.listdir(tmp_path)) == [".metadata", "manifest.dcpd"]


def test_an_unseen_failure_is_raised_by_the_next_call_once(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        state = {"w": sharded(numbered(8))}
        if rank == 0:
            daemon.stall("fsync")
        pending = dcpd.async_save(state, tmp_path / "lost")
        if rank == 0:
            daemon.fail("fsync", errno.EIO, "/lost/")
        wait_until(pending.done)
        with raises(r"the save to .*/lost failed: syncing .*Input/output error"):
            dcpd.save(state, tmp_path / "next")
        dcpd.save(state, tmp_path / "next")
        assert not os.listdir(tmp_path / "lost")


def test_a_script_that_ends_at_once_commits_or_says_why_not(daemon, tmp_path):
    script = (
        "import sys, torch, dcpd\n"
        "dcpd.async_save({'w': torch.ones(9)}, sys.argv[1] + '/good')\n"
        "dcpd.async_save({'w': torch.ones(9)}, sys.argv[1] + '/bad')\n"
        "print('ending', flush=True)\n"
    )
    daemon.stall()
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        assert run.stdout.readline() == "ending\n"
        await_blocked(run)
        daemon.fail("pwrite", errno.ENOSPC, "/bad/")
        errors = run.communicate(timeout=60)[1]
    assert (tmp_path / "good" / "manifest.dcpd").exists()
    assert f"dcpd: the save to {tmp_path}/bad failed" in errors and "No space left" in errors


def test_many_saves_in_a_row_beside_barriers(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        state, pending = {"w": sharded(numbered(300, 300))}, []
        for step in range(50):
            pending.append(dcpd.async_save(state, tmp_path / str(step)))
            state["w"] += 1
            dist.barrier()
        for step, save in enumerate(pending):
            save.result()
            assert_same(dcpd.read(tmp_path / str(step)), {"w": numbered(300, 300, start=step)})


def test_forked_children_hold_neither_staging_buffers_nor_the_connection(daemon, tmp_path):
    done = FORK.Event()

    class Holdings(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            maps = pathlib.Path("/proc/self/maps").read_text()
            return "dcpd-staging" in maps + subprocess.getoutput(f"ls -l /proc/{os.getpid()}/fd")

    def trainer(rank):
        dcpd.save({"w": numbered(999)}, tmp_path / "1")
        assert Holdings()[0]
        assert not any(torch.utils.data.DataLoader(Holdings(), num_workers=2))
        dcpd.save({"w": numbered(999)}, tmp_path / "2")
        if os.fork() == 0:
            done.wait(60)
            # A child may still save by itself.
            dcpd.save({"child": 1}, tmp_path / "child")
            os._exit(0)
        (tmp_path / "forked").touch()
        die()

    ranks = Ranks(1, trainer, killed=True)
    wait_until(lambda: (tmp_path / "forked").exists() or not ranks.processes[0].is_alive())
    wait_until(lambda: not daemon.status()["jobs"])
    done.set()
    ranks.results()
    assert (tmp_path / "child" / "manifest.dcpd").exists()


def test_waits_release_the_gil_and_yield_to_ctrl_c(daemon, tmp_path):
    interrupted = FORK.Event()

    @on_ranks(2)
    def _(rank):
        if rank == 0:
            # A shell starts a background job with this signal ignored.
            signal.signal(signal.SIGINT, signal.default_int_handler)

            def interrupt_the_wait():
                wait_until(lambda: any(job["in_flight"] for job in daemon.status()["jobs"]))
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=interrupt_the_wait).start()
            with pytest.raises(KeyboardInterrupt):
                dcpd.save({"w": numbered(4)}, tmp_path)
            interrupted.set()
        else:
            assert interrupted.wait(20)
            with raises("rank 0: the call was interrupted"):
                dcpd.save({"w": numbered(4)}, tmp_path)
        dcpd.save({"w": numbered(5)}, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": numbered(5)})


def test_a_long_load_shows_progress_on_rank_0s_terminal(daemon, tmp_path):
    on_ranks(1)(lambda _: dcpd.save({"w": numbered(1 << 20)}, tmp_path))
    daemon.stall("pread", "safetensors")

    @on_ranks(2)
    def shown(rank):
        screen, terminal = os.openpty()
        sys.stderr = os.fdopen(terminal, "w")

        def mend_once_it_shows():
            select.select([screen], [], [], 30)
            daemon.mend()

        if rank == 0:
            threading.Thread(target=mend_once_it_shows).start()
        dcpd.load({"w": numbered(1 << 20)}, tmp_path)
        print("end", file=sys.stderr, flush=True)
        text = b""
        while b"end" not in text:
            text += os.read(screen, 4096)
        return text.decode()

    assert shown[0].startswith("\rloading [") and "\r\033[Kend" in shown[0]
    assert shown[1].strip() == "end"
