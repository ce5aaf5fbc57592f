import errno as _errno
import sys
import traceback


class _Error(Exception):
    """An intermediate base. Python lets CheckpointError gain another base later only if its direct
    base is not a built-in class."""


class CheckpointError(_Error):
    """The base of every error that dcpd raises. `errno` tells programs which kind it is."""

    __module__ = "dcpd"
    __str__ = BaseException.__str__

    def __init__(self, message: str, errno: int = _errno.EINVAL) -> None:
        BaseException.__init__(self, message)
        self.errno = errno
        derive_from_torch_exception()

    @property
    def failures(self) -> dict[int, tuple[BaseException, traceback.StackSummary]]:
        """Like the attribute of PyTorch's CheckpointException, but it lists only this rank. The
        message names the rank that failed first."""
        dist = sys.modules.get("torch.distributed")
        rank = dist.get_rank() if dist and dist.is_available() and dist.is_initialized() else 0
        return {rank: (self, traceback.extract_tb(self.__traceback__))}


def derive_from_torch_exception() -> None:
    """Makes CheckpointError a subclass of PyTorch's CheckpointException, so that `except
    CheckpointException` catches it. That class's module is slow to import, so this is done only if
    the program has imported it; otherwise the program cannot name the class."""
    api = sys.modules.get("torch.distributed.checkpoint.api")
    theirs = getattr(api, "CheckpointException", None)
    if theirs and not issubclass(CheckpointError, theirs):
        CheckpointError.__bases__ = (_Error, theirs)
