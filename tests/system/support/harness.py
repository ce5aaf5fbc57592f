"""Real daemons and real ranks for the tests. The test process itself never talks to a daemon: it
forks the ranks, which is much quicker than importing PyTorch in each."""

import contextlib
import fcntl
import json
import multiprocessing.connection
import os
import pathlib
import signal
import subprocess
import tempfile
import time
import traceback

import dcpd
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

ROOT = pathlib.Path(__file__).parents[3]
# The build with sanitizers.
BUILD = pathlib.Path(os.environ.get("DCPD_TEST_BUILD", ROOT / "build" / "checked"))
# The daemon of the wheel, which has none.
INSTALLED = pathlib.Path(dcpd.__file__).parent / "bin" / "dcpd"
SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "verify_asan_link_order=0:allocator_may_return_null=1",
    "LSAN_OPTIONS": f"suppressions={ROOT}/tests/system/leaks.txt:print_suppressions=0",
    "TSAN_OPTIONS": f"suppressions={ROOT}/tests/system/races.txt",
}
# Those of tests/rig/faults.c.
FAULTY_CALLS = ("pwrite", "pread", "fsync", "renameat", "linkat", "fallocate", "flock", "fchmod")
# By a daemon's address, the mount through which its ranks see the test's folder, if they have one.
MOUNTS = {}
FORK = multiprocessing.get_context("fork")
LONG = [pytest.mark.long, pytest.mark.timeout(3600)]


