"""The GPU path across real processes, on the simulated driver. No test here runs on a GPU."""

import ctypes
import itertools
import logging
import os
import pathlib
import signal
import subprocess
import sys
import types

import dcpd
import pytest
import torch
from dcpd import _native
from driver import CHUNK, KINDS, connect, load, save
from harness import ROOT, assert_same, dcpctl, die, long, numbered, on_ranks, raises
from simulator import round_trip, simulated_gpu
from waiting import is_running, meanwhile, wait_until

pytestmark = pytest.mark.usefixtures("simulator")


def transports(daemon):
    jobs = daemon.status()["jobs"]
    return {name for job in jobs for name, size in job["gpu_bytes"].items() if size}


@pytest.mark.parametrize("memory", ["1G", "2M"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_memory_takes_its_transport(start_daemon, simulator, tmp_path, memory, kind):
    daemon = start_daemon("--memory", memory)

    @on_ranks(1)
    def _(rank):
        round_trip(simulated_gpu(), client := connect(), tmp_path, kind)
        assert transports(daemon) == {KINDS[kind]}
        assert f" by {KINDS[kind]}" in dcpctl("status").stdout
        assert bool(simulator.calls_of(os.getpid())["pin"]) == (KINDS[kind] == "copy")
        client.close()

    worker = daemon.status()["cuda_worker_pid"]
    assert bool(worker) == (KINDS[kind] != "copy")
    assert simulator.calls_of(worker)["open"] == simulator.calls_of(worker)["close"]


@pytest.mark.parametrize("kind", ["plain", "vmm"])
@pytest.mark.parametrize(
    ("marker", "warning"),
    [
        ("garble", "a known pattern arrived changed"),
        ("fail-cuIpcOpenEventHandle", "cuIpcOpenEventHandle failed"),
        ("another container", "cannot see the trainer's GPU"),
        ("exclusive", None),
    ],
)
def test_what_cannot_be_shared_is_copied(
    start_daemon, simulator, tmp_path, capfd, kind, marker, warning
):
    daemon = start_daemon(DCPD_SIM_DEVICES="7" if marker == "another container" else "0")
    simulator.set(marker)

    @on_ranks(1)
    def _(rank):
        logging.getLogger().handlers.clear()
        gpu, client = simulated_gpu(), connect()
        for _ in range(2):
            round_trip(gpu, client, tmp_path, kind)
        assert transports(daemon) == {"copy"}

    printed = capfd.readouterr().err
    assert printed.count("dcpd: warning") == daemon.log.read_text().count("itself") == bool(warning)
    assert not warning or warning in printed


def test_one_save_mixes_the_transports(daemon, simulator, tmp_path):
    simulator.set("fail-cuMemHostRegister_v2")

    @on_ranks(1)
    def _(rank):
        gpu, client = simulated_gpu(1), connect()
        tensors = {kind: numbered(CHUNK, start=number) for number, kind in enumerate(KINDS)}
        state = gpu.state(0, tensors)
        state.set_data([gpu.put(tensor, kind) for kind, tensor in tensors.items()])
        save(client, state, tmp_path)
        assert_same(dcpd.read(tmp_path), tensors)
        assert transports(daemon) == {"ipc", "vmm", "copy"}


def test_a_setting_forces_a_transport(daemon, simulator, tmp_path):
    @on_ranks(1)
    def _(rank):
        gpu, client = simulated_gpu(), connect()
        os.environ["DCPD_GPU_TRANSPORT"] = "COPY"
        round_trip(gpu, client, tmp_path)
        assert transports(daemon) == {"copy"} and not daemon.status()["cuda_worker_pid"]
        simulator.set("garble")
        for setting, cause in [
            ("vmm", "cannot be shared as DCPD_GPU_TRANSPORT=vmm demands"),
            ("ipc", "DCPD_GPU_TRANSPORT=ipc does not work here.*known pattern"),
            ("fast", "must be auto, ipc, vmm or copy"),
        ]:
            os.environ["DCPD_GPU_TRANSPORT"] = setting
            with raises(cause):
                round_trip(gpu, client, tmp_path)


def test_neighbours_are_merged_and_chunks_take_no_descriptors(start_daemon, simulator, tmp_path):
    daemon = start_daemon(prefix=["prlimit", "--nofile=100"])

    @on_ranks(1)
    def _(rank):
        gpu, client, block = simulated_gpu(), connect(), numbered(60, CHUNK // 4)
        small = {str(n): block[0, 100 * n : 100 * n + 100] for n in range(500)}
        address = gpu.put(block, "vmm")
        save(client, gpu.state(address, small), tmp_path)
        assert_same(dcpd.read(tmp_path), small)
        # The trial makes five copies and the probe one. All tensors together take one more.
        assert simulator.calls_of(daemon.status()["cuda_worker_pid"])["copy"] == 7
        save(client, gpu.state(address, {"w": block}), tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": block})
        assert transports(daemon) == {"vmm"}


@pytest.mark.parametrize("kind", ["plain", "vmm", "managed"])
def test_copies_wait_for_the_work_that_is_queued(daemon, simulator, tmp_path, kind):
    @on_ranks(1)
    def _(rank):
        gpu, client = simulated_gpu(), connect()
        old, new, later = (numbered(1000, start=n) for n in range(3))
        address, step = gpu.put(old, kind), numbered(1)
        state = gpu.state(address, {"w": old}, {"step": step})
        save(client, state, tmp_path)
        gpu.put_later(address, new, 400000)
        step += 1
        save(client, state, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": new, "step": step})
        gpu.put_later(address, later, 400000)
        load(client, state, tmp_path)
        assert_same(gpu.get(address, old), new)

        # Without the wait for the event, this test would fail.
        simulator.set("no-waits")
        release = gpu.put_when_released(address, later)
        save(client, state, tmp_path)
        release()
        assert_same(dcpd.read(tmp_path)["w"], new)


def test_gpus_are_found_by_uuid_and_staging_buffers_are_pinned_once(
    start_daemon, simulator, tmp_path
):
    daemon = start_daemon(DCPD_SIM_DEVICES="2,0,1")
    whole = numbered(600, 800)

    @on_ranks(2, lambda rank: {"DCPD_SIM_DEVICES": str(rank)})
    def _(rank):
        gpu, client = simulated_gpu(), connect(str(tmp_path), rank, 2)
        for step in range(3):
            rows = (whole + step)[300 * rank :][:300].clone()
            address = gpu.put(rows)
            save(
                client,
                gpu.state(address, {"w": rows}, None, {"w": (600, 800)}, {"w": (300 * rank, 0)}),
                tmp_path,
            )
            gpu.free(address)
        columns = torch.zeros(600, 400, dtype=torch.int32)
        address = gpu.put(columns)
        load(
            client,
            gpu.state(address, {"w": columns}, None, {"w": (600, 800)}, {"w": (0, 400 * rank)}),
            tmp_path,
        )
        assert_same(gpu.get(address, columns), (whole + 2)[:, 400 * rank :][:, :400])

    worker = daemon.status()["cuda_worker_pid"]
    calls = simulator.calls_of(worker)
    del calls["copy"], calls["pin-other"]
    # The saves have two staging buffers and the load has one. Each rank has four allocations and a
    # probe, and its trial opens two of them once more.
    assert calls == {"context-0": 1, "context-1": 1, "pin": 3, "open": 14, "close": 14}
    if not (policies := pathlib.Path(f"/proc/{worker}/numa_maps")).exists():
        pytest.skip("the last check needs a kernel with NUMA")
    buffers = [line for line in policies.read_text().splitlines() if "dcpd-staging" in line]
    assert [line.split()[1] for line in buffers] == ["prefer:0"] * 3


@pytest.mark.parametrize("fault", ["killed", "poisoned"])
def test_a_failed_worker_fails_only_the_save_in_flight(daemon, simulator, tmp_path, fault):
    marker = "poison-cuMemcpyDtoHAsync_v2" if fault == "poisoned" else "none"

    @on_ranks(1)
    def _(rank):
        gpu, client, old, new = simulated_gpu(), connect(), numbered(1000), numbered(1000, start=1)
        address = gpu.put(old)
        state = gpu.state(address, {"w": old})
        save(client, state, tmp_path)
        simulator.set(marker)
        release, worker = gpu.put_when_released(address, new), daemon.status()["cuda_worker_pid"]
        opened = simulator.calls_of(worker)["open"]

        def kill_in_mid_save():
            if fault == "killed":
                wait_until(lambda: simulator.calls_of(worker)["open"] > opened)
                os.kill(worker, signal.SIGKILL)
                wait_until(lambda: not is_running(worker))
            release()

        with meanwhile(kill_in_mid_save), raises("CUDA worker ended"):
            save(client, state, tmp_path)
        simulator.clear(marker)
        assert_same(dcpd.read(tmp_path), {"w": old})
        save(client, state, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": new})
        assert transports(daemon) == {"ipc"}
        gpu.free(address)


@pytest.mark.parametrize("kind", ["plain", long("vmm"), "managed"])
def test_an_error_at_each_call_in_turn(daemon, simulator, tmp_path, kind):
    countdown = simulator.folder / "countdown"

    @on_ranks(1)
    def outcomes(rank):
        gpu, outcomes = simulated_gpu(), []
        for nth in itertools.count(1):
            old, new = numbered(900, start=nth), numbered(900, start=-nth)
            client, addresses = connect(), [gpu.put(tensor, kind) for tensor in (new, old)]
            dcpd.save({"w": old}, tmp_path)
            countdown.write_text(str(nth))
            done = 0
            try:
                for call, address in zip((save, load), addresses, strict=True):
                    call(client, gpu.state(address, {"w": old}), tmp_path)
                    done += 1
            except dcpd.CheckpointError as error:
                assert "failed with CUDA_ERROR" in str(error) or "worker ended" in str(error)
            client.close()
            left = int(countdown.read_text())
            countdown.unlink()
            assert_same(dcpd.read(tmp_path), {"w": new if done else old})
            assert done < 2 or torch.equal(gpu.get(addresses[1], old), new)
            for address in addresses:
                gpu.free(address)
            outcomes.append(done)
            if left > 0:
                return outcomes

    assert set(outcomes[0]) == {0, 1, 2} and outcomes[0][-1] == 2


@pytest.mark.parametrize("kind", ["plain", "vmm"])
@pytest.mark.parametrize("ending", ["cancelled", "killed"])
def test_imports_are_closed_when_a_trainer_gives_up(
    start_daemon, simulator, tmp_path, ending, kind
):
    daemon = start_daemon("--memory", "1M")
    daemon.stall()

    def calls():
        return simulator.calls_of(daemon.status()["cuda_worker_pid"])

    @on_ranks(1, killed=ending == "killed")
    def _(rank):
        gpu, client, block = simulated_gpu(), connect(), numbered(1000, 1000)
        address = gpu.put(block, kind)
        request = client.save(gpu.state(address, {"w": block}), bytes(tmp_path))
        wait_until(lambda: calls()["pin"])
        daemon.await_stall()
        assert calls()["close"] < calls()["open"]
        if ending == "killed":
            die()
        request.close()
        assert calls()["close"] == calls()["open"]
        gpu.free(address)

    wait_until(lambda: calls()["close"] == calls()["open"] > 0)
    assert not (tmp_path / "manifest.dcpd").exists()
    worker = daemon.status()["cuda_worker_pid"]
    daemon.kill()
    wait_until(lambda: not is_running(worker))


@pytest.mark.parametrize("kind", ["plain", "vmm"])
@pytest.mark.parametrize("moment", ["before the call", "during the copy"])
def test_the_worker_closes_its_imports_when_the_daemon_is_silent(
    start_daemon, simulator, tmp_path, moment, kind
):
    """The simulator reports a worker that holds memory which is freed, or opens it later."""
    daemon = start_daemon("--memory", "1M")
    daemon.stall()

    @on_ranks(1, lambda _: {"DCPD_SILENCE": "3s"})
    def _(rank):
        gpu, client, block = simulated_gpu(), connect(), numbered(1000, 1000)
        address = gpu.put(block, kind)
        state = gpu.state(address, {"w": block})
        if moment == "before the call":
            os.kill(daemon.pid, signal.SIGSTOP)
        request = client.save(state, bytes(tmp_path))
        if moment == "during the copy":
            wait_until(lambda: simulator.calls_of(daemon.status()["cuda_worker_pid"])["pin"])
            os.kill(daemon.pid, signal.SIGSTOP)
        with raises("silent"):
            request.wait(_native.STAGED)
        gpu.free(address)
        os.kill(daemon.pid, signal.SIGCONT)
        daemon.mend()
        wait_until(lambda: "failed" in daemon.log.read_text())


def test_python_hands_over_the_address_and_the_current_stream(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        gpu, old, new = simulated_gpu(), numbered(30, 20), numbered(30, 20, start=1)
        address = gpu.put(old)

        class OnGpu(torch.Tensor):
            """Says what a CUDA tensor would."""

            is_cpu, is_cuda = False, True

            def data_ptr(self):
                return address + 4 * self.storage_offset()

            def get_device(self):
                return 0

        torch.cuda.current_stream = lambda device: types.SimpleNamespace(
            cuda_stream=gpu.stream.value
        )
        gpu.put_later(address, new, 300000)
        dcpd.save({"w": old.as_subclass(OnGpu)[10:, :7], "step": numbered(1)}, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": new[10:, :7], "step": numbered(1)})
        dcpd.load({"w": old.as_subclass(OnGpu)[:20, 3:10]}, tmp_path)
        assert_same(gpu.get(address, old)[:20, 3:10], new[10:, :7])
        assert transports(daemon) == {"ipc"}


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_the_gpu_check_runs_from_its_bundle(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "DCPD_LIBRARY")}
    options = {"capture_output": True, "text": True, "env": environment, "cwd": tmp_path}
    done = subprocess.run([ROOT / "tests/gpu/bundle", "made"], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    bundle = (tmp_path / "made").rename(tmp_path / "moved")
    assert sum(file.stat().st_size for file in bundle.rglob("*")) < 60 << 20
    linked = subprocess.run(["ldd", bundle / "dcpd/bin/dcpd"], **options).stdout
    assert [str(bundle) in line for line in linked.splitlines() if "libgrpc" in line] == [True]

    done = subprocess.run([sys.executable, bundle / "check", "--simulated"], **options)
    report = (tmp_path / "dcpd-gpu-report.txt").read_text()
    assert done.returncode == 0 and report.count("\npassed ") == 9, report + done.stderr
    assert report.startswith("SIMULATED DRIVER: this is not a GPU run")

    environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run([sys.executable, bundle / "check"], **options)
    assert done.returncode == 1 and "finds no GPU" in done.stdout


def test_wrong_addresses_are_refused(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        gpu, client, block = simulated_gpu(), connect(), numbered(10)
        with raises("'w': it reaches outside its allocation"):
            save(client, gpu.state(gpu.put(block) + 4, {"w": block}), tmp_path)
        with raises("'w': its address is not GPU memory"):
            save(client, gpu.state(block.data_ptr(), {"w": block}), tmp_path)


def test_the_simulator_is_as_strict_as_it_claims(simulator):
    @on_ranks(1)
    def _(rank):
        gpu, old, new, seen = simulated_gpu(), numbered(9), numbered(9, start=1), numbered(9) * 0
        address = gpu.put(old)
        release = gpu.put_when_released(address, new)
        gpu.call("cuMemcpyDtoHAsync_v2", seen.data_ptr(), address, seen.nbytes, None)
        assert torch.equal(seen, old)
        release()
        for misbehave, number in (
            (lambda: ctypes.string_at(address, 1), signal.SIGSEGV),
            (
                lambda: (
                    gpu.call("cuCtxPopCurrent_v2", seen.data_ptr())
                    or gpu.call("cuCtxPopCurrent_v2", 0)
                ),
                signal.SIGABRT,
            ),
        ):
            if (child := os.fork()) == 0:
                signal.signal(number, signal.SIG_DFL)
                misbehave()
                os._exit(0)
            assert os.WTERMSIG(os.waitpid(child, 0)[1]) == number

    (simulator.folder / "violations").unlink()


@pytest.mark.parametrize("kind", KINDS)
def test_gpu_shards_resume_from_a_snapshot(daemon, tmp_path, kind):
    @on_ranks(1)
    def _(rank):
        gpu, client, block = simulated_gpu(), connect(), numbered(1100, 2000, start=1)
        client.open_root(bytes(tmp_path), _native.RootOptions(True, 0, 0, 0, 0))
        on_host = {"step": numbered(1, start=9)}
        saved = gpu.state(gpu.put(block, kind), {"w": block}, on_host)
        client.save_step(saved, _native.RootStep(9, _native.TO_MEMORY)).wait(_native.STAGED)

        address, step = gpu.put(block * 0, kind), numbered(1)
        client.begin_resume(None)
        offer = client.next_offer()
        load(client, gpu.state(address, {"w": block}, {"step": step}), offer.folder)
        client.end_resume()
        assert offer.in_memory and not dcpd.steps(tmp_path)
        assert torch.equal(gpu.get(address, block), block) and step == 9
        client.close()

    assert dcpd.steps(tmp_path) == [9]
