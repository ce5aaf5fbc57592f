"""Each call of storage, each allocation and each descriptor fails in turn, in real processes. The
daemon's leaks are found when it stops."""

import collections
import contextlib
import errno
import itertools
import os
import re
import resource
import subprocess
import warnings

import dcpd
import pytest
import torch
from harness import LONG, assert_same, numbered, on_ranks, raises
from programs import INSTRUMENTED, Trap, Workout, descriptors_of
from runs import move_to, state_at
from waiting import wait_until

ROWS = 70  # so that there is more than one block
NO_MEMORY = "(out of |allocate |--)memory"
OPENS = "open create list open_folder make_folder sync_folder"
CHANGES = "reserve write truncate sync close rename link sync_folder"
FAULTS = {
    "EIO": (f"{OPENS} {CHANGES} status read remove remove_folder", errno.EIO),
    "EIO after its effect": ("write truncate sync rename link sync_folder remove", errno.EIO, True),
    "ENOSPC": (f"create {CHANGES}", errno.ENOSPC),
    "EMFILE": (OPENS, errno.EMFILE),
    "EINTR": ("read write", errno.EINTR),
    "short": ("read write",),
    "no memory": ("allocate", errno.ENOMEM),
}


def step_in(state):
    """Returns the step of a state, which must be whole."""
    step = state["step"]
    assert_same(dict(sorted(state.items())), dict(sorted(state_at(step, rows=ROWS).items())))
    return step


class Overwriting:
    """Each kind of work takes its folder to a new step, and can say which step is there."""

    def __init__(self, folder):
        self.folder = folder

    def prepare(self, step):
        pass

    def do(self, step):
        # A new layout each time, so that it is planned too.
        dcpd.save(state_at(step, rows=ROWS) | {"w": numbered(step % 2 + 1)}, self.folder)

    def found(self):
        saved = dcpd.read(self.folder)
        assert_same(saved["w"], numbered(saved["step"] % 2 + 1))
        assert_same(saved["shared"], numbered(5, start=saved["step"]))
        return saved["step"]

    def files(self):
        return sum(len(names) for _, _, names in os.walk(self.folder))


class Loading(Overwriting):
    def prepare(self, step):
        dcpd.save(state_at(step, rows=ROWS), self.folder)

    def do(self, step):
        state = state_at(-1, rows=ROWS)
        dcpd.load(state, self.folder)
        assert step_in(state) == step

    def found(self):
        return step_in(dcpd.read(self.folder))


class Exporting(Overwriting):
    def prepare(self, step):
        dcpd.save({name: numbered(300, start=step) for name in "ab"}, self.folder / "source")

    def do(self, step):
        dcpd.export(self.folder / "source", self.folder / "out", max_file_size="1KB")

    def found(self):
        saved = dcpd.read(self.folder / "out")
        assert_same(saved["a"], saved["b"])
        return int(saved["a"][0])


class Training(Overwriting):
    """A resume, a snapshot, its flush, and the deletion of the step before."""

    def do(self, step):
        state = state_at(0, rows=ROWS)
        with dcpd.Checkpointer(self.folder, state, memory_every=1, keep=1) as saver:
            resumed = saver.resume()
            assert step_in(state) == resumed >= step - 2
            move_to(state, step)
            saver.step(step)

    def found(self):
        return step_in(dcpd.read(self.folder / f"step-{dcpd.steps(self.folder)[-1]}"))


WORK = {"save": Overwriting, "load": Loading, "export": Exporting, "root": Training}