def long(*values):
    """A case of a test that is left to `tests/run long`."""
    return pytest.param(*values, marks=LONG)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def is_running(pid):
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def dcpctl(*arguments, check=True):
    command = [BUILD / "bin" / "dcpctl", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 or not check, done.stderr
    return done


def built_once(tmp_path_factory, script):
    """What a script of deploy/ builds, shared by all of a run's workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / script
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            subprocess.run([ROOT / "deploy" / script, folder], check=True)
    (built,) = folder.iterdir()
    return built


def inspect(folder):
    return json.loads(dcpctl("inspect", "--json", folder).stdout)


class Daemon:
    """With sanitizers, faulty storage on demand, and the simulated CUDA driver."""

    def __init__(self, *flags, prefix=(), store=None, program=BUILD / "bin" / "dcpd", **variables):
        # A socket's path must be short.
        self._temporary = tempfile.TemporaryDirectory(prefix="dcpd-test-")
        self.folder = pathlib.Path(self._temporary.name)
        self.address = f"unix:{self.folder}/socket"
        self.log = self.folder / "log"
        self._command = [*prefix, program, "--listen", self.address, *flags]
        self._variables, self._store = variables, store
        self.start()

    def start(self):
        environment = os.environ | {
            "LD_PRELOAD": str(BUILD / "lib" / "libfaults.so"),
            "LD_LIBRARY_PATH": str(BUILD / "simulator"),
            **SANITIZER_OPTIONS,
            "DCPD_TEST_FAULTS": str(self.folder),
            **self._variables,
        }
        launch = self._store.launch if self._store else subprocess.Popen
        with self.log.open("w") as log:
            self.process = launch(self._command, env=environment, stderr=log)
        self.pid = self.process.pid
        wait_until(lambda: "listening" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def status(self):
        """Tests poll it, and the wheel's dcpctl starts five times sooner than the sanitizers'."""
        command = ["dcpctl", "status", "--json", "--address", self.address]
        return json.loads(subprocess.check_output(command, timeout=60))

    def fail(self, call, code, pattern=""):
        (self.folder / "rule").write_text(f"{code} {pattern}")
        (self.folder / "rule").rename(self.folder / call)

    def stall(self, call="pwrite", pattern=""):
        self.fail(call, 0, pattern)

    def mend(self):
        for rule in self.folder.iterdir():
            if rule.name in FAULTY_CALLS:
                rule.unlink(missing_ok=True)

    def close(self):
        """Unless the test has killed it, it must stop cleanly, which includes having no leak."""
        self.mend()
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            assert self.process.wait(30) in (0, -signal.SIGKILL), self.log.read_text()
            assert "Sanitizer" not in self.log.read_text(), self.log.read_text()
        finally:
            self.process.kill()
            self.process.wait()
            self._temporary.cleanup()


class Ranks:
    """Runs `function(rank)` in a process for each rank, with a gloo group if there are several."""

    def __init__(self, count, function, environment=None):
        self._temporary = tempfile.TemporaryDirectory(prefix="dcpd-test-")
        self.processes, self._pipes = [], []
        for rank in range(count):
            receiver, sender = FORK.Pipe(duplex=False)
            variables = environment(rank) if environment else {}
            process = FORK.Process(
                target=self._run, args=(rank, count, function, variables, sender)
            )
            process.start()
            sender.close()
            self.processes.append(process)
            self._pipes.append(receiver)

    def _run(self, rank, count, function, variables, sender):
        os.environ.update(variables)
        # A forked child has no thread pool, and threads that race to make one crash.
        torch.set_num_threads(1)
        try:
            if mount := MOUNTS.get(os.environ.get("DCPD_ADDRESS")):
                mount.enter()
            if count > 1:
                store = dist.FileStore(f"{self._temporary.name}/store", count)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
            sender.send((True, function(rank)))
        except BaseException:
            sender.send((False, traceback.format_exc()))

    def results(self, seconds=120):
        """A rank that was killed gives None."""
        answers = dict.fromkeys(self._pipes)
        try:
            waiting, deadline = set(self._pipes), time.monotonic() + seconds
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, "the ranks did not finish in time"
                for pipe in ready:
                    waiting.remove(pipe)
                    with contextlib.suppress(EOFError):
                        passed, answers[pipe] = pipe.recv()
                        if not passed:
                            rank = self._pipes.index(pipe)
                            pytest.fail(f"rank {rank}: {answers[pipe]}", pytrace=False)
            for process in self.processes:
                process.join(seconds)
                assert process.exitcode in (0, -signal.SIGKILL)
        finally:
            for process in self.processes:
                process.kill()
                process.join()
            self._temporary.cleanup()
        return list(answers.values())


def on_ranks(count, environment=None, seconds=120):
    """Runs the decorated function at once, and replaces it by the ranks' results."""
    return lambda function: Ranks(count, function, environment).results(seconds)


def raises(pattern):
    return pytest.raises(dcpd.CheckpointError, match=pattern)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def numbered(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.int32).view(shape)


def sharded(whole, dim=0):
    """Over all ranks, without a collective."""
    if not dist.is_initialized():
        return whole.clone()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(whole.clone(), mesh, [Shard(dim)], src_data_rank=None)


def assert_same(actual, expected):
    """The same structure, types and bytes."""
    assert type(actual) is type(expected), (actual, expected)
    if hasattr(expected, "to_local"):
        assert_same(actual.to_local(), expected.to_local())
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.numel():
            actual, expected = (t.detach().contiguous().view(-1) for t in (actual, expected))
            assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key, item in expected.items():
            assert_same(actual[key], item)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(actual) == repr(expected) or actual == expected


def started_in(runtime):
    lines = [line for log in runtime.rglob("*.log") for line in log.read_text().splitlines()]
    return [int(line.split("(pid ")[1].split(")")[0]) for line in lines if "listening" in line]


def assert_same_numbers(actual, expected, what=""):
    """Bit for bit, except that a NaN is any NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    nan = expected.double().isnan()
    assert torch.equal(actual.double().isnan(), nan), what
    actual, expected = (t.double()[~nan].view(torch.int64) for t in (actual, expected))
    assert torch.equal(actual, expected), what


def write_hub(folder, *files, index=True, config=None):
    """Writes each dict of tensors as a file of a Hugging Face folder."""
    folder.mkdir(exist_ok=True)
    names = [f"model-{n + 1:05}-of-{len(files):05}.safetensors" for n in range(len(files))]
    for name, tensors in zip(names, files, strict=True):
        save_file(tensors, folder / name, {"format": "pt"})
    if index:
        places = {key: name for name, file in zip(names, files, strict=True) for key in file}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return [folder / name for name in names]


def respellings(text):
    """A JSON file as other editors and systems would have saved it."""
    spaced = json.dumps(json.loads(text), indent="\t", separators=(" ,", " : "))
    windows = f"\n{spaced}\n\n".replace("\n", "\r\n")
    return [text.encode("utf-8-sig"), windows.encode(), windows.encode("utf-16")]
