"""A progress bar on the terminal."""

import sys
import time

from . import _native

_BAR_WIDTH = 30


def has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def wait_with_progress(request: _native.Request, activity: str, after_seconds: float = 0) -> None:
    """Draws a bar until the request is done. An exception, such as Ctrl-C, cancels the request."""
    start, drawn = time.monotonic(), False
    try:
        while not request.poll(_native.DONE, 100):
            done, total = request.progress()
            if total and time.monotonic() - start >= after_seconds:
                bar, drawn = "#" * (done * _BAR_WIDTH // total), True
                line = f"{activity} [{bar:{_BAR_WIDTH}}] {done / 1e9:.2f} of {total / 1e9:.2f} GB"
                print(f"\r{line}\033[K", end="", file=sys.stderr, flush=True)
    except BaseException:
        request.close()
        raise
    finally:
        if drawn:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
