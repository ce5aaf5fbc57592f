#!python
"""The wheel's `dcpd` command. The daemon lies in the package, beside its libraries."""

import os
import sys

# `pip install --target` puts the package beside this script's folder.
beside = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
for place in (beside, *sys.path):
    program = os.path.join(place, "dcpd", "bin", "dcpd")
    if os.path.isfile(program):
        os.execv(program, [program, *sys.argv[1:]])
sys.exit(f"dcpd: {sys.executable} does not find the package dcpd; install the wheel again")
