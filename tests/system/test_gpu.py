"""The GPU path across real processes, on the simulated driver. No test here runs on a GPU."""

import collections
import ctypes
import os
import signal
import threading

import dcpd
import pytest
import torch
from dcpd import _native
from harness import BUILD, assert_same, die, is_running, numbered, on_ranks, raises, wait_until

INT32 = _native.dtype_number("int32")


class Gpu:
    """The trainer's side of the simulated driver."""

    def __init__(self, ordinal=0):
        self.driver = ctypes.CDLL(str(BUILD / "simulator" / "libcuda.so.1"))
        self.stream, context = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal)
        self.call("cuCtxPushCurrent_v2", context)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 1)

    def call(self, name, *arguments):
        words = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        assert getattr(self.driver, name)(*words) == 0, name

    def put(self, tensor, managed=False):
        address = ctypes.c_uint64()
        name, flags = ("cuMemAllocManaged", [1]) if managed else ("cuMemAlloc_v2", [])
        self.call(name, ctypes.byref(address), tensor.nbytes, *flags)
        self.call("cuMemcpyHtoDAsync_v2", address, tensor.data_ptr(), tensor.nbytes, self.stream)
        return address.value

    def put_later(self, address, tensor, microseconds):
        """Like a kernel that is still queued."""
        self.call("cuMemHostRegister_v2", tensor.data_ptr(), tensor.nbytes, 1)
        self.call("cuLaunchHostFunc", self.stream, ctypes.CDLL(None).usleep, microseconds)
        self.call("cuMemcpyHtoDAsync_v2", address, tensor.data_ptr(), tensor.nbytes, self.stream)

    def get(self, address, like):
        tensor = torch.empty_like(like)
        self.call("cuMemcpyDtoHAsync_v2", tensor.data_ptr(), address, tensor.nbytes, self.stream)
        return tensor

    def state(self, address, views, on_host=None, shapes=None, offsets=None):
        """`views` of a host tensor stand for the same views of the allocation."""
        state, addresses = _native.State(), []
        for name, view in (views | (on_host or {})).items():
            leaf = state.add_tensor((name,), INT32, (shapes or {}).get(name, view.shape))
            stream = self.stream.value if name in views else None
            state.add_shard(leaf, (offsets or {}).get(name), view.shape, view.stride(), stream)
            addresses.append(address + 4 * view.storage_offset() if stream else view.data_ptr())
        state.set_data(addresses)
        return state


def connect(rank=0, world_size=1, attempt=None):
    return _native.Client("gpu-test", attempt, rank, world_size)


def save(client, state, folder):
    client.save(state, bytes(folder)).wait(_native.DONE)


def load(client, state, folder):
    client.load(state, _native.Source(bytes(folder)), None).wait(_native.DONE)


class Simulator:
    def __init__(self, folder):
        self.folder = folder

    def calls_of(self, pid):
        lines = (line.split() for line in (self.folder / "trace").read_text().splitlines())
        return collections.Counter(call for caller, call in lines if int(caller) == pid)


@pytest.fixture(autouse=True)
def simulator(tmp_path_factory, monkeypatch):
    if "libcuda.so" in open("/proc/self/maps").read():  # noqa: SIM115
        pytest.skip("the real driver is loaded")
    folder = tmp_path_factory.mktemp("simulator")
    monkeypatch.setenv("DCPD_SIM_FOLDER", str(folder))
    monkeypatch.setenv("DCPD_SIM_DEVICES", "0,1,2")
    yield Simulator(folder)
    violations = folder / "violations"
    assert not violations.exists(), violations.read_text()


def views(block):
    """Several tensors in one allocation, as PyTorch's allocator packs them."""
    return {
        "dense": block[1:900],
        "columns": block[900:1000, 5:700],
        "transposed": block[1000:1020, :30].t(),
        "stepped": block[1020:1040].view(4, 5, -1)[:, 1:, ::100],
        "scalar": block[1040, 7],
    }


@pytest.mark.parametrize("memory", ["1G", "2M"])
@pytest.mark.parametrize("how", ["shared", "unpinned", "managed", "exclusive", "setting"])
def test_gpu_and_host_shards_round_trip(start_daemon, simulator, tmp_path, memory, how):
    daemon = start_daemon("--memory", memory)
    marker = {"unpinned": "fail-cuMemHostRegister_v2", "exclusive": "exclusive"}.get(how, "none")
    (simulator.folder / marker).touch()

    @on_ranks(1, lambda rank: {"DCPD_GPU_TRANSPORT": "copy" if how == "setting" else "auto"})
    def _(rank):
        gpu, client, block = Gpu(), connect(), numbered(1100, 2000, start=1)
        address = gpu.put(block, managed=how == "managed")
        saved = views(block) | {"expanded": block[0, :3].expand(4, 3)}
        on_host = {"step": numbered(1, start=9)}
        save(client, gpu.state(address, saved, on_host), tmp_path)
        gpu.call("cuMemFree_v2", address)
        assert_same(dcpd.read(tmp_path), saved | on_host)

        expected, step = torch.zeros_like(block), numbered(1)
        address = gpu.put(expected, managed=how == "managed")
        load(client, gpu.state(address, views(block), {"step": step}), tmp_path)
        for name, view in views(expected).items():
            view.copy_(saved[name])
        assert torch.equal(gpu.get(address, block), expected) and step == 9
        gpu.call("cuMemFree_v2", address)

    assert bool(daemon.status()["cuda_worker_pid"]) == (how in ("shared", "unpinned"))


