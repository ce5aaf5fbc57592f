"""What the daemon and the Python package tell of their work."""

import errno
import json
import logging
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import dcpd
import pytest
import torch.distributed as dist
from cluster import free_port, spread_over
from harness import BUILD, FORK, ROOT, Ranks, numbered, on_ranks, raises, sharded
from runs import await_root, state_at, train
from waiting import wait_until

ALERTS = ROOT / "deploy/examples/alerts.yml"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus")


def fetch(address, path="/metrics"):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://{address}{path}", timeout=20).read().decode()


def samples(address):
    lines = (line.rpartition(" ") for line in fetch(address).splitlines() if line[0] != "#")
    return {name.removeprefix("dcpd_"): float(number) for name, _, number in lines}


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


def test_the_metrics_are_off_by_default(daemon):
    listening = subprocess.check_output(["ss", "-Hltnp"], text=True)
    assert f"pid={daemon.pid}," not in listening


def test_saves_failures_and_fallbacks_are_counted(start_daemon, address, tmp_path):
    daemon = start_daemon("--metrics-listen", address, "--memory", "6M")

    @on_ranks(1, lambda rank: {"DCPD_JOB": "llama"})
    def _(rank):
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path, state, memory_every=1) as saver:
            train(saver, state, 1, 2)
            began = time.monotonic()
            written = saver.save(3)
            written.result()
            train(saver, state, 4, 4)
            await_root(daemon, snapshots=[4])
            found, since_save = samples(address), time.monotonic() - began
        assert found['staged_step{training_job="llama"}'] == 4
        assert found['durable_step{training_job="llama"}'] == 3
        assert found['last_durable_age_seconds{training_job="llama"}'] <= since_save + 0.002
        assert found['stall_seconds_count{operation="snapshot"}'] == 3
        assert found['stall_seconds_bucket{operation="save",le="+Inf"}'] == 1
        assert found['storage_bytes_total{direction="written"}'] == written.report.bytes
        assert 0 < found["time_to_durable_seconds_sum"] < written.report.seconds + 0.01
        assert 0 < found["memory_busy_bytes"] <= found["memory_limit_bytes"] == 6 << 20

        dcpd.save({"w": numbered(4 << 20)}, tmp_path / "large")
        dcpd.read(tmp_path / "large")
        daemon.fail("pwrite", errno.EIO)
        with raises("Input/output"):
            dcpd.save(state, tmp_path / "failed")

    found = samples(address)
    assert found['fallbacks_total{kind="streamed"}'] == found["load_seconds_count"] == 1
    assert found['failures_total{operation="save"}'] == 1
    wait_until(lambda: "llama" not in fetch(address))


def test_bad_requests_harm_nothing(start_daemon, address):
    start_daemon("--metrics-listen", address)
    host, port = address.split(":")
    with (
        socket.create_connection((host, port)) as silent,
        socket.create_connection((host, port)) as loud,
    ):
        silent.sendall(b"GET /metr")
        loud.sendall(b"\xff" * 50_000)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch(address, "/")
        assert f'dcpd_build_info{{version="{dcpd.__version__}"}} 1' in fetch(address)
    second = [
        BUILD / "bin/dcpd",
        "--listen",
        f"unix:/tmp/dcpd-test-{port}",
        "--metrics-listen",
        address,
    ]
    done = subprocess.run(second, capture_output=True, text=True, timeout=30)
    assert done.returncode == 1 and re.search("--metrics-listen: .*in use", done.stderr)


