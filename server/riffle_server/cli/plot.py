"""The picture of `riffle plan --plot`: each source's share and passes over a run."""

from __future__ import annotations

import warnings
from pathlib import Path

import click
import numpy as np

from riffle import RiffleError
from riffle_server.cli.output import printable
from riffle_server.inspect.forecast import Floats, Forecast

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
    from matplotlib.ticker import EngFormatter, PercentFormatter, StrMethodFormatter
except ImportError:
    raise RiffleError('--plot needs matplotlib: pip install "riffle-data[plot]"') from None

_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9", "#1b2a6b")  # C7 is grey
_GREY = "#c4c4c4"
_INTERVALS = 200
_NAME_LENGTH = 36
_LOG_RANGE = 50  # passes that differ more than this many times get a logarithmic axis


class Picture:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._figure = Figure(figsize=(10, 7), dpi=120, layout="constrained")
        if path.suffix[1:].lower() not in self._figure.canvas.get_supported_filetypes():
            raise click.BadParameter("end the name with .png, .svg or .pdf.", param_hint="--plot")

    def draw(self, forecast: Forecast, budget: int) -> None:
        scanned_recipe, positions = forecast.scanned_recipe, _positions(forecast, budget)
        drawn = forecast.drawn(positions)
        taken = np.diff(drawn, axis=0) * forecast.sample_sizes
        passes = drawn / np.maximum([leaf.samples for leaf in forecast.leaves], 1)
        named = _worth_naming(taken.sum(axis=0), passes[-1])
        others = sorted(set(range(len(scanned_recipe.leaves))) - set(named))
        colours = dict(zip(named, _COLOURS, strict=False)) | dict.fromkeys(others, _GREY)

        above, below = self._figure.subplots(2, sharex=True)
        _draw_shares(above, positions, taken / taken.sum(axis=1, keepdims=True), colours)
        _draw_passes(below, positions, passes, colours)
        above.set_title(f"{_short(scanned_recipe.recipe.name)}: {budget:,} samples", loc="left", parse_math=False)
        above.set_ylabel(f"share of {scanned_recipe.weigher.by}")
        below.set(xlabel="samples into the run", xlim=(0, budget))
        below.xaxis.set_major_formatter(EngFormatter(sep=""))

        labels = [_short(scanned_recipe.leaves[source].name) for source in named]
        labels += [f"{len(others):,} more"] * bool(others)
        patches = [Patch(color=colours[source]) for source in (*named, *others[:1])]
        legend = self._figure.legend(patches, ["."] * len(labels), loc="outside right upper", frameon=False)
        for text, label in zip(legend.get_texts(), labels, strict=True):  # a legend would act on "_" and "$"
            text.set(text=label, parse_math=False)
        self._save()

    def _save(self) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
                self._figure.savefig(self._path)
        except OSError as error:
            raise RiffleError(f"{self._path} cannot be written ({error.strerror}). Name another file.") from None


def _positions(forecast: Forecast, budget: int) -> list[int]:
    """Where to look. Counted shares are noisy over short stretches, so those get fewer, longer ones."""
    counted = forecast.run_order.rules.epoch == "each_once"
    intervals = min(_INTERVALS, max(20, budget // 512)) if counted else _INTERVALS
    changes = (at for at, _ in forecast.scanned_recipe.schedule if at < budget)
    return sorted({*(budget * part // intervals for part in range(intervals + 1)), *changes})


def _worth_naming(amounts: Floats, passes: Floats) -> list[int]:
    """As many sources as there are colours: the few that repeat most, and then the largest shares."""
    ranked = [*np.argsort(-passes, kind="stable")[:3].tolist(), *np.argsort(-amounts, kind="stable").tolist()]
    return sorted(list(dict.fromkeys(ranked))[: len(_COLOURS)])


def _draw_shares(axes: Axes, positions: list[int], shares: Floats, colours: dict[int, str]) -> None:
    """Stacked from the top down, as the legend reads."""
    upwards = list(colours)[::-1]
    bands = np.vstack([shares, shares[-1]]).T[upwards]
    fills = [colours[source] for source in upwards]
    axes.stackplot(positions, bands, colors=fills, step="post", edgecolor="white", linewidth=0.3)
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_passes(axes: Axes, positions: list[int], passes: Floats, colours: dict[int, str]) -> None:
    for source, colour in reversed(colours.items()):
        axes.plot(positions, passes[:, source], color=colour, linewidth=0.7 if colour == _GREY else 2)
    reached = passes[-1][passes[-1] > 0]
    if reached.max() > _LOG_RANGE * reached.min():
        axes.set_yscale("log", nonpositive="mask")
        axes.set_ylim(bottom=reached.min() / 20)
    else:
        axes.set_ylim(bottom=0)
    axes.set_ylabel("passes so far")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.grid(axis="y", color="#eeeeee")


def _short(name: str) -> str:
    half, name = _NAME_LENGTH // 2, printable(name)
    return name if len(name) <= _NAME_LENGTH else f"{name[: half - 2]}...{name[1 - half :]}"
