"""The scenarios of the GPU check. Each runs in a process of its own, started by `check`."""

import ctypes
import json
import multiprocessing
import os
import pathlib
import signal
import subprocess
import sys
import time

import dcpd
import speed as benchmark
import torch
import training
from driver import KINDS, Gpu, connect, load, save, views

HERE = pathlib.Path(__file__).resolve().parent
NAME, RUNTIME, FOLDER = sys.argv[1], pathlib.Path(sys.argv[2]), pathlib.Path(sys.argv[3])
SIMULATED = "--simulated" in sys.argv
DRIVER = HERE / "simulator" / "libcuda.so.1" if SIMULATED else "libcuda.so.1"
DEVICE = "cpu" if SIMULATED else "cuda"
FORK = multiprocessing.get_context("fork")


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.02)


def start_daemon(name="daemon"):
    address, log = f"unix:{RUNTIME}/{name}", RUNTIME / f"{name}.log"
    more = {"LD_LIBRARY_PATH": str(HERE / "simulator")} if SIMULATED else {"NCCL_DEBUG": "WARN"}
    command = [HERE / "dcpd/bin/dcpd", "--listen", address, "--node", name]
    with log.open("w") as file:
        subprocess.Popen(command, env=os.environ | more, stdout=file, stderr=file)
    wait_until(lambda: "listening" in log.read_text(), "the daemon listens")
    return address


def status(address=None):
    command = [HERE / "dcpd/bin/dcpctl", "status", "--json"]
    return json.loads(
        subprocess.check_output(command + (["--address", address] if address else []))
    )


def bytes_by_transport():
    jobs = status()["jobs"]
    return {name: sum(job["gpu_bytes"][name] for job in jobs) for name in ("ipc", "vmm", "copy")}


def used_by(function):
    """Calls the function, and returns the transports that it has used."""
    before = bytes_by_transport()
    function()
    return "+".join(name for name, size in bytes_by_transport().items() if size > before[name])


def numbered(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.int32).view(shape)


