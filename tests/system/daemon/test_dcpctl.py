"""The commands of dcpctl that show a daemon or a checkpoint."""

import json
import os
import re
import subprocess

import dcpd
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cluster import spread_over
from harness import BUILD, Ranks, dcpctl, inspect, numbered, on_ranks, raises, sharded
from runs import await_root, run


def test_status_shows_memory_and_jobs(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("DCPD_JOB", "llama")

    @on_ranks(2)
    def _(rank):
        with raises("no checkpoint"):
            dcpd.load({}, tmp_path)
        dcpd.save({"w": sharded(numbered(8))}, tmp_path)
        if rank == 0:
            text = dcpctl("status", "--job", "llama").stdout
            assert f"pid {daemon.pid}" in text and "512.0 KiB in staging buffers" in text
            assert re.search(rf"llama +2 of 2 +0 +1 +0 +1 +{tmp_path}\n", text)
            assert re.search(r"last error of llama: rank \d: there is no checkpoint", text)
            assert "no job 'other'" in dcpctl("status", "--job", "other", check=False).stderr
        dist.barrier()


def test_inspect_and_verify_need_no_daemon(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        dcpd.save({"m": {"w\x1b": sharded(numbered(5, 4))}, "betas": (0.9, "x")}, tmp_path)

    daemon.process.terminate()
    daemon.process.wait()
    assert dcpctl("status", check=False).returncode == 1
    text = dcpctl("inspect", tmp_path).stdout
    assert re.search(r"m\.w\\x1b +int32 +\[5, 4\] +2 +80 B\n", text)
    assert re.search(r"betas +\(0\.9, 'x'\)\n", text)

    (tensor,) = inspect(tmp_path)["tensors"]
    shard = tensor["shards"][1]
    assert (tensor["name"], shard["offset"], shard["extent"]) == ("m.w\x1b", [3, 0], [2, 4])
    stored = (tmp_path / shard["file"]).read_bytes()[shard["file_offset"] :]
    assert stored == numbered(5, 4)[3:].numpy().tobytes()
    assert json.loads(dcpctl("verify", "--json", tmp_path).stdout)["sound"]


def test_misuse_and_failure_have_different_exit_codes(tmp_path):
    for arguments in ([], ["frobnicate"], ["verify"], ["status", "--frob"]):
        assert dcpctl(*arguments, check=False).returncode == 2
    failed = dcpctl("inspect", tmp_path / "nowhere", check=False)
    assert failed.returncode == 1 and "there is no checkpoint at" in failed.stderr
    assert "Usage" in dcpctl("--help").stdout


def test_status_shows_members_steps_and_rates(nodes, tmp_path):
    def look(rank):
        if rank:
            return
        await_root(nodes[0], snapshots=[3], replicated=3, durable=2)
        for member in nodes[:2]:
            await_root(member, replicated=3)
            (job,) = member.status()["jobs"]
            assert job["steps"] == {"staged": 3, "replicated": 3, "durable": 2}
        status = nodes[0].status()
        assert status["jobs"][0]["members"] == [
            {"node": f"node{node}", "ranks": 2, "lost": False} for node in (0, 1)
        ]
        assert status["jobs"][0]["last_save"]["bytes"] == status["bytes_written"]
        text = dcpctl("status").stdout
        assert re.search(r"a\\x1bb +3 +3 +2 +\d+ s +1\.\d MiB at [\d.]+ \w+/s\n", text)
        assert "members of a\\x1bb: node0 (2 ranks), node1 (2 ranks)\n" in text
        dcpd.save({"w": numbered(999)}, tmp_path / "more", no_dist=True)
        assert nodes[0].status()["write_rate"] > 0

    environment = spread_over(nodes, 2, DCPD_JOB="a\x1bb")
    run(4, tmp_path, 3, environment, before_end=look, every=2, memory_every=1)


def test_list_shows_every_kind_of_step(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        with dcpd.Checkpointer(tmp_path, {"w": numbered(1000)}) as saver:
            for step, pin in ((9, "best"), (10, None), (11, "best"), (12, None)):
                saver.save(step, pin=pin).result()
        dcp.save({"w": numbered(5)}, checkpoint_id=tmp_path / "step-2", no_dist=True)

    (tmp_path / "step-12/manifest.dcpd").write_bytes(b"damaged")
    for name in ("step-13", "step-14.backup"):
        (tmp_path / name).mkdir()
    steps = json.loads(dcpctl("list", "--json", tmp_path).stdout)["steps"]
    assert [(s["step"], s["state"], s["format"], s["pins"]) for s in steps] == [
        (2, "committed", "torch.distributed.checkpoint", []),
        (9, "committed", "dcpd", []),
        (10, "committed", "dcpd", []),
        (11, "committed", "dcpd", ["best"]),
        (12, "unreadable", None, []),
        (13, "unfinished", None, []),
    ]
    assert steps[1]["bytes"] == next((tmp_path / "step-9").glob("*.safetensors")).stat().st_size
    text = dcpctl("list", tmp_path).stdout
    assert re.search(r"\n11 +committed +20\S+Z +7\.9 KiB +1 +dcpd +best\n", text)
    assert steps[4]["error"] in text and "manifest" in steps[4]["error"]
    assert "no step-N folder" in dcpctl("list", tmp_path / "step-9").stdout


def test_a_progress_bar_is_for_a_terminal_only(daemon, tmp_path):
    Ranks(1, lambda rank: dcpd.save({"w": numbered(1000)}, tmp_path / "saved")).results()
    assert dcpctl("verify", tmp_path / "saved").stderr == ""
    screen, terminal = os.openpty()
    slowed = {
        "LD_PRELOAD": str(BUILD / "lib/libfaults.so"),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "DCPD_TEST_FAULTS": str(daemon.folder),
    }
    daemon.stall("pread", "safetensors")
    command = [BUILD / "bin/dcpctl", "verify", tmp_path / "saved"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | slowed) as process:
        os.close(terminal)
        try:
            drawn = os.read(screen, 1000)
        finally:
            daemon.mend()
    os.close(screen)
    assert process.returncode == 0 and re.match(rb"\rverifying \[ +\] 0 B of 7\.9 KiB", drawn)
