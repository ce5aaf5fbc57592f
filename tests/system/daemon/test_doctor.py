"""`dcpctl doctor`, which checks a node."""

import errno
import json
import os
import resource
import subprocess

import pytest
from cluster import free_port
from harness import BUILD, ROOT, dcpctl


def doctor(folder, *arguments):
    """Each check's findings."""
    done = dcpctl("doctor", "--json", "--size", "2M", folder, *arguments, check=False)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["healthy"]), done.stderr
    checks = {}
    for check in report["checks"]:
        assert bool(check["cure"]) == (check["result"] in ("warning", "fault"))
        line = "{result}: {finding}; {cure}\n".format(**check)
        checks[check["check"]] = checks.get(check["check"], "") + line
    assert report["healthy"] == (not any("fault:" in lines for lines in checks.values()))
    return checks


def test_a_sound_node_passes_and_nothing_is_left(daemon, tmp_path):
    found = doctor(tmp_path)
    for check in ("socket", "versions", "disk speed"):
        assert found[check].startswith("ok: "), found
    assert not any("fault" in text for text in found.values())
    assert daemon.status()["bytes_read"] >= 2 << 20 and not os.listdir(tmp_path)
    lines = dcpctl("doctor", "--size", "1M", tmp_path).stdout.splitlines()
    assert lines[0].startswith(f"socket      ok       dcpd (pid {daemon.pid})")


def test_without_a_service_it_tries_an_embedded_daemon(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("DCPD_MEMORY", "lots")
    assert "'lots' is not a size" in doctor(tmp_path)["socket"]
    monkeypatch.delenv("DCPD_MEMORY")
    assert "an embedded one" in doctor(tmp_path)["socket"]


def test_faults_of_socket_and_storage(start_daemon, tmp_path):
    assert "fault: no dcpd answers" in doctor(tmp_path)["socket"]
    daemon = start_daemon()
    assert "fault: cannot make a folder" in doctor(tmp_path / "nowhere")["folder"]
    daemon.fail("pwrite", errno.ENOSPC)
    assert "No space left" in doctor(tmp_path)["disk speed"]
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to mount")
def test_a_file_system_without_direct_io(daemon, tmp_path):
    script = 'mount -t ramfs ramfs "$1" || exit 77; "$2" doctor --size 1M "$1"'
    command = ["unshare", "-m", "sh", "-c", script, "-", tmp_path, BUILD / "bin/dcpctl"]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout:
        pytest.skip("needs to mount")
    assert done.returncode == 0 and "direct I/O  warning  it is refused" in done.stdout


def test_low_limits_are_named(start_daemon, tmp_path):
    start_daemon("--memory", "95%", prefix=["prlimit", "--nofile=512"])
    limits = doctor(tmp_path)["limits"]
    assert "may open 512 files" in limits and "LimitNOFILE" in limits and "leave trainers" in limits


@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 16384, reason="needs 16384 open files"
)
def test_sufficient_limits_pass(daemon, tmp_path):
    assert doctor(tmp_path)["limits"].startswith("ok")


def test_the_transports_of_a_simulated_gpu(simulator, start_daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "simulator"))
    monkeypatch.setenv("LSAN_OPTIONS", f"suppressions={ROOT}/tests/system/support/leaks.txt")
    start_daemon()
    found = doctor(tmp_path)
    assert all(found[f"GPU {way}"].startswith("ok") for way in ("ipc", "vmm", "copy")), found
    start_daemon(DCPD_SIM_DEVICES="7")
    found = doctor(tmp_path)
    assert all("cannot see the trainer's GPU" in found[f"GPU {way}"] for way in ("ipc", "vmm"))
    assert found["GPU ipc"].startswith("warning") and found["GPU copy"].startswith("ok")


def test_peers_with_the_example_certificates(start_daemon, tmp_path):
    def start(authority, node, days="365"):
        script = [ROOT / "deploy/examples/make-certificates", tmp_path / authority]
        subprocess.run([*script, f"{node},127.0.0.1"], check=True, env=os.environ | {"DAYS": days})
        address, config = f"127.0.0.1:{free_port()}", tmp_path / authority / node / "dcpd.conf"
        config.write_text("tls-ca = ca.pem\ntls-cert = node.pem\ntls-key = node.key\n")
        start_daemon("--config", config, "--node", node, "--peer-listen", address)
        return address

    friend, stranger = start("ours", "friend"), start("theirs", "stranger")
    start("ours", "own", days="3")
    peers = doctor(tmp_path, "--peer", friend)["peers"]
    assert f"ok: {friend} is node friend" in peers and "warning: this node's certificate" in peers
    for address in (stranger, f"127.0.0.1:{free_port()}", "not an address"):
        assert f"fault: {address}: " in doctor(tmp_path, "--peer", address)["peers"]
