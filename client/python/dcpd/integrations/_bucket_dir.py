"""The Trainer's checkpoints under a prefix in an S3 bucket.

    _dcpd/                          a root, for snapshots only
    checkpoint-N/dcpd               the state, which the daemons save straight to this place
    checkpoint-N/trainer_state.json the last file to be uploaded, which marks the folder complete

A bucket has neither renames nor links, so a step cannot be saved in the root and then be moved, as
it is in a local output_dir."""

import contextlib
import json
import os
import pathlib
import re
import shutil
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from .._errors import CheckpointError
from .._load import read
from .._steps import steps
from . import _bucket
from ._checkpoint_dir import PRIVATE, STATE, CheckpointDir

# An upload to the Hub may still be reading the copy before the newest.
_LOCAL_COPIES = 2


def is_outside_state(name: str) -> bool:
    return not name.startswith(f"{STATE}/")


class BucketDir(CheckpointDir):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.damaged: set[int] = set()
        """The steps that last_checkpoint() skips."""
        self._newest_published = -1
        self._best: str | None = None
        self._local_copies: list[str] = []
        self._downloaded: tuple[int, set[str]] | None = None

    @property
    def root(self) -> str:
        return f"{self.path}/{PRIVATE}"

    def state_folder(self, step: int) -> str:
        return f"{self.checkpoint(step)}/{STATE}"

    def _steps(self) -> list[int]:
        pattern = rf"{PREFIX_CHECKPOINT_DIR}-(0|[1-9]\d*)"
        matches = (re.fullmatch(pattern, name) for name in _bucket.entries(self.path))
        return sorted(int(match[1]) for match in matches if match)

    def _state_time(self, step: int) -> Any:
        return _bucket.modified(f"{self.state_folder(step)}/{_bucket.MANIFEST}")

    def _publication_time(self, step: int) -> Any:
        return _bucket.modified(f"{self.checkpoint(step)}/{TRAINER_STATE_NAME}")

    def last_checkpoint(self) -> int:
        """The state alone is enough to resume from. It is all there is if the node that held the
        Trainer's own files was lost before they were uploaded."""
        for step in reversed(self._steps()):
            if step not in self.damaged and (
                self._publication_time(step) or (not self._only_model and self._state_time(step))
            ):
                return step
        return -1

    def _signature(self, trainer_state: str) -> str:
        """The bucket may hold an earlier run's state for the same step, which must not be
        published with this run's files."""
        return f"{self._files.signature}\n{trainer_state}"

    def publish_leftovers(self) -> None:
        local = self._unfinished_steps()
        unpublished = [step for step in self._steps() if not self._publication_time(step)]
        for step in sorted({*local, *unpublished}):
            trainer_state = ""
            # The read waits for a save that this node's daemon is still committing.
            with contextlib.suppress(CheckpointError):
                trainer_state = read(self.state_folder(step), "trainer")["trainer"]
            if trainer_state and self._has_trainer_files(step, trainer_state):
                self._publish(step)
            elif not self._state_time(step):
                _bucket.remove_folder(self.state_folder(step))
            shutil.rmtree(self.unfinished(step), ignore_errors=True)

    def _publish(self, step: int) -> None:
        target, folder = self.checkpoint(step), self.trainer_files(step)
        self._remove_checkpoint(step, keep_state=True)
        self._files.write(self.state_folder(step), str(folder), target)
        _bucket.upload(folder, target, lambda name: name != TRAINER_STATE_NAME)
        _bucket.upload(folder, target, lambda name: name == TRAINER_STATE_NAME)
        if self._only_model:
            _bucket.remove_folder(self.state_folder(step))
        self._newest_published = step
        best = json.loads((folder / TRAINER_STATE_NAME).read_text())["best_model_checkpoint"]
        self._best = _bucket.as_url(best)
        shutil.rmtree(self.unfinished(step))

    def _remove_checkpoint(self, step: int, keep_state: bool = False) -> None:
        _bucket.remove_file(f"{self.checkpoint(step)}/{TRAINER_STATE_NAME}")
        _bucket.remove_folder(self.checkpoint(step), is_outside_state if keep_state else bool)

    def _oldest_first(self) -> list[int]:
        """Like the Trainer, this goes by time, since a run may have gone back to an earlier step.
        Steps whose saves are under way are left out."""
        under_way = self._unfinished_steps()
        ended = [step for step in self._steps() if step not in under_way]
        times = {step: self._publication_time(step) or self._state_time(step) for step in ended}
        return sorted((step for step in ended if times[step]), key=lambda step: (times[step], step))

    def _rotate(self, step: int) -> None:
        if not self._limit or self._limit <= 0:
            return
        found = self._oldest_first()
        removable = [old for old in found if old != step and self.checkpoint(old) != self._best]
        for old in removable[: max(len(found) - self._limit, 0)]:
            self._remove_checkpoint(old)

    def remove_steps_before(self, step: int) -> None:
        for old in [number for number in steps(self.root) if number <= step][:-1]:
            _bucket.remove_folder(f"{self.root}/step-{old}")

    def empty_root(self) -> None:
        committed = steps(self.root)
        if committed and committed[-1] > self.last_checkpoint():
            aside = self._announce_aside(committed[-1], _bucket.entries(self.root))
            _bucket.copy_checkpoint(f"{self.root}/step-{committed[-1]}", f"{self.root}/{aside}")
        _bucket.remove_folder(self.root, lambda name: name.startswith("step-"))
        # Removing the root's id invalidates all its snapshots.
        _bucket.remove_file(f"{self.root}/root.dcpd")

    def has_early_files(self, step: int) -> bool:
        """A complete checkpoint in output_dir is an earlier run's, and is left alone."""
        return super().has_early_files(step) and not self._has_local_checkpoint(step)

    def _has_local_checkpoint(self, step: int) -> bool:
        return os.path.exists(os.path.join(self.local_checkpoint(step), TRAINER_STATE_NAME))

    def download_for_callbacks(self, step: int) -> None:
        """Puts a copy of a published checkpoint in output_dir, where callbacks look for it. The
        copy is temporary, unless it replaces a checkpoint that was already there."""
        folder = self.local_checkpoint(step)
        if self._has_local_checkpoint(step):
            shutil.rmtree(folder)
        else:
            self._local_copies.append(folder)
        names = _bucket.download(self.checkpoint(step), pathlib.Path(folder))
        self._downloaded = step, set(names)
        self._remove_local_copies(_LOCAL_COPIES)

    def upload_added_files(self) -> None:
        """Uploads the files that callbacks have added to the newest local copy."""
        if self._downloaded:
            (step, names), self._downloaded = self._downloaded, None
            folder = pathlib.Path(self.local_checkpoint(step))
            _bucket.upload(folder, self.checkpoint(step), lambda name: name not in names)

    def _remove_local_copies(self, keep: int) -> None:
        while len(self._local_copies) > keep:
            shutil.rmtree(self._local_copies.pop(0), ignore_errors=True)

    def finish(self, best: str | None) -> None:
        """Tidies up at the end of training, once the root is closed and the best model loaded."""
        self._remove_local_copies(0)
        for step in steps(self.root):
            if step <= self._newest_published:
                _bucket.remove_folder(f"{self.root}/step-{step}")
        # With a limit of 1, the Trainer keeps only the best checkpoint in the end.
        found = self._oldest_first() if self._limit == 1 else []
        if _bucket.as_url(best) in [self.checkpoint(step) for step in found]:
            for step in found:
                if self.checkpoint(step) != _bucket.as_url(best):
                    self._remove_checkpoint(step)
