"""Staging buffers: their budget, their reuse, and streaming through less than a state needs."""

import errno
import os
import pathlib
import threading

import dcpd
import pytest
import torch
from harness import Ranks, assert_same, numbered, on_ranks, raises, sharded
from waiting import wait_until


def staging_bytes(daemon):
    """The memory that the kernel has really allocated for the daemon's staging buffers."""
    sizes = {}
    for link in pathlib.Path(f"/proc/{daemon.pid}/fd").iterdir():
        try:
            with (
                open(link, "rb", buffering=0)
                if "dcpd-staging" in os.readlink(link)
                else open(os.devnull) as file
            ):
                status = os.fstat(file.fileno())
                sizes[status.st_ino] = status.st_blocks * 512
        except OSError:
            continue
    return sum(sizes.values())


@pytest.mark.parametrize("mebibytes", [2, 7, 40])
def test_a_large_state_streams_within_the_budget(start_daemon, tmp_path, mebibytes):
    daemon = start_daemon("--memory", f"{mebibytes}M")

    def state(dim, scale=1):
        return {
            "big": sharded(numbered(3001, 4099) * scale, dim),
            "strided": (numbered(999, 1001) * scale).t(),
            "private": numbered(300000).cdouble() * scale,
        }

    def train(rank):
        first = dcpd.async_save(state(0, scale=2), tmp_path / "first")
        dcpd.save(state(0), tmp_path / "second")
        first.result()
        for folder, scale in (("first", 2), ("second", 1)):
            loaded = state(1, scale=0)
            dcpd.load(loaded, tmp_path / folder)
            assert_same(loaded, state(1, scale))

    ranks, peak = Ranks(2, train), 0
    finished = threading.Event()

    def watch():
        nonlocal peak
        while not finished.wait(0.005):
            peak = max(peak, staging_bytes(daemon))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        ranks.results()
    finally:
        finished.set()
        watcher.join()
    assert mebibytes << 18 < peak <= mebibytes << 20


@pytest.mark.parametrize("storage", ["keeps up", "hangs", "fails"])
def test_a_first_save_reuses_written_chunks_and_never_waits_for_storage(daemon, tmp_path, storage):
    size = 200 << 20

    def state(start):
        numbers = torch.arange(start, start + size // 4, dtype=torch.int32)
        return {"odd": numbers[:1001], "rows": numbers[1024:].view(-1, 1024)[:, :-1]}

    if storage == "hangs":
        daemon.stall()
    elif storage == "fails":
        daemon.fail("pwrite", errno.ENOSPC)

    @on_ranks(1)
    def _(rank):
        if storage == "fails":
            with raises("No space left"):
                dcpd.save(state(0), tmp_path / "first")
            daemon.mend()
        saved = state(0)
        pending = dcpd.async_save(saved, tmp_path / "first")
        saved["rows"].zero_()
        if storage == "hangs":
            daemon.await_stall()
        daemon.mend()
        pending.result()
        if storage != "fails":
            wait_until(lambda: staging_bytes(daemon) >= size)
        dcpd.save(state(7), tmp_path / "second")
        assert_same(dcpd.read(tmp_path / "first"), state(0))
        assert_same(dcpd.read(tmp_path / "second"), state(7))


def test_staging_buffers_are_reused_and_a_growing_state_leaves_no_old_ones(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        held = set()
        for _ in range(4):
            dcpd.save({"w": numbered(1000, 1000)}, tmp_path)
            held.add(daemon.status()["memory"]["held"])
        assert held == {4 << 20}
        for rows in range(1100, 2500, 100):
            dcpd.save({"w": numbered(rows, 1000)}, tmp_path)
        wait_until(lambda: daemon.status()["memory"]["held"] < 40 << 20)


def test_a_budget_too_small_for_the_ranks_says_so(start_daemon, tmp_path):
    start_daemon("--memory", "1M")

    @on_ranks(2)
    def _(rank):
        with raises("need at least 2.0 MiB; raise --memory"):
            dcpd.save({"w": sharded(numbered(1000, 1000))}, tmp_path)


def test_several_jobs_share_one_budget(start_daemon, tmp_path):
    start_daemon("--memory", "12M")

    def job(number):
        def run(rank):
            for step in range(6):
                whole = numbered(700 + 300 * number, 1000, start=step)
                dcpd.async_save({"w": sharded(whole)}, tmp_path / str(number))
                loaded = {"w": sharded(whole * 0, dim=1)}
                dcpd.load(loaded, tmp_path / str(number))
                assert_same(loaded["w"], sharded(whole, dim=1))

        return Ranks(2, run)

    for ranks in [job(number) for number in range(3)]:
        ranks.results()


@pytest.mark.parametrize("threads", [1, 3, 64])
def test_any_number_of_io_threads_will_do(start_daemon, tmp_path, threads):
    start_daemon("--io-threads", str(threads), "--memory", "24M")
    whole = numbered(3001, 3001)

    @on_ranks(2)
    def _(rank):
        dcpd.save({"w": sharded(whole)}, tmp_path)
        for dim in (0, 1):
            loaded = {"w": sharded(whole * 0, dim)}
            dcpd.load(loaded, tmp_path)
            assert_same(loaded["w"], sharded(whole, dim))
