import contextlib
import gc
import os
import pathlib
import subprocess
import tempfile

import pytest
import torch
import torch._dynamo  # Slow to import, and otherwise imported anew by each rank.

pytest.register_assert_rewrite("harness", "programs", "raw", "runs", "waiting")

from buckets import NO_ACCOUNT, Bucket, Server  # noqa: E402
from cluster import Authority, Network  # noqa: E402
from fd_store import FdStore  # noqa: E402
from harness import Daemon, Ranks, check_embedded_daemons  # noqa: E402
from simulator import Simulator, real_driver_is_loaded  # noqa: E402
from skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: E402, F401

# A thread pool would not survive the fork of a rank.
torch.set_num_threads(1)


def pytest_collection_finish():
    # The imported frameworks stay for the whole run, and scanning them slows the garbage collector.
    gc.freeze()


def pytest_unconfigure():
    # Triton reports objects that are still frozen at the exit as leaks.
    gc.unfreeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        result = yield
    finally:
        uncollected = Ranks.end_uncollected()
    assert not uncollected, "the test has not called results() on its ranks, so they could not fail"
    return result


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    kept = ("DCPD_ENVIRONMENT", "DCPD_LIBRARY", "DCPD_TEST_BUILD")
    for name in list(os.environ):
        if name.startswith(("DCPD_", "AWS_")) and name not in kept:
            monkeypatch.delenv(name)
    for name, value in NO_ACCOUNT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("DCPD_TIMEOUT", "60s")
    monkeypatch.setenv("DCPD_CONFIG", os.devnull)
    # No test reaches the user's own daemon by accident.
    monkeypatch.setenv("DCPD_ADDRESS", "unix:/nonexistent/dcpd-test")


@pytest.fixture
def start_daemon(monkeypatch):
    """Each call starts a daemon, which the ranks that start afterwards use."""
    daemons = []

    def start(*flags, **options):
        daemons.append(Daemon(*flags, **options))
        monkeypatch.setenv("DCPD_ADDRESS", daemons[-1].address)
        return daemons[-1]

    yield start
    failures = []
    for daemon in daemons:
        try:
            daemon.close()
        except Exception as failure:
            failures.append(failure)
    if failures:
        raise failures[0]


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def runtime(monkeypatch):
    """A private place for embedded daemons, which are gone again afterwards."""
    with tempfile.TemporaryDirectory(prefix="dcpd-test-") as folder:
        monkeypatch.delenv("DCPD_ADDRESS")
        monkeypatch.setenv("DCPD_RUNTIME_DIR", folder)
        monkeypatch.setenv("DCPD_IDLE_EXIT", "1s")
        yield pathlib.Path(folder)
        check_embedded_daemons(pathlib.Path(folder))


@pytest.fixture
def new_fd_store():
    """Each call makes an fd store, for start_daemon(store=...)."""
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(FdStore()))


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def bucket(s3_server, tmp_path_factory, monkeypatch):
    """An empty bucket, which new processes reach through its relay."""
    with contextlib.closing(Bucket(s3_server, tmp_path_factory.mktemp("relay"))) as bucket:
        monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.relay.url)
        yield bucket


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8M", "tmpfs", tmp_path]).returncode:
        pytest.skip("needs the right to mount")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.fixture
def network():
    network = Network(3)
    yield network
    network.close()


@pytest.fixture
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def start_services(network, authority, start_daemon):
    """Starts a daemon on each of the network's nodes, with mutual TLS."""
    return lambda *flags: [
        start_daemon(
            *("--node", f"node{node}", "--peer-listen", f"{host}:7420", *flags),
            prefix=network.inside(node),
            **authority.issue(f"node{node}", host),
        )
        for node, host in enumerate(network.hosts)
    ]


@pytest.fixture
def nodes(start_daemon):
    """Three daemons without settings, which meet on loopback with keys of the job's own."""
    return [start_daemon("--node", f"node{node}") for node in range(3)]


@pytest.fixture
def simulator(tmp_path_factory, monkeypatch):
    """The simulated CUDA driver. A test must name it before the daemons that are to use it."""
    if real_driver_is_loaded():
        pytest.skip("the real driver is loaded")
    simulator = Simulator(tmp_path_factory.mktemp("simulator"))
    monkeypatch.setenv("DCPD_SIM_FOLDER", str(simulator.folder))
    monkeypatch.setenv("DCPD_SIM_DEVICES", "0,1,2")
    yield simulator
    simulator.check()
