"""The memory and the threads that are taken by default follow what a process is allowed."""

import os
import pathlib
import subprocess
import sys

import pytest
from waiting import wait_until

SAVE_AND_COUNT_THREADS = """
import os, sys, torch, dcpd
torch.set_num_threads(1)
state = {"w": torch.ones(1 << 25)}
before = len(os.listdir("/proc/self/task"))
dcpd.save(state, sys.argv[1])
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.fixture
def confined():
    """Makes a cgroup with a limit, given as a file and its text for version 1 and for version 2.
    Returns the start of a command that runs in it."""
    lines = [line.split(":") for line in pathlib.Path("/proc/self/cgroup").read_text().split()]
    own = {name: path for _, names, path in lines for name in names.split(",")}
    made = []

    def make(controller, first, second):
        mount, (file, text) = (controller, first) if controller in own else ("", second)
        group = pathlib.Path(f"/sys/fs/cgroup/{mount}{own[mount]}/dcpd-limit-{os.getpid()}")
        try:
            group.mkdir()
        except OSError:
            pytest.skip("needs the right to make a cgroup")
        made.append(group)
        if not (group / file).exists():
            pytest.skip(f"needs the {controller} controller")
        (group / file).write_text(text)
        return ["sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "-"]

    yield make
    for group in made:
        wait_until(lambda group=group: not (group / "cgroup.procs").read_text())
        group.rmdir()


def test_the_default_budget_is_half_of_a_cgroups_memory(confined, start_daemon):
    size = str(1 << 30)
    prefix = confined("memory", ("memory.limit_in_bytes", size), ("memory.max", size))
    assert start_daemon(prefix=prefix).status()["memory"]["limit"] == 1 << 29


def test_copy_threads_follow_the_allowed_cores_or_the_setting(confined, daemon, tmp_path):
    def threads(*prefix):
        command = [*prefix, sys.executable, "-c", SAVE_AND_COUNT_THREADS, tmp_path]
        return int(subprocess.check_output(command))

    one_core = confined("cpu", ("cpu.cfs_quota_us", "100000"), ("cpu.max", "100000 100000"))
    by_affinity = threads("taskset", "-c", str(min(os.sched_getaffinity(0))))
    assert threads(*one_core) == by_affinity
    assert threads(*one_core, "env", "DCPD_COPY_THREADS=4") > by_affinity
