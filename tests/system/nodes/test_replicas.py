"""Snapshots on several nodes: replicas, and what happens when a node is lost."""

import errno
import os
import signal
import socket

import dcpd
import pytest
import torch.distributed as dist
from cluster import free_port, spread_over
from harness import dcpctl, die, on_ranks, raises
from runs import ROWS, assert_stored, await_root, root_of, run, state_at, train
from waiting import is_running, wait_until


def kill_once_replicated(daemons, victims, step):
    def kill(rank):
        if rank == 0:
            for daemon in daemons:
                await_root(daemon, replicated=step)
            for victim in victims:
                daemons[victim].kill()

    return kill


@pytest.mark.parametrize("victim", [0, 2], ids=["coordinator", "member"])
def test_a_survivor_writes_the_files_of_a_lost_node(start_services, tmp_path, victim):
    daemons = start_services()
    kill = kill_once_replicated(daemons, [victim], 4)
    run(3, tmp_path, 4, spread_over(daemons), memory_every=1, killed=True, before_end=kill)
    wait_until(lambda: dcpd.steps(tmp_path))
    daemons[victim].replace()
    assert_stored(tmp_path, [4])


@pytest.mark.parametrize("victim", [0, 1], ids=["coordinator", "member"])
def test_a_replacement_restores_from_replicas_alone(nodes, tmp_path, victim):
    for daemon in nodes:
        daemon.fail("pwrite", errno.EROFS, "step-4")
    kill = kill_once_replicated(nodes, [victim], 4)
    run(3, tmp_path, 4, spread_over(nodes), memory_every=1, killed=True, before_end=kill)
    nodes[victim].replace()
    # The ranks come back on other nodes, sharded along the other dimension.
    moved = spread_over(nodes[::-1])
    assert run(3, tmp_path, 5, moved, memory_every=1, dim=1) == (4, "memory")
    for daemon in nodes:
        wait_until(lambda daemon=daemon: daemon.status()["memory"]["held"] == 0)
    assert_stored(tmp_path, [5])


def test_two_replicas_outlive_two_nodes(nodes, tmp_path):
    kill = kill_once_replicated(nodes, [0, 1], 2)
    options = {"memory_every": 1, "replicas": 2}
    run(3, tmp_path, 2, spread_over(nodes), killed=True, before_end=kill, **options)
    assert run(2, tmp_path, 2, **options) == (2, "memory")


def test_the_replicated_step_stays_until_its_successor_is_everywhere(nodes, tmp_path):
    """At this rate the first replica takes two seconds. The state then grows, so that the second
    would take a minute, and the trainers go on meanwhile."""

    @on_ranks(2, spread_over(nodes), killed=True)
    def _(rank):
        state = state_at(0)
        saver = dcpd.Checkpointer(tmp_path, state, memory_every=1, replica_rate="640KiB/s")
        train(saver, state, 1, 1)
        await_root(nodes[rank], replicated=1)
        state |= state_at(0, rows=30 * ROWS)
        train(saver, state, 2, 5)
        await_root(nodes[rank], replicated=1, snapshots=[1, 2, 5], skipped=0)
        dist.barrier()
        nodes[1].kill()
        die()

    assert root_of(nodes[0])["replication_ms"] >= 1900
    nodes[1].replace()
    assert run(2, tmp_path, 1, spread_over(nodes), memory_every=1) == (1, "memory")
    assert_stored(tmp_path, [1])


def test_without_replicas_a_lost_node_costs_the_steps_since_storage(nodes, tmp_path):
    kill = (
        lambda rank: await_root(nodes[rank], snapshots=[3], durable=2),
        lambda rank: nodes[1].kill(),
    )
    options = {"every": 2, "memory_every": 1, "replicas": 0}
    run(2, tmp_path, 3, spread_over(nodes), killed=True, before_end=kill, **options)
    nodes[1].replace()
    assert run(2, tmp_path, 2, spread_over(nodes), **options) == (2, "storage")
    assert_stored(tmp_path, [2])


