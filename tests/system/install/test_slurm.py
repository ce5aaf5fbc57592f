"""The example batch script under a real Slurm of one node. That Slurm has no authentication, so it
runs in namespaces of its own."""

import os
import pathlib
import shutil
import subprocess
import sys

import dcpd
import pytest
from harness import ROOT
from waiting import is_running, wait_until

pytestmark = pytest.mark.long

CONFIG = """
ClusterName=test
FirstJobId={first_job}
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/node.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=low Nodes=localhost Default=YES PriorityTier=1
PartitionName=high Nodes=localhost PriorityTier=2
"""

# The resolver takes a machine with only loopback for one without IPv4.
BOOT = """
hostname localhost && ip link set lo up && ip address add 10.77.1.1/32 dev lo
slurmctld -c && slurmd -c && exec sleep infinity
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    if not shutil.which("slurmctld") or os.geteuid() != 0:
        pytest.skip("needs Slurm, and the right to make namespaces")
    # The script names its socket in /tmp after the job's id, and tests that run at the same time
    # share /tmp. So each Slurm numbers its jobs from an id of its own.
    first_job = 10 * os.getpid()
    (tmp_path / "slurm.conf").write_text(CONFIG.format(folder=tmp_path, first_job=first_job))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    # An environment that borrows its PyTorch has no torchrun, and the other one's would run the
    # ranks with a Python that has another dcpd, or none.
    (torchrun := tmp_path / "bin" / "torchrun").parent.mkdir()
    torchrun.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)
    monkeypatch.setenv("PATH", str(torchrun.parent), prepend=os.pathsep)
    process = subprocess.Popen(
        ["unshare", "-npuf", "--mount-proc", "--kill-child", "sh", "-c", BOOT]
    )
    children = pathlib.Path(f"/proc/{process.pid}/task/{process.pid}/children")
    first = wait_until(children.read_text).strip()

    def run(*command):
        enter = ["nsenter", "-t", first, "-n", "-p", "-u", "-m", f"--wd={ROOT}/deploy/examples"]
        return subprocess.run([*enter, *command], capture_output=True, text=True).stdout

    try:
        wait_until(lambda: "idle" in run("sinfo"), 60)
        yield run
    finally:
        process.kill()
        process.wait()
        wait_until(lambda: not is_running(first))
        for leftover in pathlib.Path("/tmp").glob(f"dcpd-job-{first_job}.sock*"):
            leftover.unlink()


@pytest.mark.timeout(900)
def test_a_job_loses_no_step_to_a_preemption_or_its_time_limit(slurm, tmp_path):
    root, output = tmp_path / "run", tmp_path / "output"
    job = slurm("sbatch", "--parsable", "-o", output, "train.sbatch", root).strip()

    def state():
        return slurm("squeue", "-h", "-j", job, "-o", "%T").strip()

    def staged():
        assert state(), f"the job has ended:\n{output.read_text()}"
        text = slurm("dcpctl", "status", "--address", f"/tmp/dcpd-job-{job}.sock")
        rows = [line.split() for line in text.partition("\nROOT")[2].splitlines()]
        return int(rows[1][2]) if rows and rows[1][2].isdigit() else -1

    def preempt():
        slurm("sbatch", "-p", "high", "-o", os.devnull, "--wrap", "sleep 1")

    def warn_of_the_time_limit():
        slurm("scancel", "--batch", "--signal=USR1", job)

    saved = 0
    for interrupt in (preempt, warn_of_the_time_limit):
        wait_until(lambda saved=saved: staged() > saved + 20, 200)
        reached = staged()
        interrupt()
        wait_until(lambda: state() == "PENDING", 100)
        saved = dcpd.steps(root)[-1]
        assert saved >= reached
        # Slurm delays a requeued job for minutes. It refuses one that starts within the same second
        # in which the credential of its last run was revoked.
        slurm("scontrol", "update", f"job={job}", "StartTime=now+2")
        wait_until(lambda saved=saved: f"dcpd: resumed step {saved} " in output.read_text(), 200)


@pytest.mark.timeout(600)
def test_a_job_that_is_cancelled_stays_cancelled(slurm, tmp_path):
    root = tmp_path / "run"
    job = slurm("sbatch", "--parsable", "-o", tmp_path / "output", "train.sbatch", root).strip()
    wait_until(
        lambda: "ROOT" in slurm("dcpctl", "status", "--address", f"/tmp/dcpd-job-{job}.sock"), 200
    )
    slurm("scancel", job)
    wait_until(lambda: not slurm("squeue", "-h", "-j", job), 100)
    described = slurm("scontrol", "show", "job", job)
    assert "JobState=CANCELLED" in described and "Restarts=0" in described
