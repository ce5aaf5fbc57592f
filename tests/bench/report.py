"""The benchmark's figures as text, JSON and a chart."""

import statistics

TITLES = {
    "stall": "stall",
    "durable": "durable",
    "load": "cold load",
    "columns": "load to columns",
    "cpu": "CPU time",
    "slowdown": "steps slowed by",
    "lost": "seconds lost to that",
}


def spread(numbers):
    return {"median": statistics.median(numbers), "least": min(numbers), "most": max(numbers)}


def _cell(what, numbers):
    form = ".1%" if what == "slowdown" else ".3g"
    return "{median:{0}} ({least:{0}}-{most:{0}})".format(form, **spread(numbers))


def print_table(table):
    sizes = [f"{table.bytes / 1e6:,.0f} MB", table.tensors and f"{table.tensors:,} tensors"]
    sizes.append(table.daemon_bytes and f"daemon {table.daemon_bytes / 2**20:.0f} MiB")
    print(f"\n{table.title}: {', '.join(filter(None, sizes))}")
    measures = [what for what in TITLES if any(w == what for _, w in table.times)]
    rows = [["seconds: median (range)", *(TITLES[what] for what in measures)]]
    for name in dict.fromkeys(name for name, _ in table.times):
        numbers = (table.times.get((name, what)) for what in measures)
        rows.append(
            [name, *(_cell(w, n) if n else "" for w, n in zip(measures, numbers, strict=True))]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    for name, reason in table.absent.items():
        print(f"  {name} did not run: {reason}")


def is_missed(value, most=None, least=None):
    return (most is not None and value > most) or (least is not None and value < least)


def print_ratios(ratios):
    """Each is a name, a value, and perhaps its most and least. Returns whether one is missed."""
    missed = False
    for name, value, *limits in ratios:
        bounds = [f"at {side} {n}" for side, n in zip(("most", "least"), limits, strict=False) if n]
        missed |= (miss := is_missed(value, *limits))
        verdict = f"  target {bounds[0]}: {'MISSED' if miss else 'met'}" if bounds else ""
        print(f"  {name:50}{value:9.3f}{verdict}", flush=True)
    return missed


def as_json(tables, ratios):
    def one(table):
        rows = {}
        for (name, what), numbers in table.times.items():
            rows.setdefault(name, {})[what] = spread(numbers) | {"all": numbers}
        return {key: item for key, item in vars(table).items() if key != "times"} | {
            "seconds": rows
        }

    judged = [ratio._asdict() | {"missed": is_missed(*ratio[1:])} for ratio in ratios]
    return {"tables": [*map(one, tables)], "ratios": judged}


def draw(tables, caption, path):
    """A row of panels for each table, with the range on each bar."""
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dcpd", "font.size": 9})
    from matplotlib import pyplot

    measures = ("stall", "durable", "load")
    size = (11, 0.4 + 2.6 * len(tables))
    figure, rows = pyplot.subplots(
        len(tables), 3, figsize=size, sharey="row", squeeze=False, layout="constrained"
    )
    for table, row in zip(tables, rows, strict=True):
        names = [
            n for n in dict.fromkeys(n for n, _ in table.times) if n not in ("fio", "state_dict()")
        ]
        names.sort(key=lambda name: (name != "floor", not name.startswith("dcpd")))
        for what, axes in zip(measures, row, strict=True):
            for place, name in enumerate(names):
                if numbers := table.times.get((name, what)):
                    middle, least, most = spread(numbers).values()
                    colour = (
                        "#c8c8c8" if name == "floor" else "#d9541e" if "dcpd" in name else "#5b7fa6"
                    )
                    axes.barh(
                        place,
                        middle,
                        color=colour,
                        xerr=[[middle - least], [most - middle]],
                        error_kw={"lw": 0.8},
                    )
                    axes.annotate(
                        f"{middle:.3g}",
                        (most, place),
                        (4, 0),
                        textcoords="offset points",
                        va="center",
                    )
            axes.set_title(f"{table.title}: {TITLES[what]}, in seconds", fontsize=10)
            axes.margins(x=0.18)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_yticks(range(len(names)), names)
        row[0].invert_yaxis()
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
    )
