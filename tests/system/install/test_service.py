"""The Debian package, installed under a real systemd."""

import contextlib
import json
import re
import shutil
import time

import dcpd
import pytest
from harness import FORK, ROOT, Ranks, assert_same, built_once, die
from runs import assert_stored, await_root, state_at, train
from systemd import Machine
from waiting import outlast, wait_until

# The first test also builds the package.
pytestmark = pytest.mark.timeout(1200)

NOBODY, OTHER = 65534, 65533
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")


@pytest.fixture
def package(tmp_path_factory):
    if not shutil.which("dpkg"):
        pytest.skip("needs Debian or Ubuntu")
    return built_once(tmp_path_factory, "build-deb")


@pytest.fixture
def machine(package, monkeypatch):
    with contextlib.closing(Machine()) as machine:
        machine.await_boot()
        machine.run("dpkg", "-i", shutil.copy(package, machine.folder))
        monkeypatch.setenv("DCPD_ADDRESS", machine.address)
        yield machine


def build_trainer(machine):
    source = shutil.copy(ROOT / "client/examples/resilient.c", machine.folder)
    flags = machine.run("pkg-config", "--cflags", "--libs", "dcp").stdout.split()
    machine.run("cc", "-std=c11", *STRICT, source, *flags, "-o", machine.folder / "resilient")
    return machine.folder / "resilient"


def test_snapshots_outlive_a_crash_and_a_restart_and_a_stop_flushes(machine, tmp_path):
    barrier = FORK.Barrier(3)

    def loop(rank):
        state = state_at(0)
        saver = dcpd.Checkpointer(tmp_path, state, memory_every=1)
        for last in (20, 40, 60):
            train(saver, state, last - 19, last)
            barrier.wait(60)
            barrier.wait(60)
            if last == 60:
                die()
            state |= state_at(-1)
            assert (saver.resume(), saver.resumed_from) == (last, "memory")
            assert_same(state, state_at(last))

    machine.run("systemctl", "start", "dcpd.socket")
    assert machine.show("ActiveState") == "inactive"
    ranks = Ranks(2, loop, lambda rank: {"DCPD_JOB": "llama"}, killed=True)
    commands = (["kill", "--signal=KILL"], ["restart"], ["stop", "dcpd.socket"])
    try:
        for turn, command in enumerate(commands, 1):
            barrier.wait(60)
            await_root(machine, snapshots=[20 * turn])
            # These are the root, two snapshot buffers, a manifest and a record, all of this step.
            wait_until(lambda: machine.show("NFileDescriptorStore") == "5")
            pid = machine.show("MainPID")
            machine.run("systemctl", *command, "dcpd.service")
            if "stop" in command:
                assert dcpd.steps(tmp_path)[-1] == 60 and machine.show("Result") == "success"
            wait_until(lambda pid=pid: machine.show("MainPID") != pid)
            barrier.wait(60)
    finally:
        ranks.results()
    machine.run("systemctl", "start", "dcpd.service")
    assert not machine.status()["roots"]
    assert_stored(tmp_path, [20, 40, 60])

    (entry,) = machine.journal("DCPD_JOB=llama", "DCPD_STEP=60")
    assert (entry["MESSAGE"], entry["PRIORITY"]) == (
        f"job llama: flushed step 60 to {tmp_path}",
        "6",
    )
    assert "rank 1 of 2" in machine.journal("DCPD_JOB=llama", "DCPD_RANK=1")[0]["MESSAGE"]


def test_a_restart_in_mid_training_fails_no_step(machine, tmp_path):
    restarted, step_of = FORK.Event(), FORK.Value("q", 0)

    def loop(rank):
        state, step, end = state_at(0), 0, None
        with dcpd.Checkpointer(tmp_path, state, memory_every=1) as saver:
            while step != end:
                step_of.value = step = step + 1
                train(saver, state, step, step)
                end = end or (step + 20 if restarted.is_set() else None)
        return step

    machine.run("systemctl", "start", "dcpd.socket")
    ranks = Ranks(1, loop)
    try:
        for _ in range(3):
            target = step_of.value + 20
            wait_until(lambda target=target: step_of.value > target)
            machine.run("systemctl", "restart", "dcpd.service")
    finally:
        restarted.set()
        (last,) = ranks.results()
    assert len(dcpd.steps(tmp_path)) == 4 and dcpd.steps(tmp_path)[-1] == last
    assert_stored(tmp_path, dcpd.steps(tmp_path))


