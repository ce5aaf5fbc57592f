"""The Trainer's checkpoints in its output_dir.

    _dcpd/                          a root, for snapshots and for saves under way
    _dcpd/unfinished-N/checkpoint-N the folder that is to become checkpoint-N
    checkpoint-N/dcpd               the step, once it has been moved out of the root
    _dcpd/step-N                    from then on, a link to checkpoint-N/dcpd

So checkpoint-N appears complete, and needs nothing outside itself. A snapshot builds on the step
before it, so through the link, deleting a checkpoint-N invalidates the snapshots after it."""

import contextlib
import os
import pathlib
import shutil

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from .._adapter import sync
from .._errors import CheckpointError
from .._steps import steps
from ._checkpoint_dir import SIGNATURE, STATE, CheckpointDir

_DISCARDED = "discarded"


class OutputDir(CheckpointDir):
    @property
    def root(self) -> str:
        return str(self._private)

    def _step(self, step: int) -> pathlib.Path:
        return self._private / f"step-{step}"

    def is_linked_from_root(self, step: int) -> bool:
        return self._step(step).is_symlink() and self._step(step).exists()

    def last_checkpoint(self) -> int:
        """A folder without trainer_state.json is unfinished."""
        files = self._private.parent.glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
        numbers = (file.parent.name.partition("-")[2] for file in files)
        return max((int(number) for number in numbers if number.isdigit()), default=-1)

    def check_links(self) -> None:
        probe = self._private / "link"
        try:
            probe.unlink(missing_ok=True)
            probe.symlink_to(".")
            probe.unlink()
        except OSError as error:
            raise CheckpointError(
                f"memory_every needs symbolic links in {self.root}: {error}"
            ) from None

    def make_room(self, step: int) -> None:
        super().make_room(step)
        if self._step(step).is_symlink():
            self._step(step).unlink()

    def _publish(self, step: int) -> None:
        target, unfinished = pathlib.Path(self.checkpoint(step)), self.unfinished(step)
        folder = unfinished / target.name
        state = unfinished / _DISCARDED if self._only_model else folder / STATE
        if not _has_left_root(folder):
            self._files.write(str(self._step(step)), str(folder))
            sync(map(str, [*folder.rglob("*"), folder, unfinished / SIGNATURE, unfinished]))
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
        sync([str(target), self.path, self.root])
        shutil.rmtree(unfinished)

    def _rotate(self, step: int) -> None:
        progress = os.path.join(self.checkpoint(step), TRAINER_STATE_NAME)
        best = TrainerState.load_from_json(progress).best_model_checkpoint
        rotate_checkpoints(self.path, self._limit, best, use_mtime=True)

    def publish_leftovers(self) -> None:
        committed = steps(self.root)
        for step in self._unfinished_steps():
            saved = step in committed and not self._step(step).is_symlink()
            if _has_left_root(self.trainer_files(step)) or (
                saved and self._has_trainer_files(step)
            ):
                self._publish(step)
            else:
                shutil.rmtree(self.unfinished(step))

    def remove_steps_before(self, step: int) -> None:
        """Removes the snapshots that were flushed, and the links to deleted checkpoints."""
        step = max((number for number in steps(self.root) if number <= step), default=step)
        for path in self._private.glob("step-*"):
            number = path.name.removeprefix("step-")
            if not number.isdigit() or int(number) >= step:
                continue
            if not path.is_symlink():
                # A step whose export has failed is kept, so that the next run can publish it.
                if not self.unfinished(int(number)).exists():
                    shutil.rmtree(path)
            elif not path.exists():
                path.unlink()

    def empty_root(self) -> None:
        committed = steps(self.root)
        if committed and not self._step(committed[-1]).is_symlink():
            aside = self._announce_aside(committed[-1], os.listdir(self._private))
            self._step(committed[-1]).rename(self._private / aside)
        for path in self._private.glob("step-*"):
            if path.is_symlink():
                path.unlink()
            else:
                shutil.rmtree(path)
        # Removing the root's id invalidates all its snapshots.
        (self._private / "root.dcpd").unlink(missing_ok=True)


def _has_left_root(folder: pathlib.Path) -> bool:
    """Whether the step has been moved out of the root. After that, only the folder's own rename
    remains to be done."""
    return (folder / STATE).exists() or (folder.exists() and (folder.parent / _DISCARDED).exists())
