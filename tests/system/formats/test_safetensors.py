"""Loading safetensors that dcpd did not write."""

import json
import struct

import dcpd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import (
    assert_same,
    dcpctl,
    inspect,
    numbered,
    on_ranks,
    raises,
    respellings,
    sharded,
    write_hugging_face,
)
from safetensors.torch import save_file

FIRST = {"a.weight": numbered(300, 70), "a.bias": numbered(5).bfloat16(), "e": numbered(0, 2)}
SECOND = {"b.weight": numbered(7, 3).double(), "é\n": torch.tensor(True)}
ALL = dict(sorted((FIRST | SECOND).items()))
INDEX = "model.safetensors.index.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def read(path, **options):
    return dict(sorted(dcpd.read(path, **options).items()))


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_files_and_folders_load_into_any_sharding(daemon, tmp_path):
    write_hugging_face(tmp_path / "indexed", FIRST, SECOND)
    # The index does not name this file.
    save_file({"a.weight": numbered(1)}, tmp_path / "indexed" / "consolidated.safetensors")
    write_hugging_face(tmp_path / "bare", FIRST, SECOND, index=False)
    (tmp_path / "bare" / "._model.safetensors").write_bytes(b"\0\5\26\7")
    (tmp_path / "cache").mkdir()
    save_file(ALL, tmp_path / "blob")
    (tmp_path / "cache" / "model.safetensors").symlink_to("../blob")
    (tmp_path / "cache" / INDEX).write_bytes((tmp_path / "indexed" / INDEX).read_bytes())

    @on_ranks(3)
    def _(rank):
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "sharded"), save_distributed=True)
        dcp.save(ALL | {"a.weight": sharded(ALL["a.weight"])}, storage_writer=writer)
        paths = ["indexed", "bare", "cache", "sharded", "blob", "cache/model.safetensors"]
        for path in [*paths, f"indexed/{INDEX}"]:
            assert_same(read(tmp_path / path, assume_complete=path == "sharded"), ALL)
            state = {
                "a": {"weight": sharded(numbered(300, 70) * 0, 1)},
                "b.weight": sharded(torch.zeros(7, 3)),
            }
            assert dcpd.load(state, tmp_path / path, strict=False).missing_keys == []
            assert_same(state["a"]["weight"], sharded(ALL["a.weight"], 1))
            assert_same(state["b.weight"], sharded(ALL["b.weight"].float()))

    assert inspect(tmp_path / "blob")["format"] == "safetensors"
    assert "no checksums" in dcpctl("verify", tmp_path / "blob", check=False).stderr


def test_unaligned_data_and_rare_dtypes(daemon, tmp_path):
    header = {
        "one": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "odd": {"dtype": "F32", "shape": [2], "data_offsets": [1, 9]},
        "pairs": {"dtype": "F4", "shape": [1, 4], "data_offsets": [9, 11]},
    }
    write_raw(tmp_path / "file", header, b"\7" + struct.pack("<2f", 1.5, -2) + b"\x21\x43")

    @on_ranks(1)
    def _(rank):
        found = dcpd.read(tmp_path / "file")
        assert found["odd"].tolist() == [1.5, -2]
        assert found["pairs"].dtype == torch.float4_e2m1fn_x2
        assert found["pairs"].view(torch.uint8).tolist() == [[0x21, 0x43]]
        assert dcpd.read(tmp_path / "file", dtype=torch.half)["odd"].tolist() == [1.5, -2]


def test_a_missing_shard_is_found_before_anything_changes(daemon, tmp_path):
    @on_ranks(3)
    def _(rank):
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
        dcp.save(
            {"w": sharded(numbered(6, 2)), "first": sharded(numbered(1))}, storage_writer=writer
        )

    next(tmp_path.glob("shard-00002*")).unlink()

    @on_ranks(1)
    def _(rank):
        state = {"first": numbered(1, start=9), "w": numbered(6, 2) * 0}
        with raises(r"a file is missing.*'w' leave a gap .* element \[2, 0\]"):
            dcpd.load(state, tmp_path)
        assert state["first"] == 9 and not state["w"].any()
        assert_same(dcpd.read(tmp_path, "first", assume_complete=True), {"first": numbered(1)})


