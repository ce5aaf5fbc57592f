"""The unit tests' simulation of the repository, with many seeds."""

import os
import subprocess

from harness import BUILD, LONG

pytestmark = LONG


def test_nothing_durable_is_lost():
    settings = {"CK_RUN_SUITE": "repository", "CK_TIMEOUT_MULTIPLIER": "100"}
    environment = os.environ | settings | {"DCPD_TEST_SEEDS": "1000"}
    subprocess.run([BUILD / "bin" / "unit-tests"], env=environment, check=True)
