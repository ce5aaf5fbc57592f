"""`dcpctl run`, whose end is that of a container or a Slurm step."""

import json
import os
import signal
import subprocess

import dcpd
import pytest
from harness import BUILD, dcpctl
from waiting import is_running, wait_until

TRAINER = BUILD / "bin/example-resilient"

pytestmark = pytest.mark.usefixtures("runtime")


class Run:
    def __init__(self, root, *prefix, **variables):
        self._output = root.with_suffix(".out")
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*prefix, BUILD / "bin/dcpctl", "run", "--", TRAINER, root, str(10**9)],
                stdout=output,
                env=os.environ | variables,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(30)

    def staged(self):
        lines = self._output.read_text().split("\n")[:-1]
        return int(lines[-1].split()[1]) if lines else -1

    def train(self):
        """Returns the daemon's pid, which plain dcpctl finds."""
        target = self.staged() + 5
        wait_until(lambda: self.staged() > target)
        return json.loads(dcpctl("status", "--json").stdout)["pid"]


def test_the_exit_code_and_arguments_are_the_commands(runtime):
    done = dcpctl(
        "run", "sh", "-c", 'echo "$DCPD_ADDRESS" "$@"; exit 7', "-", "--json", check=False
    )
    assert done.returncode == 7 and done.stdout.startswith(f"unix:{runtime}/run-")
    assert done.stdout.endswith(" --json\n") and not os.listdir(runtime)
    assert dcpctl("run", "--", "sh", "-c", "kill -USR2 $$", check=False).returncode == 140
    missing = dcpctl("run", "--", "no-such-program", check=False)
    assert missing.returncode == 127 and "cannot run no-such-program" in missing.stderr
    assert dcpctl("run", check=False).returncode == 2


def test_bad_settings_keep_the_command_from_starting(monkeypatch):
    monkeypatch.setenv("DCPD_MEMORY", "lots")
    done = dcpctl("run", "--", "echo", "started", check=False)
    assert (done.returncode, done.stdout) == (1, "") and "'lots' is not a size" in done.stderr


@pytest.mark.parametrize("whom", ["dcpctl", "everyone"])
def test_a_signal_ends_the_command_and_then_the_snapshot_is_flushed(tmp_path, whom):
    with Run(tmp_path / "root") as run:
        daemon = run.train()
        if whom == "everyone":
            os.kill(daemon, signal.SIGTERM)
            assert run.train() == daemon
        run.process.terminate()
        assert run.process.wait(30) == 128 + signal.SIGTERM and not is_running(daemon)
        assert dcpd.steps(tmp_path / "root")[-1] >= run.staged()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a PID namespace")
def test_as_the_first_process_of_a_container(tmp_path):
    if subprocess.run(["unshare", "-pf", "--mount-proc", "true"]).returncode:
        pytest.skip("needs a PID namespace")
    with Run(tmp_path / "root", "unshare", "-pf", "--mount-proc", "--kill-child") as run:
        run.train()
        with open(f"/proc/{run.process.pid}/task/{run.process.pid}/children") as children:
            os.kill(int(children.read()), signal.SIGTERM)
        assert run.process.wait(30) == 128 + signal.SIGTERM
        assert dcpd.steps(tmp_path / "root")[-1] >= run.staged()


def test_a_daemon_that_dies_is_replaced(tmp_path):
    (tmp_path / "again").write_text(f"#!/bin/sh\nuntil {TRAINER} $1 300; do sleep 0.1; done\n")
    command = [BUILD / "bin/dcpctl", "run", "sh", tmp_path / "again", tmp_path / "root"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        os.kill(json.loads(dcpctl("status", "--json").stdout)["pid"], signal.SIGKILL)
        assert b"starting another" in process.communicate(timeout=60)[1]
    assert process.returncode == 0 and dcpd.steps(tmp_path / "root")[-1] == 300


def test_a_flush_that_fails_shows_in_the_exit_code(tmp_path, monkeypatch):
    (tmp_path / "faults").mkdir()
    script = f"""
        {TRAINER} {tmp_path}/root 99999 | {{
            until [ -e {tmp_path}/root/step-0/manifest.dcpd ]; do sleep 0.01; done
            read -r _; read -r _; printf 28 > {tmp_path}/faults/pwrite
        }}
        exit 0"""
    monkeypatch.setenv("DCPD_TEST_FAULTS", str(tmp_path / "faults"))
    monkeypatch.setenv("LD_PRELOAD", str(BUILD / "lib/libfaults.so"))
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0")
    done = dcpctl("run", "sh", "-c", script, check=False)
    assert done.returncode == 1 and "No space left" in done.stderr
    assert "the last steps may not be on storage" in done.stderr
