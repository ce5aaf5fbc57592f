import errno as _errno


class CheckpointError(Exception):
    """The base of every error that dcpd raises. `errno` tells programs which kind it is."""

    __module__ = "dcpd"

    def __init__(self, message: str, errno: int = _errno.EINVAL) -> None:
        super().__init__(message)
        self.errno = errno
