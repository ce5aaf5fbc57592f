"""A state in which every byte tells its step, and runs that checkpoint it."""

import dcpd
import torch.distributed as dist
from harness import Ranks, assert_same, die, numbered, sharded
from waiting import wait_until

ROWS = 600  # of 4 KB, so that a staging buffer has several blocks


def state_at(step, dim=0, rows=ROWS):
    return {
        "w": sharded(numbered(rows, 1000, start=step), dim),
        "shared": numbered(5, start=step),
        "step": step,
    }


def move_to(state, step):
    for name, leaf in state_at(step, rows=len(state["w"])).items():
        state[name] = leaf


def train(saver, state, first, last):
    for step in range(first, last + 1):
        move_to(state, step)
        saver.step(step)


def run(ranks, root, last, environment=None, *, killed=False, before_end=(), **options):
    """Resumes, checks what it has got, and trains up to `last`. Returns the step and its source.
    `before_end` is a function of the rank, or several. No rank begins one of them before all ranks
    have ended the previous one. With `killed`, the ranks then die instead of closing."""
    dim = options.pop("dim", 0)
    asked = options.pop("step", None)

    def meet():
        if ranks > 1:
            dist.barrier()

    def loop(rank):
        state = state_at(-1, dim)
        with dcpd.Checkpointer(root, state, **options) as saver:
            step = saver.resume(asked)
            assert_same(state, state_at(step if saver.resumed_from else -1, dim))
            train(saver, state, step + 1, last)
            meet()
            for act in [before_end] if callable(before_end) else before_end:
                act(rank)
                meet()
            if killed:
                die()
        return step, saver.resumed_from

    results = Ranks(ranks, loop, environment, killed=killed).results()
    assert len(set(results)) == 1
    return results[0]


def assert_stored(root, steps):
    """Asserts that the root has exactly these steps, each with its own values only."""

    def check(rank):
        assert dcpd.steps(root) == steps
        for step in steps:
            saved = dcpd.read(root / f"step-{step}")
            assert_same(dict(sorted(saved.items())), dict(sorted(state_at(step).items())))

    Ranks(1, check).results()


def folders_in(root):
    """All that a root holds but its id and its lease."""
    names = (path.name for path in root.iterdir())
    return sorted(n for n in names if n != "root.dcpd" and not n.startswith(".dcpd-lease-"))


def root_of(daemon):
    """What the daemon says of its one root, or nothing."""
    return next(iter(daemon.status()["roots"]), {})


def await_root(daemon, **wanted):
    wait_until(lambda: wanted.items() <= root_of(daemon).items())
