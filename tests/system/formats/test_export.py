"""Exports to Hugging Face folders, by the daemon and by dcpctl."""

import errno
import json
import os
import pathlib
import pty
import signal
import subprocess

import dcpd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import (
    BUILD,
    assert_same,
    dcpctl,
    die,
    numbered,
    on_ranks,
    raises,
    respellings,
    sharded,
    write_hugging_face,
)
from safetensors.torch import load_file
from waiting import meanwhile, wait_until

INDEX = "model.safetensors.index.json"
MODEL = {
    "big": numbered(3, 1001, 1777),
    "flag": torch.tensor([True, False, True]),
    "head.weight": numbered(5, 3).float() / 7,
    "none": numbered(0, 2),
    "scalar": torch.tensor(2.5, dtype=torch.float64),
}


def exported(folder):
    """What the index names, which must be all the safetensors there are."""
    index = json.loads((folder / INDEX).read_text())
    files = {file.name: load_file(file) for file in folder.glob("*.safetensors")}
    assert index["weight_map"] == {key: name for name, file in files.items() for key in file}
    tensors = {key: files[name][key] for key, name in sorted(index["weight_map"].items())}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert not list(folder.glob(".*"))
    return tensors


def names(folder):
    return sorted(file.name for file in folder.iterdir())


def save(folder, ranks=3):
    @on_ranks(ranks)
    def _(rank):
        model = MODEL | {
            "big": sharded(MODEL["big"], 2),
            "head.weight": sharded(MODEL["head.weight"]),
        }
        wrapped = {f"_orig_mod.{name}": tensor for name, tensor in model.items()}
        own = dcpd.RankLocal(numbered(1))
        dcpd.save({"model": wrapped, "other": numbered(2), "step": 3, "own": own}, folder)


