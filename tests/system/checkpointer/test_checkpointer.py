"""The Checkpointer, and saves that are asked for from outside."""

import itertools
import json
import pathlib
import random
import subprocess
import sys
import time

import dcpd
import pytest
import torch
from cluster import free_port, spread_over
from harness import (
    BUILD,
    FORK,
    ROOT,
    Ranks,
    assert_same,
    dcpctl,
    die,
    long,
    numbered,
    on_ranks,
    raises,
    sharded,
)
from small_model import build, train
from waiting import not_before, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:steps .* were not saved")


def test_a_run_that_is_killed_and_resumed_ends_the_same(daemon, tmp_path):
    def run(root, last):
        def loop(rank):
            state = build(0)
            with dcpd.Checkpointer(root, state, every=2) as checkpointer:
                resumed = checkpointer.resume()
                for step in range(resumed + 1, 8):
                    torch.manual_seed(step)
                    train(state, 1)
                    checkpointer.step(step)
                    if step == last:
                        die()
                checkpointer.save(7)
            return resumed

        return Ranks(2, loop, killed=last is not None).results()

    assert run(tmp_path / "undisturbed", None) == [0, 0]
    run(tmp_path / "killed", 4)
    assert run(tmp_path / "killed", None) == [4, 4]
    assert dcpd.steps(tmp_path / "killed") == [2, 4, 6, 7]

    @on_ranks(1)
    def _(rank):
        assert_same(
            dcpd.read(tmp_path / "killed/step-7"), dcpd.read(tmp_path / "undisturbed/step-7")
        )


