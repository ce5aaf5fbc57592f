"""Each node has its own mount of the shared folder, with its own locks and caches of 5 seconds, and
seems to the others to be another machine."""

# ruff: noqa: F401 (the tests that are imported run here once more)
import contextlib
import os
import shutil
import signal

import dcpd
import pytest
from checkpointer.test_resume import test_a_second_job_on_a_root_is_refused
from checkpointer.test_retention import (
    test_a_damaged_later_step_does_not_count_as_the_newest,
    test_a_slow_save_is_not_taken_for_an_unfinished_one,
    test_only_what_dcpd_wrote_is_deleted,
    test_the_newest_the_multiples_and_the_pinned_stay,
    test_unfinished_saves_are_cleared_away,
)
from cluster import served_by, spread_over
from harness import FORK, LONG, MOUNTS, Ranks, assert_same, dcpctl, on_ranks, raises
from mounts import Mount
from nodes.test_replicas import (
    test_a_replacement_restores_from_replicas_alone,
    test_a_survivor_writes_the_files_of_a_lost_node,
    test_any_member_can_be_asked_for_a_flush,
    test_preempted_daemons_flush_together,
)
from robustness.test_kills import test_kills_tear_nothing_hang_nothing_and_leave_nothing
from runs import assert_stored, await_root, folders_in, move_to, run, state_at, train
from waiting import wait_until


@pytest.fixture
def new_mount(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.callback(MOUNTS.clear)
        yield lambda: stack.enter_context(contextlib.closing(Mount(tmp_path)))


@pytest.fixture
def start_daemon(new_mount, start_daemon):
    """The mounts come first, and so outlive the daemons."""

    def start(*flags, prefix=(), **options):
        mount = new_mount()
        daemon = start_daemon(*flags, prefix=[*prefix, *mount.as_own_machine()], **options)
        MOUNTS[daemon.address] = mount
        return daemon

    return start


def test_the_mounts_keep_their_own_misses(new_mount):
    one, other = new_mount(), new_mount()
    assert not (one.path / "file").exists()
    (other.path / "file").touch()
    assert not (one.path / "file").exists()


def test_ranks_save_and_load_across_nodes_in_spite_of_cached_misses(nodes, tmp_path):
    @on_ranks(3, spread_over(nodes))
    def _(rank):
        folder = tmp_path / "new" / "folder"
        for step, rows in ((1, 600), (2, 3), (3, 900)):
            os.path.exists(folder / "manifest.dcpd")
            dcpd.save(state_at(step, rows=rows) | {f"key {step}" * step: 0}, folder)
            state = state_at(0, dim=1, rows=rows)
            dcpd.load(state, folder)
            assert_same(state, state_at(step, dim=1, rows=rows))

    assert len(os.listdir(tmp_path / "new" / "folder")) == 5


@pytest.mark.parametrize("gone", ["run/step", "run"])
def test_a_save_makes_a_folder_again_that_another_node_has_removed(daemon, tmp_path, gone):
    folder = tmp_path / "run" / "step"
    folder.mkdir(parents=True)
    seen, removed = FORK.Event(), FORK.Event()

    def save(rank):
        assert folder.is_dir()
        seen.set()
        assert removed.wait(60)
        dcpd.save(state_at(1), folder)

    saving = Ranks(1, save, served_by(daemon))
    assert seen.wait(60)
    shutil.rmtree(tmp_path / gone)
    removed.set()
    saving.results()
    assert (folder / "manifest.dcpd").exists()


@pytest.mark.parametrize("tries", [2, pytest.param(71, marks=LONG)])
def test_the_survivors_of_the_coordinator_make_one_flush(start_daemon, tmp_path, tries):
    daemons = [start_daemon("--node", f"node{node}") for node in range(4)]

    def await_replicas(rank):
        await_root(daemons[rank], replicated=3, durable=2)

    def end_the_daemons(rank):
        if rank == 0:
            daemons[0].kill()
        else:
            os.kill(daemons[rank].pid, signal.SIGTERM)

    for number in range(tries):
        root, options = tmp_path / str(number), {"every": 2, "memory_every": 1, "keep": 1}
        ends = (await_replicas, end_the_daemons)
        run(4, root, 3, spread_over(daemons), killed=True, before_end=ends, **options)
        assert [daemon.process.wait(60) for daemon in daemons] == [-signal.SIGKILL, 0, 0, 0]
        assert sum(daemon.log.read_text().count("flushed step 3") for daemon in daemons) == 1
        for daemon in daemons:
            daemon.start()
        assert folders_in(root) == ["step-3"]
        assert_stored(root, [3])


@pytest.mark.parametrize("tries", [20, pytest.param(600, marks=LONG)])
def test_two_daemons_save_to_one_new_folder_at_once(start_daemon, tmp_path, tries):
    daemons = [start_daemon(), start_daemon()]
    barrier = FORK.Barrier(2)

    @on_ranks(2, spread_over(daemons), seconds=1500)
    def succeeded(rank):
        state, durable = {"w": state_at(rank, rows=20)["shared"], "rank": rank}, []
        for number in range(tries):
            barrier.wait(60)
            try:
                dcpd.save(state, tmp_path / str(number), no_dist=True)
                durable.append(number)
            except dcpd.CheckpointError as error:
                assert "another job saved there" in str(error)
            barrier.wait(60)
            saved = dcpd.read(tmp_path / str(number))
            assert_same(saved["w"], state_at(saved["rank"], rows=20)["shared"])
        return durable

    assert {*succeeded[0], *succeeded[1]} == set(range(tries))
    assert all(len(os.listdir(folder)) == 3 for folder in tmp_path.iterdir())


def test_a_node_that_looked_too_early_resumes_the_newest_step(start_daemon, tmp_path):
    first, second = start_daemon(), start_daemon()
    first.stall("fsync", "step-2000")

    def save_two(rank):
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path, state, every=1000, keep=5) as saver:
            for step in (1000, 2000):
                train(saver, state, step, step)

    saving = Ranks(1, save_two, served_by(first))
    wait_until(lambda: dcpd.steps(tmp_path) == [1000] and any(tmp_path.glob("step-2000/.*")))

    @on_ranks(1, served_by(second))
    def _(rank):
        assert dcpd.steps(tmp_path) == [1000]
        first.mend()
        wait_until(lambda: not first.status()["jobs"])
        state = state_at(0)
        with dcpd.Checkpointer(tmp_path, state, every=1000, keep=5) as saver:
            assert saver.resume() == 2000
            assert_same(state, state_at(2000))

    saving.results()
    assert_stored(tmp_path, [1000, 2000])


