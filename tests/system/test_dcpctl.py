import json
import re

import dcpd
import torch.distributed as dist
from harness import dcpctl, inspect, numbered, on_ranks, raises, sharded


def test_status_shows_memory_and_jobs(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("DCPD_JOB", "llama")

    @on_ranks(2)
    def _(rank):
        with raises("no checkpoint"):
            dcpd.load({}, tmp_path)
        dcpd.save({"w": sharded(numbered(8))}, tmp_path)
        if rank == 0:
            text = dcpctl("status", "--job", "llama").stdout
            assert f"pid {daemon.pid}" in text and "512.0 KiB in images" in text
            assert re.search(rf"llama +2 of 2 +0 +1 +0 +1 +{tmp_path}\n", text)
            assert "last error of llama: there is no checkpoint" in text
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


def test_misuse_is_told_from_failure(tmp_path):
    for arguments in ([], ["frobnicate"], ["verify"], ["status", "--frob"]):
        assert dcpctl(*arguments, check=False).returncode == 2
    failed = dcpctl("inspect", tmp_path / "nowhere", check=False)
    assert failed.returncode == 1 and "there is no checkpoint at" in failed.stderr
    assert "Usage" in dcpctl("--help").stdout
