"""Starting, finding, talking to and stopping a daemon."""

import json
import os
import random
import signal
import socket
import struct
import subprocess

import dcpd
import pytest
from harness import (
    BUILD,
    FORK,
    Ranks,
    assert_same,
    dcpctl,
    die,
    kill_embedded_daemon,
    numbered,
    on_ranks,
    raises,
    sharded,
    started_in,
)
from raw import PROTOCOL
from waiting import is_running, wait_until


def test_eight_ranks_race_and_one_detached_daemon_starts(runtime, tmp_path):
    barrier = FORK.Barrier(8)

    @on_ranks(8)
    def _(rank):
        inherited = os.open(tmp_path, os.O_RDONLY)
        os.set_inheritable(inherited, True)
        barrier.wait()
        dcpd.save({"rank": rank}, tmp_path / str(rank), no_dist=True)
        dcpd.save({"w": sharded(numbered(20))}, tmp_path / "all")
        (pid,) = started_in(runtime)
        assert json.loads(dcpctl("status", "--json").stdout)["pid"] == pid
        assert os.getsid(pid) != os.getsid(0)
        files = [os.path.realpath(f"/proc/{pid}/fd/{n}") for n in os.listdir(f"/proc/{pid}/fd")]
        assert str(tmp_path) not in files and os.readlink(f"/proc/{pid}/fd/1") == os.devnull
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        barrier.wait()

    wait_until(lambda: not is_running(started_in(runtime)[0]))
    assert not list(runtime.glob("*.sock"))


def test_a_killed_embedded_daemon_is_replaced(runtime, tmp_path):
    @on_ranks(1, killed=True)
    def _(rank):
        dcpd.save({"step": 1}, tmp_path)
        kill_embedded_daemon(runtime, started_in(runtime)[0])
        die()

    @on_ranks(1)
    def found(rank):
        return dcpd.read(tmp_path)

    assert found == [{"step": 1}] and len(started_in(runtime)) == 2


def test_a_running_service_is_preferred(runtime, start_daemon, tmp_path, monkeypatch):
    service = start_daemon("--listen", f"unix:{runtime}/dcpd.sock")
    monkeypatch.delenv("DCPD_ADDRESS")
    Ranks(1, lambda rank: dcpd.save({"w": numbered(9)}, tmp_path)).results()
    assert service.status()["bytes_written"] and not started_in(runtime)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("DCPD_ADDRESS", "unix:/nonexistent/x", "no dcpd answers at unix:/nonexistent/x"),
        ("DCPD_ADDRESS", "unix:/" + "x" * 200, "longer than 107 bytes"),
        ("DCPD_MEMORY", "lots", r"did not start: .*\(DCPD_MEMORY\): 'lots' is not a size"),
        ("DCPD_PROGRAM", "/nonexistent/dcpd", "starting /nonexistent/dcpd"),
        ("DCPD_TIMEOUT", "soon", "DCPD_TIMEOUT: 'soon' is not a time"),
        ("DCPD_RUNTIME_DIR", "/tmp", "only this user can write to"),
    ],
)
def test_bad_settings_are_named(runtime, tmp_path, variable, value, message):
    @on_ranks(1, lambda rank: {variable: value})
    def _(rank):
        with raises(message):
            dcpd.save({}, tmp_path)

    assert not started_in(runtime)


def test_a_second_daemon_cannot_take_the_socket(daemon):
    command = [BUILD / "bin" / "dcpd", "--listen", daemon.address]
    second = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert second.returncode == 1 and "another dcpd is using" in second.stderr
    assert daemon.status()["pid"] == daemon.pid


def test_the_default_budget_is_half_of_the_memory(daemon):
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    assert 0 < daemon.status()["memory"]["limit"] <= physical // 2


def test_sigterm_finishes_the_saves_in_flight(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        daemon.stall()
        pending = dcpd.async_save({"w": numbered(9)}, tmp_path)
        os.kill(daemon.pid, signal.SIGTERM)
        wait_until(lambda: "finishing" in daemon.log.read_text())
        with raises("dcpd is shutting down"):
            dcpd.save({}, tmp_path)
        daemon.mend()
        pending.result()

    assert daemon.process.wait(30) == 0
    dcpctl("verify", tmp_path)


def exchange(daemon, payload):
    """Sends raw bytes, and returns all that the daemon says before it hangs up."""
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(20)
        client.connect(daemon.address.removeprefix("unix:"))
        answer = b""
        try:
            client.sendall(payload)
            client.shutdown(socket.SHUT_WR)
        except BrokenPipeError:
            pass
        try:
            while more := client.recv(65536):
                answer += more
        except ConnectionResetError:
            pass
        return answer


def frame(body):
    return struct.pack("<I", len(body)) + body


def hello(protocol=PROTOCOL, rest=b""):
    body = bytes([0x08, protocol]) + rest
    return frame(bytes([0x12, len(body)]) + body)


def test_the_handshake_says_which_side_to_upgrade(daemon):
    assert dcpd.__version__.encode() in exchange(daemon, hello())
    assert b"upgrade" not in exchange(daemon, hello())
    assert b"restart the daemon" in exchange(daemon, hello(PROTOCOL + 1))
    assert b"restart the job" in exchange(daemon, hello(PROTOCOL - 1))


def test_garbage_ends_only_its_own_connection(daemon, tmp_path):
    rng = random.Random(1)
    assert b"could not handle" in exchange(daemon, b"\xff\xff\xff\xff")
    for number in range(300):
        greeting = hello(
            PROTOCOL, b"\x1a\x01j\x22\x02" + struct.pack("<H", number) + b"\x30\x01\x38\x7f"
        )
        body = rng.randbytes(rng.randrange(3)) + bytes(
            rng.choices(range(0, 90, 2), k=rng.randrange(6))
        )
        message = bytes([0x08, 1, rng.randrange(2, 8) << 3 | 2, len(body)]) + body
        exchange(daemon, greeting + frame(message) * 2)

    @on_ranks(1)
    def _(rank):
        dcpd.save({"w": numbered(3)}, tmp_path)
        assert_same(dcpd.read(tmp_path), {"w": numbered(3)})


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_another_user_is_refused(daemon):
    daemon.folder.chmod(0o755)
    assert (daemon.folder / "socket").stat().st_mode & 0o777 == 0o600
    (daemon.folder / "socket").chmod(0o666)

    @on_ranks(1)
    def _(rank):
        os.setuid(65534)
        assert b"a dcpd serves one user" in exchange(daemon, hello())
        with raises("a dcpd serves one user"):
            dcpd.save({}, "/tmp/dcpd-test-never-made")