def run_ranks(function, count):
    processes = [FORK.Process(target=function, args=(rank,)) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0


def count_gpus():
    """Does not start CUDA in this process, which is yet to fork."""
    return 2 if SIMULATED else torch.cuda.device_count()


def transports():
    """Every kind of memory, with work still queued at the call."""
    gpu, client, block, wrong = Gpu(DRIVER), connect(), numbered(1100, 2000, start=1), []

    def round_trip(kind):
        address = gpu.put(block * 0, kind)
        gpu.put_later(address, block, 200000)
        save(client, gpu.state(address, views(block)), FOLDER)
        gpu.free(address)
        saved, expected = dcpd.read(FOLDER), block * 0
        for name, view in views(block).items():
            assert torch.equal(saved[name], view), f"{kind}: '{name}' was saved wrongly"
            views(expected)[name].copy_(view)
        address = gpu.put(block * 0, kind)
        load(client, gpu.state(address, views(block)), FOLDER)
        assert torch.equal(gpu.get(address, block), expected), f"{kind} memory was loaded wrongly"
        gpu.free(address)

    for kind, expected in KINDS.items():
        # For a state this small, `auto` would not use the worker.
        os.environ["DCPD_GPU_TRANSPORT"] = "auto" if expected == "copy" else expected
        taken = used_by(lambda kind=kind: round_trip(kind))
        print(f"{kind} memory: {taken}")
        wrong += [kind] * (taken != expected)
    assert not wrong, f"the bytes are right, but {wrong} took another transport"


def tensors():
    """PyTorch's own tensors, under the allocator that `check` has chosen."""

    def round_trip():
        training.check_tensors(FOLDER)

    taken = {}
    default = os.environ["CHECK_ALLOCATOR"] == "default"
    for setting in ("auto", "copy", "ipc") if default else ("auto", "copy"):
        os.environ["DCPD_GPU_TRANSPORT"] = setting
        taken[setting] = used_by(round_trip)
    print(f"by setting: {taken}")
    assert taken["copy"] == "copy"
    assert not default or taken["ipc"] == "ipc"


def lazy_training():
    training.check_lazy_saves(FOLDER, DEVICE)


def worker_mappings():
    """Counts the worker's open mappings of trainers' memory, on the simulated driver."""
    lines = (RUNTIME / "trace").read_text().split()
    return lines.count("open") - lines.count("close")


def killed_trainer():
    """A staged save survives, and one that is not leaves no GPU memory behind."""
    block = numbered(1024, 1024 if SIMULATED else 256 * 1024)
    has_checked = FORK.Event()

    def trainer():
        gpu, client = Gpu(DRIVER), connect()
        address = gpu.put(block)
        state = gpu.state(address, {"w": block})
        staged = client.save(state, bytes(FOLDER / "staged"))
        staged.wait(dcpd._native.STAGED)
        gpu.call("cuLaunchHostFunc", gpu.stream, ctypes.CDLL(None).sleep, 20)
        unstaged = client.save(state, bytes(FOLDER / "unstaged"))
        assert not unstaged.poll(dcpd._native.STAGED, 500)
        has_checked.set()
        os.kill(os.getpid(), signal.SIGKILL)

    def used_mib():
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return sum(map(int, subprocess.check_output(query).split()))

    before = 0 if SIMULATED else used_mib()
    process = FORK.Process(target=trainer)
    process.start()
    process.join()
    assert has_checked.is_set() and process.exitcode == -signal.SIGKILL
    assert torch.equal(dcpd.read(FOLDER / "staged")["w"], block)
    assert not (FOLDER / "unstaged" / "manifest.dcpd").exists()
    if SIMULATED:
        wait_until(lambda: not worker_mappings(), "the worker closes its imports")
    else:
        # The worker's own context may stay.
        wait_until(lambda: used_mib() < before + 1024, "the trainer's GPU memory is free")


def killed_worker():
    gpu, client, old, new = Gpu(DRIVER), connect(), numbered(1 << 20), numbered(1 << 20, start=1)
    address = gpu.put(old)
    state = gpu.state(address, {"w": old})
    save(client, state, FOLDER)
    release = gpu.put_when_released(address, new)
    request = client.save(state, bytes(FOLDER))
    wait_until(lambda: status()["memory"]["busy"], "the worker has been given the copy")
    os.kill(status()["cuda_worker_pid"], signal.SIGKILL)
    release()
    try:
        request.wait(dcpd._native.DONE)
    except dcpd.CheckpointError as error:
        print(f"as expected: {error}")
        assert torch.equal(dcpd.read(FOLDER)["w"], old)
    else:
        raise AssertionError("the save in flight did not fail")
    assert used_by(lambda: save(client, state, FOLDER)) == "ipc"
    assert torch.equal(dcpd.read(FOLDER)["w"], new)


def nccl():
    """Two daemons, each with a GPU, stand for two nodes."""
    block, tickets = numbered(4096, 4096), FORK.SimpleQueue()
    addresses = [start_daemon("first"), start_daemon("second")]
    dcpd.save({"w": block}, FOLDER)

    def trainer(rank):
        os.environ.update(DCPD_ADDRESS=addresses[rank], DCPD_NCCL="on", DCPD_PEER_HOST="127.0.0.1")
        # The worker would otherwise be told of PyTorch's NCCL, which needs a real driver.
        if SIMULATED:
            os.environ["DCPD_NCCL_LIBRARY"] = str(HERE / "simulator" / "libnccl.so.2")
        gpu = Gpu(DRIVER, rank)
        client = connect("nccl", rank, 2, tickets.get() if rank else None, rank == 0)
        if rank == 0:
            tickets.put(client.ticket())
        address = gpu.put(block * 0)
        load(client, gpu.state(address, {"w": block}), FOLDER)
        assert torch.equal(gpu.get(address, block), block)

    run_ranks(trainer, 2)
    read = sum(status(address)["bytes_read"] for address in addresses)
    print(f"read {read / block.nbytes:.2f} times from storage")
    assert read < 1.1 * block.nbytes, "the bytes are right, but did not go through NCCL"


def several_ranks():
    """Four ranks, which share GPUs if there are fewer."""
    rows, gpus = 64 if SIMULATED else 16384, count_gpus()

    def trainer(rank):
        gpu, client = Gpu(DRIVER, rank % gpus), connect("several", rank, 4)
        block = numbered(rows, 1024, start=rank * rows * 1024)
        place = {"w": (4 * rows, 1024)}, {"w": (rank * rows, 0)}
        save(client, gpu.state(gpu.put(block), {"w": block}, None, *place), FOLDER)
        address = gpu.put(block * 0)
        load(client, gpu.state(address, {"w": block}, None, *place), FOLDER)
        assert torch.equal(gpu.get(address, block), block)

    run_ranks(trainer, 4)
    assert torch.equal(dcpd.read(FOLDER)["w"], numbered(4 * rows, 1024))


def describe_transport():
    job = status()["jobs"][0]
    if not job["gpu_transport"]:
        return "no GPU shards"
    lines = (line for log in RUNTIME.rglob("*.log") for line in log.read_text().splitlines())
    trials = [line for line in lines if "handles take" in line]
    return "\n".join([f"{job['gpu_transport']}, since {job['gpu_transport_reason']}", *trials])


def fsdp():
    count = min(count_gpus(), 2)
    del os.environ["DCPD_ADDRESS"]
    os.environ["XDG_RUNTIME_DIR"] = str(RUNTIME)

    def trainer(rank):
        if not SIMULATED:
            torch.cuda.set_device(rank)
        torch.distributed.init_process_group(
            "gloo" if SIMULATED else "nccl", f"file://{RUNTIME}/store", rank=rank, world_size=count
        )
        training.check_fsdp(FOLDER, DEVICE)
        if rank == 0:
            print(describe_transport())
            (RUNTIME / "embedded").write_text(str(status()["pid"]))
        torch.distributed.barrier()

    run_ranks(trainer, count)
    os.kill(int((RUNTIME / "embedded").read_text()), signal.SIGTERM)


def speed():
    benchmark.run(FOLDER, DEVICE, describe_transport)
    # Before the daemon could flush, the check ends it.
    os._exit(0)


def speed_of_pytorch():
    benchmark.run_pytorch(DEVICE)


def targets():
    benchmark.check_targets()


if __name__ == "__main__":
    # A thread pool would not survive a fork.
    torch.set_num_threads(1)
    if SIMULATED:
        os.environ.update(DCPD_SIM_FOLDER=str(RUNTIME), DCPD_SIM_DEVICES="0,1")
    os.environ["DCPD_ADDRESS"] = start_daemon()
    globals()[NAME]()
