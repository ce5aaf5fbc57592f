"""The place where the Trainer's checkpoint-N folders go: output_dir, or a prefix in a bucket."""

import abc
import collections
import itertools
import os
import pathlib
from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from .._messages import tell
from .._pending import PendingSave
from ._model_files import ModelFiles

# The subfolder of a checkpoint-N that holds dcpd's checkpoint.
STATE = "dcpd"
# The subfolder for dcpd's own use. The Trainer uploads no name that starts with an underscore.
PRIVATE = "_dcpd"
SIGNATURE = "model.json"
# Further saves wait, so that slow storage cannot pile up steps that rotation does not see.
_MAX_UNFINISHED = 2


class CheckpointDir(abc.ABC):
    """The Trainer writes its own files of a step to a local folder, while the daemons save the
    state. A thread on rank 0 then publishes the step: it makes checkpoint-N out of both. Only rank
    0 calls the methods that read or change storage."""

    def __init__(
        self, path: str, output_dir: str, files: ModelFiles, limit: int | None, only_model: bool
    ) -> None:
        self.path, self._files, self._limit, self._only_model = path, files, limit, only_model
        self._output_dir = output_dir
        self._private = pathlib.Path(output_dir, PRIVATE).absolute()
        self._thread = ThreadPoolExecutor(1, "dcpd-publish")
        self._queued: collections.deque[tuple[int, Future[None]]] = collections.deque()

    @property
    @abc.abstractmethod
    def root(self) -> str:
        """The root of the run's Checkpointer."""

    @abc.abstractmethod
    def last_checkpoint(self) -> int:
        """Returns the highest step that has a checkpoint-N to resume from, or -1."""

    @abc.abstractmethod
    def publish_leftovers(self) -> None:
        """Publishes the steps that the daemons saved after the trainers had died. Nothing is
        rotated, since the script may have chosen an earlier checkpoint to resume from."""

    @abc.abstractmethod
    def remove_steps_before(self, step: int) -> None:
        """Removes old steps from the root. The newest on storage stays, since a snapshot may build
        on it."""

    @abc.abstractmethod
    def empty_root(self) -> None:
        """Prepares the root for a run that does not continue it. The root's newest step is set
        aside, unless a checkpoint-N is as new."""

    @abc.abstractmethod
    def _publish(self, step: int) -> None:
        """May be run again after a crash at any point."""

    @abc.abstractmethod
    def _rotate(self, step: int) -> None:
        """Applies save_total_limit after `step` has been published."""

    def _announce_aside(self, step: int, taken: Container[str]) -> str:
        """Returns a name in the root, not among those `taken`, for a step that is set aside."""
        names = (f"set-aside-{number}" for number in itertools.count(1))
        name = next(name for name in names if name not in taken)
        tell(
            f"this run does not continue the one in {self.path}, whose step {step} is kept in "
            f"{self.root}/{name} until you delete that"
        )
        return name

    def is_linked_from_root(self, step: int) -> bool:
        """Whether a resume of the root finds this step in its checkpoint-N."""
        return False

    def checkpoint(self, step: int) -> str:
        """The path is spelled as the Trainer spells it, since rotation compares paths as text."""
        return os.path.join(self.path, f"{PREFIX_CHECKPOINT_DIR}-{step}")

    def local_checkpoint(self, step: int) -> str:
        """Returns the folder in which callbacks expect the checkpoint."""
        return os.path.join(self._output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")

    def has_early_files(self, step: int) -> bool:
        """Whether a callback or a subclass has made the step's folder ahead of the save."""
        return os.path.exists(self.local_checkpoint(step))

    def unfinished(self, step: int) -> pathlib.Path:
        """Returns the folder that replaces output_dir while the Trainer writes its files."""
        return self._private / f"unfinished-{step}"

    def trainer_files(self, step: int) -> pathlib.Path:
        """Returns the folder that holds the Trainer's own files until the step is published."""
        return self.unfinished(step) / f"{PREFIX_CHECKPOINT_DIR}-{step}"

    def _unfinished_steps(self) -> list[int]:
        found = self._private.glob("unfinished-*")
        return sorted(int(path.name.rpartition("-")[2]) for path in found)

    def make_room(self, step: int) -> None:
        """Waits until `step` may be saved, which may be for the second time."""
        again = any(queued == step for queued, _ in self._queued)
        self.wait(0 if again else _MAX_UNFINISHED - 1)

    def sign(self, step: int, trainer_state: str) -> None:
        """Records that the Trainer has written all its files, and for which model."""
        (self.unfinished(step) / SIGNATURE).write_text(self._signature(trainer_state))

    def _signature(self, trainer_state: str) -> str:
        return self._files.signature

    def _has_trainer_files(self, step: int, trainer_state: str = "") -> bool:
        """Whether an earlier run left all the Trainer's files of this step, for the same model.
        They are not synced until they are published, so a power loss may have emptied some."""
        signature, folder = self.unfinished(step) / SIGNATURE, self.trainer_files(step)
        if not signature.exists() or signature.read_text() != self._signature(trainer_state):
            return False
        files = [p for p in folder.rglob("*") if p.suffix in (".json", ".bin", ".safetensors")]
        return folder / TRAINER_STATE_NAME in files and all(p.stat().st_size for p in files)

    def publish_later(self, step: int, pending: PendingSave) -> None:
        def publish() -> None:
            pending.result()
            self._publish(step)
            self._rotate(step)
            self.remove_steps_before(step)

        self._queued.append((step, self._thread.submit(publish)))

    def wait(self, left: int = 0) -> None:
        """Waits until at most `left` steps are unpublished, and raises any failure so far."""
        while self._queued and (len(self._queued) > left or self._queued[0][1].done()):
            self._queued.popleft()[1].result()

    def raise_failure(self) -> None:
        self.wait(len(self._queued))

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()
