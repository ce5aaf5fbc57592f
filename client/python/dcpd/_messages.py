"""Messages for the user. All of them go through the logger `dcpd`."""

import logging
import sys
import warnings

log = logging.getLogger("dcpd")


def tell(message: str, level: int = logging.INFO) -> None:
    """Logs a message, or prints it to standard error if logging has not been set up."""
    if log.hasHandlers():
        log.log(level, "%s", message)
    else:
        kind = "warning: " if level == logging.WARNING else ""
        print(f"dcpd: {kind}{message}", file=sys.stderr, flush=True)


def warn(message: str, category: type[Warning] = UserWarning, *, stacklevel: int) -> None:
    """Issues a warning, which a program can filter or turn into an error. It is logged as well."""
    if log.hasHandlers():
        log.warning("%s", message)
    warnings.warn(message, category, stacklevel=stacklevel + 1)
