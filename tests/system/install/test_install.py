"""Building and installing as a user would, from outside the checkout."""

import json
import os
import pathlib
import platform
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import dcpd
import pytest
import torch.distributed as dist
from cluster import spread_over
from driver import connect
from harness import BUILD, ROOT, built_once, dcpctl, on_ranks, started_in
from runs import assert_stored, await_root, state_at, train
from runs import run as run_ranks
from simulator import round_trip, simulated_gpu
from waiting import wait_until

# The first test that needs the wheel or the Debian package also builds it.
pytestmark = pytest.mark.timeout(1200)

SCRIPT = """
import sys, torch, dcpd
assert dcpd.__file__.startswith(sys.argv[1])
dcpd.save({"w": torch.arange(5)}, "checkpoint")
assert dcpd.read("checkpoint")["w"].tolist() == [0, 1, 2, 3, 4]
loaded = {"w": torch.zeros(5, dtype=torch.int64)}
dcpd.load(loaded, "checkpoint")
assert loaded["w"].tolist() == [0, 1, 2, 3, 4]
own = {line.split()[-1] for line in open("/proc/self/maps") if sys.argv[1] in line}
assert {path.rpartition("/")[2] for path in own} == {"libdcp.so", "_extension.abi3.so"}, own
"""
GLIBC = {"libc", "libm", "libdl", "librt", "libpthread", "ld"}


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
@pytest.mark.long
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
    if not shutil.which("dpkg") or not shutil.which("micromamba"):
        pytest.skip("needs Debian or Ubuntu, and micromamba on PATH")
    monkeypatch.delenv("DCPD_LIBRARY", raising=False)
    return built_once(tmp_path_factory, "build-wheel")


@pytest.fixture
def toolchain(wheel):
    script = 'source deploy/setup.sh && need_toolchain && echo "$toolchain"'
    return pathlib.Path(run("bash", "-c", script, cwd=ROOT).strip())


def can_mount():
    return subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode == 0


def mapped_by(pid):
    lines = pathlib.Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {pathlib.Path(line.split()[-1]) for line in lines if ".so" in line}


def test_the_wheel_needs_only_libc(wheel, runtime, tmp_path):
    tag = f"cp310-abi3-manylinux_2_28_{platform.machine()}"
    assert wheel.name == f"dcpd-{dcpd.__version__}-{tag}.whl"
    target = tmp_path / "target"
    pip_install(wheel, target)
    assert f"Tag: {tag}\n" in next(target.glob("*.dist-info/WHEEL")).read_text()
    for program in ("bin/dcpctl", "dcpd/bin/dcpd", "dcpd/lib/libdcp.so"):
        assert needed_by(target / program) <= GLIBC
        assert "PATH)" not in run("readelf", "-d", target / program)
    extension = target / "dcpd/_extension.abi3.so"
    assert needed_by(extension) <= GLIBC | {"libdcp"}
    assert "PATH)" not in run("readelf", "-d", extension)
    versions = run("readelf", "-V", *target.rglob("*.so*"), target / "dcpd/bin/dcpd")
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", versions))) <= 28
    (crypto,) = target.rglob("libcrypto*")
    assert b'OPENSSLDIR: "/usr/lib/dcpd/ssl"' in crypto.read_bytes()

    if not can_mount():
        pytest.skip("the last checks need the right to make a mount namespace")
    libraries = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
    hidden = ("unshare", "-m", "bash", "-c", HIDE, "-", libraries)
    environment = os.environ | {"PYTHONPATH": str(target)}
    run(*hidden, sys.executable, "-c", SCRIPT, target, cwd=tmp_path, env=environment)
    assert "is sound" in run(*hidden, target / "bin/dcpctl", "verify", tmp_path / "checkpoint")
    assert run(*hidden, target / "bin/dcpd", "--version") == f"dcpd {dcpd.__version__}\n"