def test_the_prefix_of_ddp_is_dropped_only_if_all_names_have_it(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        model = torch.nn.Linear(2, 3)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        plain = dict(model.state_dict())
        mixed = {"module.weight": plain["weight"], "bias": plain["bias"]}
        for state, expected in ((parallel, plain), (mixed, mixed)):
            export = dcpd.Export(tmp_path / "out", key="model")
            dcpd.save({"model": state}, tmp_path / "in", export=export)
            assert_same(exported(tmp_path / "out"), dict(sorted(expected.items())))
            torch.distributed.barrier()


def test_a_tensor_that_differed_by_rank_is_exported_only_if_it_is_a_buffer(daemon, tmp_path):
    @on_ranks(2)
    def _(rank):
        model = torch.nn.BatchNorm1d(2)
        model.running_mean += 1 + rank
        dcpd.save({"model": model, "own": torch.full((2,), rank)}, tmp_path / "in")
        if rank == 0:
            with raises("'own' differed between the ranks"):
                dcpd.export(tmp_path / "in", tmp_path / "out")
            dcpd.export(tmp_path / "in", tmp_path / "out", key="model")
            assert_same(exported(tmp_path / "out")["running_mean"], torch.ones(2))


def test_a_config_changes_only_where_it_would_contradict_the_weights(daemon, tmp_path):
    quantization = {"quant_method": "fp8", "dtype": "float16", "skip": ["a}", {"b": '",'}]}
    kept = {"n": 1, "x": 1.0, "limit": float("inf"), "é": [{}], "big": 2**70, "empty": {}}
    config = {"quantization_config": quantization, "dtype": "bfloat16"} | kept
    config |= {"text_config": {"torch_dtype": "float16"}, "transformers_weights": "a.safetensors"}
    expected = {"dtype": "float32"} | kept | {"text_config": {"torch_dtype": "float32"}}
    write_hugging_face(tmp_path / "in", {"w": torch.ones(2, 2)})
    (tmp_path / "base").mkdir()
    for spelling in respellings(json.dumps(config)):
        (tmp_path / "base" / "config.json").write_bytes(spelling)
        dcpctl("export", tmp_path / "in", tmp_path / "out", "--copy-from", tmp_path / "base")
        assert repr(json.loads((tmp_path / "out" / "config.json").read_text())) == repr(expected)


def test_shards_become_whole_tensors(daemon, tmp_path):
    save(tmp_path / "in")
    out = tmp_path / "new" / "out"

    @on_ranks(1)
    def _(rank):
        dcpd.export(tmp_path / "in", out, key="model")
        assert names(out) == ["model-00001-of-00001.safetensors", INDEX]
        assert_same(exported(out), MODEL)

        dcpd.export(tmp_path / "in", out, dtype=torch.bfloat16, max_file_size="1 KB")
        cast = {
            f"model.{k}": t.bfloat16() if t.is_floating_point() else t for k, t in MODEL.items()
        }
        assert_same(exported(out), cast | {"other": numbered(2)})
        assert names(out)[:-1] == [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]

        # This export has the same file names, with other contents.
        options = {
            "rename": {"head.": "lm_head", "big": "a"},
            "fqn_to_index_mapping": {"a": 2, "flag": 1},
        }
        dcpd.export(tmp_path / "in", out, key="model", **options)
        assert list(exported(out)) == ["a", "flag", "lm_head.weight", "none", "scalar"]
        assert list(load_file(out / "model-00001-of-00002.safetensors")) == ["flag"]
        assert_same(dcpd.read(out, "a"), {"a": MODEL["big"]})


def test_dcpctl_needs_no_daemon(daemon, tmp_path):
    save(tmp_path / "in")
    daemon.kill()
    hugging_face, out = tmp_path / "hugging_face", tmp_path / "out"
    write_hugging_face(
        hugging_face, {"x.big": numbered(1)}, {"x.flag": numbered(1)}, config={"a": 1}
    )
    (hugging_face / "tokenizer.model").write_bytes(b"\0\1")
    (hugging_face / "pytorch_model.bin").write_bytes(b"old weights")
    options = ["--key", "model", "--dtype", "BF16", "--rename", "=x", "--copy-from", hugging_face]
    dcpctl("export", tmp_path / "in", out, *options, "--mapping", hugging_face / INDEX)
    assert names(out)[::3] == ["config.json", INDEX] and len(names(out)) == 5
    assert (out / "tokenizer.model").read_bytes() == b"\0\1"
    assert_same(exported(out)["x.head.weight"], MODEL["head.weight"].bfloat16())
    assert list(load_file(out / "model-00001-of-00002.safetensors")) == ["x.big"]

    for arguments, cause in [
        ([out, "--key", "modle"], "no tensor to export under 'modle'"),
        ([out, "--dtype", "int8"], "no floating-point dtype"),
        ([out, "--rename", "nothing=x"], "nothing named 'nothing'"),
        ([out, "--rename", "other=model.big"], "a name that is taken"),
        ([out, "--copy-from", tmp_path / "in"], "no config or tokenizer file"),
        ([tmp_path / "in"], "export to a folder of its own"),
    ]:
        done = dcpctl("export", tmp_path / "in", *arguments, check=False)
        assert done.returncode == 1 and cause in done.stderr, done.stderr
    assert len(exported(out)) == len(MODEL)


def test_a_terminal_shows_progress(daemon, tmp_path):
    save(tmp_path / "in", 1)
    ours, theirs = pty.openpty()
    command = [BUILD / "bin" / "dcpctl", "export", tmp_path / "in", tmp_path / "out"]
    environment = os.environ | {
        "LD_PRELOAD": str(BUILD / "lib" / "libfaults.so"),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "DCPD_TEST_FAULTS": str(daemon.folder),
    }
    daemon.stall("fsync")
    with subprocess.Popen(command, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        try:
            while b"#" * 30 not in shown:
                shown += os.read(ours, 1000)
        finally:
            daemon.mend()
    os.close(ours)
    assert process.returncode == 0 and b"exporting [" in shown


def test_foreign_checkpoints_export_too(daemon, tmp_path):
    weight = torch.randn(200, 130).to(torch.float8_e4m3fn)
    quantized = {"x.weight": weight, "x.weight_scale_inv": torch.full((2, 2), 0.5)}
    write_hugging_face(tmp_path / "hugging_face", quantized)
    dcpctl("export", tmp_path / "hugging_face", tmp_path / "out")
    assert_same(exported(tmp_path / "out"), quantized)
    dcpctl("export", tmp_path / "hugging_face", tmp_path / "out", "--dtype", "fp32")
    assert_same(exported(tmp_path / "out"), {"x.weight": weight.float() / 2})

    @on_ranks(2)
    def _(rank):
        dcp.save(
            MODEL | {"big": sharded(MODEL["big"], 1), "step": 3},
            checkpoint_id=tmp_path / "torch_dcp",
        )

    dcpctl("export", tmp_path / "torch_dcp", tmp_path / "out")
    assert_same(exported(tmp_path / "out"), MODEL)


def test_a_failed_export_leaves_the_old_one(daemon, tmp_path):
    out = tmp_path / "out"

    @on_ranks(1)
    def _(rank):
        dcpd.save({"w": numbered(3)}, tmp_path / "in", export=out)
        dcpd.save({"w": numbered(4), "c": numbered(1).to(torch.complex128)}, tmp_path / "in")
        with raises("'c' is a tensor of complex128 .* safetensors cannot hold"):
            dcpd.export(tmp_path / "in", out)
        for call in ("pwrite", "fsync"):
            daemon.fail(call, errno.ENOSPC, "/out/")
            with raises(f"writing a file in {out}: No space"):
                dcpd.export(tmp_path / "in", out, key="w")
            with raises("is durable, but its export failed.*No space"):
                dcpd.save({"w": numbered(5)}, tmp_path / "again", export=out)
            daemon.mend()
            assert_same(exported(out), {"w": numbered(3)})
            assert_same(dcpd.read(tmp_path / "again"), {"w": numbered(5)})


def test_the_daemons_export_a_save_after_the_trainers_are_gone(nodes, tmp_path):
    nodes[0].stall("pwrite", "/out/")
    write_hugging_face(tmp_path / "hugging_face", config={"a": 1})

    @on_ranks(2, lambda rank: {"DCPD_ADDRESS": nodes[rank].address}, killed=True)
    def _(rank):
        export = dcpd.Export(
            tmp_path / "out", key="m", dtype=torch.half, copy_from=tmp_path / "hugging_face"
        )
        dcpd.async_save(
            {"m": {"w": sharded(torch.ones(5))}, "n": 1}, tmp_path / "in", export=export
        )
        die()

    assert not (tmp_path / "out" / INDEX).exists()
    nodes[0].mend()
    wait_until((tmp_path / "out" / INDEX).exists)
    assert_same(exported(tmp_path / "out"), {"w": torch.ones(5).half()})
    assert (tmp_path / "out" / "config.json").exists()


def test_ctrl_c_ends_an_export_and_leaves_nothing(daemon, tmp_path, capfd):
    save(tmp_path / "in", 1)
    daemon.stall("fsync", "/out/")

    def interrupt_once_progress_shows():
        daemon.await_stall("fsync")
        # capfd has made the standard error a file.
        wait_until(lambda: "exporting [###" in pathlib.Path("/proc/self/fd/2").read_text())
        os.kill(os.getpid(), signal.SIGINT)

    @on_ranks(1)
    def _(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with meanwhile(interrupt_once_progress_shows), pytest.raises(KeyboardInterrupt):
            dcpd.export(tmp_path / "in", tmp_path / "out", progress=True)
        dcpd.read(tmp_path / "in", "step")

    daemon.mend()
    assert "exporting [###" in capfd.readouterr().err
    wait_until(lambda: not names(tmp_path / "out"))
