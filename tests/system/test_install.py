"""Building and installing as a user would, from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import ROOT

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
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        target,
        f"git+file://{source}",
    )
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
    needed = set(re.findall(r"NEEDED.*\[(\w+)", run("readelf", "-d", library)))
    assert needed <= {"libc", "libdl", "libpthread", "ld"}
    exported = set(re.findall(r" [TDBR] (\w+)", run("nm", "-D", "--defined-only", library)))
    header = (ROOT / "client/include/dcp.h").read_text()
    assert exported == set(
        re.findall(r"^(?!static|typedef)\w[\w *]*?\b(dcp_\w+)\(", header, re.MULTILINE)
    )


@pytest.mark.usefixtures("runtime")
def test_c_and_cpp_programs_build_against_a_cmake_install(source, tmp_path):
    build, prefix = tmp_path / "build", tmp_path / "prefix"
    options = ("-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_INSTALL_LIBDIR=lib")
    run("cmake", "-S", source, "-B", build, "-G", "Ninja", *options)
    run("cmake", "--build", build)
    run("cmake", "--install", build, "--prefix", prefix)
    shutil.rmtree(build)

    flags = (f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-ldcp")
    strict = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")
    run(
        "cc",
        "-std=c11",
        *strict,
        source / "client/examples/trainer.c",
        *flags,
        "-o",
        tmp_path / "c",
    )
    assert "resumed at step 0" in run(tmp_path / "c", tmp_path / "checkpoint", "10")
    program = "#include <dcp.h>\nint main() { return dcp_dtype_size(DCP_FLOAT32) != 4; }"
    run("c++", "-xc++", *strict, "-", *flags, "-o", tmp_path / "cpp", input=program)
    run(tmp_path / "cpp")
