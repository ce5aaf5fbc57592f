"""Times a commit of few and of many files, on storage with slow metadata. Exits with 1 if a target
is missed."""

import json
import statistics
import subprocess
import sys
import tempfile

from processes import ROOT
from report import print_ratios

FEW, MANY, REPEATS = 16, 4096, 5


def time_commit(files):
    with tempfile.TemporaryDirectory(prefix="dcpd-bench-", dir="/var/tmp") as folder:
        command = [ROOT / "build/bench/bin/commit-bench", folder, str(files)]
        return json.loads(subprocess.check_output(command))


def main():
    runs = [{files: time_commit(files) for files in (FEW, MANY)} for _ in range(REPEATS)]
    ratios = []
    for until in ("published", "durable"):
        few, many = (statistics.median(run[files][until] for run in runs) for files in (FEW, MANY))
        print(f"until {until}: {few:.3f} s for {FEW} files, {many:.3f} s for {MANY:,}")
        ratios.append((f"until {until}, {MANY:,} files against {FEW}", many / few, 2))
    return print_ratios(ratios)


if __name__ == "__main__":
    sys.exit(main())
