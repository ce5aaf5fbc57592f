"""Times dcpd, its peers and the machine's floors, interleaved in one run, and checks every loaded
byte. Exits with 1 if a target is missed. `tests/bench/run plan`, `commit`, `formats` and
`snapshots` time the coordinator; a commit; exports and quantized loads; and replicas. `s3`,
`hugging_face` and `frameworks` time a bucket and the integrations. `lazy_stall` times a lazy
Checkpointer on an FSDP2 model."""

import argparse
import json
import os
import pathlib
import sys
import tempfile

import dcpd
import report
import torch
from contestants import CONTESTANTS
from parts import PARTS
from workloads import bytes_of


def read_options():
    parser = argparse.ArgumentParser(prog="tests/bench/run", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    add("--folder", default="/var/tmp", help="on the storage to measure")
    add("--ranks", type=int, default=2)
    add("--size", help="of the dense state, such as 20GB; the others scale alike (default 2.64GB)")
    add("--scale", type=float, default=1, help="the same, as a factor")
    add("--rounds", type=int, default=5, help="after two to warm up")
    add("--peers", default="", metavar="TEXT", help="only those with this in their name; or none")
    add("--json", type=pathlib.Path, help="also write the figures here")
    add("--chart", type=pathlib.Path, help="draw dense and many here, as .svg or .png")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if not os.path.isdir(options.folder):
        parser.error(f"{options.folder} is no folder")
    try:
        if options.size:
            options.scale = dcpd._native.parse_size(options.size, "--size") / bytes_of("dense")
    except dcpd.CheckpointError as error:
        parser.error(str(error))
    if min(options.ranks, options.rounds, options.scale) <= 0:
        parser.error("ranks, rounds and size must be above 0")
    options.contestants = [n for n in CONTESTANTS if n.startswith("dcpd") or options.peers in n]
    return options


def main():
    options = read_options()
    cores = len(os.sched_getaffinity(0))
    setting = f"{options.ranks} ranks, {cores} cores, torch {torch.__version__}"
    print(f"dcpd {dcpd.__version__}, {setting}")
    figures, charted, missed = {"setting": setting}, [], False
    with tempfile.TemporaryDirectory(prefix="dcpd-bench-", dir=options.folder) as folder:
        options.folder = pathlib.Path(folder)
        for name in options.parts or PARTS:
            tables, ratios = PARTS[name](options)
            for table in tables:
                report.print_table(table)
            missed |= report.print_ratios(ratios)
            figures[name] = report.as_json(tables, ratios)
            charted += tables if name in ("dense", "many") else []
            if options.json:
                options.json.write_text(json.dumps(figures, indent=2))
    if options.chart and charted:
        caption = f"Median and range; rounds: {options.rounds}; {setting}. Shorter is better."
        report.draw(charted, caption, options.chart)
    sys.exit(missed)


if __name__ == "__main__":
    main()
