"""Long runs, in which nothing may grow."""

import statistics

import dcpd
import pytest
from harness import INSTALLED, LONG, SANITIZER_OPTIONS
from programs import Workout, descriptors_of, status_of
from waiting import wait_until

STEPS = 50


def footprint(pid, root):
    links = descriptors_of(pid)
    assert not [link for link in links if "(deleted)" in link and str(root) in link]
    return {
        "KiB": status_of(pid, "RssAnon") + status_of(pid, "RssShmem"),
        "descriptors": len(links),
        "threads": status_of(pid, "Threads"),
    }


@pytest.mark.parametrize("attempts", [8, pytest.param(200, marks=LONG)])
def test_nothing_grows_over_saves_layouts_and_reconnections(start_daemon, tmp_path, attempts):
    """The trainer has keep=2. The daemon is the wheel's, since a sanitizer holds memory back."""
    daemon, samples = start_daemon(program=INSTALLED), {"daemon": [], "trainer": []}
    unheld = {"ASAN_OPTIONS": f"{SANITIZER_OPTIONS['ASAN_OPTIONS']}:quarantine_size_mb=0"}
    with Workout(tmp_path, daemon, unheld, steps=STEPS, attempts=attempts, pause=1) as run:
        for attempt in range(attempts):
            wait_until(lambda n=attempt: n in run.steps("paused") or run.process.poll(), 120)
            assert run.process.poll() is None, run.output()[-2000:]
            wait_until(lambda: not daemon.status()["jobs"])
            last = STEPS * (attempt + 1)
            assert dcpd.steps(tmp_path) == [last - 1, last]
            # Two folders of three files, and the lease.
            assert len(list(tmp_path.rglob("*"))) == 9
            samples["daemon"].append(footprint(daemon.pid, tmp_path))
            samples["trainer"].append(footprint(run.process.pid, tmp_path))
            run.process.stdin.write(b"\n")
            run.process.stdin.flush()
        run.finish()

    for name, footprints in samples.items():
        for what, slack in (("KiB", 1024), ("descriptors", 1), ("threads", 3)):
            quarter = [sample[what] for sample in footprints[attempts // 4 :]]
            early, late = map(
                statistics.median, (quarter[: attempts // 4], quarter[-attempts // 4 :])
            )
            print(
                f"\n{name}, {what}: {early:g} in the second quarter, {late:g} in the last", end=""
            )
            assert late <= early + slack