def test_a_lease_lapses_and_its_holder_can_do_no_harm_when_it_wakes(start_daemon, tmp_path):
    frozen, successor = start_daemon(), start_daemon()
    staged, replaced = FORK.Event(), FORK.Event()

    def first_job(rank):
        state = state_at(1)
        saver = dcpd.Checkpointer(tmp_path, state, keep=1)
        saver.save(1).result()
        frozen.stall("fsync", "leased-manifest")
        move_to(state, -2)
        pending = saver.save(2)
        wait_until(lambda: any(tmp_path.glob("step-2/shard-*")))
        staged.set()
        assert replaced.wait(60)
        with raises("lost its lease"):
            pending.result()
        saver.close()

    job = Ranks(1, first_job, served_by(frozen, DCPD_SILENCE="60s"))
    assert staged.wait(60)
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        assert run(1, tmp_path, 2, served_by(successor, DCPD_SILENCE="3s"), every=1) == (
            1,
            "storage",
        )
    finally:
        frozen.mend()
        frozen.process.send_signal(signal.SIGCONT)
        replaced.set()
    job.results()
    assert_stored(tmp_path, [1, 2])


def test_a_mount_that_hangs_holds_up_no_other_job(daemon, tmp_path, tmp_path_factory):
    """The daemon lets go of a manifest's lock, a lease and the job's folders meanwhile."""
    elsewhere, ready = tmp_path_factory.mktemp("elsewhere"), FORK.Event()

    def hung_job(rank):
        state = state_at(1)
        saver = dcpd.Checkpointer(tmp_path, state, keep=1)
        saver.save(1).result()
        dcpd._job.find_job(None, True).client.describe(bytes(tmp_path / "step-1"), None)
        ready.set()
        signal.pause()

    job = Ranks(1, hung_job, killed=True)
    assert ready.wait(60)
    held = f"/proc/{daemon.pid}/fd"

    def holds_the_manifest():
        with contextlib.suppress(FileNotFoundError):
            return any("manifest.dcpd" in os.readlink(link) for link in os.scandir(held))
        return True

    assert holds_the_manifest()
    with MOUNTS.pop(daemon.address).hanging():
        job.kill(0)
        wait_until(lambda: not holds_the_manifest())
        assert run(1, elsewhere, 2, every=1, keep=1) == (0, None)
        assert dcpctl("status").stdout
    job.results()
