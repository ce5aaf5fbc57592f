import errno as _errno
import sys
import traceback


class _Error(Exception):
    """Python lets a class gain a base only if the one that it has is not built in."""


class CheckpointError(_Error):
    """The base of every error that dcpd raises. `errno` tells programs which kind it is."""

    __module__ = "dcpd"
    __str__ = BaseException.__str__

    def __init__(self, message: str, errno: int = _errno.EINVAL) -> None:
        BaseException.__init__(self, message)
        self.errno = errno
        derive_from_pytorchs()

    @property
    def failures(self) -> dict[int, tuple[BaseException, traceback.StackSummary]]:
        """As in PyTorch's CheckpointException, but with this rank alone. The message names the rank
        that failed first."""
        dist = sys.modules.get("torch.distributed")
        rank = dist.get_rank() if dist and dist.is_available() and dist.is_initialized() else 0
        return {rank: (self, traceback.extract_tb(self.__traceback__))}


def derive_from_pytorchs() -> None:
    """Lets `except CheckpointException` catch dcpd's errors. Its module is slow to import, and a
    program that has not done so cannot name it."""
    api = sys.modules.get("torch.distributed.checkpoint.api")
    theirs = getattr(api, "CheckpointException", None)
    if theirs and not issubclass(CheckpointError, theirs):
        CheckpointError.__bases__ = (_Error, theirs)
