"""Frozen weights, which a root stores once."""

import itertools
import shutil

import dcpd
import pytest
import torch
from cluster import spread_over
from frozen_model import FROZEN_BYTES, build, train, weights
from harness import assert_same, dcpctl, on_ranks
from runs import await_root


def disk_used(folder):
    return sum({file.stat().st_ino: file.stat().st_size for file in folder.rglob("*")}.values())


def frozen_file(folder):
    return max(folder.iterdir(), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize(("ranks", "sharded"), [(1, False), (2, False), (2, True)])
def test_ten_checkpoints_cost_little_more_than_one(daemon, tmp_path, ranks, sharded):
    root = tmp_path / "root"
    for attempt in range(2):

        @on_ranks(ranks)
        def final(rank):
            state = build(sharded)
            with dcpd.Checkpointer(root, state, every=1000) as checkpointer:
                start = checkpointer.resume()
                for step in range(start + 1, start + 6):
                    train(state)
                    before = daemon.status()["bytes_written"]
                    checkpointer.save(step).result()
                    written = daemon.status()["bytes_written"] - before
                    assert step == 1 or written < 0.03 * FROZEN_BYTES
            return {name: tensor.numpy() for name, tensor in weights(state).items()}

        assert len(dcpd.steps(root)) == 5 * (attempt + 1)
    assert disk_used(root) < 1.25 * disk_used(root / "step-1")

    shutil.copytree(root / "step-10", tmp_path / "alone")
    shutil.rmtree(root)
    expected = {name: torch.from_numpy(array) for name, array in final[0].items()}
    on_ranks(1)(lambda _: assert_same(dict(dcpd.read(tmp_path / "alone")["model"]), expected))
    assert "is sound" in dcpctl("verify", tmp_path / "alone").stdout


@pytest.mark.parametrize("memory", ["1G", "4M"])
def test_only_the_bytes_decide(start_daemon, tmp_path, memory):
    start_daemon("--memory", memory)

    @on_ranks(1)
    def _(rank):
        state, changes = build(), [0, 0, 1, 1, 0, 0, 1, 0]
        with dcpd.Checkpointer(tmp_path, state) as checkpointer:
            for step, change in enumerate(changes):
                state["model"][0][2].weight.data[777, 333] += change
                checkpointer.save(step).result()
                assert_same(dict(dcpd.read(tmp_path / f"step-{step}")["model"]), weights(state))
        files = [frozen_file(tmp_path / f"step-{step}") for step in range(len(changes))]
        assert [not b.samefile(a) for a, b in itertools.pairwise(files)] == changes[1:]
        assert not list(tmp_path.glob("*/*.unfinished"))


@pytest.mark.parametrize("fault", ["deleted", "damaged", "no links"])
def test_a_file_that_cannot_be_shared_is_written(daemon, tmp_path, fault):
    @on_ranks(1)
    def _(rank):
        state = build()
        with dcpd.Checkpointer(tmp_path, state) as checkpointer:
            checkpointer.save(1).result()
            if fault == "deleted":
                shutil.rmtree(tmp_path / "step-1")
            elif fault == "damaged":
                with frozen_file(tmp_path / "step-1").open("r+b") as file:
                    file.seek(1 << 20)
                    file.write(b"damage")
            else:
                daemon.fail("linkat", 1)
            checkpointer.save(2).result()
        assert frozen_file(tmp_path / "step-2").stat().st_nlink == 1
        assert_same(dict(dcpd.read(tmp_path / "step-2")["model"]), weights(state))


def test_retention_leaves_the_last_step_whole(daemon, tmp_path):
    @on_ranks(1)
    def _(rank):
        state = build()
        with dcpd.Checkpointer(tmp_path, state, every=1, keep=1) as checkpointer:
            for step in range(1, 21):
                train(state)
                checkpointer.step(step)
        assert dcpd.steps(tmp_path) == [20]
        assert_same(dict(dcpd.read(tmp_path / "step-20")["model"]), weights(state))


def test_replication_skips_what_has_not_changed(start_daemon, tmp_path):
    daemons = [start_daemon("--node", f"node{node}") for node in range(2)]

    @on_ranks(2, spread_over(daemons))
    def _(rank):
        state, received = build(sharded=True), [0]
        with dcpd.Checkpointer(tmp_path, state, memory_every=1, replicas=1) as checkpointer:
            for step in range(1, 5):
                train(state)
                if step == 3:
                    state["model"][0][2].weight.to_local().data[77, 333] += 1
                checkpointer.step(step)
                await_root(daemons[rank], replicated=step)
                received.append(daemons[rank].status()["roots"][0]["bytes_replicated"])
                torch.distributed.barrier()
        each = [after - before for before, after in itertools.pairwise(received)]
        assert [size > FROZEN_BYTES / 2 for size in each] == [True, False, True, False]
        assert max(each[1], each[3]) < 0.1 * FROZEN_BYTES
