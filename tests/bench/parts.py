"""The parts of the benchmark. Each returns tables of times, and ratios with their targets."""

import collections
import os
import statistics
import tempfile
from typing import NamedTuple

import measure
import plan
import restores
import workloads
from processes import memory_available, run_ranks


class Ratio(NamedTuple):
    name: str
    value: float
    most: float | None = None
    least: float | None = None


class Table:
    def __init__(self, title, found, daemon_bytes=None):
        self.title, self.times = title, found["times"]
        self.bytes, self.tensors = found["bytes"], found["tensors"]
        self.absent, self.daemon_bytes = found.get("absent", {}), daemon_bytes

    def median(self, name, what):
        return statistics.median(self.times[name, what])

    def over_floor(self, what, name="dcpd"):
        return self.median(name, what) / self.median("floor", what)

    def peers(self, what, among=""):
        """Each with its median, the best first."""
        others = ("dcpd", "floor", "fio", "state_dict")
        names = [n for n, w in self.times if w == what and not n.startswith(others) and among in n]
        return sorted((self.median(name, what), name) for name in names)

    def leads(self, what, least=None, among=""):
        """How many times better than the best peer; nothing if none has run."""
        for best, name in self.peers(what, among)[:1]:
            yield Ratio(
                f"{what}: {name} / dcpd", best / max(self.median("dcpd", what), 1e-9), least=least
            )


def compared(options, workload, rounds):
    return Table(workload, *run_ranks(measure.compare, options, workload, rounds))


def dense(options):
    table = compared(options, "dense", options.rounds)
    ratios = [
        Ratio("stall / copy floor", table.over_floor("stall"), 1.15),
        Ratio("lazy stall / copy floor", table.over_floor("stall", "dcpd, lazy"), 0.05),
        Ratio("durable / disk floor", table.over_floor("durable"), 1.25),
        Ratio("CPU time / that of both floors", table.over_floor("cpu"), 1.5),
        Ratio("cold load: share of the read rate", 1 / table.over_floor("load"), least=0.9),
        Ratio(
            "to columns: share of the read rate",
            table.median("floor", "load") / table.median("dcpd", "columns"),
            least=0.8,
        ),
        *(ratio for what in ("stall", "durable", "load") for ratio in table.leads(what, 1)),
        Ratio(
            "steps during the write / during a plain write",
            (1 + table.median("dcpd", "slowdown")) / (1 + table.median("floor", "slowdown")),
            1.1,
        ),
        *table.leads("slowdown", among="dcp."),
        *table.leads("lost", among="dcp."),
        Ratio("daemon's MiB beyond its staging buffers", table.daemon_bytes / 2**20, 64),
    ]
    # A floor that is much slower than fio would flatter dcpd.
    for what in ("durable", "load") if ("fio", "load") in table.times else ():
        ratios.append(Ratio(f"{what}: floor / fio", 1 / table.over_floor(what, "fio"), 1.15))
    return [table], ratios


def many(options):
    table = compared(options, "many", options.rounds)
    ratios = []
    for what, most in (("stall", 2.5), ("durable", 1.2), ("load", 3)):
        ratios += table.leads(what)
        if table.peers(what, "dcp.")[:1] != table.peers(what)[:1]:
            ratios += table.leads(what, among="dcp.")
        ratios.append(Ratio(f"{what} / floor", table.over_floor(what), most))
    return [table], ratios


def small(options):
    table = compared(options, "small", 5 * options.rounds)
    return [table], [*table.leads("stall", 20), *table.leads("stall", among="dcp.")]


def first(options):
    names = [name for name in options.contestants if name == "dcpd" or name.startswith("dcp.")]
    times = collections.defaultdict(list)
    for number in range(options.rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            found, _ = run_ranks(measure.first_save, options, name)
            for key, seconds in found["times"].items():
                times[key] += seconds
    table = Table("the very first save of dense", found | {"times": times})
    times = collections.defaultdict(list)
    # The longer wait is for machines that are slow to give a staging buffer its pages.
    waits = (measure.TRAINING, 3 * measure.TRAINING)
    for wait in waits * options.rounds:
        found, _ = run_ranks(measure.scheduled_saves, options, wait)
        for key, seconds in found["times"].items():
            times[key] += seconds
    scheduled = Table("a Checkpointer's saves of dense", found | {"times": times})
    later = scheduled.median("later saves", "stall")
    firsts = {wait: scheduled.median(f"first save, after {wait} s", "stall") for wait in waits}
    return [table, scheduled], [
        *table.leads("stall", 1),
        *table.leads("durable", 1),
        *(
            Ratio(f"a Checkpointer's stall after {wait} s / its later ones", stall / later, 1.5)
            for wait, stall in firsts.items()
        ),
    ]


def restore(options):
    with tempfile.TemporaryDirectory(prefix="dcpd-bench-") as runtime:
        found = restores.time_restores(options, runtime)
    times = {(name, "load"): seconds for name, seconds in found.items()}
    size = {"bytes": workloads.bytes_of("dense", options.scale), "tensors": None}
    table = Table("a restore of dense from memory", size | {"times": times})
    again = table.median("dcpd, again", "load") / table.median("floor, again", "load")
    return [table], [
        Ratio("restore / copy floor", table.over_floor("load"), 1.5),
        Ratio("second restore / copy from touched memory", again, 1.3),
    ]


def largest_scale(options):
    """State and staging buffers may take 80% of the free memory, and the buffers half of all."""
    disk = os.statvfs(options.folder)
    most = min(0.4 * memory_available(), 0.5 * disk.f_bavail * disk.f_frsize)
    return max(int(most / workloads.bytes_of("dense", options.scale)), 1) * options.scale


def scaling(options):
    tables, ratios = [], []
    larger = (("many", 10 * options.scale, "tensors"), ("dense", largest_scale(options), "bytes"))
    for workload, scale, unit in larger:
        for size in (options.scale, scale):
            found = run_ranks(measure.alone, options, workload, size, options.rounds)
            tables.append(Table(f"{workload}, {size:g} times", *found))
        base, large = tables[-2:]
        growth = getattr(large, unit) / getattr(base, unit)
        costs = {
            w: large.median("dcpd", w) / base.median("dcpd", w)
            for w in ("stall", "durable", "load")
        }
        costs["daemon's memory"] = large.daemon_bytes / base.daemon_bytes
        ratios += [
            Ratio(f"{growth:.0f}x the {unit}: {w} a unit", cost / growth, 1.3)
            for w, cost in costs.items()
        ]
    base, large = plan.time_coordinator([plan.RANKS, 10 * plan.RANKS]).values()
    for key, what in (("first", "planning"), ("memory", "memory")):
        ratios.append(
            Ratio(f"10x the ranks, simulated: {what} a rank", large[key] / base[key] / 10, 1.3)
        )
    return tables, ratios


PARTS = {part.__name__: part for part in (dense, first, restore, many, small, scaling)}
