import os
import re
import subprocess

import dcpd
from harness import BUILD


def run_trainers(folder, steps, ranks, environment=lambda rank: {}):
    """Returns the step at which they resumed, and the sum of all weights."""
    attempt = os.urandom(8).hex()
    processes = [
        subprocess.Popen(
            [BUILD / "bin" / "example-trainer", folder, str(steps)],
            env=os.environ
            | {"RANK": str(rank), "WORLD_SIZE": str(ranks), "DCPD_ATTEMPT": attempt}
            | environment(rank),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    lines = [process.communicate(timeout=120)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * ranks
    numbers = [[int(number) for number in re.findall(r"\d+", line)] for line in lines]
    (resumed,) = {step for _, step, _ in numbers}
    return resumed, sum(total for _, _, total in numbers)


def test_the_example_resumes_on_another_number_of_ranks(daemon, tmp_path):
    _, undisturbed = run_trainers(tmp_path / "one", 60, 1)
    assert run_trainers(tmp_path / "many", 25, 2)[0] == 0
    assert run_trainers(tmp_path / "many", 60, 3) == (25, undisturbed)


def test_the_resilient_example_loses_no_step(daemon, tmp_path):
    def command(root):
        return [BUILD / "bin" / "example-resilient", tmp_path / root, "250"]

    calm = subprocess.check_output(command("calm"), text=True).splitlines()
    assert dcpd.steps(tmp_path / "calm") == [200, 250]
    with subprocess.Popen(command("killed"), stdout=subprocess.PIPE, text=True) as trainer:
        before = [trainer.stdout.readline() for _ in range(30)]
        trainer.kill()
        before += trainer.stdout
    first, *rest = subprocess.check_output(command("killed"), text=True).splitlines()
    step = int(re.fullmatch(r"resumed from .*/step-(\d+) in memory", first)[1])
    assert step - (len(before) - 1) in (0, 1) and rest == calm[step + 1 :]

    (tmp_path / "calm/step-250/manifest.dcpd").write_text("damaged")
    again = subprocess.run(command("calm"), capture_output=True, text=True, check=True)
    assert "WARNING" in again.stderr and again.stdout.splitlines()[1:] == calm[201:]
