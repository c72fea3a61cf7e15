"""Plots the top of the job's dashboard for the docs, from the panels' own queries."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, MultipleLocator, PercentFormatter

import boards
from servers import SCRAPE_SECONDS

LINES = 4
WINDOW_SECONDS = 2
FORMATS = {
    "percentunit": lambda: PercentFormatter(1),
    "Bps": lambda: EngFormatter("B/s"),
    "decbytes": lambda: EngFormatter("B"),
    "s": lambda: EngFormatter("s"),
}


def show(axes, text, colour):
    axes.text(0.5, 0.45, text, color=colour, size=19, ha="center", va="center")
    axes.set(xticks=[], yticks=[], facecolor="0.96")


def number(axes, run, panel):
    stage = run.stages["slow compute"]
    fields = panel["fieldConfig"]["defaults"]
    text, colour = fields.get("noValue"), "black"
    for name, value in run.read("job", panel["title"], stage.start + 1, stage.end).items():
        style = "%" if fields["unit"] == "percentunit" else "f"
        text = f"{name}  {value:.{fields.get('decimals', 0)}{style}}".strip()
        steps = fields["thresholds"]["steps"]
        colour = [s["color"] for s in steps if s["value"] is None or s["value"] <= value][-1]
    show(axes, text, colour.replace("text", "black"))


def graph(axes, run, panel):
    fields = panel["fieldConfig"]["defaults"]
    custom = fields["custom"]
    start, end = run.stages["healthy"].start + WINDOW_SECONDS / 2, run.stages["overflow"].start
    times = np.arange(0, end - start, SCRAPE_SECONDS)
    curves = {}
    for target in panel["targets"]:
        for labels, points in run.series("job", target, start, end, WINDOW_SECONDS):
            by_index = {round((at - start) / SCRAPE_SECONDS): v for at, v in points.items()}
            curves[boards.legend(target, labels)] = [
                by_index.get(i, np.nan) for i in range(len(times))
            ]
    if not curves:
        show(axes, fields["noValue"], "black")
        return
    if "stacking" in custom:
        axes.stackplot(times, *curves.values(), labels=curves)
    else:
        for name, values in curves.items():
            # A rank has one colour in all panels.
            colour = f"C{name[5:]}" if name.startswith("rank ") else None
            style = "." if "drawStyle" in custom else "--" if name == "target" else "-"
            axes.plot(times, values, style, label=name, color=colour)
    if "scaleDistribution" in custom:
        axes.set_yscale("log")
    else:
        top = axes.get_ylim()[1]
        axes.set_ylim(-0.03 * top, 1.1 * top)
    if fields["unit"] in FORMATS:
        axes.yaxis.set_major_formatter(FORMATS[fields["unit"]]())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    for name in ("slow compute", "slow link"):
        stage = run.stages[name]
        axes.axvspan(stage.start - start, stage.end - start, color="0.93", zorder=0)
    axes.set_xlim(0, times[-1])
    axes.xaxis.set_major_locator(MultipleLocator(5))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=4, frameon=False, fontsize=8)


def draw(run):
    panels = [panel for (board, _), panel in boards.PANELS.items() if board == "job"]
    tops = sorted({panel["gridPos"]["y"] for panel in panels})[:LINES]
    lines = [[panel for panel in panels if panel["gridPos"]["y"] == top] for top in tops]
    figure = Figure(figsize=(13, 9), layout="constrained")
    strips = figure.subfigures(LINES, height_ratios=[1, 3, 3, 3])
    for strip, line in zip(strips, lines, strict=True):
        for axes, panel in zip(strip.subplots(1, len(line)), line, strict=True):
            axes.set_title(panel["title"], loc="left", size=11)
            (number if panel["type"] == "stat" else graph)(axes, run, panel)
    return figure
