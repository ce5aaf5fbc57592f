"""Credentials, regions and certificates, found as AWS's tools find them."""

import contextlib
import json
import ssl

import dcpd
import pytest
from buckets import Server
from harness import dcpctl, on_ranks, raises
from runs import assert_stored, await_root, run, state_at
from s3_relay import KEY, SECRET, TEMPORARY_SECRET, Relay
from test_s3 import THREE_PARTS, assert_loads, save
from waiting import wait_until


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def role(bucket, no_keys, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{bucket.relay.url}/credentials")


def test_the_trainers_credentials_count_and_not_the_daemons(daemon, bucket, no_keys):
    @on_ranks(1)
    def _(rank):
        with raises("no AWS credentials were found"):
            dcpd.save({}, bucket.url)


@pytest.mark.parametrize("source", ["keys", "process"])
def test_a_profile_gives_the_keys_and_the_endpoint(
    start_daemon, bucket, no_keys, monkeypatch, tmp_path, source
):
    # Should the endpoint be overlooked, no request leaves this machine.
    start_daemon(HTTPS_PROXY="http://127.0.0.1:9")
    answer = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}
    (tmp_path / "answer").write_text(json.dumps(answer))
    lines = {
        "keys": f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}",
        "process": f"credential_process = cat {tmp_path}/answer",
    }
    text = f"[profile lab]\nendpoint_url = {bucket.relay.url}\n{lines[source]}\n"
    (tmp_path / "config").write_text(text, newline="\r\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    save(bucket.url)
    assert_loads(bucket.url)


@pytest.mark.long
def test_credentials_are_renewed_during_an_upload(daemon, bucket, role):
    bucket.relay.inject("slow")
    bucket.relay.inject("expired", "partNumber=2", times=1)
    save(bucket.url, rows=THREE_PARTS)
    assert len(bucket.relay.requests("^credentials")) > 1
    bucket.relay.mend()
    bucket.relay.inject("expired", "GET .*safetensors", times=1)
    assert_loads(bucket.url, rows=THREE_PARTS)


def test_credentials_that_expire_before_their_first_use_are_renewed(daemon, bucket, role):
    bucket.relay.inject("expired", times=1)
    run(1, bucket.url, 1, every=1)
    assert bucket.relay.requests("^fault expired")
    assert_stored(bucket.url, [1])


def test_credentials_last_for_a_flush_and_show_nowhere(daemon, bucket, role):
    def fail_from_now_on(rank):
        await_root(daemon, snapshots=[2])
        bucket.relay.inject("expired", times=3)

    run(1, bucket.url, 2, memory_every=1, killed=True, before_end=fail_from_now_on)
    wait_until(lambda: "step-2/manifest.dcpd" in bucket.objects())
    shown = daemon.log.read_text() + json.dumps(daemon.status())
    shown += repr([bucket.get(key) for key in bucket.objects("step-2/manifest")])
    assert TEMPORARY_SECRET not in shown and "temporary-key" not in shown
    assert_stored(bucket.url, [2])


def test_a_region_is_found_and_a_wrong_one_is_named(daemon, tmp_path, monkeypatch):
    with contextlib.closing(Server(tmp_path, MINIO_SITE_REGION="eu-north-1")) as server:
        server.client.create_bucket(Bucket="far")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        save("s3://far/a")
        monkeypatch.setenv("AWS_REGION", "us-west-2")
        message = dcpctl("verify", "s3://far/a", check=False).stderr
        assert "in the region 'eu-north-1', not in us-west-2" in message


def test_a_certificate_must_be_trusted(daemon, s3_server, bucket, authority, tmp_path, monkeypatch):
    files = authority.issue("bucket", "127.0.0.1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files["DCPD_TLS_CERT"], files["DCPD_TLS_KEY"])
    with contextlib.closing(Relay(s3_server.port, tmp_path, context)) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)

        @on_ranks(1)
        def _(rank):
            with raises("AWS_CA_BUNDLE"):
                dcpd.save(state_at(1), bucket.url)

        monkeypatch.setenv("AWS_CA_BUNDLE", str(files["DCPD_TLS_CA"]))
        save(bucket.url)
        assert_loads(bucket.url)
