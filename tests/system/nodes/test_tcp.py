"""Trainers that reach the daemon over TCP."""

import os
import subprocess

import dcpd
import pytest
from cluster import Authority, free_port
from harness import BUILD, assert_same, dcpctl, numbered, on_ranks, raises, sharded
from runs import assert_stored, run


@pytest.fixture
def start_gateway(start_daemon, authority, tmp_path, monkeypatch):
    def start(*flags):
        address = f"tcp:127.0.0.1:{free_port()}"
        (tmp_path / "root").mkdir()
        daemon = start_daemon(
            "--listen", address, "--root", tmp_path / "root", *flags, **authority.issue("node")
        )
        for name, value in (authority.issue("trainer") | {"DCPD_ADDRESS": address}).items():
            monkeypatch.setenv(name, value)
        return daemon

    return start


@pytest.mark.parametrize("memory", ["1G", "6M"])
def test_ranks_over_tcp_and_on_the_socket_share_a_job(start_gateway, tmp_path, memory):
    daemon = start_gateway("--memory", memory)

    @on_ranks(3, lambda rank: {"DCPD_ADDRESS": daemon.address} if rank == 1 else {})
    def _(rank):
        whole = numbered(6001, 5003)
        for step in (1, 2):
            pending = dcpd.async_save(
                {"w": sharded(whole + step), "step": step}, tmp_path / "root/a/b"
            )
        pending.result()
        loaded = {"w": sharded(whole * 0, dim=1), "step": 0}
        dcpd.load(loaded, tmp_path / "root/a/b")
        assert_same(loaded, {"w": sharded(whole + 2, dim=1), "step": 2})

    assert f"pid {daemon.pid}" in dcpctl("status").stdout


def test_a_failure_reaches_a_rank_over_tcp_and_it_goes_on(start_gateway, tmp_path):
    daemon = start_gateway("--memory", "2M")

    @on_ranks(1)
    def _(rank):
        state = {"w": numbered(3000, 1000)}
        daemon.fail("pwrite", 28)
        with raises("No space left"):
            dcpd.save(state, tmp_path / "root")
        daemon.mend()
        with dcpd.Checkpointer(tmp_path / "root", state, every=1) as checkpointer:
            checkpointer.step(1)
        assert_same(dcpd.read(tmp_path / "root/step-1"), state)


def test_a_client_is_confined_to_the_roots(start_gateway, tmp_path):
    daemon = start_gateway()
    root, outside = tmp_path / "root", tmp_path / "root-outside"

    @on_ranks(1, lambda rank: {"DCPD_ADDRESS": daemon.address})
    def _(rank):
        dcpd.save({"secret": 1}, outside)

    (root / "link").symlink_to(outside)
    (root / "files").mkdir()
    (root / "files/manifest.dcpd").symlink_to(outside / "manifest.dcpd")

    @on_ranks(1)
    def _(rank):
        for path in (
            outside,
            f"{root}/../root-outside",
            f"{root}/..",
            root / "link",
            root / "link/new",
        ):
            for call in (dcpd.read, lambda path: dcpd.save({}, path)):
                with raises("not within the daemon's --root"):
                    call(path)
        with raises("symbolic links"):
            dcpd.read(root / "files")
        with raises("there is no checkpoint at"):
            dcpd.read(root / "nowhere")
        dcpd.save({}, root / "files")

    assert sorted(os.listdir(outside)) == [".metadata", "manifest.dcpd"]
    assert "secret" in dcpctl("inspect", outside).stdout


@pytest.mark.parametrize(
    "flaw", ["other-authority", "other-name", "unknown-daemon", "no-certificate"]
)
def test_both_ends_are_authenticated(start_gateway, authority, tmp_path, tmp_path_factory, flaw):
    daemon = start_gateway("--tls-allow", "trainer")
    forged = Authority(tmp_path_factory.mktemp("forged")).issue("trainer")
    variables = {
        "other-authority": forged | {"DCPD_TLS_CA": os.environ["DCPD_TLS_CA"]},
        "other-name": authority.issue("stranger"),
        "unknown-daemon": {"DCPD_TLS_CA": forged["DCPD_TLS_CA"]},
        "no-certificate": {"DCPD_TLS_CERT": "/nonexistent"},
    }[flaw]

    @on_ranks(1, lambda rank: variables)
    def _(rank):
        with raises("TLS|certificate"):
            dcpd.save({}, tmp_path / "root")

    assert not os.listdir(tmp_path / "root") and not daemon.status()["jobs"]
    dcpctl("status")


@pytest.mark.parametrize(
    ("flags", "message"), [((), "need a --root"), (("--root", "/tmp"), "needs certificates")]
)
def test_tcp_is_never_opened_unguarded(flags, message):
    command = [BUILD / "bin" / "dcpd", "--listen", "tcp:127.0.0.1:0", *flags]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert refused.returncode == 1 and message in refused.stderr


def test_exports_and_single_files_stay_within_the_roots(start_gateway, tmp_path):
    start_gateway()
    root = tmp_path / "root"

    @on_ranks(1)
    def _(rank):
        dcpd.save({"w": numbered(3)}, root / "in", export=root / "first")
        (root / "first" / "config.json").write_text("{}")
        dcpd.export(root / "in", root / "second", copy_from=root / "first")
        found = dcpd.read(root / "second" / "model-00001-of-00001.safetensors")
        assert_same(found, {"w": numbered(3)})
        with raises("not within the daemon's --root"):
            dcpd.export(root / "in", root / "third", copy_from=tmp_path)
        with raises("not within the daemon's --root"):
            dcpd.save({"w": numbered(3)}, root / "in", export=tmp_path / "out")
        dcpd.save({"w": numbered(4)}, root / "in")

    assert (root / "second" / "config.json").exists() and not (tmp_path / "out").exists()


def test_a_rank_over_tcp_resumes_from_memory(start_gateway, tmp_path):
    daemon = start_gateway()

    def mixed(rank):
        return {"DCPD_ADDRESS": daemon.address} if rank == 1 else {}

    run(2, tmp_path / "root/run", 3, mixed, memory_every=1, killed=True)
    assert run(2, tmp_path / "root/run", 4, mixed, memory_every=1, dim=1, keep=1) == (3, "memory")
    assert_stored(tmp_path / "root/run", [4])
    with pytest.raises(pytest.fail.Exception, match="not within the daemon's --root"):
        run(1, tmp_path / "elsewhere", 1, memory_every=1)
    assert not (tmp_path / "elsewhere").exists()
