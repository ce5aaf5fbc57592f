"""Everything that dcpd has to say goes through the logger `dcpd`."""

import logging
import sys
import warnings

log = logging.getLogger("dcpd")


def tell(message: str, level: int = logging.INFO) -> None:
    """For what is worth a line even if logging has not been set up."""
    if log.hasHandlers():
        log.log(level, "%s", message)
    else:
        kind = "warning: " if level == logging.WARNING else ""
        print(f"dcpd: {kind}{message}", file=sys.stderr, flush=True)


def warn(message: str, category: type[Warning] = UserWarning, *, stacklevel: int) -> None:
    """For what a program may want to filter, or to make an error of."""
    if log.hasHandlers():
        log.warning("%s", message)
    warnings.warn(message, category, stacklevel=stacklevel + 1)
