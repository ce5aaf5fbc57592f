"""What the GPU path costs the trainer, on a simulated driver that has costs and limits. No test
here runs on a GPU."""

import ctypes
import os
import subprocess
import types

import dcpd
import pytest
import torch
from dcpd import _native
from driver import connect, load, save
from harness import assert_same, dcpctl, numbered, on_ranks, raises
from simulator import simulated_gpu
from waiting import is_running, wait_until

pytestmark = pytest.mark.usefixtures("simulator")
MIB = 1 << 20


def in_allocations(gpu, count, mib, kind="plain", rank=0):
    """A state with an allocation for each tensor, those tensors, and their addresses."""
    tensors = {f"r{rank}t{n}": numbered(mib * MIB // 4, start=n + rank) for n in range(count)}
    state, addresses = gpu.state(0, tensors), [gpu.put(t, kind) for t in tensors.values()]
    state.set_data(addresses)
    return state, tensors, addresses


def job_of(daemon):
    return daemon.status()["jobs"][0]


def worker_calls(daemon, simulator):
    return simulator.calls_of(daemon.status()["cuda_worker_pid"])


def as_cuda_tensor(gpu, tensor):
    """A tensor that says what a CUDA tensor would, and its address."""
    address = gpu.put(tensor)

    class OnGpu(torch.Tensor):
        is_cpu, is_cuda = False, True

        def data_ptr(self):
            return address + 4 * self.storage_offset()

        def get_device(self):
            return 0

    torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=gpu.stream.value)
    return tensor.as_subclass(OnGpu), address


@pytest.mark.parametrize(("open_us", "copy_us", "chosen"), [(20000, 20, "copy"), (0, None, "ipc")])
def test_auto_picks_the_quicker_transport(daemon, simulator, tmp_path, open_us, copy_us, chosen):
    simulator.set("open-us", open_us)
    if copy_us:
        simulator.set("copy-us-per-mib", copy_us)

    @on_ranks(1)
    def _(rank):
        gpu, client = simulated_gpu(), connect()
        state, tensors, _ = in_allocations(gpu, 2, 32)
        save(client, state, tmp_path)
        assert_same(dcpd.read(tmp_path), tensors)
        job, calls = job_of(daemon), worker_calls(daemon, simulator)
        assert job["gpu_transport"] == chosen and job["gpu_bytes"][chosen] == 64 * MIB
        reason = "3 handles take" if chosen == "copy" else "opening and closing its handles takes"
        assert f"the transport is {chosen}, since {reason}" in dcpctl("status").stdout
        # The worker has pinned nothing in vain, and has given its context back.
        assert (calls["released-0"], calls["pin"]) == ((1, 0) if chosen == "copy" else (0, 2))
        assert "itself" not in daemon.log.read_text()
        if chosen == "copy":
            save(client, state, tmp_path)
            assert worker_calls(daemon, simulator) == calls
            assert job_of(daemon)["gpu_transport_reason"] == job["gpu_transport_reason"]


def test_a_state_that_has_changed_much_gets_a_new_trial(daemon, simulator, tmp_path):
    @on_ranks(1)
    def _(rank):
        gpu, client = simulated_gpu(), connect()
        for count, mib, cheap_copy, chosen in [
            (1, 1, 1, "copy"),
            (1, 8, 0, "ipc"),
            (8, 1, 1, "copy"),
        ]:
            (simulator.set if cheap_copy else simulator.clear)("copy-us-per-mib")
            save(client, in_allocations(gpu, count, mib)[0], tmp_path)
            assert job_of(daemon)["gpu_transport"] == chosen


@pytest.mark.parametrize(
    ("marker", "number", "reason"), [("free-mib", 2000, "under 2 GiB to spare"), ("mps", 1, "MPS")]
)
def test_the_worker_gets_no_context_where_that_is_a_risk(
    daemon, simulator, tmp_path, marker, number, reason
):
    simulator.set(marker, number)

    @on_ranks(1)
    def _(rank):
        gpu, client = simulated_gpu(), connect()
        state, tensors, _ = in_allocations(gpu, 2, 1)
        save(client, state, tmp_path)
        assert_same(dcpd.read(tmp_path), tensors)
        assert reason in job_of(daemon)["gpu_transport_reason"]
        assert not daemon.status()["cuda_worker_pid"]


def test_a_gpu_that_fills_up_gets_its_memory_back(daemon, simulator, tmp_path):
    @on_ranks(1)
    def _(rank):
        gpu, client = simulated_gpu(), connect()
        state, *_ = in_allocations(gpu, 2, 1)
        for free, chosen in [(2100, "ipc"), (1600, "ipc"), (1000, "copy"), (9000, "copy")]:
            simulator.set("free-mib", free)
            save(client, state, tmp_path)
            assert job_of(daemon)["gpu_transport"] == chosen
        worker = daemon.status()["cuda_worker_pid"]
        wait_until(lambda: not is_running(worker))


def test_a_load_makes_no_context(daemon, simulator, tmp_path):
    @on_ranks(2)
    def _(rank):
        gpu, client = simulated_gpu(rank), connect(str(tmp_path), rank, 2)
        state, tensors, addresses = in_allocations(gpu, 1, 1)
        dcpd.save({"r0t0": -tensors["r0t0"]}, tmp_path)
        load(client, state, tmp_path)
        assert_same(gpu.get(addresses[0], tensors["r0t0"]), -tensors["r0t0"])
        assert not daemon.status()["cuda_worker_pid"]


@pytest.mark.parametrize("transport", ["ipc", "copy"])
@pytest.mark.parametrize("snapshots", [False, True])
def test_saves_after_a_checkpointers_first_step_pin_nothing(
    daemon, simulator, tmp_path, transport, snapshots
):
    simulator.set("pin-limit-mib", 64)
    simulator.set("pin-us-per-mib", 1000)
    if transport == "copy":
        simulator.set("open-us", 20000)
        simulator.set("copy-us-per-mib", 20)

    @on_ranks(1)
    def _(rank):
        values = numbered(70 * MIB // 4)
        tensor, _ = as_cuda_tensor(simulated_gpu(), values)
        options = {"every": 4, "memory_every": 2 if snapshots else None}
        with dcpd.Checkpointer(tmp_path, {"w": tensor}, **options) as checkpointer:
            checkpointer.step(1)
            pid = os.getpid() if transport == "copy" else daemon.status()["cuda_worker_pid"]
            pieces = 4 if snapshots else 2
            wait_until(lambda: simulator.calls_of(pid)["pin"] == pieces)
            before = simulator.calls_of(pid)
            for step in range(2, 5):
                checkpointer.step(step)
        calls = simulator.calls_of(pid) - before
        assert calls["copy"] and not calls["pin"] + calls["unpinned-copy"]
        assert job_of(daemon)["gpu_transport"] == transport
        assert_same(dcpd.read(tmp_path / "step-4"), {"w": values})


def test_a_checkpointers_first_step_gives_a_host_staging_buffer_its_pages(daemon, tmp_path):
    def shared_kib():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("RssShmem"))

    @on_ranks(1)
    def _(rank):
        with dcpd.Checkpointer(tmp_path, {"w": numbered(8 * MIB)}, every=2) as checkpointer:
            checkpointer.step(1)
            wait_until(lambda: shared_kib() >= 32 * 1024)
            held = daemon.status()["memory"]["held"]
            checkpointer.step(2)
            assert daemon.status()["memory"]["held"] == held


@pytest.mark.parametrize("kind", ["plain", "managed"])
def test_a_pin_that_fails_is_reported(daemon, simulator, tmp_path, kind):
    simulator.set("pin-limit-mib", 1)

    @on_ranks(1)
    def _(rank):
        gpu, client = simulated_gpu(), connect()
        state, tensors, _ = in_allocations(gpu, 1, 4, kind)
        (request := client.save(state, bytes(tmp_path))).wait(_native.DONE)
        assert "could not be pinned: cuMemHostRegister failed" in request.warnings()[0]
        assert_same(dcpd.read(tmp_path), tensors)


def test_pages_follow_the_thread_where_mbind_fails(start_daemon, simulator, tmp_path):
    if subprocess.run(["unshare", "-m", "true"]).returncode or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores, and the right to make a mount namespace")
    # The kernel has no such node, so it refuses the policy.
    simulator.set("numa-node", 900)
    nodes, core = "/sys/devices/system/node", max(os.sched_getaffinity(0))
    script = f"""mount -t tmpfs tmpfs {nodes} && mkdir {nodes}/node900 &&
        echo {core}-{core} >{nodes}/node900/cpulist && exec "$@" """
    daemon = start_daemon(prefix=["unshare", "-m", "sh", "-c", script, "-"])

    @on_ranks(1)
    def _(rank):
        save(connect(), in_allocations(simulated_gpu(), 1, 4)[0], tmp_path)

    worker, calls = daemon.status()["cuda_worker_pid"], worker_calls(daemon, simulator)
    assert calls["bound"] == calls["pin"] + calls["pin-other"] > 1
    for thread in os.listdir(f"/proc/{worker}/task"):
        assert os.sched_getaffinity(int(thread)) == os.sched_getaffinity(0)


@pytest.mark.parametrize("transport", ["ipc", "copy"])
def test_eight_gpus_work_at_the_same_time(start_daemon, simulator, tmp_path, transport):
    """The simulator holds each GPU's pins and copies until all have begun theirs."""
    daemon = start_daemon("--io-threads", "1", DCPD_SIM_DEVICES="0,1,2,3,4,5,6,7")
    simulator.set("together", 8)

    @on_ranks(8, lambda rank: {"DCPD_SIM_DEVICES": str(rank), "DCPD_GPU_TRANSPORT": transport})
    def _(rank):
        def start_anew():
            torch.distributed.barrier()
            for begun in simulator.folder.glob("c-?") if rank == 0 else ():
                begun.unlink()
            torch.distributed.barrier()

        def restore(folder):
            address = gpu.put(values * 0)
            gpu.call("cuStreamSynchronize", gpu.stream)
            start_anew()
            load(client, gpu.state(address, tensors), folder)
            assert_same(gpu.get(address, values), values)

        gpu, client = simulated_gpu(), connect(str(tmp_path), rank, 8)
        state, tensors, _ = in_allocations(gpu, 1, 24, rank=rank)
        (values,) = tensors.values()
        client.open_root(bytes(tmp_path), _native.RootOptions(True, 0, 0, 0, 0))
        start_anew()
        client.save_step(state, _native.RootStep(1)).wait(_native.DONE)
        restore(tmp_path / "step-1")

        read = daemon.status()["bytes_read"]
        client.begin_resume(None)
        offer = client.next_offer()
        restore(offer.folder)
        client.end_resume()
        assert offer.in_memory and daemon.status()["bytes_read"] == read
        client.close()

    calls = worker_calls(daemon, simulator)
    assert transport == "copy" or (calls["copy"] and not calls["unpinned-copy"])


def test_a_restore_comes_straight_from_the_pinned_snapshot(daemon, simulator, tmp_path):
    options = _native.RootOptions(True, 0, 0, 0, 0)

    @on_ranks(1)
    def _(rank):
        client = connect()
        client.open_root(bytes(tmp_path), options)
        state, *_ = in_allocations(simulated_gpu(), 3, 4)
        client.save_step(state, _native.RootStep(1, _native.TO_MEMORY)).wait(_native.DONE)
        wait_until(lambda: worker_calls(daemon, simulator)["pin"] == 2)
        client.close_root(clean=False)

    @on_ranks(1)
    def _(rank):
        gpu, client = simulated_gpu(), connect()
        state, tensors, addresses = in_allocations(gpu, 3, 4)
        gpu.put_later(addresses[1], tensors["r0t0"], 1000)
        client.open_root(bytes(tmp_path), options)
        client.begin_resume(None)
        load(client, state, client.next_offer().folder)
        client.end_resume()
        assert_same(gpu.get(addresses[1], tensors["r0t1"]), tensors["r0t1"])
        assert daemon.status()["jobs"][-1]["gpu_transport"] == "ipc"
        calls = worker_calls(daemon, simulator)
        assert calls["pin"] == 2 and not calls["unpinned-copy"]
        client.close()


@pytest.mark.parametrize("kind", ["plain", "managed"])
def test_copies_do_not_disturb_training(daemon, simulator, tmp_path, kind):
    simulator.set("copy-us-per-mib", 2000)

    @on_ranks(1, lambda _: {"DCPD_GPU_TRANSPORT": "ipc" if kind == "plain" else "auto"})
    def _(rank):
        gpu, client = simulated_gpu(), connect()
        state, tensors, _ = in_allocations(gpu, 10, 4, kind)
        before = simulator.calls_of(os.getpid())
        simulator.set("capturing")
        client.save(state, bytes(tmp_path), None, lambda: None).wait(_native.DONE)
        simulator.clear("capturing")
        mode = ctypes.c_int(0)
        gpu.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        assert mode.value == 0, "the trainer's thread has its own mode back"
        calls = simulator.calls_of(os.getpid()) - before + worker_calls(daemon, simulator)
        assert calls["copy"] > 20 and not calls["spin"] + calls["long-queue"]
        assert_same(dcpd.read(tmp_path), tensors)


@pytest.mark.parametrize("memory", ["1G", "2M"])
@pytest.mark.parametrize("kind", ["plain", "vmm", "managed"])
def test_a_gpu_shard_that_changes_too_soon_fails_a_lazy_save(start_daemon, tmp_path, kind, memory):
    start_daemon("--memory", memory)

    @on_ranks(2)
    def _(rank):
        gpu, client = simulated_gpu(rank), connect(str(tmp_path), rank, 2)
        state, tensors, addresses = in_allocations(gpu, 3, 2, kind, rank)
        # Work that was queued before the call is no change.
        tensors[f"r{rank}t1"] += 7
        gpu.put_later(addresses[1], tensors[f"r{rank}t1"], 100000)
        client.save(state, bytes(tmp_path), None, lambda: None).wait(_native.DONE)

        # No copy can start before the other rank calls.
        request = rank or client.save(state, bytes(tmp_path), None, lambda: None)
        gpu.put_later(addresses[1], tensors[f"r{rank}t1"] + 1, 0)
        gpu.call("cuStreamSynchronize", gpu.stream)
        torch.distributed.barrier()
        request = client.save(state, bytes(tmp_path), None, lambda: None) if rank else request
        with raises("rank 0: 'r0t1' changed before the lazy save had copied it"):
            request.wait(_native.DONE)
        assert_same(dcpd.read(tmp_path, list(tensors)), tensors)