def test_replicas_are_the_default_only_where_they_fit(start_daemon, tmp_path):
    daemons = [
        start_daemon("--node", name, "--memory", size) for name, size in (("a", "1G"), ("b", "4M"))
    ]

    @on_ranks(2, spread_over(daemons))
    def _(rank):
        state = state_at(0)
        with (
            raises("with replicas, node b needs 6.2 MiB of memory"),
            dcpd.Checkpointer(tmp_path, state, memory_every=1, replicas=1) as saver,
        ):
            saver.resume()
        with dcpd.Checkpointer(tmp_path, state, memory_every=1) as saver:
            if rank == 0:
                with pytest.warns(match="snapshots are not replicated: with replicas, node b"):
                    saver.resume()
            else:
                saver.resume()
            train(saver, state, 1, 3)
            await_root(daemons[rank], snapshots=[3], replicated=None, skipped=0)


@pytest.mark.parametrize("stopped", [[0, 1, 2], [0], [1]], ids=["all", "coordinator", "member"])
def test_preempted_daemons_flush_together(nodes, tmp_path, stopped):
    def preempt(rank):
        if rank in stopped:
            os.kill(nodes[rank].pid, signal.SIGTERM)
        wait_until(lambda: not any(is_running(nodes[node].pid) for node in stopped))
        assert dcpd.steps(tmp_path) == [3]

    options = {"memory_every": 1, "replicas": 0}
    run(3, tmp_path, 3, spread_over(nodes), killed=True, before_end=preempt, **options)
    assert [nodes[node].process.wait() for node in stopped] == [0] * len(stopped)
    nodes[2].replace()
    assert_stored(tmp_path, [3])


def test_any_member_can_be_asked_for_a_flush(nodes, tmp_path):
    def flush(rank):
        if rank == 0:
            done = dcpctl("flush", "--address", nodes[1].address)
            assert done.stdout == f"{tmp_path}/step-2 is durable\n" and dcpd.steps(tmp_path) == [2]

    run(3, tmp_path, 2, spread_over(nodes), memory_every=1, killed=True, before_end=flush)


def test_a_node_that_falls_silent(start_services, network, tmp_path):
    daemons = start_services()

    cut = (
        lambda rank: await_root(daemons[rank], replicated=3),
        lambda rank: rank == 0 and network.cut(2),
    )
    environment = spread_over(daemons, DCPD_SILENCE="4s")
    run(3, tmp_path, 3, environment, memory_every=1, killed=True, before_end=cut)
    assert run(2, tmp_path, 3, environment, memory_every=1) == (3, "memory")
    network.plug(2)
    assert_stored(tmp_path, [3])


@pytest.mark.parametrize("secured", [True, False], ids=["tls", "plain"])
def test_a_snapshot_server_answers_only_clients_with_the_key(start_daemon, tmp_path, secured):
    port = free_port()
    service = () if secured else ("--peer-listen", f"127.0.0.1:{free_port()}")
    daemons = [start_daemon("--replica-ports", f"{port}-{port}", *service), start_daemon()]

    def send_without_the_key(rank):
        await_root(daemons[rank], replicated=1)
        for ask in (b"\0\0\0\0", b"\x22\0\0\0\x12\x20" + bytes(32), b"\xff" * 64):
            with socket.create_connection(("127.0.0.1", port), 20) as connection:
                connection.sendall(ask)
                try:
                    connection.shutdown(socket.SHUT_WR)
                    answer = connection.recv(100)
                except OSError as error:
                    assert error.errno in (errno.ECONNRESET, errno.ENOTCONN)
                    answer = b""
            # The server sends at most a TLS alert.
            assert answer[:1] in (b"", b"\x15")

    run(2, tmp_path, 1, spread_over(daemons), memory_every=1, before_end=send_without_the_key)
    assert_stored(tmp_path, [1])
