"""Jobs that span several daemons."""

import errno
import os
import signal
import subprocess
import sys

import dcpd
import pytest
import torch
import torch.distributed as dist
from c_example import run_trainers
from cluster import Authority, free_port, spread_over
from dcpd import _native
from dcpd._job import find_job
from harness import (
    BUILD,
    FORK,
    Ranks,
    assert_same,
    long,
    numbered,
    on_ranks,
    raises,
    sharded,
    started_in,
)
from waiting import is_running, outlast, wait_until


def state(dim, scale=1):
    return {
        "w": sharded(numbered(700, 901) * scale, dim),
        "replicated": {n: numbered(200, 200, start=n) * scale for n in range(3)},
        "a.b": numbered(2) * scale,
        "a": {"b": numbered(3) * scale},
        # This is more than gRPC takes in one message.
        "notes": bytes(range(256)) * 24000 * scale,
    }


def test_three_nodes_save_and_two_load_with_another_sharding(start_services, tmp_path):
    daemons = start_services()

    @on_ranks(6, spread_over(daemons, 2))
    def _(rank):
        for scale in (2, 1):
            dcpd.save(state(0, scale), tmp_path)
        if rank == 5:
            (job,) = daemons[2].status()["jobs"]
            assert (job["coordinator"], job["connected"], job["plans"]) == ("10.77.0.1:7420", 2, 1)
        dist.barrier()

    assert all(daemon.status()["bytes_written"] for daemon in daemons)

    @on_ranks(2, spread_over(daemons[:0:-1]))
    def _(rank):
        loaded = state(1, scale=0)
        dcpd.load(loaded, tmp_path)
        assert_same(loaded, state(1))


@pytest.mark.parametrize("flaw", ["other-authority", "no-certificate", "other-name"])
def test_a_peer_without_a_valid_certificate_can_do_nothing(
    network, authority, start_daemon, tmp_path_factory, tmp_path, flaw
):
    first = start_daemon(
        *("--peer-listen", "10.77.0.1:7420", "--tls-allow", "friend"),
        prefix=network.inside(0),
        **authority.issue("first", "10.77.0.1"),
    )
    own = authority.issue("stranger")
    if flaw == "other-authority":
        forged = Authority(tmp_path_factory.mktemp("forged")).issue("friend")
        own = forged | {"DCPD_TLS_CA": own["DCPD_TLS_CA"]}
    stranger = start_daemon(
        "--insecure-peers", prefix=network.inside(1), **({} if flaw == "no-certificate" else own)
    )
    friend = start_daemon(prefix=network.inside(2), **authority.issue("friend"))

    @on_ranks(1)
    def _(rank):
        def save(daemon, rank, coordinator=None):
            os.environ["DCPD_ADDRESS"] = daemon.address
            client = _native.Client("job", "attempt", rank, 2, coordinator)
            return client.save(_native.State(), bytes(tmp_path))

        waiting = save(first, 0)
        with raises("lost the coordinator at 10.77.0.1:7420: .*certificate"):
            save(stranger, 1, "10.77.0.1:7420").wait(_native.DONE)
        # The stranger has neither taken rank 1's place nor harmed the round.
        assert not waiting.poll(_native.DONE) and not os.listdir(tmp_path)
        save(friend, 1, "10.77.0.1:7420").wait(_native.DONE)
        waiting.wait(_native.DONE)


def test_plain_text_needs_loopback_or_the_flag(network, start_daemon):
    command = [*network.inside(0), BUILD / "bin" / "dcpd", "--peer-listen", "10.77.0.1:7420"]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert refused.returncode == 1 and "need mutual TLS" in refused.stderr
    start_daemon("--peer-listen", "10.77.0.1:7420", "--insecure-peers", prefix=network.inside(0))
    start_daemon(prefix=network.inside(1))

    @on_ranks(1)
    def _(rank):
        with raises("peers at 10.77.0.1 need mutual TLS"):
            _native.Client("job", "attempt", 1, 2, "10.77.0.1:7420")


FAULTS = ("killed", "paused", "cut-off")
PHASES = ("gathering", "copying", "writing", "committing", "loading")
STALLS = {
    "copying": ("pwrite",),
    "writing": ("pwrite",),
    "committing": ("fsync", "manifest.unfinished"),
    "loading": ("pread", "shard-"),
}


