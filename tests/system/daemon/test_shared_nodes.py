"""Several jobs of one user on one node, each with its own embedded daemon and its own memory."""

import json
import os
import signal
import subprocess
import sys
import time

import dcpd
import pytest
from harness import (
    BUILD,
    FORK,
    SANITIZER_OPTIONS,
    Ranks,
    dcpctl,
    die,
    kill_embedded_daemon,
    numbered,
    on_ranks,
    started_in,
)
from runs import assert_stored, move_to, state_at
from waiting import wait_until


def slurm_step(step, **variables):
    names = {"SLURM_JOB_ID": "41", "SLURM_STEP_ID": str(step), "DCPD_JOB": f"job-{step}"}
    return lambda rank: names | variables


def test_the_end_of_one_slurm_step_does_not_touch_the_save_of_another(runtime, tmp_path):
    faults, staged, ready = tmp_path / "faults", FORK.Event(), FORK.Event()
    faults.mkdir()
    (faults / "pwrite").write_text("0 ")
    # The first job's daemon has the stalled storage too, since the second must not be using it.
    stalling = SANITIZER_OPTIONS | {
        "DCPD_PROGRAM": str(BUILD / "bin" / "dcpd"),
        "LD_PRELOAD": str(BUILD / "lib" / "libfaults.so"),
        "DCPD_TEST_FAULTS": str(faults),
    }

    def first_job(rank):
        dcpd.Checkpointer(tmp_path / "first", state_at(0))
        ready.set()
        signal.pause()

    def second_job(rank):
        pending = dcpd.async_save(state_at(7), tmp_path / "second/step-7")
        staged.set()
        pending.result()
        dcpd.save(state_at(8), tmp_path / "second/step-8")
        return True

    first = Ranks(1, first_job, slurm_step(0, **stalling), killed=True)
    assert ready.wait(60)
    (first_daemon,) = started_in(runtime)
    second = Ranks(1, second_job, slurm_step(1, **stalling))
    try:
        assert staged.wait(60)
        assert not dcpd.steps(tmp_path / "second")
    finally:
        first.kill(0)
        kill_embedded_daemon(runtime, first_daemon)
        (faults / "pwrite").unlink()
    first.results()
    assert second.results() == [True] and len(started_in(runtime)) == 2
    assert_stored(tmp_path / "second", [7, 8])


def test_a_restart_within_a_step_finds_its_daemon_again(runtime, tmp_path):
    def attempt(rank):
        state = state_at(0)
        saver = dcpd.Checkpointer(tmp_path, state, memory_every=1)
        step = saver.resume()
        if step:
            saver.close()
            return step, saver.resumed_from
        move_to(state, 1)
        saver.step(1)
        die()

    for restarts in "01":
        variables = {"TORCHELASTIC_RESTART_COUNT": restarts, "DCPD_LINGER": "60s"}
        (result,) = Ranks(1, attempt, slurm_step(0, **variables), killed=restarts == "0").results()
    assert result == (1, "memory") and len(started_in(runtime)) == 1


def test_dcpctl_finds_the_daemons_of_all_jobs(runtime, tmp_path):
    def train(rank):
        with dcpd.Checkpointer(tmp_path / os.environ["DCPD_JOB"], {"w": numbered(3)}) as saver:
            step = 0
            while not saver.should_stop:
                saver.step(step := step + 1)
                time.sleep(0.01)
        return step

    def jobs(*options):
        text = dcpctl("status", "--json", *options, check=False).stdout
        return sorted(job["name"] for job in json.loads(text or '{"jobs": []}')["jobs"])

    def stop(*options):
        return dcpctl("save", "--stop", "--wait", *options, check=False)

    running = [Ranks(1, train, slurm_step(step)) for step in (0, 1)]
    wait_until(lambda: jobs() == ["job-0", "job-1"])
    assert jobs("--job", "job-1") == ["job-1"]
    assert dcpctl("status").stdout.count("address: unix:") == 2
    assert "several daemons" in stop().stderr
    wait_until(lambda: stop("--job", "job-1").returncode == 0)
    assert dcpd.steps(tmp_path / "job-1") == running[1].results()
    wait_until(lambda: stop().returncode == 0)
    assert dcpd.steps(tmp_path / "job-0") == running[0].results()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_warning_signal_kills_no_daemon(daemon, number):
    daemon.process.send_signal(number)
    assert daemon.status()["pid"] == daemon.pid


