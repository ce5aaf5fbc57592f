"""Real daemons and real ranks for the tests. The test process itself never talks to a daemon: it
forks the ranks, which is much quicker than importing PyTorch in each."""

import contextlib
import fcntl
import gc
import json
import multiprocessing.connection
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import typing

import dcpd
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from waiting import await_blocked, is_running, wait_until

ROOT = pathlib.Path(__file__).parents[3]
# The build with sanitizers.
BUILD = pathlib.Path(os.environ.get("DCPD_TEST_BUILD", ROOT / "build" / "checked"))
# The daemon of the wheel, which has no sanitizers.
INSTALLED = pathlib.Path(dcpd.__file__).parent / "bin" / "dcpd"
SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "verify_asan_link_order=0:allocator_may_return_null=1",
    "LSAN_OPTIONS": f"suppressions={ROOT}/tests/system/support/leaks.txt:print_suppressions=0",
    "TSAN_OPTIONS": f"suppressions={ROOT}/tests/system/support/races.txt",
}
# The calls that the preloaded libfaults.so can fail or stall.
FAULTY_CALLS = ("pwrite", "pread", "fsync", "renameat", "linkat", "fallocate", "flock", "fchmod")
# By a daemon's address, the mount through which its ranks see the test's folder, if they have one.
MOUNTS = {}
FORK = multiprocessing.get_context("fork")
LONG = [pytest.mark.long, pytest.mark.timeout(3600)]


def long(*values):
    """A case of a test that is left to `tests/run long`."""
    return pytest.param(*values, marks=LONG)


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


def _record_and_kill(folder, pid):
    """The record is a file, so that a kill by a forked rank counts too. A process that has died
    already gets no record, because the test has not killed it."""
    if is_running(pid):
        (folder / f"killed-{pid}").touch()
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))