# Every run has the coordinator (0) and a member (2) lost in each phase, by the faults in turn.
@pytest.mark.parametrize(
    ("fault", "victim", "phase"),
    [
        (fault, victim, phase)
        if fault == FAULTS[(turn + victim) % 3]
        else long(fault, victim, phase)
        for fault in FAULTS
        for victim in (0, 2)
        for turn, phase in enumerate(PHASES)
    ],
)
def test_a_lost_node(start_services, network, tmp_path, fault, victim, phase):
    daemons = start_services("--memory", "1M" if phase == "copying" else "1G")
    # A killed daemon is given a third of the peer timeout to come back.
    environment = spread_over(daemons, DCPD_SILENCE="9s" if fault == "killed" else "4s")
    whole = numbered(1500, 1000)
    barrier, lost = FORK.Barrier(4), FORK.Event()
    staged, failed = FORK.Semaphore(0), FORK.Semaphore(0)

    def call(rank):
        dcpd.save({"w": sharded(whole)}, tmp_path)
        new = {"w": sharded(whole + 1)}
        barrier.wait(60)
        barrier.wait(60)
        if phase == "gathering" and rank == victim:
            assert lost.wait(60)
        try:
            if phase == "loading":
                dcpd.load(new, tmp_path)
            else:
                pending = dcpd.async_save(new, tmp_path)
                assert phase in ("writing", "committing")
                staged.release()
                pending.result()
        except dcpd.CheckpointError as error:
            failed.release()
            return str(error)

    # A stalled call of one daemon holds the round in the phase. A coordinator that is cut off needs
    # nothing more from members that have finished, so a member stalls in that case.
    stalled = daemons[0 if phase == "committing" else 2 if fault == "cut-off" else victim]
    stall = STALLS.get(phase)
    ranks = Ranks(3, call, environment)
    barrier.wait(60)
    if stall:
        stalled.stall(*stall)
    barrier.wait(60)
    if stall:
        stalled.await_stall(stall[0])
    for node, daemon in enumerate(daemons):
        if (phase, node) != ("gathering", victim):
            wait_until(lambda d=daemon: any(job["in_flight"] for job in d.status()["jobs"]))
    if phase in ("writing", "committing"):
        assert all(staged.acquire(timeout=60) for _ in range(3))

    if fault == "killed":
        daemons[victim].kill()
    elif fault == "paused":
        daemons[victim].process.send_signal(signal.SIGSTOP)
    else:
        network.cut(victim)
    lost.set()

    if (phase, victim) == ("committing", 2):
        daemons[0].mend()
    elif (phase, fault) == ("committing", "cut-off"):
        # The coordinator commits only after both members have given it up.
        assert all(failed.acquire(timeout=60) for _ in range(2))
        daemons[0].mend()
    errors = ranks.results()
    if fault == "killed":
        # A closed connection is noticed as such, and not through the peer timeout.
        assert not any("silent" in error for error in filter(None, errors)), errors

    # Once every node's files are on storage, only the coordinator matters.
    committed = phase == "committing" and errors[0] is None
    if committed:
        assert (victim == 2 and errors[1] is None) or fault == "cut-off"
    for rank, error in enumerate(errors):
        if not committed or rank == victim != 0:
            # A coordinator that is cut off sees the others go.
            assert f"node{victim}" in error or (fault, victim, rank) == ("cut-off", 0, 0), errors

    network.plug(victim)
    if fault == "killed" or (phase, victim) == ("committing", 0):
        daemons[victim].replace()
    daemons[victim].process.send_signal(signal.SIGCONT)
    for daemon in daemons:
        daemon.mend()
    if (fault, victim, phase) == ("paused", 0, "writing"):
        # The coordinator may wake to find all nodes' files in place before it misses the others.
        wait_until(lambda: not any(job["in_flight"] for job in daemons[0].status()["jobs"]))
        committed = torch.equal(dcpd.read(tmp_path)["w"], whole + 1)

    @on_ranks(3, spread_over(daemons))
    def _(rank):
        loaded = {"w": sharded(whole * 0)}
        dcpd.load(loaded, tmp_path)
        assert_same(loaded["w"], sharded(whole + committed))
        dcpd.save({"w": sharded(whole + 2)}, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": whole + 2})


def test_a_member_that_dies_with_an_order_unread_is_noticed_at_once(start_services, tmp_path):
    daemons = start_services()
    daemons[0].stall("fsync", "manifest.unfinished")

    # A killed daemon is given a third of the peer timeout to come back.
    @on_ranks(3, spread_over(daemons, DCPD_SILENCE="12s"))
    def _(rank):
        pending = dcpd.async_save({"w": sharded(numbered(1500, 1000))}, tmp_path)
        if rank == 2:
            with raises("node2 has exited"):
                pending.result()
            return
        if rank == 0:
            # The last node has finished, and stops before it can be told of the commit.
            daemons[0].await_stall("fsync")
            os.kill(daemons[2].pid, signal.SIGSTOP)
            daemons[0].mend()
        pending.result()
        if rank == 0:
            daemons[2].kill()
        with raises("node node2 has exited or closed its connection"):
            dcpd.save({"n": 1}, tmp_path)


def test_a_coordinator_that_stops_does_not_wait_out_a_silent_member(nodes, tmp_path):
    @on_ranks(2, spread_over(nodes, DCPD_SILENCE="10m", DCPD_TIMEOUT="20m"))
    def _(rank):
        dcpd.save({"w": sharded(numbered(9))}, tmp_path)
        dist.barrier()
        if rank == 0:
            os.kill(nodes[1].pid, signal.SIGSTOP)
            os.kill(nodes[0].pid, signal.SIGTERM)
            wait_until(lambda: not is_running(nodes[0].pid))
        dist.barrier()


def test_a_job_survives_a_partition_between_its_saves(start_services, network, tmp_path):
    @on_ranks(3, spread_over(start_services(), DCPD_SILENCE="4s"))
    def _(rank):
        dcpd.save({"w": sharded(numbered(9))}, tmp_path)
        dist.barrier()
        if rank == 0:
            network.cut(1)
            outlast(4)
            network.plug(1)
            # TCP has backed off, and sends again only after a pause.
            wait_until(lambda: network.is_drained(0) and network.is_drained(1))
        dist.barrier()
        dcpd.save({"w": sharded(numbered(8))}, tmp_path)


def test_slow_storage_does_not_trip_the_peer_timeout(nodes, tmp_path):
    nodes[1].stall()
    ranks = Ranks(
        3,
        lambda rank: dcpd.save({"w": sharded(numbered(9))}, tmp_path).bytes,
        spread_over(nodes, DCPD_SILENCE="4s"),
    )
    nodes[1].await_stall()
    outlast(4)
    nodes[1].mend()
    assert all(ranks.results())


@pytest.mark.parametrize(
    ("shape", "rows", "message"),
    [
        (
            lambda rank: 12 if rank < 3 else 4,
            lambda rank: (0, 1),
            r"\[12\] on rank \d but .* \[4\] on rank 3",
        ),
        (
            lambda rank: 12,
            lambda rank: (3 * rank, 3 + (rank == 1)),
            r"'w' overlap at element \[6\]: rank 1 .* rank 2",
        ),
        (
            lambda rank: 12,
            lambda rank: (3 * rank, 3 - (rank == 1)),
            r"'w' leave a gap .* element \[5\] .*rank 1 holds \[2\]",
        ),
    ],
    ids=["shapes", "overlap", "gap"],
)
def test_shards_that_do_not_fit_together(nodes, tmp_path, shape, rows, message):
    @on_ranks(4, lambda rank: {"DCPD_ADDRESS": nodes[min(rank, 2)].address})
    def errors(rank):
        native, data = _native.State(), numbered(4)
        leaf = native.add_tensor(("w",), _native.dtype_number("int32"), [shape(rank)])
        native.add_shard(leaf, rows(rank)[:1], rows(rank)[1:], [1], None)
        native.set_data([data.data_ptr()])
        with raises(message) as caught:
            find_job(None, False).client.save(native, bytes(tmp_path)).wait(_native.DONE)
        return str(caught.value)

    assert len(set(errors)) == 1 and not os.listdir(tmp_path)


def test_one_ranks_trouble_is_every_ranks_outcome(nodes, tmp_path):
    @on_ranks(3, spread_over(nodes, DCPD_TIMEOUT="6s"))
    def errors(rank):
        def save(name):
            dcpd.save({"w": sharded(numbered(9))}, tmp_path / name)

        save("0")
        nodes[rank].fail(
            "pwrite", errno.EIO if rank == 1 else errno.ENOSPC, "/1/" if rank == 1 else "never"
        )
        with raises("node node1: writing a file of rank 1 .*Input/output error") as caught:
            save("1")
        assert not os.listdir(tmp_path / "1")
        if rank != 1:
            with raises(r"rank 1 \(first on node node1\) did not call within 6 s"):
                save("2")
        dist.barrier()
        save("3")
        assert_same(dcpd.read(tmp_path / "3"), {"w": numbered(9)})
        return str(caught.value)

    assert len(set(errors)) == 1


def test_a_folder_that_is_not_shared(nodes, tmp_path):
    @on_ranks(2, spread_over(nodes))
    def _(rank):
        (tmp_path / str(rank)).mkdir()
        os.chdir(tmp_path / str(rank))
        with raises("not the same shared folder on every node"):
            dcpd.save({"w": sharded(numbered(8))}, "checkpoint")
        assert not os.listdir("checkpoint")
        dcpd.save({"w": numbered(8)}, "checkpoint", no_dist=True)
        with raises("not the same folder on every node"):
            dcpd.load({"w": numbered(8)}, "checkpoint")


def test_a_stale_member_cannot_disturb_an_attempt_of_the_same_name(start_daemon, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    first, stale, fresh = start_daemon("--peer-listen", address), start_daemon(), start_daemon()

    @on_ranks(1, lambda rank: {"DCPD_SILENCE": "4s"})
    def _(rank):
        def connect(daemon, rank):
            os.environ["DCPD_ADDRESS"] = daemon.address
            return _native.Client("job", "reused", rank, 2, address)

        def save(*clients):
            for request in [client.save(_native.State(), bytes(tmp_path)) for client in clients]:
                request.wait(_native.DONE)

        old = [connect(first, 0), connect(stale, 1)]
        save(*old)
        os.kill(stale.pid, signal.SIGSTOP)
        old[0].close()
        wait_until(lambda: not first.status()["jobs"])
        new = connect(first, 0)
        os.kill(stale.pid, signal.SIGCONT)
        with raises("this attempt of the job has ended there|rank 0 .* has exited"):
            save(old[1])
        save(new, connect(fresh, 1))


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_the_c_example_finds_its_coordinator_through_the_launcher(
    start_services, tmp_path, launcher
):
    daemons = start_services()

    def launch(steps, ranks):
        def environment(rank):
            variables = {"MASTER_ADDR": "10.77.0.1", "LOCAL_WORLD_SIZE": "1"}
            if launcher == "slurm":
                variables = {
                    "RANK": "",
                    "SLURM_PROCID": str(rank),
                    "SLURM_STEP_NUM_TASKS": str(ranks),
                    "SLURM_STEP_NUM_NODES": str(ranks),
                    "SLURM_STEP_NODELIST": "10.77.0.[1-2,3],other",
                }
            return variables | spread_over(daemons)(rank)

        return run_trainers(tmp_path / "many", steps, ranks, environment)

    launch(25, 3)
    assert launch(60, 2) == (25, run_trainers(tmp_path / "one", 60, 1)[1])


TRAINER = """
import sys, torch, torch.distributed as dist, dcpd
dist.init_process_group("gloo")
dcpd.save({dist.get_rank(): torch.full((9,), dist.get_rank())}, sys.argv[1])
assert [int(tensor.sum()) for tensor in dcpd.read(sys.argv[1]).values()] == [0, 9]
dist.destroy_process_group()
"""


def test_torchrun_on_two_nodes_needs_no_set_up(network, runtime, tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    launchers = [
        subprocess.Popen(
            [
                *(*network.inside(node), sys.executable, "-m", "torch.distributed.run"),
                *("--nnodes=2", f"--node-rank={node}", "--master-addr=10.77.0.1"),
                *(tmp_path / "train.py", tmp_path / "checkpoint"),
            ],
            env=os.environ
            | {"DCPD_RUNTIME_DIR": f"{runtime}/{node}", "GLOO_SOCKET_IFNAME": "eth0"},
        )
        for node in range(2)
    ]
    try:
        assert [launcher.wait(200) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert len(started_in(runtime)) == 2