def test_each_user_has_a_daemon_and_finds_it(machine):
    trainer, unit = build_trainer(machine), "dcpd@nobody.service"
    machine.run("tee", "-a", "/etc/dcpd/dcpd.conf", input="[user nobody]\nmemory = 64M\n")
    machine.run("systemctl", "enable", "--now", "dcpd.socket", "dcpd@nobody.socket")
    machine.run(trainer, machine.folder / "run", "30", user=NOBODY)
    assert (machine.folder / "run/step-30/manifest.dcpd").stat().st_uid == NOBODY
    status = json.loads(machine.run("dcpctl", "status", "--json", user=NOBODY).stdout)
    assert (str(status["pid"]), status["memory"]["limit"]) == (
        machine.show("MainPID", unit),
        64 << 20,
    )
    assert machine.show("ActiveState") == "inactive"
    doctor = machine.run("dcpctl", "doctor", "--size", "1M", machine.folder, user=NOBODY).stdout
    assert f"dcpd (pid {status['pid']})" in doctor and re.search("direct I/O +ok", doctor)

    # The socket's mode keeps other users out. Where the mode does not, the daemon refuses them.
    socket = ("dcpctl", "status", "--address", "unix:/run/dcpd/dcpd@nobody.sock")
    assert "Permission denied" in machine.run(*socket, user=OTHER, check=False).stderr
    assert "a dcpd serves one user" in machine.run(*socket, check=False).stderr
    machine.run("chmod", "666", "/run/dcpd/dcpd.sock")
    refused = machine.run(*socket[:3], "/run/dcpd/dcpd.sock", user=OTHER, check=False)
    assert refused.returncode == 1 and "a dcpd serves one user" in refused.stderr

    machine.run("dpkg", "-i", next(machine.folder.glob("*.deb")))
    assert machine.show("MainPID", unit) == str(status["pid"])
    assert "64M" in machine.run("cat", "/etc/dcpd/dcpd.conf").stdout
    doctor = machine.run("dcpctl", "doctor", "--size", "1M", machine.folder, user=NOBODY).stdout
    assert "its file has been replaced" in doctor and "restart the daemon" in doctor
    machine.run("dpkg", "--purge", "dcpd")
    assert machine.show("ActiveState", unit) == "inactive"
    assert "dcpd" not in machine.run("find", "/etc/systemd/system").stdout


def test_an_idle_daemon_sleeps_and_the_watchdog_replaces_one_that_hangs(machine):
    def wakings(pid):
        text = machine.run("sh", "-c", f"cat /proc/{pid}/task/*/status").stdout
        return sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", text)))

    machine.run("systemctl", "start", "dcpd.service")
    pid = machine.show("MainPID")
    assert machine.show("StatusText") == "Listening on unix:/run/dcpd/dcpd.sock"
    before = wakings(pid)
    # The wakings are counted over this time.
    time.sleep(2)
    assert wakings(pid) - before <= 2
    resident = re.search(r"VmRSS:\s+(\d+)", machine.run("cat", f"/proc/{pid}/status").stdout)
    assert int(resident[1]) < 30 * 1024

    machine.add_unit_file("dcpd.service.d/quick.conf", "[Service]\nWatchdogSec=2\n")
    machine.run("systemctl", "daemon-reload")
    machine.run("systemctl", "restart", "dcpd.service")
    pid = machine.show("MainPID")
    outlast(2)
    assert machine.show("MainPID") == pid
    machine.run("systemctl", "kill", "--signal=STOP", "dcpd.service")
    wait_until(lambda: machine.show("MainPID") not in (pid, "0"))
    assert machine.show("NRestarts") == "1" and machine.status()["pid"] != int(pid)


def test_units_pages_and_build_files_are_sound(machine):
    units = ("dcpd.service", "dcpd.socket", "dcpd@daemon.service", "dcpd@daemon.socket")
    verify = 'mount -t tmpfs tmpfs /tmp && TMPDIR= systemd-analyze verify --man=no "$@"'
    verified = machine.run("unshare", "-m", "sh", "-c", verify, "-", *units)
    assert "dcpd" not in verified.stdout + verified.stderr
    assert "The settings are sound." in machine.run("dcpd", "--check-config").stdout
    for page in ("man1/dcpctl.1", "man5/dcpd.conf.5", "man8/dcpd.8"):
        assert not machine.run("groff", "-man", "-ww", "-z", f"/usr/share/man/{page}").stderr

    project = machine.folder / "project"
    project.mkdir()
    shutil.copy(ROOT / "client/examples/trainer.c", project / "trainer.c")
    (project / "size.cpp").write_text(
        "#include <dcp.h>\nint main() { return dcp_dtype_size(DCP_FLOAT32) != 4; }\n"
    )
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(user C CXX)\n"
        "find_package(dcp 0.3 REQUIRED)\n"
        f"link_libraries(dcp::dcp)\nadd_compile_options({' '.join(STRICT)})\n"
        "add_executable(trainer trainer.c)\nadd_executable(size size.cpp)\n"
    )
    machine.run("cmake", "-S", project, "-B", project, "-G", "Ninja")
    machine.run("cmake", "--build", project)
    machine.run(project / "size")
    assert "[libdcp.so.0]" in machine.run("readelf", "-d", project / "size").stdout
    machine.run("systemctl", "start", "dcpd.socket")
    assert "resumed at step 0" in machine.run(project / "trainer", project / "saved", "10").stdout
    assert "resumed at step 10" in machine.run(project / "trainer", project / "saved", "20").stdout
