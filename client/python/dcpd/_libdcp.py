"""Loads libdcp, which the compiled extension is linked against. __init__.py imports this first.

The extension has no search path of its own, and uses the libdcp that the process has loaded. So
DCPD_LIBRARY can choose the library, and no copy on LD_LIBRARY_PATH replaces the package's.
"""

import ctypes
import os

_PACKAGED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "lib", "libdcp.so")

try:
    ctypes.CDLL(os.environ.get("DCPD_LIBRARY") or _PACKAGED)
except OSError as error:
    raise ImportError(f"dcpd cannot load libdcp.so ({error}); install it with pip") from error