def test_the_files_of_daemons_that_went_a_week_ago_are_removed(runtime, tmp_path):
    endings = (".sock.log", ".sock.lock", ".sock.start")
    for name, days in (("embedded-old", 8), ("embedded-recent", 6), ("other", 8)):
        for ending in endings:
            (runtime / f"{name}{ending}").touch()
            os.utime(runtime / f"{name}{ending}", (0, time.time() - days * 24 * 3600))

    @on_ranks(1)
    def _(rank):
        dcpd.save({"w": numbered(3)}, tmp_path)

    assert not list(runtime.glob("embedded-old*"))
    assert len([*runtime.glob("embedded-recent*"), *runtime.glob("other*")]) == 6


# This trainer sees an empty folder in the place of the cgroups, and gives itself a limit of which
# it is using 65%. Its state fits into the budget, which is half the limit, but not into the rest.
NEAR_ITS_LIMIT = """
import json, os, pathlib, subprocess, sys, warnings, torch, dcpd
kind, folder, dcpctl = sys.argv[1:]
state = {"w": torch.ones(100 << 20)}
status = pathlib.Path("/proc/self/status").read_text()
used = int(status.partition("RssAnon:")[2].split()[0]) << 10
limit, cache = int(used / 0.65) >> 20 << 20, used // 4
files = {
    "v1": {
        "memory/memory.limit_in_bytes": limit,
        "memory/memory.usage_in_bytes": used + cache,
        "memory/memory.stat": f"inactive_file 1\\ntotal_inactive_file {cache}",
    },
    "v2": {
        "memory.max": limit,
        "memory.current": used + cache,
        "memory.stat": f"active_file {cache}",
    },
}
for name, content in files.get(kind, {}).items():
    path = pathlib.Path("/sys/fs/cgroup", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{content}\\n")
os.environ["SLURM_JOB_ID"] = str(os.getpid())
if kind == "slurm-node":
    os.environ["SLURM_MEM_PER_NODE"] = str(limit >> 20)
if kind == "slurm-cpu":
    os.environ.update(SLURM_MEM_PER_CPU=str(limit >> 22), SLURM_CPUS_ON_NODE="4")
if kind == "slurm-not-enforced":
    os.environ["SLURM_MEM_PER_NODE"] = "100"
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    dcpd.save(state, folder)
memory = json.loads(subprocess.check_output([dcpctl, "status", "--json"]))["memory"]
print(json.dumps([used, limit, memory["held"], [str(w.message) for w in caught]]))
"""


@pytest.mark.parametrize("kind", ["v1", "v2", "slurm-node", "slurm-cpu", "slurm-not-enforced"])
def test_a_trainer_near_its_memory_limit_stays_under_it(runtime, tmp_path, kind):
    with open("/proc/self/cgroup") as groups:
        controllers = [line.split(":")[1] for line in groups]
    if {"v1": "memory", "v2": ""}.get(kind, controllers[0]) not in controllers:
        pytest.skip(f"this kernel has no cgroups of {kind}")
    hide = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"', "-"]
    if subprocess.run([*hide, "true"]).returncode:
        pytest.skip("needs the right to mount")
    trainer = [sys.executable, "-c", NEAR_ITS_LIMIT, kind, tmp_path, BUILD / "bin" / "dcpctl"]
    used, limit, held, warnings = json.loads(subprocess.check_output([*hide, *trainer]))
    if kind == "slurm-not-enforced":
        assert held >= 400 << 20 and not warnings
    else:
        assert used + (400 << 20) > limit
        assert 0.8 * limit < used + held < 0.92 * limit
        assert "of memory can be spared" in warnings[0]
    dcpctl("verify", tmp_path)
