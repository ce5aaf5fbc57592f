"""The targets of tests/fuzz. An input that has ever failed is kept in tests/fuzz/found/TARGET."""

import os
import pathlib
import random
import re
import shutil
import subprocess
import tempfile

import dcpd
import pytest
from dcpd import _values
from harness import BUILD, LONG, ROOT, SANITIZER_OPTIONS
from programs import build_with
from seeds import TARGETS, VALUES

FOUND = ROOT / "tests" / "fuzz" / "found"
SECONDS = int(os.environ.get("FUZZ_SECONDS", 600))


def write_corpus(target, start_daemon, tmp_path, corpus):
    (folder := tmp_path / "work").mkdir()
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[target](start_daemon, folder)):
        (corpus / f"seed-{number}").write_bytes(seed)
    for found in FOUND.glob(f"{target}/*"):
        shutil.copy(found, corpus)
    return sorted(corpus.glob("seed-*"))


def fuzz(build, target, *arguments):
    """Runs a target in a folder in memory, since a daemon syncs. Returns the target's output."""
    # A size that an input claims must meet a failed allocation, and not the sanitizer's report.
    options = f"{SANITIZER_OPTIONS['ASAN_OPTIONS']}:max_allocation_size_mb=256"
    variables = {"DCPD_FUZZ_TARGET": target, "ASAN_OPTIONS": options}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        done = subprocess.run(
            [build / "bin" / "fuzz", *arguments],
            cwd=folder,
            env=os.environ | SANITIZER_OPTIONS | variables,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        for last in pathlib.Path(folder).glob("input") if done.returncode else ():
            shutil.copy(last, build / f"failed-{target}")
    assert done.returncode == 0, f"the input is in {build}\n{done.stderr[-8000:]}"
    return done.stderr


@pytest.mark.parametrize("target", TARGETS)
def test_seeded_mutations_do_no_harm(start_daemon, tmp_path, target):
    seeds = write_corpus(target, start_daemon, tmp_path, tmp_path / "corpus")
    assert "refused" not in fuzz(BUILD, target, "0", *seeds)
    fuzz(BUILD, target, "25" if target in ("frames", "peers") else "1000", *seeds)
    if found := sorted(FOUND.glob(f"{target}/*")):
        fuzz(BUILD, target, "0", *found)


@pytest.mark.parametrize("target", [pytest.param(target, marks=LONG) for target in TARGETS])
def test_libfuzzer_finds_nothing(start_daemon, tmp_path, target):
    """The corpus grows from run to run."""
    options = ["-DCMAKE_C_COMPILER=clang", "-DDCPD_FUZZ=ON", "-DDCPD_SANITIZE=address,undefined"]
    build = build_with("fuzz", ["fuzz"], *options)
    write_corpus(target, start_daemon, tmp_path, corpus := build / "corpus" / target)
    flags = [f"-max_total_time={SECONDS}", "-timeout=60", "-malloc_limit_mb=1000000000"]
    flags += ["-close_fd_mask=2", "-max_len=65536", f"-artifact_prefix={build}/{target}-"]
    output = fuzz(build, target, *flags, corpus)
    runs, edges = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", output).groups()
    print(f"\n{target}: {runs} inputs, {edges} edges")


def test_python_decodes_a_damaged_value_or_says_why_not():
    rng, refused = random.Random(0), 0
    for encoded in [_values.encode(value, (), False) for value in VALUES[1:]] * 400:
        damaged = bytearray(encoded)
        damaged[rng.randrange(len(damaged))] = rng.choice([0, 255, *encoded])
        try:
            _values.decode(bytes(damaged), ("x",), False)
        except dcpd.CheckpointError as error:
            refused += "cannot load 'x'" in str(error)
    assert 500 < refused < 2000
