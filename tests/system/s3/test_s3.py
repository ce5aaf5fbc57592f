"""An s3:// URL works wherever a folder does."""

import concurrent.futures
import contextlib
import itertools
import json
import pathlib
import re

import dcpd
import pytest
import torch
import torch.distributed.checkpoint as stock
from cluster import served_by, spread_over
from frozen_model import FROZEN_BYTES, build, train, weights
from harness import (
    FORK,
    Ranks,
    assert_same,
    dcpctl,
    long,
    numbered,
    on_ranks,
    raises,
    sharded,
    write_hugging_face,
)
from runs import assert_stored, await_root, run, state_at
from safetensors.torch import load_file
from waiting import wait_until

THREE_PARTS = 5000  # rows


def save(url, step=1, ranks=1, rows=600):
    on_ranks(ranks)(lambda _: dcpd.save(state_at(step, rows=rows), url))


def assert_loads(url, step=1, ranks=1, rows=600, environment=None):
    @on_ranks(ranks, environment)
    def _(rank):
        state = state_at(-1, dim=1, rows=rows)
        dcpd.load(state, url)
        assert_same(state, state_at(step, dim=1, rows=rows))


@pytest.mark.parametrize("memory", [long("1G"), "24M", "4M"])
def test_a_save_loads_under_another_sharding(start_daemon, bucket, tmp_path, memory):
    start_daemon("--memory", memory)
    save(bucket.url / "a", ranks=2, rows=2 * THREE_PARTS)
    assert_loads(bucket.url / "a", ranks=3, rows=2 * THREE_PARTS)
    assert not bucket.uploads() and not [key for key in bucket.objects() if "unfinished" in key]
    # The objects, downloaded by any other tool, form a valid checkpoint.
    assert "is sound" in dcpctl("verify", bucket.get_folder("a", tmp_path)).stdout


def test_parts_larger_than_the_memory_are_assembled_in_files(start_daemon, bucket, tmp_path):
    daemon = start_daemon("--memory", "4M", TMPDIR=str(tmp_path))

    def sizes_of_open_parts():
        links = pathlib.Path(f"/proc/{daemon.process.pid}/fd").iterdir()
        with contextlib.suppress(FileNotFoundError):
            return [it.stat().st_size for it in links if it.readlink().parent == tmp_path]

    bucket.relay.inject("hold", "safetensors.partNumber=1")
    ranks = Ranks(1, lambda _: dcpd.save(state_at(1, rows=THREE_PARTS), bucket.url))
    wait_until(lambda: bucket.relay.requests("fault hold"))
    assert 8 << 20 in wait_until(sizes_of_open_parts)
    bucket.relay.mend()
    ranks.results()
    wait_until(lambda: sizes_of_open_parts() == [])
    assert not list(tmp_path.iterdir())
    assert_loads(bucket.url, rows=THREE_PARTS)


@pytest.mark.parametrize("prefix", ["a b+c=d&e?f#g%20/実験/Ünï <'\">//", long("")])
def test_any_key_is_taken_as_it_is(daemon, bucket, prefix):
    assert run(1, bucket.url / prefix, 2, every=2) == (0, None)
    assert f"{prefix.rstrip('/')}/step-2/manifest.dcpd".lstrip("/") in bucket.objects()
    assert run(1, pathlib.Path(bucket.url / prefix), 3, every=2, step=2) == (2, "storage")


def test_a_save_replaces_the_last_and_clears_its_files(daemon, bucket):
    for step in (1, 2):
        save(bucket.url / "a", step)
    assert_loads(bucket.url / "a", 2)
    wait_until(lambda: len([key for key in bucket.objects() if "safetensors" in key]) == 1)


def test_replicas_read_each_byte_once(daemon, bucket):
    whole = numbered(THREE_PARTS, 1000)
    on_ranks(1)(lambda _: dcpd.save({"w": whole}, bucket.url / "a"))
    bucket.relay.forget()

    @on_ranks(4)
    def _(rank):
        state = {"w": torch.zeros_like(whole)}
        dcpd.load(state, bucket.url / "a")
        assert_same(state["w"], whole)

    read = sum(request["got"] for request in bucket.relay.requests("safetensors"))
    assert whole.nbytes <= read < 1.02 * whole.nbytes


def test_a_root_keeps_pins_and_rolls_back(daemon, bucket):
    root = bucket.url / "run"

    @on_ranks(2)
    def _(rank):
        state = state_at(1)
        with dcpd.Checkpointer(root, state, keep=2) as saver:
            saver.save(1, pin="best").result()

    assert run(2, root, 5, every=1, keep=2) == (1, "storage")
    assert_stored(root, [1, 4, 5])
    assert "best" in dcpctl("list", root).stdout
    assert run(1, root, 5, every=1, keep=2, step=4) == (4, "storage")
    assert_stored(root, [1, 4, 5])
    assert not bucket.uploads()


def test_the_survivor_flushes_a_lost_nodes_snapshot(nodes, bucket):
    root, environment = bucket.url / "run", spread_over(nodes[:2])

    def replicated(rank):
        await_root(nodes[rank], replicated=3)

    options = {"memory_every": 1, "replicas": 1}
    run(2, root, 3, environment, killed=True, before_end=replicated, **options)
    nodes[0].replace()
    wait_until(lambda: "run/step-3/manifest.dcpd" in bucket.objects())
    assert_stored(root, [3])


