"""Real daemons work while their storage keeps a journal. Then the power is cut after each entry."""

import json
import random
import shutil

import dcpd
import pytest
import torch.distributed as dist
from cluster import spread_over
from disk import Disk, note_durable, read_journal, write_out
from harness import LONG, Ranks, assert_same, dcpctl, long, numbered, on_ranks
from programs import INSTRUMENTED
from runs import move_to, state_at
from waiting import wait_until

ROWS = 4


def save_and_overwrite(top, durable):
    for step in (1, 2):
        dcpd.save(state_at(step, rows=ROWS), top / "new" / "folder")
        durable(step)


def recover_checkpoint(top):
    try:
        saved = dcpd.read(top / "new" / "folder")
    except dcpd.CheckpointError as error:
        assert "there is no checkpoint" in str(error)
        return 0
    assert_whole(saved, saved["step"])
    return saved["step"]


def model_at(step):
    return {name: numbered(300, start=step) for name in "ab"}


def export_over_exports(top, durable):
    """The second export has the file names of the first, and the third has other names."""
    for step, file_size in ((1, "1KB"), (2, "1KB"), (3, "1GB")):
        dcpd.save(model_at(step), top / "source")
        if dist.get_rank() == 0:
            dcpd.export(top / "source", top / "hugging_face" / "out", max_file_size=file_size)
            durable(step)


def recover_export(top):
    if not (top / "hugging_face" / "out" / "model.safetensors.index.json").exists():
        return 0
    saved = dcpd.read(top / "hugging_face" / "out")
    step = int(saved["a"][0])
    assert_same(dict(sorted(saved.items())), model_at(step))
    return step


def save_and_delete(top, durable):
    state = state_at(0, rows=ROWS)
    with dcpd.Checkpointer(top / "root", state, keep=1) as saver:
        for step in (1, 2, 3):
            move_to(state, step)
            saver.save(step).result()
            durable(step)


def snapshots():
    return json.loads(dcpctl("status", "--json").stdout)["roots"][0]["snapshots"]


def flush_and_delete(top, durable):
    state = state_at(0, rows=ROWS)
    with dcpd.Checkpointer(top / "root", state, memory_every=1, keep=1) as saver:
        for step in (1, 2):
            move_to(state, step)
            saver.step(step)
            if step == 1 and dist.get_rank() == 0:
                wait_until(lambda: 1 in snapshots())
                dcpctl("flush")
                durable(1)
            dist.barrier()
    durable(2)


def recover_root(top):
    state = state_at(0, rows=ROWS)
    with dcpd.Checkpointer(top / "root", state) as saver:
        step = saver.resume()
    assert_whole(state, step)
    for stored in dcpd.steps(top / "root"):
        assert stored <= step
        assert_whole(dcpd.read(top / "root" / f"step-{stored}"), stored)
    return step


def assert_whole(state, step):
    assert_same(dict(sorted(state.items())), dict(sorted(state_at(step, rows=ROWS).items())))


WORK = {
    "save": (save_and_overwrite, recover_checkpoint),
    "export": (export_over_exports, recover_export),
    "deletion": (save_and_delete, recover_root),
    "flush": (flush_and_delete, recover_root),
}


def keep_journal(start_daemon, tmp_path, work):
    """Does the work on two nodes, and returns the journal of their storage calls."""
    journal, top = tmp_path / "journal", tmp_path / "top"
    journal.touch()
    top.mkdir()
    daemons = [
        start_daemon("--node", name, program=INSTRUMENTED, DCPD_TEST_FAULTS=str(tmp_path))
        for name in "ab"
    ]
    Ranks(
        2, lambda _: work(top, lambda n: note_durable(journal, n)), spread_over(daemons)
    ).results()
    start_daemon()
    return read_journal(journal)


def cut_everywhere(tmp_path, entries, recover, draws):
    """Returns the steps that were found, and how many different disks there were."""
    disk, rng, durable, found = Disk(tmp_path / "top"), random.Random(0), 0, {}
    choices = [lambda: False, lambda: True, *[lambda: rng.random() < 0.5] * draws]
    for number, entry in enumerate(entries):
        disk.apply(entry)
        durable = max(durable, entry.number) if entry.call == "durable" else durable
        for survivor in (disk.top.survivor(survives) for survives in choices):
            if survivor not in found:
                write_out(survivor, folder := tmp_path / f"cut-{len(found)}")
                found[survivor] = recover(folder)
                shutil.rmtree(folder)
            assert found[survivor] >= durable, f"step {durable} is lost at entry {number}"
    return set(found.values()), len(found)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("draws", [2, pytest.param(60, marks=LONG)])
@pytest.mark.parametrize("name", [long(name) if name == "flush" else name for name in WORK])
def test_a_power_loss_at_any_moment_leaves_a_whole_checkpoint(start_daemon, tmp_path, name, draws):
    work, recover = WORK[name]
    entries = keep_journal(start_daemon, tmp_path, work)

    @on_ranks(1, seconds=1500)
    def _(rank):
        steps, disks = cut_everywhere(tmp_path, entries, recover, draws)
        assert steps == {0} | {entry.number for entry in entries if entry.call == "durable"}
        print(f"\n{name}: {len(entries)} cuts, {disks} different disks")


@pytest.mark.parametrize("call", ["sync", "sync_folder"])
def test_the_cuts_would_show_a_missing_sync(start_daemon, tmp_path, call):
    entries = keep_journal(start_daemon, tmp_path, save_and_overwrite)
    # This drops the sync of the last manifest, or all syncs of folders after its rename.
    renamed = max(n for n, entry in enumerate(entries) if entry.other == "manifest.dcpd")
    before = max(n for n, entry in enumerate(entries[:renamed]) if entry.call == call)
    entries = [
        entry
        for n, entry in enumerate(entries)
        if entry.call != call or (n != before if call == "sync" else n < renamed)
    ]

    @on_ranks(1)
    def _(rank):
        with pytest.raises(AssertionError, match=r"is lost|is damaged"):
            cut_everywhere(tmp_path, entries, recover_checkpoint, 0)