@pytest.mark.parametrize("transport", ["auto", "copy"])
def test_copies_wait_for_the_work_that_is_queued(daemon, tmp_path, transport):
    @on_ranks(1, lambda rank: {"DCPD_GPU_TRANSPORT": transport})
    def _(rank):
        gpu, client = Gpu(), connect()
        old, new, later = (numbered(1000, start=n) for n in range(3))
        address = gpu.put(old)
        state = gpu.state(address, {"w": old})
        save(client, state, tmp_path)
        gpu.put_later(address, new, 400000)
        save(client, state, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": new})
        gpu.put_later(address, later, 400000)
        load(client, state, tmp_path)
        assert_same(gpu.get(address, old), new)


def test_gpus_are_found_by_uuid_and_images_are_pinned_once(start_daemon, simulator, tmp_path):
    daemon = start_daemon(DCPD_SIM_DEVICES="2,0,1")
    whole = numbered(600, 800)

    @on_ranks(2, lambda rank: {"DCPD_SIM_DEVICES": str(rank)})
    def _(rank):
        gpu, client = Gpu(), connect(rank, 2, str(tmp_path))
        for step in range(3):
            rows = (whole + step)[300 * rank :][:300].clone()
            address = gpu.put(rows)
            save(
                client,
                gpu.state(address, {"w": rows}, None, {"w": (600, 800)}, {"w": (300 * rank, 0)}),
                tmp_path,
            )
            gpu.call("cuMemFree_v2", address)
        columns = torch.zeros(600, 400, dtype=torch.int32)
        address = gpu.put(columns)
        load(
            client,
            gpu.state(address, {"w": columns}, None, {"w": (600, 800)}, {"w": (0, 400 * rank)}),
            tmp_path,
        )
        assert_same(gpu.get(address, columns), (whole + 2)[:, 400 * rank :][:, :400])

    calls = simulator.calls_of(daemon.status()["cuda_worker_pid"])
    # Two images for the saves, and one for the load.
    assert calls == {"context-0": 1, "context-1": 1, "pin": 3, "open": 8, "close": 8}


@pytest.mark.parametrize("fate", ["killed", "poisoned", "refused", "blind"])
def test_a_failed_worker_fails_only_the_save_in_flight(start_daemon, simulator, tmp_path, fate):
    daemon = start_daemon()
    marker = {
        "poisoned": "poison-cuMemcpyDtoHAsync_v2",
        "refused": "fail-cuIpcOpenMemHandle_v2",
        "blind": "fail-cuDeviceGetCount",
    }.get(fate, "none")

    @on_ranks(1)
    def _(rank):
        gpu, client, old, new = Gpu(), connect(), numbered(1000), numbered(1000, start=1)
        address = gpu.put(old)
        state = gpu.state(address, {"w": old})
        save(client, state, tmp_path)
        (simulator.folder / marker).touch()
        gpu.put_later(address, new, 1000000 if fate == "killed" else 0)
        if fate == "killed":
            threading.Timer(
                0.1, os.kill, (daemon.status()["cuda_worker_pid"], signal.SIGKILL)
            ).start()
        with raises("DCPD_GPU_TRANSPORT=copy"):
            save(client, state, tmp_path)
        (simulator.folder / marker).unlink()
        assert_same(dcpd.read(tmp_path), {"w": old})
        save(client, state, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": new})
        gpu.call("cuMemFree_v2", address)


@pytest.mark.parametrize("ending", ["cancelled", "killed"])
def test_imports_are_closed_when_a_trainer_gives_up(start_daemon, simulator, tmp_path, ending):
    daemon = start_daemon("--memory", "1M")
    daemon.stall()

    def calls():
        worker = daemon.status()["cuda_worker_pid"]
        return simulator.calls_of(worker)

    @on_ranks(1)
    def _(rank):
        gpu, client, block = Gpu(), connect(), numbered(1000, 1000)
        address = gpu.put(block)
        request = client.save(gpu.state(address, {"w": block}), bytes(tmp_path))
        wait_until(lambda: calls()["open"])
        if ending == "killed":
            die()
        threading.Timer(0.3, daemon.mend).start()
        request.close()
        gpu.call("cuMemFree_v2", address)

    wait_until(lambda: calls()["close"])
    assert not (tmp_path / "manifest.dcpd").exists()
    worker = daemon.status()["cuda_worker_pid"]
    daemon.process.kill()
    wait_until(lambda: not is_running(worker))


def test_wrong_addresses_are_refused(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        gpu, client, block = Gpu(), connect(), numbered(10)
        with raises("'w': it reaches outside its allocation"):
            save(client, gpu.state(gpu.put(block) + 4, {"w": block}), tmp_path)
        with raises("'w': its address is not GPU memory"):
            save(client, gpu.state(block.data_ptr(), {"w": block}), tmp_path)


def test_the_simulator_is_as_strict_as_it_claims(simulator):
    @on_ranks(1)
    def _(rank):
        gpu, old, new, seen = Gpu(), numbered(9), numbered(9, start=1), numbered(9) * 0
        address = gpu.put(old)
        gpu.put_later(address, new, 300000)
        gpu.call("cuMemcpyDtoHAsync_v2", seen.data_ptr(), address, seen.nbytes, None)
        assert torch.equal(seen, old)
        for misdeed, number in (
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
                misdeed()
                os._exit(0)
            assert os.WTERMSIG(os.waitpid(child, 0)[1]) == number

    (simulator.folder / "violations").unlink()