@needs_prometheus
def test_prometheus_scrapes_the_daemon_and_raises_an_alert(start_daemon, address, tmp_path):
    daemon, web = start_daemon("--metrics-listen", address), f"127.0.0.1:{free_port()}"
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "dcpd", "static_configs": [{"targets": [address]}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))

    def query(text):
        try:
            answer = fetch(web, f"/api/v1/query?query={urllib.parse.quote(text)}")
        except OSError:
            return []
        return json.loads(answer)["data"]["result"]

    name = 'a "name" \\ with\na break'
    flags = (f"--web.listen-address={web}", "--storage.tsdb.path=data", "--log.level=warn")
    server = subprocess.Popen(["prometheus", "--config.file=prometheus.yml", *flags], cwd=tmp_path)
    try:

        @on_ranks(1, lambda rank: {"DCPD_JOB": name})
        def _(rank):
            dcpd.save({"w": numbered(9)}, tmp_path / "step-7")
            (found,) = wait_until(lambda: query("dcpd_durable_step"), 60)
            assert found["metric"]["training_job"] == name.replace("\n", "\\x0a")
            assert found["value"][1] == "7" and not query("ALERTS")
            subprocess.run(
                ["promtool", "check", "metrics"], input=fetch(address).encode(), check=True
            )
            for metric in re.findall(r"dcpd_\w+", ALERTS.read_text()):
                assert query(metric), metric
            for kind in "|".join(re.findall('=~"(.*?)"', ALERTS.read_text())).split("|"):
                assert f'="{kind}"' in fetch(address)
            daemon.fail("pwrite", errno.ENOSPC)
            with raises("No space"):
                dcpd.save({"w": numbered(9)}, tmp_path / "step-8")

        wait_until(lambda: query('ALERTS{alertname="DcpdFailures",alertstate="firing"}'))
    finally:
        server.terminate()
        server.wait()


@needs_prometheus
def test_promtool_passes_the_rules_and_each_fires(tmp_path):
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", ALERTS], check=True)
    series = {
        'up{job="dcpd"}': "0x60",
        'dcpd_last_durable_age_seconds{training_job="a"}': "6000+60x60",
        'dcpd_failures_total{operation="flush"}': "0+1x60",
        'dcpd_fallbacks_total{kind="streamed"}': "0+1x60",
        'dcpd_fallbacks_total{kind="gpu_copy"}': "0+1x60",
        'dcpd_stall_seconds_bucket{le="5"}': "0x60",
        'dcpd_stall_seconds_bucket{le="10"}': "0+1x60",
        'dcpd_stall_seconds_bucket{le="+Inf"}': "0+1x60",
    }
    count = ALERTS.read_text().count("- alert:")
    expected = {
        "expr": 'count(count by (alertname) (ALERTS{alertstate="firing"}))',
        "eval_time": "50m",
        "exp_samples": [{"labels": "{}", "value": count}],
    }
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [expected]}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


def test_a_save_reports_its_bytes_and_where_its_time_went(nodes, tmp_path):
    staged, delay = FORK.Event(), 0.5

    def loop(rank):
        state = {"w": sharded(numbered(3, 100_000))}
        first = dcpd.save(state, tmp_path / "first")
        dist.barrier()
        if rank == 1:
            nodes[1].stall("fsync")
        pending = dcpd.async_save(state, tmp_path / "second")
        assert pending.report is None
        dist.barrier()
        staged.set()
        assert pending.result() is None
        return first, pending.report

    ranks = Ranks(2, loop, spread_over(nodes))
    assert staged.wait(60)
    nodes[1].await_stall("fsync")
    # This is the time that the reports must account for.
    time.sleep(delay)
    nodes[1].mend()
    (first, waited), (_, slow) = ranks.results()
    sizes = [file.stat().st_size for file in sorted((tmp_path / "first").glob("*.safetensors"))]
    assert first.bytes == slow.bytes == sum(sizes) and [first.rank_bytes, slow.rank_bytes] == sizes
    assert slow.write >= delay and waited.write + waited.commit >= delay
    assert 0 < waited.prepare < waited.stall < waited.seconds and min(slow.plan, slow.copy) > 0


def test_messages_go_through_logging(daemon, tmp_path, caplog):
    @on_ranks(2)
    def records(rank):
        caplog.set_level(logging.INFO, "dcpd")
        dcpd.save({"meta": {"w": numbered(1), "unused": 1}}, tmp_path / "step-1")
        with (
            pytest.warns(UserWarning, match="no rank has loaded")
            if rank == 0
            else caplog.at_level(logging.INFO),
            dcpd.Checkpointer(tmp_path, {"meta": {"w": numbered(1)}}) as saver,
        ):
            saver.resume()
        return [(r.levelname, r.getMessage()) for r in caplog.records if r.name == "dcpd"]

    assert [level for level, _ in records[0]] == ["INFO", "WARNING", "INFO"] and not records[1]
    assert re.fullmatch(rf"saved 0.0 MB to {tmp_path}/step-1 in .*stall of .* s", records[0][0][1])