def attempt(work, step):
    """Returns what the user has been told of a failure, if anything."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            work.do(step)
        except dcpd.CheckpointError as error:
            return str(error)
    return "".join(str(warning.message) for warning in warned)


def open_in(daemon, folder):
    """A manifest stays held for the load that may follow a look at it."""
    links = descriptors_of(daemon.pid)
    return [link for link in links if str(folder) in link and "manifest.dcpd" not in link]


def is_idle(status):
    return not status["memory"]["busy"] and not any(job["in_flight"] for job in status["jobs"])


def sweep(daemon, trap, work, fault, stride):
    """Fails each call of the work in turn. Returns how often each kind of call has failed."""
    work.prepare(1)
    work.do(1)
    files, failed_calls, code = work.files(), collections.Counter(), (*fault, 0)[1]
    for turn, nth in enumerate(itertools.count(1, stride), start=1):
        work.prepare(2 * turn)
        logged = len(daemon.log.read_text())
        trap.set(nth, *fault)
        error_text = attempt(work, 2 * turn)
        if not (call := trap.clear()):
            assert not error_text
            break
        failed_calls[call] += 1
        where = f"{call}, number {nth}: {error_text}"
        if code in (0, errno.EINTR):
            assert not error_text, where
        elif "see its log" in error_text:
            # There was no memory to tell the trainer, or for the snapshot before the flush.
            assert call == "allocate", where
            wait_until(lambda at=logged: re.search(NO_MEMORY, daemon.log.read_text()[at:]))
        elif error_text:
            assert re.search(NO_MEMORY if call == "allocate" else os.strerror(code), error_text), (
                where
            )
        else:
            assert call not in ("write", "truncate", "sync"), where
        assert work.found() in ((2 * turn - 1, 2 * turn) if error_text else (2 * turn,)), where

        work.prepare(2 * turn + 1)
        work.do(2 * turn + 1)
        assert work.found() == 2 * turn + 1 and work.files() == files, where
    wait_until(lambda: not open_in(daemon, work.folder) and is_idle(daemon.status()))
    return failed_calls


@pytest.mark.parametrize("full", [False, pytest.param(True, marks=LONG)])
@pytest.mark.parametrize("name", WORK)
def test_each_call_of_the_daemon_fails_in_turn(start_daemon, tmp_path, name, full):
    trap = Trap.make(tmp_path)
    daemon = start_daemon(program=INSTRUMENTED, DCPD_TEST_FAULTS=str(tmp_path))

    @on_ranks(1, seconds=1500)
    def _(rank):
        for kind, fault in FAULTS.items():
            if name == "load" and "after" in kind:
                continue
            stride = 1 if full else 23 if kind == "no memory" else 7 if name == "root" else 2
            failed_calls = sweep(daemon, trap, WORK[name](tmp_path / kind), fault, stride)
            print(f"\n{name}, {kind}: {sum(failed_calls.values())} calls", end="")
            assert failed_calls


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=LONG)])
def test_each_allocation_of_libdcp_fails_in_turn(daemon, tmp_path, stride):
    trap, root, newest = Trap.make(tmp_path), tmp_path / "root", 0
    for nth in itertools.count(1, stride):
        trap.set(nth, "allocate", errno.ENOMEM)
        variables = {"DCPD_TEST_FAULTS": str(tmp_path)}
        with Workout(root, daemon, variables, steps=2, every=2, attempt=nth) as run:
            failed, error_text = run.result(), run.output()
            assert not failed or "memory" in error_text or "starting a thread" in error_text, (
                error_text
            )
            assert all(step >= newest for step in run.steps("resumed"))
            newest = max([newest, *run.steps("durable")])
        if not trap.clear():
            break
    print(f"\nlibdcp: {nth - 1} allocations")
    assert not failed and nth > 100 and dcpd.steps(root)[-1] >= newest


@pytest.mark.parametrize("name", WORK)
def test_the_daemon_runs_out_of_descriptors_at_each_in_turn(daemon, tmp_path, name):
    work = WORK[name](tmp_path)
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)

    @on_ranks(1)
    def _(rank):
        work.prepare(1)
        work.do(1)
        for spare in itertools.count():
            work.prepare(step := 2 * spare + 2)
            used = {int(number) for number in os.listdir(f"/proc/{daemon.pid}/fd")}
            free = (number for number in itertools.count() if number not in used)
            limit = next(itertools.islice(free, spare, None))
            resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
            error_text = attempt(work, step)
            resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
            assert not error_text or "Too many open files; raise the limit" in error_text
            assert work.found() in ((step - 1, step) if error_text else (step,))
            work.prepare(step + 1)
            work.do(step + 1)
            if not error_text and spare > 2:
                return


@contextlib.contextmanager
def without_direct_io(folder):
    if subprocess.run(["mount", "-t", "ramfs", "ramfs", folder]).returncode:
        pytest.skip("needs the right to mount")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_file_system_needs_no_direct_io_chmod_links_or_locks(daemon, tmp_path):
    for call in ("fchmod", "linkat", "flock", "fallocate"):
        daemon.fail(call, errno.ENOTSUP, str(tmp_path))

    with without_direct_io(tmp_path):

        @on_ranks(1)
        def _(rank):
            for name, kind in WORK.items():
                work = kind(tmp_path / name)
                for step in (1, 2):
                    work.prepare(step)
                    work.do(step)
                    assert work.found() == step


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM])
def test_a_file_system_without_rename_is_named_before_any_copy(daemon, tmp_path, code):
    bare = tmp_path / "bare"
    daemon.fail("renameat", code, str(bare))

    @on_ranks(2)
    def _(rank):
        with raises("the file system of .*bare cannot rename files"):
            dcpd.async_save(state_at(1), bare)
        with raises("cannot rename files"), dcpd.Checkpointer(bare, {}, memory_every=1) as saver:
            saver.step(1)
        assert daemon.status()["memory"]["held"] == 0
        torch.distributed.barrier()
        dcpd.save(state_at(1), tmp_path / "source")
        with raises("cannot rename files"):
            dcpd.export(tmp_path / "source", bare)

    assert not os.listdir(bare)
