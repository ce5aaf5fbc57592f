"""Jobs that share a daemon with many others, or with one that stalls, floods or lies."""

import contextlib
import mmap
import os
import struct
import threading
import time

import dcpd
import pytest
import raw
from cluster import free_port
from harness import BUILD, FORK, LONG, Ranks, numbered
from programs import Workout, build_with
from waiting import wait_until

MIB = 1 << 20


def stall_in_a_frame(daemon, folder):
    client = raw.Client(daemon)
    client.socket.sendall(struct.pack("<I", 1 << 30) + bytes(1000))
    yield


def stall_in_a_copy_with_all_memory(daemon, folder):
    clients = [raw.Client(daemon) for _ in range(2)]
    for client in clients:
        client.save(folder, raw.layout_of(300 * MIB))
        client.expect("transfer")
    yield


def never_read(daemon, folder):
    client = raw.Client(daemon)
    client.socket.settimeout(1)
    with pytest.raises(TimeoutError):
        while True:
            client.socket.sendall(raw.frame(status={}) * 1000)
    yield


def flood_with_connections(daemon, folder):
    clients = [raw.Client(daemon) for _ in range(300)]
    assert "at most 256 connections" in clients[-1].error_message()
    yield


def flood_with_calls(daemon, folder):
    client = raw.Client(daemon, ranks=2)
    while client.save(folder, raw.layout_of(1)):
        assert client.calls < 100_000
    assert "at most 256 requests in flight" in client.error_message()
    yield


def run_far_ahead(daemon, folder):
    client = raw.Client(daemon, ranks=2)
    for number in range(4200):
        client.send(request=1, call={"refusal": {}, "sequence": number})
        if "at most 4096 calls ahead" in client.error_message():
            break
    assert number == 4096
    yield


def flood_with_descriptors(daemon, folder):
    client = raw.Client(daemon)
    for _ in range(20):
        client.send([0], status={})
    assert "could not handle" in client.error_message()
    yield


def lie_about_sizes(daemon, folder):
    for size in (1 << 44, 1 << 48):
        client = raw.Client(daemon)
        client.save(folder, raw.layout_of(size))
        assert client.error_message()
    client.save(folder, raw.layout_of(MIB))
    transfer = client.expect("transfer")
    client.send(request=client.calls, progress={"done": transfer.stream_size + 1})
    assert "past the end" in client.error_message()
    yield


def lie_about_descriptors(daemon, folder):
    client = raw.Client(daemon)
    client.save(os.fsencode(os.devnull), raw.layout_of(1))
    assert "Not a directory" in client.error_message()
    step_page = os.memfd_create("unsealed")
    os.ftruncate(step_page, 4096)
    client.send([step_page], steps={"counting": True})
    client.send(status={})
    client.expect("status")
    os.ftruncate(step_page, 0)
    client.send(save={})
    yield


def lie_about_gpu_handles(daemon, folder):
    client = raw.Client(daemon)
    gpu = {"devices": [{"uuid": bytes(16), "event": bytes(64)}], "shards": [0, 0, 1 << 60, 1, 0]}
    client.save(folder, raw.layout_of(1), gpu=gpu | {"allocations": [{"handle": bytes(64)}]})
    assert client.expect("gpu_decision").refusal.message
    yield


def overwrite_old_staging_buffers(daemon, folder):
    """One buffer still belongs to the client, and the other to a job that has ended."""
    buffers, clients = [], [raw.Client(daemon) for _ in range(2)]
    for client in clients:
        client.save(folder, raw.layout_of(MIB))
        transfer = client.expect("transfer")
        buffers.append(mmap.mmap(client.descriptors[0], transfer.staging_size))
    for client in clients:
        client.send(request=1, progress={"done": transfer.stream_size})
        assert not client.error_message()
    clients.pop().socket.close()
    wait_until(lambda: len(daemon.status()["jobs"]) == 1)

    def overwrite():
        while True:
            for buffer in buffers:
                buffer[:] = bytes(len(buffer))
            time.sleep(0.001)

    threading.Thread(target=overwrite, daemon=True).start()
    yield


