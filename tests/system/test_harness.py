"""The harness fails a test whose assertions may not have run."""

import os
import pathlib
import signal
import subprocess
import sys
import threading

import dcpd
import pytest
from harness import (
    Daemon,
    Ranks,
    check_embedded_daemons,
    die,
    kill_embedded_daemon,
    on_ranks,
    started_in,
)
from programs import Workout
from waiting import is_running, not_before, once_blocked, wait_until


def fails(pattern):
    return pytest.raises((AssertionError, pytest.fail.Exception), match=pattern)


def be_killed_by_another(rank):
    """Stands for the kernel's out-of-memory killer."""
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("function", "killed", "message"),
    [
        (be_killed_by_another, False, "rank 0 ended with the code -9, and the test did not kill"),
        (be_killed_by_another, True, "rank 0 ended with the code -9, and the test did not kill"),
        (lambda rank: os._exit(0), False, "rank 0 ended with the code 0, and the test did not"),
        (lambda rank: die(), False, "rank 0 was killed, but the test does not expect that"),
        (lambda rank: die(), [1], "rank 0 was killed, but the test does not expect that"),
        (lambda rank: None, True, "rank 0 returned, but the test expects it to be killed"),
    ],
)
def test_a_rank_that_ends_otherwise_than_expected_fails_the_test(function, killed, message):
    with fails(message):
        Ranks(1, function, killed=killed).results()


def test_a_rank_that_is_killed_as_expected_gives_no_result():
    assert Ranks(1, lambda rank: die(), killed=True).results() == [None]
    assert Ranks(1, lambda rank: die(), may_die=True).results() == [None]
    assert Ranks(1, lambda rank: 7, may_die=True).results() == [7]

    ranks = Ranks(1, lambda rank: signal.pause(), killed=[0])
    ranks.kill(0)
    assert ranks.results() == [None]


def test_ranks_whose_results_nobody_took_are_found_and_ended():
    (process,) = Ranks(1, lambda rank: signal.pause()).processes
    assert Ranks.end_uncollected() == 1 and not is_running(process.pid)


@pytest.mark.parametrize("then", ["close", "start"])
def test_a_daemon_that_the_test_did_not_kill_fails_the_test(then):
    daemon = Daemon()
    os.kill(daemon.pid, signal.SIGKILL)
    daemon.process.wait()
    # A kill that comes after the death does not excuse it.
    daemon.kill()
    with fails("the daemon ended with the code -9, and the test did not kill it"):
        getattr(daemon, then)()
    if then == "start":
        with fails("did not kill it"):
            daemon.close()


def test_a_kill_excuses_only_the_process_that_it_killed():
    daemon = Daemon()
    on_ranks(1)(lambda rank: daemon.kill())
    daemon.start()
    os.kill(daemon.pid, signal.SIGKILL)
    with fails("did not kill it"):
        daemon.close()


def test_an_embedded_daemon_that_the_test_did_not_kill_fails_the_test(runtime, tmp_path):
    @on_ranks(1, lambda rank: {"DCPD_IDLE_EXIT": "1min"})
    def _(rank):
        dcpd.save({}, tmp_path)

    (pid,) = started_in(runtime)
    kill_embedded_daemon(runtime, pid)
    check_embedded_daemons(runtime)
    (record,) = runtime.glob("killed-*")
    record.unlink()
    with fails("0 have stopped cleanly and the test has killed 0"):
        check_embedded_daemons(runtime)
    record.touch()


def test_a_c_trainer_that_the_test_did_not_kill_fails_the_test(daemon, tmp_path):
    with Workout(tmp_path, daemon, steps=10**9) as trainer:
        os.kill(trainer.process.pid, signal.SIGKILL)
        with fails("the trainer ended with the code -9"):
            trainer.result()


def test_the_waits_fail_when_their_event_does_not_come():
    released = threading.Event()
    with once_blocked(released.set):
        assert released.wait(30)
    with fails("did not wait"), once_blocked(released.set):
        pass
    with fails("before its time"), not_before(3600):
        pass
    with fails("never came true"):
        wait_until(lambda: False, 0)


SKIPPING = {
    "test_in_the_test.py": "def test(): pytest.skip('first reason')",
    "test_by_a_mark.py": "@pytest.mark.skipif(True, reason='second reason')\ndef test(): pass",
    "test_of_a_module.py": "pytest.skip('third reason', allow_module_level=True)",
}


@pytest.mark.parametrize("forbidden", ["", "1"])
def test_a_skip_fails_the_run_only_where_skips_are_forbidden(tmp_path, forbidden):
    for name, text in SKIPPING.items():
        (tmp_path / name).write_text(f"import pytest\n{text}\n")
    variables = {
        "DCPD_TEST_FORBID_SKIPS": forbidden,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(pathlib.Path(__file__).with_name("support")),
    }
    command = [sys.executable, "-m", "pytest", "-pskips", "-rs", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == bool(forbidden), done.stdout + done.stderr
    assert done.stdout.count("forbids this skip") == 3 * bool(forbidden)
    assert all(f"{nth} reason" in done.stdout for nth in ("first", "second", "third"))
