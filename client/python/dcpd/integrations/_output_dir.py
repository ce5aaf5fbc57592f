"""The Trainer's output_dir, as rank 0 keeps it.

    _dcpd/                          a root, for snapshots and for saves under way
    _dcpd/unfinished-N/checkpoint-N what is to become checkpoint-N
    checkpoint-N/dcpd               the step, once it has been moved out of the root
    _dcpd/step-N                    then a link to that

So checkpoint-N appears whole, and stands alone. Snapshots build on the step before them, and the
link makes deleting a checkpoint-N void those that came after it. The Trainer uploads no name that
starts with an underscore."""

import collections
import contextlib
import os
import pathlib
import shutil
from concurrent.futures import Future, ThreadPoolExecutor

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from .._adapter import sync
from .._errors import CheckpointError
from .._pending import PendingSave
from .._steps import steps
from ._model_files import ModelFiles

STATE = "dcpd"
_SIGNATURE = "model.json"
_DISCARDED = "discarded"
# Further saves wait, so that slow storage cannot pile up steps that rotation does not see.
_MOST_UNFINISHED = 2


class OutputDir:
    def __init__(self, path: str, files: ModelFiles, limit: int | None, only_model: bool) -> None:
        self._path, self._files, self._limit, self._only_model = path, files, limit, only_model
        self.root = pathlib.Path(path, "_dcpd").absolute()
        self._thread = ThreadPoolExecutor(1, "dcpd-publish")
        self._queued: collections.deque[tuple[int, Future[None]]] = collections.deque()

    def checkpoint(self, step: int) -> str:
        """Spelled as the Trainer spells it, since rotation compares the paths as text."""
        return os.path.join(self._path, f"{PREFIX_CHECKPOINT_DIR}-{step}")

    def unfinished(self, step: int) -> pathlib.Path:
        """Stands in for output_dir while the Trainer writes its own files of that step."""
        return self.root / f"unfinished-{step}"

    def _step(self, step: int) -> pathlib.Path:
        return self.root / f"step-{step}"

    def is_published(self, step: int) -> bool:
        return self._step(step).is_symlink() and self._step(step).exists()

    def last_checkpoint(self) -> int:
        """-1 if there is none. A folder without the Trainer's progress is unfinished."""
        files = self.root.parent.glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
        numbers = (file.parent.name.partition("-")[2] for file in files)
        return max((int(number) for number in numbers if number.isdigit()), default=-1)

    def check_links(self) -> None:
        probe = self.root / "link"
        try:
            probe.unlink(missing_ok=True)
            probe.symlink_to(".")
            probe.unlink()
        except OSError as error:
            raise CheckpointError(
                f"memory_every needs symbolic links in {self.root}: {error}"
            ) from None

    def make_room(self, step: int) -> None:
        """Before a step is saved, perhaps for the second time."""
        again = any(queued == step for queued, _ in self._queued)
        self.wait(0 if again else _MOST_UNFINISHED - 1)
        if self._step(step).is_symlink():
            self._step(step).unlink()

    def sign(self, step: int) -> None:
        """Notes that the Trainer has written all its files."""
        (self.unfinished(step) / _SIGNATURE).write_text(self._files.signature)

    def publish_later(self, step: int, pending: PendingSave) -> None:
        def publish() -> None:
            pending.result()
            self._publish(step)
            self._rotate(step)

        self._queued.append((step, self._thread.submit(publish)))

    def wait(self, left: int = 0) -> None:
        """Until no more than that many are unfinished. Raises the failures so far."""
        while self._queued and (len(self._queued) > left or self._queued[0][1].done()):
            self._queued.popleft()[1].result()

    def raise_failure(self) -> None:
        self.wait(len(self._queued))

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _publish(self, step: int) -> None:
        """May be run again after a crash at any point."""
        target, unfinished = pathlib.Path(self.checkpoint(step)), self.unfinished(step)
        folder = unfinished / target.name
        state = unfinished / _DISCARDED if self._only_model else folder / STATE
        if not _has_left_root(folder):
            self._files.write(str(self._step(step)), str(folder))
            sync(map(str, [*folder.rglob("*"), folder, unfinished / _SIGNATURE, unfinished]))
            self._step(step).rename(state)
        if (target / TRAINER_STATE_NAME).exists():
            target.rename(unfinished / "replaced")
        elif target.exists():
            # A callback or a subclass has put files there ahead of the save.
            for entry in target.iterdir():
                if not (folder / entry.name).exists():
                    entry.rename(folder / entry.name)
            target.rename(unfinished / "replaced")
        folder.rename(target)
        if (target / STATE).exists():
            # Without links there are no snapshots, and a resume finds the folder by its name.
            with contextlib.suppress(OSError):
                self._step(step).symlink_to(pathlib.Path("..", target.name, STATE))
        sync([str(target), self._path, str(self.root)])
        shutil.rmtree(unfinished)

    def _rotate(self, step: int) -> None:
        progress = os.path.join(self.checkpoint(step), TRAINER_STATE_NAME)
        best = TrainerState.load_from_json(progress).best_model_checkpoint
        rotate_checkpoints(self._path, self._limit, best, use_mtime=True)
        self.remove_steps_before(step)

    def publish_leftovers(self) -> None:
        """The daemons complete a save whose trainers have died, but not its checkpoint-N. Nothing
        is rotated, since the script may have chosen an earlier one to resume from."""
        committed = steps(self.root)
        found = self.root.glob("unfinished-*")
        for step in sorted(int(path.name.rpartition("-")[2]) for path in found):
            unfinished = self.unfinished(step)
            folder = unfinished / os.path.basename(self.checkpoint(step))
            signature = unfinished / _SIGNATURE
            fits = signature.exists() and signature.read_text() == self._files.signature
            saved = step in committed and not self._step(step).is_symlink()
            if _has_left_root(folder) or (fits and saved and _is_whole(folder)):
                self._publish(step)
            else:
                shutil.rmtree(unfinished)

    def remove_steps_before(self, step: int) -> None:
        """Removes snapshots that were flushed, and the links to checkpoints that are gone. The
        newest step on storage stays, since a snapshot may build on it."""
        step = max((number for number in steps(self.root) if number <= step), default=step)
        for path in self.root.glob("step-*"):
            number = path.name.removeprefix("step-")
            if not number.isdigit() or int(number) >= step:
                continue
            if not path.is_symlink():
                # A checkpoint whose export has failed is not given up.
                if not self.unfinished(int(number)).exists():
                    shutil.rmtree(path)
            elif not path.exists():
                path.unlink()

    def empty_root(self) -> None:
        """For a run that does not continue the root's. Its newest step is set aside, unless that is
        in a checkpoint-N."""
        committed = steps(self.root)
        if committed and not self._step(committed[-1]).is_symlink():
            shutil.rmtree(self.root / "set-aside", ignore_errors=True)
            self._step(committed[-1]).rename(self.root / "set-aside")
        for path in self.root.glob("step-*"):
            if path.is_symlink():
                path.unlink()
            else:
                shutil.rmtree(path)
        # This voids the snapshots.
        (self.root / "root.dcpd").unlink(missing_ok=True)


def _has_left_root(folder: pathlib.Path) -> bool:
    """Whether the step has been moved, which is the last thing before the folder is."""
    return (folder / STATE).exists() or (folder.exists() and (folder.parent / _DISCARDED).exists())


def _is_whole(folder: pathlib.Path) -> bool:
    """The Trainer's files are synced only later, so a power loss may have emptied them."""
    files = [path for path in folder.rglob("*") if path.suffix in (".json", ".bin", ".safetensors")]
    return (folder / TRAINER_STATE_NAME) in files and all(path.stat().st_size for path in files)