@pytest.mark.parametrize(
    "misbehave",
    [
        stall_in_a_frame,
        stall_in_a_copy_with_all_memory,
        never_read,
        flood_with_connections,
        flood_with_calls,
        run_far_ahead,
        flood_with_descriptors,
        lie_about_sizes,
        lie_about_descriptors,
        lie_about_gpu_handles,
        overwrite_old_staging_buffers,
    ],
)
def test_a_bad_neighbour_harms_no_other_job(simulator, start_daemon, tmp_path, misbehave):
    daemon, barrier = start_daemon("--memory", "256M"), FORK.Barrier(2)
    (tmp_path / "bad").mkdir()

    def act(rank):
        if rank == 0:
            for _ in misbehave(daemon, tmp_path / "bad"):
                barrier.wait(60)
                barrier.wait(120)
            return
        barrier.wait(60)
        settings = {"steps": 8, "attempts": 3, "gpu": 1}
        with Workout(tmp_path / "good", daemon, {"DCPD_TIMEOUT": "20s"}, **settings) as good:
            good.finish()
        barrier.wait(60)

    Ranks(2, act).results()


def test_a_job_whose_storage_hangs_leaves_memory_and_threads(start_daemon, tmp_path):
    daemon = start_daemon("--memory", "128M")
    daemon.stall(pattern="/hung/")

    def fill(rank):
        state = {"w": numbered(3 * MIB // 8)}
        for step in range(90):
            pending = dcpd.async_save(state, tmp_path / "hung" / str(step))
        pending.result()

    hung = Ranks(1, fill)
    try:
        wait_until(lambda: any(job["waits"] for job in daemon.status()["jobs"]), 60)
        with Workout(tmp_path / "good", daemon, {"DCPD_TIMEOUT": "20s"}, attempts=2) as good:
            good.finish()
    finally:
        daemon.mend()
        hung.results()


def run_eight_jobs(daemons, tmp_path, build, steps, coordinator=None):
    with contextlib.ExitStack() as running:
        ranks = []
        for job, rank in ((job, rank) for job in range(8) for rank in range(8)):
            settings = {"job": f"job{job}", "rank": rank, "ranks": 8, "steps": steps, "attempts": 2}
            settings |= {"every": 1 + job % 3, "gpu": int(job == 7)}
            settings |= {"coordinator": coordinator} if coordinator else {}
            daemon = daemons[rank * len(daemons) // 8]
            workout = Workout(tmp_path / str(job), daemon, build=build, **settings)
            ranks.append(running.enter_context(workout))
        for rank in ranks:
            rank.finish(600)
            assert rank.steps("resumed") == [0, steps]


def test_64_clients_in_8_jobs(simulator, daemon, tmp_path):
    run_eight_jobs([daemon], tmp_path, BUILD, 6)


@pytest.fixture
def thread_sanitizer_build():
    targets = ["dcpd", "workout", "faults", "simulated-nccl"]
    return build_with("threads", targets, "-DDCPD_SANITIZE=thread")


@pytest.mark.parametrize("count", [pytest.param(n, marks=LONG) for n in (1, 2)])
def test_the_thread_sanitizer_finds_nothing(
    thread_sanitizer_build, simulator, start_daemon, tmp_path, count
):
    """The jobs run on one node, and on two nodes with replicas."""
    address, program = f"127.0.0.1:{free_port()}", thread_sanitizer_build / "bin" / "dcpd"
    daemons = [
        start_daemon("--node", f"node{node}", *flags, program=program)
        for node, flags in enumerate([("--peer-listen", address), ()][:count])
    ]
    run_eight_jobs(daemons, tmp_path, thread_sanitizer_build, 30, address if count > 1 else None)
