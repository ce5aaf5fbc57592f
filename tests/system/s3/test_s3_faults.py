"""Saves, loads and resumes against an S3 service that fails in various ways."""

import dcpd
import pytest
from harness import Ranks, long, on_ranks, raises
from runs import assert_stored, run, state_at
from test_s3 import THREE_PARTS, assert_loads, save
from waiting import wait_until


@pytest.mark.parametrize(
    ("fault", "pattern", "every"),
    [
        ("throttle", "", 3),
        long("too many", "", 4),
        long("internal", "", 3),
        ("error in 200", "POST| copy", 2),
        ("lost reply", "", 3),
        long("lost reply", "POST .*uploadId| if$", 2),
        ("cut", "", 3),
        ("paged", "list-type", 1),
        ("unconditional", " if$", 1),
        long("not implemented", "(PUT|POST|DELETE) .* if$", 1),
    ],
)
def test_a_run_outlasts(daemon, bucket, fault, pattern, every):
    bucket.relay.inject(fault, pattern, every=every)
    assert run(1, bucket.url, 2, every=1, keep=2) == (0, None)
    assert run(2, bucket.url, 3, every=1, keep=2) == (2, "storage")
    assert_stored(bucket.url, [2, 3])
    assert bucket.relay.requests(f"fault {fault}") and not bucket.objects("step-1/")


def test_a_stalled_connection_is_given_up(daemon, bucket, monkeypatch):
    monkeypatch.setenv("DCPD_TIMEOUT", "20s")
    bucket.relay.inject("stall", "partNumber=2", times=1)
    bucket.relay.inject("stall", "GET .*safetensors if", times=1)
    save(bucket.url, rows=THREE_PARTS)
    assert_loads(bucket.url, rows=THREE_PARTS)
    assert len(bucket.relay.requests("fault stall")) == 2


@pytest.mark.parametrize(
    ("fault", "pattern", "message"),
    [
        ("internal", "partNumber=2", "kept failing, with 500 InternalError"),
        ("denied", "POST .*safetensors.uploadId", "403 AccessDenied; check the permissions"),
        ("denied", "POST .*manifest.dcpd.uploadId", "403 AccessDenied; check the permissions"),
    ],
)
def test_a_failed_save_leaves_the_last_one_and_no_upload(
    daemon, bucket, monkeypatch, fault, pattern, message
):
    save(bucket.url / "a")
    before = bucket.objects()
    bucket.relay.inject(fault, pattern)
    if fault == "internal":
        monkeypatch.setenv("DCPD_TIMEOUT", "16s")

    @on_ranks(1)
    def _(rank):
        with raises(message):
            dcpd.save(state_at(2, rows=THREE_PARTS), bucket.url / "a")

    wait_until(lambda: bucket.objects() == before and not bucket.uploads())
    assert_loads(bucket.url / "a")


def test_what_a_crash_left_is_cleared_and_cannot_commit(daemon, bucket):
    run(1, bucket.url, 1, every=1)
    bucket.relay.inject("hold", "POST .*step-2/manifest.dcpd.uploadId")

    def attempt(rank):
        with raises("."), dcpd.Checkpointer(bucket.url, state_at(2), keep=3) as saver:
            saver.save(2).result()

    ranks = Ranks(1, attempt)
    wait_until(lambda: bucket.relay.requests("fault hold"))
    daemon.replace()
    ranks.results()
    assert bucket.uploads()
    assert run(1, bucket.url, 3, every=3, keep=3) == (1, "storage")
    wait_until(lambda: not bucket.uploads() and not bucket.objects("step-2/"))
    # The dead daemon's commit arrives only now.
    bucket.relay.mend()
    (late,) = wait_until(lambda: bucket.relay.requests("POST .*step-2/manifest.dcpd.uploadId"))
    assert late["status"] == 404
    assert_stored(bucket.url, [1, 3])


def test_a_bit_that_flips_on_the_way_is_noticed(daemon, bucket):
    save(bucket.url, rows=THREE_PARTS)
    bucket.relay.inject("flip", "GET .*safetensors")

    @on_ranks(1)
    def _(rank):
        with raises("checksum"):
            dcpd.load(state_at(0, rows=THREE_PARTS), bucket.url)


@pytest.mark.parametrize("pattern", ["list-type", "step-2/manifest", "step-2/.*safetensors"])
def test_an_outage_is_never_taken_for_an_empty_root_or_for_damage(
    daemon, bucket, monkeypatch, pattern
):
    run(1, bucket.url, 2, every=1)
    monkeypatch.setenv("DCPD_TIMEOUT", "2s")
    bucket.relay.inject("internal", pattern)

    @on_ranks(1)
    def _(rank):
        saver = dcpd.Checkpointer(bucket.url, state_at(0), every=1)
        with raises("kept failing|waiting for storage"):
            saver.resume()

    bucket.relay.mend()
    assert_stored(bucket.url, [1, 2])


@pytest.mark.parametrize(
    ("url", "variables", "message"),
    [
        ("s3://absent/a", {}, "has no bucket absent"),
        ("s3://", {}, "has no valid bucket"),
        ("s3://b/../a", {}, "'..'"),
        (None, {"AWS_ACCESS_KEY_ID": "unknown"}, "does not know the access key"),
        (None, {"AWS_SECRET_ACCESS_KEY": "mistyped"}, "finds the secret key wrong"),
        (None, {"AWS_ACCESS_KEY_ID": ""}, "no AWS credentials were found"),
        (None, {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "endpoint must be"),
        (None, {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "did not answer"),
        (None, {"AWS_REGION": "a\r\nb"}, "is no region"),
    ],
)
def test_a_wrong_setting_is_named_at_once(daemon, bucket, url, variables, message):
    @on_ranks(1, lambda _: variables)
    def _(rank):
        for call in (dcpd.read, lambda url: dcpd.save(state_at(1), url)):
            with raises(message):
                call(url or bucket.url)

    assert len(bucket.relay.requests()) < 12 and not bucket.objects()
