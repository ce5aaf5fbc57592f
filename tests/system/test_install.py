"""Building and installing as a user would, from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import dcpd
import pytest
import torch.distributed as dist
from driver import connect
from harness import BUILD, ROOT, built_once, dcpctl, on_ranks, started_in, wait_until
from runs import assert_stored, state_at, train
from simulator import simulated_gpu
from test_gpu import round_trip

SCRIPT = """
import sys, torch, dcpd
assert dcpd.__file__.startswith(sys.argv[1])
dcpd.save({"w": torch.arange(5)}, "checkpoint")
assert dcpd.read("checkpoint")["w"].tolist() == [0, 1, 2, 3, 4]
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip_install(what, target):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, what)


def needed_by(program):
    return set(re.findall(r"NEEDED.*\[(\w+)", run("readelf", "-d", program)))


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".git", "build", "__pycache__", ".*_cache")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


@pytest.mark.usefixtures("runtime")
def test_pip_installs_from_git_without_the_cuda_toolkit(source, tmp_path, monkeypatch):
    monkeypatch.delenv("DCPD_LIBRARY", raising=False)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init",), ("add", "."), ("commit", "-m", "A copy to install from")):
        run(*git, *step)
    target = tmp_path / "target"
    toolkits = ["/usr/local/cuda/include", "/usr/include/cuda"]
    toolkits += [f"{os.environ[n]}/include" for n in ("CUDA_HOME", "CUDA_PATH") if n in os.environ]
    monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_IGNORE_PATH=" + ";".join(toolkits))
    monkeypatch.setenv("SKBUILD_BUILD_DIR", str(tmp_path / "build"))
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "Debug")
    pip_install(f"git+file://{source}", target)
    assert re.search(
        "CUDA_INCLUDE:PATH=.*/nvidia/", (tmp_path / "build/CMakeCache.txt").read_text()
    )

    run(
        sys.executable,
        "-c",
        SCRIPT,
        target,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(target)},
    )
    assert "is sound" in run(target / "bin" / "dcpctl", "verify", tmp_path / "checkpoint")
    assert run(target / "bin" / "dcpd", "--version").startswith("dcpd ")

    library = target / "dcpd" / "lib" / "libdcp.so"
    assert needed_by(library) <= {"libc", "libdl", "libpthread", "ld"}
    exported = set(re.findall(r" [TDBR] (\w+)", run("nm", "-D", "--defined-only", library)))
    header = (ROOT / "client/include/dcp.h").read_text()
    assert exported == set(
        re.findall(r"^(?!static|typedef)\w[\w *]*?\b(dcp_\w+)\(", header, re.MULTILINE)
    )


HIDE = """
for library in "$1"/lib{grpc*,gpr,uv,jansson,event*,inih}.so.*; do
    mount --bind /dev/null "$library" || exit
done
shift
exec "$@"
"""


@pytest.fixture
def wheel(tmp_path_factory, monkeypatch):
    if not shutil.which("dpkg"):
        pytest.skip("needs Debian or Ubuntu")
    monkeypatch.delenv("DCPD_LIBRARY", raising=False)
    return built_once(tmp_path_factory, "build-wheel")


def test_the_wheel_needs_only_libc(wheel, runtime, tmp_path):
    assert re.fullmatch(r"dcpd-[\d.]+-py3-none-manylinux_\w+\.whl", wheel.name)
    target = tmp_path / "target"
    pip_install(wheel, target)
    for program in ("bin/dcpd", "bin/dcpctl", "dcpd/bin/dcpd", "dcpd/lib/libdcp.so"):
        assert needed_by(target / program) <= {"libc", "libm", "ld"}
    assert (target / "dcpd/licenses/libgrpc-dev.txt").stat().st_size

    hidden = ()
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode == 0:
        libraries = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
        hidden = ("unshare", "-m", "bash", "-c", HIDE, "-", libraries)
    environment = os.environ | {"PYTHONPATH": str(target)}
    run(*hidden, sys.executable, "-c", SCRIPT, target, cwd=tmp_path, env=environment)
    assert "is sound" in run(*hidden, target / "bin/dcpctl", "verify", tmp_path / "checkpoint")


def test_an_upgrade_harms_no_running_embedded_daemon(wheel, simulator, runtime, tmp_path):
    """Whatever the daemon does first after its files have gone: a CUDA worker, gRPC and TLS."""
    target = tmp_path / "target"
    pip_install(wheel, target)
    variables = {
        "DCPD_PROGRAM": str(target / "dcpd/bin/dcpd"),
        "LD_LIBRARY_PATH": str(BUILD / "simulator"),
    }

    def on_two_nodes(rank):
        return variables | {"DCPD_RUNTIME_DIR": str(runtime / str(rank))}

    def upgrade(rank):
        if rank == 0:
            shutil.rmtree(target)
        dist.barrier()
        round_trip(simulated_gpu(), connect(), tmp_path / f"gpu-{rank}", "plain")
        status = json.loads(dcpctl("status", "--json").stdout)
        assert any(job["gpu_bytes"]["ipc"] for job in status["jobs"])
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path / "root", state, memory_every=1, replicas=1) as saver:
            train(saver, state, 1, 1)
            wait_until(lambda: '"replicated": 1' in dcpctl("status", "--json").stdout)
            if rank == 0:
                pip_install(wheel, target)
            dist.barrier()
            train(saver, state, 2, 2)

    @on_ranks(2, on_two_nodes)
    def _(rank):
        dcpd.save({}, tmp_path / f"first-{rank}", no_dist=True)
        dist.barrier()
        upgrade(rank)

    assert len(started_in(runtime)) == 2
    assert_stored(tmp_path / "root", [2])
