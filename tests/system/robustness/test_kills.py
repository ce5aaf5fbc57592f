"""A job on three nodes, with GPU shards on the simulated driver, under random kills, stops and
partitions."""

import collections
import contextlib
import os
import pathlib
import random
import signal
import time

import dcpd
import pytest
from cluster import free_port
from harness import LONG, dcpctl, on_ranks
from programs import Workout
from waiting import is_running, wait_until

# A process that is stopped for the longest pause is given up, and comes back all the same.
PAUSES, TIMES = (0.01, 0.05, 0.2, 0.2, 1.6), {"DCPD_SILENCE": "1s", "DCPD_TIMEOUT": "4s"}
DEADLINE = 90


class Job:
    """What a launcher does, except that it never ends a rank: each must find out by itself."""

    def __init__(self, root, daemons, coordinator):
        self.root, self.daemons, self.coordinator = root, daemons, coordinator
        self.ranks, self.running = [], contextlib.ExitStack()
        self.attempts = self.durable = 0

    def launch(self, steps=10**9, variables=TIMES):
        self.attempts += 1
        settings = {"ranks": 3, "attempt": self.attempts, "coordinator": self.coordinator}
        settings |= {"steps": steps, "every": 4, "gpu": 1}
        self.ranks = [
            self.running.enter_context(Workout(self.root, daemon, variables, rank=rank, **settings))
            for rank, daemon in enumerate(self.daemons)
        ]

    def collect(self):
        with self.running:
            codes = [rank.result(DEADLINE) for rank in self.ranks]
            resumed = {step for rank in self.ranks for step in rank.steps("resumed")}
            output = "".join(rank.output()[-600:] for rank in self.ranks)
            assert len(resumed) <= 1 and all(step >= self.durable for step in resumed), output
            assert "damaged" not in output and "checksum" not in output, output
            self.durable = max([self.durable, *(s for r in self.ranks for s in r.steps("durable"))])
        for step in self.stored():
            verified = dcpctl("verify", self.root / f"step-{step}", check=False)
            assert verified.returncode == 0 or step not in self.stored(), verified.stderr
        assert max([0, *self.stored()]) >= self.durable
        return codes, output

    def stored(self):
        return on_ranks(1)(lambda _: dcpd.steps(self.root))[0]

    def has_ended(self):
        return any(rank.process.poll() is not None for rank in self.ranks)

    def keep_running(self):
        if self.has_ended():
            self.collect()
            self.launch()

    def await_progress(self):
        def position():
            return self.attempts, len(self.ranks[0].steps("staged"))

        def has_moved():
            self.keep_running()
            return position() != before and position()[1]

        before = position()
        wait_until(has_moved, DEADLINE)


def children_of(pid):
    children = pathlib.Path(f"/proc/{pid}/task/{pid}/children").read_text()
    return [child for child in map(int, children.split()) if is_running(child)]


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def inject_fault(job, network, rng):
    """Kills, stops or cuts off something. Returns what it did, or None if there was no victim."""
    node, victim = (
        rng.randrange(3),
        rng.choice(["trainer", "daemon", "worker"] * 3 + ["link"] * bool(network)),
    )
    if victim == "link":
        network.cut(node)
        time.sleep(rng.choice(PAUSES))
        network.plug(node)
        return victim, "cut"
    daemon, trainer = job.daemons[node], job.ranks[node].process
    workers = children_of(daemon.pid)
    living = {"trainer": [trainer.pid] * (trainer.poll() is None), "daemon": [daemon.pid]}
    for pid in living.get(victim, workers)[:1]:
        if rng.random() < 0.5:
            send(pid, signal.SIGSTOP)
            time.sleep(rng.choice(PAUSES))
            send(pid, signal.SIGCONT)
            return victim, "stopped"
        if victim == "daemon":
            daemon.kill()
            assert daemon.process.wait() == -signal.SIGKILL, daemon.log.read_text()
            wait_until(lambda: not any(map(is_running, workers)))
            daemon.start()
        elif victim == "trainer":
            job.ranks[node].kill()
        else:
            send(pid, signal.SIGKILL)
        return victim, "killed"
    return None


def is_empty(daemon):
    status = daemon.status()
    return not (status["jobs"] or status["roots"] or status["memory"]["held"])


def run_under_kills(job, network, seed, count):
    daemons = job.daemons
    rng, done = random.Random(seed), collections.Counter()
    with job.running:
        job.launch()
        while sum(n for (victim, _), n in done.items() if victim != "link") < count:
            # The other faults meet a job that is starting, or still failing.
            if rng.random() < 0.7:
                job.await_progress()
            time.sleep(rng.random() / 20)
            job.keep_running()
            done.update(filter(None, [inject_fault(job, network, rng)]))
            for daemon in daemons:
                assert daemon.process.poll() is None, daemon.log.read_text()[-6000:]
        job.await_progress()
        job.ranks[0].kill()
        job.collect()
        job.launch(steps=5, variables={})
        codes, output = job.collect()
    assert codes == [0, 0, 0], output
    print(f"\n{job.attempts} attempts, {job.durable} steps;", *sorted(done.items()))

    for daemon in daemons:
        wait_until(lambda daemon=daemon: is_empty(daemon), DEADLINE)
        assert len(children_of(daemon.pid)) <= 1


@pytest.mark.parametrize(
    ("seed", "count"), [(0, 10), *(pytest.param(seed, 250, marks=LONG) for seed in (1, 2, 3, 4))]
)
def test_kills_tear_nothing_hang_nothing_and_leave_nothing(
    simulator, start_services, network, tmp_path, seed, count
):
    job = Job(tmp_path, start_services("--linger", "5s"), f"{network.hosts[0]}:7420")
    run_under_kills(job, network, seed, count)
    assert not list(tmp_path.rglob("*.unfinished")) and len(list(tmp_path.glob("step-*"))) == 2


@pytest.mark.parametrize(("seed", "count"), [(0, 4), pytest.param(1, 60, marks=LONG)])
def test_kills_on_s3(simulator, start_daemon, authority, bucket, seed, count):
    """The daemons are on loopback, where the S3 server is, so there are no partitions."""
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    daemons = [
        start_daemon(
            *("--node", f"node{node}", "--peer-listen", address, "--linger", "5s"),
            **authority.issue(f"node{node}"),
        )
        for node, address in enumerate(addresses)
    ]
    run_under_kills(Job(bucket.url / "run", daemons, addresses[0]), None, seed, count)
    assert not [key for key in bucket.objects() if key.endswith(".unfinished")]
    assert len([name for name in bucket.names("run") if name.startswith("step-")]) == 2
