"""The example trainers in C."""

import re
import subprocess

import dcpd
from c_example import run_trainers
from harness import BUILD


def test_the_example_resumes_on_another_number_of_ranks(daemon, tmp_path):
    _, undisturbed = run_trainers(tmp_path / "one", 60, 1)
    assert run_trainers(tmp_path / "many", 25, 2)[0] == 0
    assert run_trainers(tmp_path / "many", 60, 3) == (25, undisturbed)


def test_the_resilient_example_loses_no_step(daemon, tmp_path):
    def command(root):
        return [BUILD / "bin" / "example-resilient", tmp_path / root, "250"]

    undisturbed = subprocess.check_output(command("undisturbed"), text=True).splitlines()
    assert dcpd.steps(tmp_path / "undisturbed") == [200, 250]
    with subprocess.Popen(command("killed"), stdout=subprocess.PIPE, text=True) as trainer:
        before = [trainer.stdout.readline() for _ in range(30)]
        trainer.kill()
        before += trainer.stdout
    first, *rest = subprocess.check_output(command("killed"), text=True).splitlines()
    step = int(re.fullmatch(r"resumed from .*/step-(\d+) in memory", first)[1])
    assert step - (len(before) - 1) in (0, 1) and rest == undisturbed[step + 1 :]

    (tmp_path / "undisturbed/step-250/manifest.dcpd").write_text("damaged")
    again = subprocess.run(command("undisturbed"), capture_output=True, text=True, check=True)
    assert "WARNING" in again.stderr and again.stdout.splitlines()[1:] == undisturbed[201:]
