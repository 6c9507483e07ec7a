"""A sweep or a plan as a picture."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError, require_extra

_FORMATS = (".png", ".svg", ".pdf", ".jpg")


def check_plot(path: Path) -> None:
    require_extra("matplotlib", "plot", "--plot")
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir():
        raise AutotuneError(f"Cannot draw to {path}; name a {', '.join(_FORMATS)} file in a folder that exists.")


def plot(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Batch against length, a line for each device and dtype. With one length only, bars."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator, StrMethodFormatter

    lengths = {key: {row[key] for row in rows} for key in ("max_input_length", "max_output_length")}
    across, other = sorted(lengths, key=lambda key: -len(lengths[key]))
    series, others = defaultdict(list), {"model": "", "weights": " weights", "kv_dtype": " KV cache"}
    for row in rows:
        device = row["device"] if row["tp"] == 1 else f"{row['tp']} × {row['device']}"
        label = f"{device}, {row['dtype']}" + f", {other.split('_')[1]} {row[other]}" * (len(lengths[other]) > 1)
        label += "".join(f", {row[key]}{unit}" for key, unit in others.items() if len({r[key] for r in rows}) > 1)
        series[label].append((row[across], row["batch_size"]))
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure((8, 5), dpi=150, layout="constrained")
        axes = figure.subplots()
        if len(lengths[across]) == 1:
            axes.bar_label(axes.barh(list(series), [points[0][1] for points in series.values()]), padding=3)
            axes.set_xlabel("largest batch")
        else:
            for label, points in series.items():
                axes.plot(*zip(*sorted(points), strict=True), marker="o", label=label)
            axes.set(xscale="log", xlabel=f"{across.split('_')[1]} tokens", ylabel="largest batch", ylim=(0, None))
            axes.set_xticks(sorted(lengths[across]))
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.0f}"))
            axes.xaxis.set_minor_locator(NullLocator())
            axes.grid(alpha=0.3)
            axes.legend()
        axes.set_title(
            f"{', '.join(dict.fromkeys(row['model'] for row in rows))}: the largest batch in the compiler's plan"
        )
        figure.savefig(path)


def plot_costs(found: Mapping[str, Any], path: Path) -> None:
    """Of the options that have a price, or with none their device-hours. The best few are named."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    key = "device_hours" if found["options"][0]["cost"] is None else "cost"
    rows = [row for row in found["options"] if row[key] is not None]
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure((8, 5), dpi=150, layout="constrained")
        axes = figure.subplots()
        for proven, label, fill in ((True, "batch proven", "C0"), (False, "batch by arithmetic", "none")):
            if points := [(row["hours"], row[key]) for row in rows if row["proven"] == proven]:
                axes.scatter(*zip(*points, strict=True), label=label, facecolors=fill, edgecolors="C0")
        for row in rows[:12]:
            name = f"{row['tp']} × {row['device']}, {row['weights']}"
            axes.annotate(name, (row["hours"], row[key]), (4, 3), textcoords="offset points", fontsize=7)
        axes.set(xscale="log", yscale="log", xlabel="predicted hours", ylabel=key.replace("_", "-"))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(LogFormatter(labelOnlyBase=False, minor_thresholds=(2, 0.5)))
        axes.margins(0.15)
        axes.set_title(f"{found['model']}: {found['requests']:,} requests")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path)