def test_a_root_has_one_writer(start_daemon, bucket):
    first, second = start_daemon(), start_daemon()
    held, refused = FORK.Event(), FORK.Event()

    def hold(rank):
        with dcpd.Checkpointer(bucket.url, state_at(1), keep=2) as saver:
            saver.save(1).result()
            held.set()
            refused.wait(60)

    holder = Ranks(1, hold, served_by(first))
    assert held.wait(60)

    @on_ranks(1, served_by(second))
    def _(rank):
        with raises("another job is running"):
            dcpd.Checkpointer(bucket.url, {}, every=1).resume()

    refused.set()
    holder.results()
    assert run(1, bucket.url, 2, served_by(second), every=1) == (1, "storage")


def test_a_resume_goes_back_from_a_damaged_step(daemon, bucket):
    run(1, bucket.url, 2, every=1)
    (key,) = (key for key in bucket.objects("step-2/") if key.endswith("safetensors"))
    content = bytearray(bucket.get(key))
    content[len(content) // 2] ^= 1
    bucket.put(key, bytes(content))
    assert "is damaged" in dcpctl("verify", bucket.url / "step-2", check=False).stderr
    assert run(1, bucket.url, 3, every=1) == (1, "storage")
    assert_stored(bucket.url, [1, 2, 3])


def test_a_root_of_over_a_thousand_objects(daemon, bucket):
    save(bucket.url / "run/step-7", 7)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: bucket.put(f"run/log-{n}", b""), range(1001)))
    assert on_ranks(1)(lambda _: dcpd.latest(bucket.url / "run")) == [bucket.url / "run/step-7"]
    assert bucket.relay.requests("continuation-token")


def test_frozen_weights_are_copied_on_the_server(daemon, bucket):
    @on_ranks(1)
    def _(rank):
        state = build()
        with dcpd.Checkpointer(bucket.url, state, keep=1) as saver:
            for step in (1, 2):
                bucket.relay.forget()
                train(state)
                saver.save(step).result()
        assert sum(request["sent"] for request in bucket.relay.requests()) < 0.03 * FROZEN_BYTES
        assert dcpd.steps(bucket.url) == [2]
        assert_same(dict(dcpd.read(bucket.url / "step-2")["model"]), weights(state))


def test_other_formats_load_from_a_bucket_and_export_to_one(daemon, bucket, tmp_path):
    state = {"a": numbered(30, 20), "b": numbered(7, start=5)}
    write_hugging_face(tmp_path / "hub", {"a": state["a"]}, {"b": state["b"]})
    on_ranks(1)(lambda _: stock.save(state, checkpoint_id=tmp_path / "stock", no_dist=True) and 0)
    torch.save(state, tmp_path / "state.pt")
    for name in ("hub", "stock"):
        bucket.put_folder(name, tmp_path / name)
    bucket.put("state.pt", (tmp_path / "state.pt").read_bytes())

    @on_ranks(2)
    def _(rank):
        for name in ("hub", "stock", "state.pt"):
            loaded = {key: sharded(torch.zeros_like(value)) for key, value in state.items()}
            dcpd.load(loaded, bucket.url / name)
            assert_same(loaded, {key: sharded(value) for key, value in state.items()})
        dcpd.save(loaded, bucket.url / "own")

    dcpctl("export", bucket.url / "own", bucket.url / "exported")
    (file,) = bucket.get_folder("exported", tmp_path / "out").glob("*.safetensors")
    assert_same(dict(sorted(load_file(file).items())), state)


def test_dcpctl_copies_between_any_two_stores(daemon, bucket, tmp_path):
    run(2, tmp_path / "first", 3, every=1)
    places = [tmp_path / "first", bucket.url / "a", bucket.url / "b", tmp_path / "last"]
    for source, target in itertools.pairwise(places):
        assert json.loads(dcpctl("copy", "--json", source, target).stdout)["copied"] == 3
    assert json.loads(dcpctl("copy", "--json", *places[:2]).stdout)["present"] == 3
    assert_stored(places[-1], [1, 2, 3])
    assert run(1, places[2], 4, every=1) == (3, "storage")

    bucket.relay.inject("flip", "GET .*safetensors")
    failed = dcpctl("copy", places[1] / "step-1", bucket.url / "c", check=False)
    assert failed.returncode and "checksum" in failed.stderr
    assert not bucket.objects("c/") and not bucket.uploads()


def test_doctor_tries_a_bucket(daemon, bucket):
    def report(url):
        return dcpctl("doctor", "--size", "1M", url, check=False).stdout

    assert re.search("honours conditional writes.*was saved at", report(bucket.url), re.S)
    bucket.relay.inject("unconditional", " if$")
    assert "ignores conditional writes" in report(bucket.url)
    assert "has no bucket absent" in report("s3://absent")
    assert not bucket.objects()


@pytest.mark.parametrize("gibibytes", [long(5.25)])
def test_an_object_of_over_5_gib(start_daemon, bucket, gibibytes):
    start_daemon("--memory", "512M")

    @on_ranks(1, seconds=1800)
    def _(rank):
        state = {"w": torch.arange(int(gibibytes * 2**27))}
        dcpd.save(state, bucket.url / "a")
        state["w"].zero_()
        dcpd.load(state, bucket.url / "a")
        for number, piece in enumerate(state["w"].split(1 << 24)):
            assert torch.equal(piece, torch.arange(len(piece)) + (number << 24))

    assert sum(request["sent"] for request in bucket.relay.requests("safetensors")) > 5 << 30
    assert len([key for key in bucket.objects() if key.endswith("safetensors")]) == 1
