"""Draws each workload's rates as bars."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.report import Record, ranked_rows
from benchmarks.workloads import WORKLOADS

KINDS = {
    "riffle": ("Riffle", "#0b6bcb"),
    "peer": ("Peers", "#e08a2e"),
    "floor": ("Plain loops", "#b8bdc4"),
}
INCHES_PER_BAR = 0.23


def draw_chart(results: Record, out: Path) -> None:
    panels = {name: rows for name in WORKLOADS if (rows := ranked_rows(results, name))}
    heights = [len(rows) + 2 for rows in panels.values()]
    figure = Figure(figsize=(8, 0.5 + INCHES_PER_BAR * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (name, rows) in zip(grid.flat, panels.items(), strict=True):
        names, rates = [row["name"] for row in rows], [row["rate"] for row in rows]
        bars = axes.barh(names, rates, 0.75, color=[KINDS[row["kind"]][1] for row in rows])
        axes.bar_label(bars, [f"{rate:,.0f}" for rate in rates], padding=4, fontsize=9)
        axes.set_title(f"{name}: {WORKLOADS[name].unit} a second", loc="left", fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.13 * rates[0]), ylim=(len(rows) - 0.4, -0.6))
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    legend = [Patch(color=colour, label=label) for label, colour in KINDS.values()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False, fontsize=9)
    with rc_context({"svg.hashsalt": "riffle"}):  # the same rates give the same file
        figure.savefig(out / "rates.svg", metadata={"Date": None})
    figure.savefig(out / "rates.png", dpi=130)
