"""A real FSDP2 run under torchrun, with random kills of trainers, daemons and whole nodes."""

import collections
import os
import pathlib
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from harness import LONG, assert_same
from runs import root_of
from waiting import wait_until

TRAINER = pathlib.Path(__file__).parents[1] / "support" / "chaos_trainer.py"
KINDS, STEPS_APART = ("trainer", "daemon", "node"), 17

Kill = collections.namedtuple("Kill", "kind node step delay")
Event = collections.namedtuple("Event", "what rank step pid")


def plan(count):
    rng = random.Random(count)
    kinds = rng.sample([KINDS[number % 3] for number in range(count)], count)
    return [
        Kill(kind, rng.randrange(2), STEPS_APART * n + rng.randrange(5, 15), rng.random() / 10)
        for n, kind in enumerate(kinds)
    ]


class Run:
    def __init__(self, library, folder, last, daemons):
        self.library, self.folder, self.daemons = library, folder, daemons
        folder.mkdir()
        (folder / "events").touch()
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        options = ["--nproc-per-node=2", "--max-restarts=100", "--local-addr=127.0.0.1"]
        arguments = [library, folder, str(last), *(daemon.address for daemon in daemons)]
        with (folder / "log").open("w") as log:
            self.launcher = subprocess.Popen(
                [*torchrun, *options, TRAINER, *arguments], stdout=log, stderr=log
            )

    def events(self, what):
        assert self.launcher.poll() in (None, 0), (self.folder / "log").read_text()
        lines = (line.split() for line in (self.folder / "events").read_text().split("\n")[:-1])
        return [Event(kind, *map(int, rest)) for kind, *rest in lines if kind == what]

    def latest(self, what, rank):
        return next((e for e in reversed(self.events(what)) if e.rank == rank), None)

    def replicated(self):
        steps = [root_of(daemon).get("replicated") for daemon in self.daemons]
        return None if None in steps else min(steps)

    def inflict(self, kill):
        """Carries out a kill. Returns how many steps have been done twice, or begun twice."""
        wait_until(lambda: (e := self.latest("began", kill.node)) and e.step >= kill.step, 120)
        safe = wait_until(self.replicated) if self.library == "dcpd" else None
        # The delay moves the kill to a random point within a step.
        time.sleep(kill.delay)
        attempts = len(self.events("resumed"))
        pids = [self.latest("resumed", rank).pid for rank in range(2)]
        if kill.kind != "daemon":
            os.kill(pids[kill.node], signal.SIGKILL)
        if kill.kind != "trainer" and self.library == "dcpd":
            self.daemons[kill.node].replace()
        if kill.kind == "daemon":
            # The trainers go on, unless a save to storage was lost with the daemon.
            wait_until(lambda: self.library != "dcpd" or self.replicated(), 120)
            if len(self.events("resumed")) == attempts:
                return 0
        wait_until(lambda: len(self.events("resumed")) >= attempts + 2, 120)
        resumed = self.events("resumed")[attempts].step
        lost = max(event.step for event in self.events("began") if event.pid in pids) - resumed
        if safe is not None:
            assert 0 <= lost <= 1 if kill.kind == "trainer" else resumed >= safe, (kill, resumed)
        return lost

    def train_through(self, kills):
        try:
            lost = [self.inflict(kill) for kill in kills]
            (self.folder / "may-end").touch()
            assert self.launcher.wait(200) == 0, (self.folder / "log").read_text()
        finally:
            self.launcher.terminate()
            self.launcher.wait()
        # torchrun restarts the ranks after any failure, so only the kills may have caused restarts.
        certain = sum(kill.kind != "daemon" for kill in kills)
        assert certain <= len(self.events("resumed")) // 2 - 1 <= len(kills)
        return lost, [torch.load(self.folder / f"weights-{rank}") for rank in range(2)]


@pytest.mark.parametrize(
    ("count", "libraries"),
    [
        pytest.param(1, ["dcpd"], id="1"),
        pytest.param(20, ["dcpd", "PyTorch"], id="20", marks=LONG),
    ],
)
def test_kills_change_no_bit_of_the_weights(start_daemon, tmp_path, count, libraries):
    daemons = [start_daemon("--node", f"node{node}") for node in range(2)]
    kills, last = plan(count), STEPS_APART * count + 15
    _, undisturbed = Run("dcpd", tmp_path / "undisturbed", last, daemons).train_through([])
    print(f"\nsteps lost to {count} kills:", *(f"{kind:>12}" for kind in KINDS))
    for library in libraries:
        lost, weights = Run(library, tmp_path / library, last, daemons).train_through(kills)
        assert_same(weights, undisturbed)
        pairs = list(zip(kills, lost, strict=True))
        shares = [[steps for kill, steps in pairs if kill.kind == kind] for kind in KINDS]
        print(f"{library:23}", *(f"{f'{sum(share)} in {len(share)}':>12}" for share in shares))
