"""How the nodes of a job find and trust each other."""

import json
import os
import pathlib
import re
import subprocess

import dcpd
import pytest
import torch.distributed as dist
from c_example import run_trainers
from cluster import spread_over
from dcpd import _native
from dcpd._job import find_job
from harness import BUILD, on_ranks, raises
from runs import ROWS, assert_stored, await_root, run, state_at
from waiting import wait_until

HALF_OF_THE_STATE = ROWS * 4000 // 2


@pytest.mark.parametrize("interface", [None, "eth1", "ib0, eth1"])
def test_replicas_take_the_chosen_network(network, start_daemon, tmp_path, interface):
    network.add_bridge(1)
    flags = ("--peer-interface", interface) if interface else ()
    daemons = [start_daemon(*flags, prefix=network.inside(node)) for node in range(2)]
    environment = spread_over(daemons, DCPD_PEER_HOST=network.hosts[0])

    def replicated(rank):
        await_root(daemons[rank], replicated=1)

    run(2, tmp_path, 1, environment, memory_every=1, before_end=replicated)
    chosen, other = ("eth1", "eth0") if interface else ("eth0", "eth1")
    for node in range(2):
        assert network.bytes_received(node, chosen) > HALF_OF_THE_STATE
        assert network.bytes_received(node, other) < HALF_OF_THE_STATE / 100


def test_an_interface_that_a_node_lacks(start_daemon, tmp_path):
    daemons = [start_daemon("--peer-interface", "ib9", "--node", "first"), start_daemon()]

    @on_ranks(2, spread_over(daemons))
    def _(rank):
        with raises("node first: no network interface 'ib9' is up.*DCPD_PEER_INTERFACE"):
            dcpd.save(state_at(1), tmp_path)


@pytest.mark.parametrize("first_address", ["no-route", "no-answer"])
def test_a_member_tries_the_coordinators_other_addresses(
    network, start_daemon, tmp_path, first_address
):
    if first_address == "no-route":
        (host,) = network.add_bridge(1, nodes=[0])
    else:
        host = network.hosts[0]
        network.add_bridge(1)
        network.cut(0)
    daemons = [start_daemon(prefix=network.inside(node)) for node in range(2)]

    def replicated(rank):
        await_root(daemons[rank], replicated=1)

    environment = spread_over(daemons, DCPD_PEER_HOST=host)
    run(2, tmp_path, 1, environment, memory_every=1, before_end=replicated)
    assert_stored(tmp_path, [1])


def test_what_the_ranks_put_in_the_store_admits_nobody(nodes, tmp_path):
    @on_ranks(2, spread_over(nodes, DCPD_SILENCE="5s", DCPD_TIMEOUT="20s"))
    def _(rank):
        dcpd.save(state_at(1), tmp_path / "step-1")
        dist.barrier()
        if rank == 0:
            # The file of this kind of store has all that was ever put in it.
            store = dist.distributed_c10d._get_default_store()
            while hasattr(store, "underlying_store"):
                store = store.underlying_store
            stored = pathlib.Path(store.path).read_bytes()
            notice = json.loads(re.search(rb'\{"job".*?\}', stored)[0])
            digits = find_job(None, False).client.ticket().removeprefix("dcpd:")
            ticket = bytes.fromhex(digits)
            key = re.search(rb"PRIVATE KEY-----\n(.{64})\n(.{64})", ticket)[2]
            assert key not in stored and key.hex().encode() not in stored
            assert b"dcpd:" not in stored

            # A client that has all but the key, and has found the port, is refused.
            address = nodes[1].status()["jobs"][0]["coordinator"]
            os.environ["DCPD_ADDRESS"] = nodes[2].address
            stranger = _native.Client(notice["job"], notice["attempt"], 1, 2, address)
            with raises("refuses this node's certificate"):
                stranger.save(_native.State(), os.fsencode(tmp_path / "other")).wait(_native.DONE)
        dist.barrier()
        dcpd.save(state_at(2), tmp_path / "step-2")

    assert_stored(tmp_path, [1, 2])


@pytest.mark.parametrize("died", ["in-training", "before-all-had-come", "before-rank-0-had-come"])
def test_c_trainers_meet_again_after_a_restart_by_torchrun(start_services, tmp_path, died):
    daemons = start_services()

    def launch(restarts):
        """Each agent counts restarts for itself, and nothing else changes."""
        torchrun = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "LOCAL_WORLD_SIZE": "1"}
        torchrun |= {"TORCHELASTIC_RUN_ID": "run", "WORLD_SIZE": "3", "DCPD_ATTEMPT": ""}
        return lambda rank: (
            torchrun
            | {"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": restarts[rank]}
            | spread_over(daemons)(rank)
        )

    ranks = {"in-training": [0, 1, 2], "before-all-had-come": [0, 1]}.get(died, [1, 2])
    command = [BUILD / "bin" / "example-trainer", tmp_path / "many", "1000000000"]
    first = [subprocess.Popen(command, env=os.environ | launch("000")(rank)) for rank in ranks]
    try:
        for rank in ranks:
            wait_until(lambda rank=rank: "has connected" in daemons[rank].log.read_text())
        if died == "in-training":
            wait_until((tmp_path / "many/manifest.dcpd").exists)
        assert all(process.poll() is None for process in first)
    finally:
        for process in first:
            process.kill()
            process.wait()
    resumed, total = run_trainers(tmp_path / "many", 0, 3, launch("010"))
    assert bool(resumed) == (died == "in-training")
    assert total == run_trainers(tmp_path / "one", resumed, 1)[1]
