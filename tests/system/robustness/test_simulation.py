"""The unit tests' simulation of the repository, with many seeds."""

import os
import subprocess

import pytest
from harness import BUILD

pytestmark = [pytest.mark.long, pytest.mark.timeout(3 * 3600)]


def test_nothing_durable_is_lost():
    settings = {"CK_RUN_SUITE": "repository", "CK_TIMEOUT_MULTIPLIER": "200"}
    environment = os.environ | settings | {"DCPD_TEST_SEEDS": "1000"}
    subprocess.run([BUILD / "bin" / "unit-tests"], env=environment, check=True)
