"""This release with earlier ones, built from the repository's history."""

import json
import os
import subprocess

import dcpd
import pytest
from harness import BUILD, ROOT, dcpctl, numbered, on_ranks, wait_until

pytestmark = pytest.mark.long

# By the newest protocol that each speaks.
RELEASES = {1: "b2bad4a", 2: "09f88c3"}


@pytest.fixture(params=RELEASES, scope="module")
def earlier(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASES[request.param]], capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    options = ("-G", "Ninja", "-DDCPD_TESTS=ON", "-DCMAKE_BUILD_TYPE=Debug")
    targets = ("--target", "dcpd", "dcpctl", "example-trainer")
    for arguments in (
        ("-S", source, "-B", source / "b", *options),
        ("--build", source / "b", *targets),
    ):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return request.param, source / "b/bin"


def test_an_earlier_client_with_this_daemon_or_this_library(earlier, daemon, tmp_path):
    _, programs = earlier
    assert b"resumed at step 0" in subprocess.check_output(
        [programs / "example-trainer", tmp_path, "10"]
    )
    library = os.path.join(os.path.dirname(dcpd.__file__), "lib/libdcp.so")
    resumed = subprocess.check_output(
        [programs / "example-trainer", tmp_path, "20"], env=os.environ | {"LD_PRELOAD": library}
    )
    assert b"resumed at step 10" in resumed
    assert (
        json.loads(subprocess.check_output([programs / "dcpctl", "status", "--json"]))["pid"]
        == daemon.pid
    )
    subprocess.run([programs / "dcpctl", "verify", tmp_path], check=True)


def test_this_client_with_an_earlier_daemon(earlier, runtime, tmp_path):
    protocol, programs = earlier
    with subprocess.Popen([programs / "dcpd"]) as daemon:
        try:
            wait_until((runtime / "dcpd.sock").exists)

            @on_ranks(1)
            def _(rank):
                assert dcpd.save({"w": numbered(99_999)}, tmp_path / "saved").bytes == 0
                assert dcpd.read(tmp_path / "saved")["w"].equal(numbered(99_999))
                assert "JOB" in dcpctl("status").stdout

            rooted = subprocess.run(
                [BUILD / "bin/example-resilient", tmp_path / "root", "3"], capture_output=True
            )
            assert b"upgrade" in rooted.stderr if protocol == 1 else rooted.returncode == 0
            assert "upgrade the daemon" in dcpctl("doctor", "--size", "1M", tmp_path).stdout
        finally:
            daemon.terminate()