class Daemon:
    """A daemon with sanitizers, faulty storage on demand, and the simulated CUDA driver. It must
    stop cleanly, which includes having no leak, unless the test ends it with kill()."""

    def __init__(self, *flags, prefix=(), store=None, program=BUILD / "bin" / "dcpd", **variables):
        # A socket's path must be short.
        self._temporary = tempfile.TemporaryDirectory(prefix="dcpd-test-")
        self.folder = pathlib.Path(self._temporary.name)
        self.address = f"unix:{self.folder}/socket"
        self.log = self.folder / "log"
        self._command = [*prefix, program, "--listen", self.address, *flags]
        self._variables, self._store = variables, store
        self._launch()

    def _launch(self):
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

    def start(self):
        """Starts the daemon again, once the process that was told to end has ended."""
        self._check_exit()
        self._launch()

    def kill(self):
        """Kills the daemon, and waits for its death. A rank may call this too."""
        _record_and_kill(self.folder, self.pid)

    def replace(self):
        """Stands for the loss of the daemon's node, and for another node that takes its place."""
        self.kill()
        self.start()

    def _check_exit(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        code, log = self.process.returncode, self.log.read_text()
        assert code is not None, f"the daemon did not end\n{log}"
        killed = code == -signal.SIGKILL and (self.folder / f"killed-{self.pid}").exists()
        assert code == 0 or killed, (
            f"the daemon ended with the code {code}, and the test did not kill it\n{log}"
        )
        assert "Sanitizer" not in log, log

    def status(self):
        """Tests poll this, so it uses the wheel's dcpctl, which starts five times sooner."""
        command = ["dcpctl", "status", "--json", "--address", self.address]
        return json.loads(subprocess.check_output(command, timeout=60))

    def fail(self, call, code, pattern=""):
        (self.folder / "rule").write_text(f"{code} {pattern}")
        (self.folder / "rule").rename(self.folder / call)

    def stall(self, call="pwrite", pattern=""):
        (self.folder / f"{call}.stalled").unlink(missing_ok=True)
        self.fail(call, 0, pattern)

    def await_stall(self, call="pwrite"):
        """Waits until one of the daemon's threads is held in the call that stall() has named."""
        wait_until((self.folder / f"{call}.stalled").exists)

    def await_request(self, process):
        """Waits until the daemon has the request of a dcpctl, which then waits for the answer."""
        # The first message is the handshake, and the second is the request. When the daemon
        # answers a status call, it has also handled what was sent before that call.
        for _ in range(2):
            await_blocked(process)
            self.status()
        await_blocked(process)

    def mend(self):
        """Ends all faults and stalls."""
        for rule in self.folder.iterdir():
            if rule.name in FAULTY_CALLS:
                rule.unlink(missing_ok=True)

    def close(self):
        self.mend()
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self._check_exit()
        finally:
            self.process.kill()
            self.process.wait()
            self._temporary.cleanup()


class Ranks:
    """Runs `function(rank)` in a process for each rank, with a gloo group if there are several.

    A rank that dies does not run the rest of its assertions, so every rank must return. The
    exceptions are the ranks in `killed`, or all ranks if that is True: these must end by die() or
    by kill(). With `may_die`, for a kill at a random moment, a rank may end in either way."""

    _uncollected: typing.ClassVar = []
    # In a rank's process: its Ranks and its rank.
    _own = None

    def __init__(self, count, function, environment=None, *, killed=False, may_die=False):
        self._temporary = tempfile.TemporaryDirectory(prefix="dcpd-test-")
        self._must_die = set(range(count) if killed is True else killed or ())
        self._may_die = may_die
        self._was_killed = FORK.RawArray("b", count)
        self.processes, self._pipes = [], []
        self._uncollected.append(self)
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
        # A garbage collection would otherwise copy the whole heap that the fork has shared.
        gc.freeze()
        Ranks._own = self, rank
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

    def kill(self, rank):
        if self.processes[rank].is_alive():
            self._was_killed[rank] = True
            self.processes[rank].kill()

    def results(self, seconds=120):
        """Waits for the ranks, and returns their results. A rank that was killed gives None."""
        results = [None] * len(self.processes)
        try:
            waiting, deadline = set(self._pipes), time.monotonic() + seconds
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, "the ranks did not finish in time"
                for pipe in ready:
                    waiting.remove(pipe)
                    rank = self._pipes.index(pipe)
                    results[rank] = self._receive(rank, seconds)
            for rank in range(len(self.processes)):
                code = self._exit_code(rank, seconds)
                if code != 0:
                    self._check_death(rank, code)
        finally:
            self._end()
        return results

    def _receive(self, rank, seconds):
        try:
            passed, result = self._pipes[rank].recv()
        except EOFError:
            self._check_death(rank, self._exit_code(rank, seconds))
            return None
        if not passed:
            pytest.fail(f"rank {rank}: {result}", pytrace=False)
        assert rank not in self._must_die, (
            f"rank {rank} returned, but the test expects it to be killed"
        )
        return result

    def _exit_code(self, rank, seconds):
        self.processes[rank].join(seconds)
        return self.processes[rank].exitcode

    def _check_death(self, rank, code):
        assert code == -signal.SIGKILL and self._was_killed[rank], (
            f"rank {rank} ended with the code {code}, and the test did not kill it"
        )
        assert self._may_die or rank in self._must_die, (
            f"rank {rank} was killed, but the test does not expect that; pass killed="
        )

    def _end(self):
        self._uncollected.remove(self)
        for process in self.processes:
            process.kill()
            process.join()
        self._temporary.cleanup()

    @classmethod
    def end_uncollected(cls):
        """Ends the groups whose results() nobody has called, and returns how many there were. It
        prints their ranks' errors, which may be the cause of the test's own failure."""
        groups = list(cls._uncollected)
        for group in groups:
            for rank, pipe in enumerate(group._pipes):
                with contextlib.suppress(EOFError):
                    passed, result = pipe.recv() if pipe.poll() else (True, None)
                    if not passed:
                        print(f"rank {rank}: {result}", file=sys.stderr)
            group._end()
        return len(groups)


def on_ranks(count, environment=None, seconds=120, **deaths):
    """Runs the decorated function at once, and replaces it by the ranks' results. `deaths` are the
    `killed` and `may_die` of Ranks."""
    return lambda function: Ranks(count, function, environment, **deaths).results(seconds)


def raises(pattern):
    return pytest.raises(dcpd.CheckpointError, match=pattern)


def die():
    """Kills the calling rank. Its Ranks must expect that."""
    ranks, rank = Ranks._own
    ranks._was_killed[rank] = True
    os.kill(os.getpid(), signal.SIGKILL)


def numbered(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.int32).view(shape)


def sharded(whole, dim=0):
    """Shards a tensor over all ranks, without a collective."""
    if not dist.is_initialized():
        return whole.clone()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(whole.clone(), mesh, [Shard(dim)], src_data_rank=None)


def assert_same(actual, expected):
    """Asserts that both have the same structure, types and bytes."""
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


def _log_lines(runtime):
    return [line for log in runtime.rglob("*.log") for line in log.read_text().splitlines()]


def started_in(runtime):
    """The pids of the embedded daemons that have started in this runtime folder."""
    lines = _log_lines(runtime)
    return [int(line.split("(pid ")[1].split(")")[0]) for line in lines if "listening" in line]


def kill_embedded_daemon(runtime, pid):
    _record_and_kill(runtime, pid)


def check_embedded_daemons(runtime):
    """Waits for their end. They are detached, so their logs stand in for their exit codes."""
    wait_until(lambda: not any(map(is_running, started_in(runtime))))
    started, killed = len(started_in(runtime)), len(list(runtime.glob("killed-*")))
    stopped = sum(line.endswith(" stopped") for line in _log_lines(runtime))
    assert started == stopped + killed, (
        f"of {started} embedded daemons, {stopped} have stopped cleanly and the test has killed "
        f"{killed}\n" + "\n".join(_log_lines(runtime))
    )


def assert_same_numbers(actual, expected, what=""):
    """Compares bit for bit, except that any NaN equals any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    nan = expected.double().isnan()
    assert torch.equal(actual.double().isnan(), nan), what
    actual, expected = (t.double()[~nan].view(torch.int64) for t in (actual, expected))
    assert torch.equal(actual, expected), what


def write_hugging_face(folder, *files, index=True, config=None):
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
    return [text.encode("utf-8-sig"), windows.encode()]