def test_a_missing_last_shard_never_gives_a_shorter_tensor(daemon, tmp_path):
    shards, out, whole = tmp_path / "shards", tmp_path / "out", numbered(6, 2)

    class Growing:
        """Takes a tensor of any shape."""

        def state_dict(self):
            return {"w": torch.zeros(0, 2)}

        def load_state_dict(self, state):
            pytest.fail(f"it has got {state}")

    @on_ranks(3)
    def _(rank):
        writer = dcp.HuggingFaceStorageWriter(str(shards), save_distributed=True)
        dcp.save({"a.w": sharded(whole)}, storage_writer=writer)
        if rank == 0:
            dcpd.export(shards, out, assume_complete=True)
            assert_same(read(out), {"a.w": whole})
            writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "whole"))
            dcp.save({"a.w": whole}, storage_writer=writer, no_dist=True)
            assert_same(read(tmp_path / "whole"), {"a.w": whole})

    dcpctl("export", "--assume-complete", shards, tmp_path / "other")
    first, second, last = sorted(shards.glob("shard-*"))
    last.unlink()
    renamed = tmp_path / "renamed"
    renamed.mkdir()
    (renamed / "a.safetensors").hardlink_to(first)
    (renamed / "b.safetensors").hardlink_to(second)
    cause = "whether the last ranks' files are missing.*assume_complete=True"

    @on_ranks(1)
    def _(rank):
        for source in (shards, first, renamed):
            with raises(cause):
                dcpd.read(source)
            with raises(cause):
                dcpd.export(source, out)
            with raises(cause):
                dcpd.load({"a": Growing()}, source)
            with raises(r"'a.w'.*\[6, 2\]"):
                dcpd.load({"a.w": whole * 0}, source)
        assert_same(read(out), {"a.w": whole})

    assert "--assume-complete" in dcpctl("export", shards, out, check=False).stderr
    assert inspect(shards)["shapes_inferred"] and not inspect(out)["shapes_inferred"]


def test_a_bad_file_is_named_with_the_cause(daemon, tmp_path):
    first, file = write_hugging_face(tmp_path, FIRST, SECOND)
    good = file.read_bytes()

    def entry(**changes):
        return {"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | changes}

    faults = [
        (lambda: file.write_bytes(b""), "truncated: it has only 0 bytes"),
        (lambda: file.write_bytes(good[:30]), "truncated: its header ends"),
        (lambda: file.write_bytes(good[:-1]), "truncated: '.*' ends at byte"),
        (lambda: file.write_bytes(good + b"x"), "leave some of its .* bytes"),
        (lambda: file.write_text(POINTER), "Git LFS pointer"),
        (lambda: file.write_text("<!DOCTYPE html><html>"), "no safetensors file"),
        (lambda: torch.save({}, file), "zip archive"),
        (lambda: write_raw(file, b'{"w": '), "malformed JSON"),
        (lambda: write_raw(file, b'{"w": 1, "w": 2}'), "malformed JSON.*duplicate"),
        (lambda: write_raw(file, []), "malformed JSON"),
        (lambda: write_raw(file, entry(dtype="Q7"), b"1234"), "'w' has the unknown dtype 'Q7'"),
        (lambda: write_raw(file, entry(shape=[-4]), b"1234"), "malformed entry for 'w'"),
        (lambda: write_raw(file, entry(shape=[2**62, 4]), b"1234"), "do not fit its shape"),
        (lambda: write_raw(file, entry() | {"v": entry()["w"]}, b"12345678"), "tensors overlap"),
    ]

    @on_ranks(1)
    def _(rank):
        for damage, cause in faults:
            damage()
            with raises(f"{file}: .*{cause}"):
                dcpd.read(tmp_path)
        file.write_bytes(good)
        assert_same(read(tmp_path), ALL)

        index = (tmp_path / INDEX).read_text()
        for text, cause in [
            (index[:-9], "not valid JSON"),
            ("", "not valid JSON"),
            (POINTER, "Git LFS pointer"),
            ("{}", "no weight_map"),
            (index.replace(file.name, "../x"), "a file of its own folder"),
            (index.replace(file.name, "gone"), "in gone, which is missing"),
            (index.replace("b.weight", "c.weight"), f"'c.weight' in {file.name}, but"),
        ]:
            (tmp_path / INDEX).write_text(text)
            with raises(f"{INDEX}: .*{cause}"):
                dcpd.read(tmp_path)
        for spelling in respellings(index):
            (tmp_path / INDEX).write_bytes(spelling)
            assert_same(read(tmp_path), ALL)

        (tmp_path / INDEX).unlink()
        save_file(SECOND, tmp_path / "old.safetensors")
        with raises(f"old.safetensors: .* is also in {file.name}"):
            dcpd.read(tmp_path)
        (tmp_path / "old.safetensors").unlink()
        for gone in (first, file):
            gone.rename(tmp_path / "away")
            with raises(f"lacks {gone.name}"):
                dcpd.read(tmp_path)
            (tmp_path / "away").rename(gone)


def test_the_shard_files_of_a_checkpoint_are_not_taken_for_one(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        dcpd.save(FIRST, tmp_path)
        with raises("one rank's part of a checkpoint"):
            dcpd.read(next(tmp_path.glob("*.safetensors")))
        (tmp_path / "manifest.dcpd").unlink()
        with raises("a save that did not finish"):
            dcpd.read(tmp_path)