def test_the_commands_work_in_a_virtual_environment(wheel, runtime, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    pip = (sys.executable, "-m", "pip", "--python", tmp_path / "bin/python")
    run(*pip, "install", "--no-deps", wheel)
    command = tmp_path / "bin/dcpctl"
    assert json.loads(run(command, "run", "--", command, "status", "--json", cwd=tmp_path))["pid"]

    shutil.rmtree(next(tmp_path.glob("lib/*/site-packages/dcpd/lib/bundled")))
    broken = subprocess.run([tmp_path / "bin/dcpd", "--version"], capture_output=True, text=True)
    assert broken.returncode == 1 and "install the wheel again" in broken.stderr


@pytest.fixture
def on_old_glibc(wheel, toolchain, tmp_path):
    """An installed wheel and a C trainer, whose programs use the loader and libc of the sysroot."""
    target = tmp_path / "old"
    pip_install(wheel, target)
    (glibc,) = toolchain.glob("*/sysroot/lib64")
    (compiler,) = toolchain.glob("bin/*-conda-linux-gnu-gcc")
    library = target / "dcpd/lib"
    (library / "libdcp.so.0").symlink_to("libdcp.so")
    flags = ("-I", target / "dcpd/include", "-L", library, "-ldcp")
    run(compiler, ROOT / "client/examples/trainer.c", *flags, "-o", target / "bin/trainer")
    patchelf = toolchain / "bin/patchelf"
    for program in ("dcpd/bin/dcpd", "bin/dcpctl", "bin/trainer"):
        run(patchelf, "--set-interpreter", glibc / "ld-2.28.so", target / program)
        run(patchelf, "--force-rpath", "--set-rpath", f"{glibc}:{library}", target / program)
    return target


def test_the_wheel_saves_and_loads_on_the_oldest_glibc(
    on_old_glibc, toolchain, runtime, bucket, tmp_path
):
    for root in (tmp_path / "run", bucket.url):
        assert "resumed at step 0" in run(on_old_glibc / "bin/trainer", root, "10")
        assert "resumed at step 10" in run(on_old_glibc / "bin/trainer", root, "20")
        assert "is sound" in run(on_old_glibc / "bin/dcpctl", "verify", root)
    for program in ("dcpd/bin/dcpd", "bin/dcpctl", "bin/trainer"):
        traced = run(on_old_glibc / program, env={"LD_TRACE_LOADED_OBJECTS": "1"})
        assert f"libc.so.6 => {toolchain}/" in traced


def test_the_wheel_saves_over_tls_beside_the_distributions_grpc(
    wheel, on_old_glibc, toolchain, network, authority, start_daemon, tmp_path
):
    target = tmp_path / "target"
    pip_install(wheel, target)
    # What a job's variables bring must not stand in for the bundled libraries.
    libraries = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
    foreign = {"LD_PRELOAD": "libstdc++.so.6 libssl.so.3", "LD_LIBRARY_PATH": libraries}
    kinds = (
        {"program": on_old_glibc / "dcpd/bin/dcpd", "LD_PRELOAD": ""},
        {"program": target / "dcpd/bin/dcpd", **foreign},
        {},
    )
    daemons = [
        start_daemon(
            *("--node", f"node{node}", "--peer-listen", f"{host}:7420"),
            prefix=network.inside(node),
            **authority.issue(f"node{node}", host),
            **kinds[node],
        )
        for node, host in enumerate(network.hosts)
    ]

    def replicated(rank):
        await_root(daemons[rank], replicated=2)

    root, options = tmp_path / "root", {"memory_every": 1, "replicas": 1}
    run_ranks(3, root, 2, spread_over(daemons), before_end=replicated, **options)
    # Now the distribution's gRPC serves, and the wheel's calls.
    assert run_ranks(3, root, 3, spread_over(daemons[::-1]), dim=1, **options)[0] == 2
    assert_stored(root, [2, 3])
    assert all(daemon.status()["bytes_written"] for daemon in daemons)

    mapped = mapped_by(daemons[0].pid)
    assert {"libc-2.28.so", "libdcpd.so"} <= {path.name for path in mapped}
    places = (on_old_glibc, *toolchain.glob("*/sysroot"))
    assert all(any(path.is_relative_to(place) for place in places) for path in mapped), mapped


def test_the_wheel_has_the_notices_of_all_that_is_in_it(wheel):
    with zipfile.ZipFile(wheel) as archive:
        folder = zipfile.Path(archive, "dcpd/licenses/")
        index = (folder / "packages.txt").read_text().splitlines()
        versions = dict(line.split()[:2] for line in index)
        for package in versions:
            assert any("opyright" in notice.read_text() for notice in (folder / package).iterdir())
    pins = (ROOT / "deploy/wheel/toolchain.txt").read_text().partition("\n\n")[2]
    assert dict(pin.split("==") for pin in pins.split()).items() <= versions.items()
    assert {
        "aws-c-s3",
        "s2n",
        "libinih-dev",
        "libjansson-dev",
        "libprotobuf-c-dev",
    } <= versions.keys()


def test_a_missing_notice_fails_the_build(toolchain, tmp_path):
    if not can_mount():
        pytest.skip("needs the right to make a mount namespace")
    record = json.loads(next(toolchain.glob("conda-meta/c-ares-*.json")).read_text())
    hide = 'mount -t tmpfs tmpfs "$1" && mount --bind /dev/null "$2" && exec "$3" "$4"'
    notices = (
        f"{record['extracted_package_dir']}/info/licenses",
        "/usr/share/doc/libinih-dev/copyright",
    )
    build = (ROOT / "deploy/build-wheel", tmp_path)
    done = subprocess.run(
        ["unshare", "-m", "sh", "-c", hide, "-", *notices, *build], capture_output=True, text=True
    )
    assert done.returncode == 1 and not list(tmp_path.iterdir())
    missing = re.findall(r"(\S+) goes into the wheel, but its notice is missing", done.stderr)
    assert missing == ["c-ares", "libinih-dev"], done.stderr


def test_a_program_for_a_newer_glibc_fails_the_tag(tmp_path):
    check = runpy.run_path(ROOT / "deploy/wheel/bundle.py")["check_tag"]
    shutil.copy(BUILD / "bin/dcpctl", tmp_path)
    check("manylinux_2_99_x86_64", tmp_path)
    with pytest.raises(SystemExit, match=r"dcpctl needs GLIBC_2\.\d+, which is more than"):
        check("manylinux_2_17_x86_64", tmp_path)


def test_a_missing_micromamba_is_named(tmp_path):
    for tool in ("bash", "cut", "dirname", "realpath", "sed", "sha256sum", "uname"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    bare = {"PATH": str(tmp_path), "HOME": str(tmp_path)}
    done = subprocess.run([ROOT / "deploy/build-wheel"], env=bare, capture_output=True, text=True)
    assert done.returncode == 1 and "Install micromamba and put it on PATH" in done.stderr


def test_the_debian_package_has_the_notices_of_what_is_linked_in(tmp_path_factory):
    if not shutil.which("dpkg"):
        pytest.skip("needs Debian or Ubuntu")
    files = run("dpkg", "--contents", built_once(tmp_path_factory, "build-deb"))
    for package in ("libprotobuf-c-dev", "libxxhash-dev"):
        assert f"/usr/share/doc/dcpd/licenses/{package}.txt\n" in files


def test_an_upgrade_harms_no_running_embedded_daemon(wheel, simulator, runtime, tmp_path):
    """The daemon first needs a CUDA worker, gRPC and TLS after its files have been removed."""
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
