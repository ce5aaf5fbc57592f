"""Ways for a test to wait for an event, so that its result does not depend on the machine's speed.

The deadlines here only end a test that hangs. No test asserts that something is quick."""

import concurrent.futures
import contextlib
import pathlib
import threading
import time

# The daemon looks at its deadlines and at the ranks' requests this often (HEARTBEAT_MS).
DAEMON_TICK = 0.25


def wait_until(condition, seconds=30):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def _state_of(task):
    try:
        return pathlib.Path(f"/proc/{task}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_running(pid):
    return _state_of(pid) not in (None, "Z")


def is_blocked(task):
    """Whether a process or thread sleeps in the kernel at several looks in a row. A task that only
    lacks a core does not count, so a busy machine does not make this true early."""
    for _ in range(4):
        time.sleep(0.01)
        if _state_of(task) != "S":
            return False
    return True


def await_blocked(process):
    """Waits until a subprocess blocks, and fails if it exits instead."""
    wait_until(lambda: process.poll() is not None or is_blocked(process.pid))
    assert process.poll() is None, "the process did not wait"


@contextlib.contextmanager
def meanwhile(action):
    """Runs `action` in a thread beside the block, and raises its error after the block."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        done = pool.submit(action)
        yield
        done.result()


@contextlib.contextmanager
def once_blocked(release, after=lambda: True):
    """Calls `release` once the code in the block waits, and fails if that code ends without having
    waited. A wait counts only when `after()` has become true."""
    thread, ended = threading.get_native_id(), threading.Event()

    def watch():
        wait_until(lambda: ended.is_set() or (after() and is_blocked(thread)))
        assert not ended.is_set(), "the call did not wait"
        release()

    with meanwhile(watch):
        try:
            yield
        finally:
            ended.set()


@contextlib.contextmanager
def not_before(seconds):
    """Asserts that a timeout of so many seconds does not end the block early."""
    start = time.monotonic()
    yield
    # The product's clock counts whole milliseconds.
    assert time.monotonic() - start >= seconds - 0.002, "the timeout came before its time"


def outlast(seconds):
    """Lets a period of the product pass, for a test that shows that nothing happens at its end.
    No event can stand for that. A slow machine only makes the wait longer, which does no harm."""
    time.sleep(seconds + 2 * DAEMON_TICK)
