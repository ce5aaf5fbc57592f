"""Runs the example trainer in C on several ranks."""

import os
import re
import subprocess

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