def test_resume_takes_the_newest_committed_step_only(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        for name, step in {
            "step-9": 9,
            "step-10": 10,
            "step-100.backup": 100,
            "old-step-11": 11,
        }.items():
            dcpd.save({"step": step}, tmp_path / name)
        (tmp_path / "step-12").mkdir()
        (tmp_path / "step-13").touch()
        state = {"step": 0}
        with (
            pytest.warns(match="steps 11 to 12 were not saved"),
            dcpd.Checkpointer(tmp_path, state) as saver,
        ):
            assert saver.resume() == state["step"] == 10
            saver.step(12)
        assert dcpd.steps(tmp_path) == [9, 10] and dcpd.steps(tmp_path / "nowhere") == []


def test_misuse_and_failure_are_named(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        for every, message in (
            ("soon", "every: 'soon' is not a time"),
            (0, "every is 0"),
            (2.5, "every is 2.5"),
        ):
            with raises(message):
                dcpd.Checkpointer(tmp_path, {}, every=every)
        with raises("'optim' is an optimizer's state_dict"):
            dcpd.Checkpointer(tmp_path, {"optim": build(0)["optim"].state_dict()})
        saver = dcpd.Checkpointer(tmp_path, {"w": numbered(3)}, every=5)
        daemon.stall()
        saver.step(6)
        with raises("must count upwards"):
            saver.step(6)
        daemon.fail("pwrite", 28)
        with raises("step-6 failed.*No space left"):
            saver.close()
        with raises("closed"):
            saver.step(7)
        assert "not counting steps" in dcpctl("save", check=False).stderr


def run_until_stopped(root, started, **options):
    """Ranks of uneven speed that never wait for each other."""

    def loop(rank):
        rng, state = random.Random(rank), {"steps": {rank: 0}, "w": sharded(numbered(9))}
        with dcpd.Checkpointer(root, state, **options) as checkpointer:
            started.wait(60)
            for step in itertools.count(1):
                time.sleep(rng.random() * 0.002 * rank if step % 7 else 0.004)
                state["steps"][rank] = step
                checkpointer.step(step)
                if checkpointer.should_stop:
                    return step

    return loop


def assert_one_step_each(root, ranks):
    @on_ranks(1)
    def _(rank):
        for step in dcpd.steps(root):
            assert dcpd.read(root / f"step-{step}", "steps")["steps"] == dict.fromkeys(
                range(ranks), step
            )


@pytest.mark.parametrize("count", [20, long(100)])
def test_many_saves_that_are_asked_for(nodes, tmp_path, count):
    started, asked = FORK.Barrier(4), []
    ranks = Ranks(3, run_until_stopped(tmp_path, started), spread_over(nodes))
    try:
        started.wait(60)
        wait_until(lambda: dcpctl("save", "--wait", check=False).returncode == 0)
        for number in range(count):
            address = ("--address", nodes[number % 3].address)
            # Some requests pile up ahead of the slowest rank.
            if number % 10 == 0:
                assert "will save" in dcpctl("save", *address).stdout
            last = ["--stop"] * (number == count - 1)
            asked.append(json.loads(dcpctl("save", "--wait", "--json", *address, *last).stdout))
            assert asked[-1]["path"] == f"{tmp_path}/step-{asked[-1]['step']}"
            assert asked[-1]["step"] in dcpd.steps(tmp_path)
    finally:
        stopped = ranks.results(30)
    assert stopped == [asked[-1]["step"]] * 3 and len({reply["step"] for reply in asked}) == count
    assert_one_step_each(tmp_path, 3)


def test_saving_by_the_clock(nodes, tmp_path):
    started = FORK.Barrier(3)
    ranks = Ranks(2, run_until_stopped(tmp_path, started, every="300ms"), spread_over(nodes))
    try:
        # The first save may be due at once, and each of the others comes a period later.
        with not_before(3 * 0.3):
            started.wait(60)
            wait_until(lambda: len(dcpd.steps(tmp_path)) >= 4)
        dcpctl("save", "--stop", "--address", nodes[1].address)
    finally:
        ranks.results(30)
    assert_one_step_each(tmp_path, 2)


def test_a_request_fails_when_training_ends_before_its_step(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        with dcpd.Checkpointer(tmp_path, {}) as checkpointer:
            checkpointer.step(1)
            assert "from 2 on" in dcpctl("save").stdout
            command = [BUILD / "bin" / "dcpctl", "save", "--wait"]
            waiting = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            daemon.await_request(waiting)
        assert "stopped training before" in waiting.communicate(timeout=20)[1]

    assert "no job other is running" in dcpctl("save", "--job", "other", check=False).stderr


def test_a_plain_grpc_client_drives_the_c_example(start_daemon, authority, tmp_path):
    address, files = f"127.0.0.1:{free_port()}", authority.issue("operator")
    daemon = start_daemon("--peer-listen", address, **authority.issue("node"))
    generate = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}", f"--python_out={tmp_path}"]
    schemas = [f"proto/{name}.proto" for name in ("control", "status")]
    subprocess.run([*generate, f"--grpc_python_out={tmp_path}", *schemas], check=True)
    trainer = subprocess.Popen([BUILD / "bin" / "example-trainer", tmp_path / "run", str(10**9)])

    def drive(rank):
        sys.path.insert(0, str(tmp_path))
        import grpc
        from grpc_health.v1 import health_pb2, health_pb2_grpc

        from proto import control_pb2, control_pb2_grpc

        ca, certificate, key = (pathlib.Path(file).read_bytes() for file in files.values())
        options = [("grpc.enable_http_proxy", 0)]
        channel = grpc.secure_channel(
            address, grpc.ssl_channel_credentials(ca, key, certificate), options
        )
        health = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=20
        )
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        control = control_pb2_grpc.ControlStub(channel)
        wait_until(
            lambda: any(job.saves for job in control.Status(control_pb2.StatusRequest()).jobs)
        )
        assert control.Status(control_pb2.StatusRequest()).pid == daemon.pid
        assert control.Flush(control_pb2.FlushRequest(), timeout=60).path == bytes(tmp_path / "run")
        with pytest.raises(grpc.RpcError) as caught:
            control.Save(control_pb2.SaveRequest(job="other"), timeout=20)
        assert caught.value.code() == grpc.StatusCode.NOT_FOUND

        anonymous = grpc.secure_channel(address, grpc.ssl_channel_credentials(ca), options)
        with pytest.raises(grpc.RpcError):
            control_pb2_grpc.ControlStub(anonymous).Status(control_pb2.StatusRequest(), timeout=20)
        step = control.Save(control_pb2.SaveRequest(wait=True, stop=True), timeout=60).step
        assert dcpd.read(tmp_path / "run", "step") == {"step": step}

    try:
        Ranks(1, drive).results()
        assert trainer.wait(60) == 0
    finally:
        trainer.kill()


def test_flush_waits_for_the_saves_in_flight(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        daemon.stall()
        for name in "ab":
            dcpd.async_save({"w": numbered(3)}, tmp_path / name)
        flush = subprocess.Popen(
            [BUILD / "bin" / "dcpctl", "flush"], stdout=subprocess.PIPE, text=True
        )
        daemon.await_request(flush)
        daemon.mend()
        assert "is durable" in flush.communicate(timeout=20)[0]
        assert all((tmp_path / name / "manifest.dcpd").exists() for name in "ab")
