"""Loads that nodes read together, on the simulated driver and NCCL. None runs on a GPU."""

import os

import dcpd
import pytest
import torch
from driver import connect, load
from harness import FORK, numbered, on_ranks
from simulator import NCCL, Simulator, simulated_gpu
from waiting import wait_until

# It takes more than one NCCL transfer, and is not a whole number of blocks.
WHOLE = numbered(9001, 1111)


@pytest.fixture
def start_nodes(simulator, start_daemon, tmp_path, tmp_path_factory):
    """Starts daemons that each have a simulator folder, and saves a checkpoint in `tmp_path`."""
    daemons = []

    def start(count, *flags):
        for node in range(count):
            folder = tmp_path_factory.mktemp("node")
            variables = {"DCPD_SIM_FOLDER": str(folder), "DCPD_SIM_DEVICES": "0,1,2,3"}
            daemons.append(
                start_daemon("--node", f"node{node}", *flags, NCCL_COMM_BLOCKING="1", **variables)
            )
            daemons[-1].simulator = Simulator(folder)
        on_ranks(1)(lambda rank: dcpd.save({"w": WHOLE, "own": numbered(4, 1 << 18)}, tmp_path))
        return daemons

    yield start
    for daemon in daemons:
        daemon.simulator.check()


def load_on(nodes, folder, rows=lambda rank: slice(0, None), each=2, **variables):
    """Every rank loads some rows of "w", and its own row of "own". Returns what the nodes read,
    in multiples of "w"."""
    count, tickets = len(nodes) * each, FORK.SimpleQueue()
    attempt = os.urandom(8).hex()
    before = sum(node.status()["bytes_read"] for node in nodes)
    settings = {"DCPD_NCCL": "on", "DCPD_NCCL_LIBRARY": str(NCCL)} | variables

    @on_ranks(
        count,
        lambda rank: (
            settings | {"DCPD_ADDRESS": nodes[rank // each].address, "DCPD_SIM_DEVICES": str(rank)}
        ),
    )
    def _(rank):
        gpu = simulated_gpu()
        client = connect(attempt, rank, count, tickets.get() if rank else None, rank == 0)
        for _ in range(count - 1 if rank == 0 else 0):
            tickets.put(client.ticket())
        wanted, own = WHOLE[rows(rank)].clone(), numbered(1, 1 << 18) * 0
        shapes = {"w": WHOLE.shape, "own": (4, 1 << 18)}
        offsets = {"w": (rows(rank).start, 0), "own": (rank, 0)}
        address = gpu.put(wanted * 0)
        load(client, gpu.state(address, {"w": wanted}, {"own": own}, shapes, offsets), folder)
        assert torch.equal(gpu.get(address, wanted), wanted)
        assert torch.equal(own[0], numbered(4, 1 << 18)[rank])

    return (
        sum(node.status()["bytes_read"] for node in nodes) - before - count * 2**20
    ) / WHOLE.nbytes


def calls_on(node):
    return node.simulator.calls_of(node.status()["cuda_worker_pid"])


@pytest.mark.parametrize("memory", ["1G", "2M"])
def test_four_replicas_on_two_nodes_are_read_once(start_nodes, tmp_path, memory):
    nodes = start_nodes(2, "--memory", memory)
    assert 1 <= load_on(nodes, tmp_path) < 1.02
    for node in nodes:
        assert 0.35 < node.status()["bytes_relayed"] / WHOLE.nbytes < 0.65
        wait_until(lambda node=node: calls_on(node)["abort"] == calls_on(node)["communicator"] == 1)
        assert "without NCCL" not in node.log.read_text()


def test_each_group_of_replicas_has_a_relay(start_nodes, tmp_path):
    halves = [slice(0, 4000), slice(4000, None)]
    assert 1 <= load_on(start_nodes(4), tmp_path, lambda rank: halves[rank % 2], each=1) < 1.07


@pytest.mark.parametrize("setting", ["", "off", "auto"])
def test_a_small_load_and_a_setting_do_without_nccl(start_nodes, tmp_path, setting):
    nodes = start_nodes(2)
    assert load_on(nodes, tmp_path, DCPD_NCCL=setting) >= 2
    assert not any(calls_on(node)["communicator"] for node in nodes)


FAULTS = {
    "fail-ncclGetUniqueId": "cannot use NCCL",
    "fail-ncclCommInitRankConfig": "did not answer",
    "fail-ncclAllGather": "did not answer",
    "fail-ncclCommGetAsyncError": "did not answer",
    "fail-cuMemAlloc_v2": "did not answer",
    "hang-ncclAllGather": "did not answer",
    "garble-ncclAllGather": "did not answer",
}


def test_any_fault_of_one_node_ends_in_plain_reads(start_nodes, tmp_path):
    nodes = start_nodes(2)
    for marker, logged in FAULTS.items():
        nodes[0].simulator.set(marker)
        assert load_on(nodes, tmp_path, each=1, DCPD_SILENCE="3s") > 1.1, marker
        nodes[0].simulator.clear(marker)
        assert logged in nodes[1].log.read_text().splitlines()[-1], marker
    assert "wrong checksum" in nodes[0].log.read_text()
    assert load_on(nodes, tmp_path, each=1) < 1.02
    for node in nodes:
        wait_until(lambda node=node: calls_on(node)["abort"] == calls_on(node)["communicator"])


def test_without_nccl_the_nodes_read_by_themselves(start_nodes, tmp_path):
    nodes = start_nodes(2)
    missing = "/nonexistent/libnccl.so.2"
    assert load_on(nodes, tmp_path, DCPD_NCCL_LIBRARY=missing, DCPD_SILENCE="4s") >= 2
    assert "NCCL 2.14 or newer did not load" in nodes[0].log.read_text()
