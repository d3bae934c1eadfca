"""Puts the members that have rows in `seen` at the start of their short passes, and fits the epoch to them.

A short pass takes the last draws of a usual one (order/short_pass.py). So to the timeline it looks as if the samples
that sit out had just been drawn.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from riffle_server.order.timeline import Phase, Timeline


def starting_short(
    timeline: Timeline, phase: Phase, passes: Mapping[int, tuple[int, int]], in_lap: Collection[int]
) -> Phase:
    """`passes` has the number and size of each short pass, by member.

    An empty one is followed at once by the next. But where sources drop out, those `in_lap` wait for the next lap.
    """
    rules, drawn, lap_drawn = timeline.rules, list(phase.drawn), list(phase.lap_drawn)
    drop_out = rules.epoch_under(phase.weighting) == "each_once"
    for member, (number, short) in passes.items():
        size = rules.sizes[member]
        drawn[member] = (number + 1) * size - short
        skipped = size - short if short or (drop_out and member in in_lap) else 0
        if drop_out and rules.whole_steps and rules.widths:  # what is left of the lap must be whole steps
            width = rules.widths[member]
            skipped = min(size // width - (size - skipped) // width, drawn[member] // width) * width
        lap_drawn[member] = drawn[member] - skipped
    phase = replace(phase, drawn=tuple(drawn), lap_drawn=tuple(lap_drawn))
    is_empty = passes and phase.lap_position == phase.position and timeline.stretch(phase).lap_is_over(phase.start)
    return replace(phase, lap_drawn=phase.drawn) if is_empty else phase


def short_epoch_end(timeline: Timeline, phase: Phase, passes: Mapping[int, tuple[int, int]]) -> int:
    """An epoch that is one pass of each source ends after as many samples as those passes have left. Others give 0."""
    rules = timeline.rules
    if rules.has_laps or rules.epoch != sum(rules.sizes) or phase.weighting.weights != rules.sizes:
        return 0
    pairs = enumerate(zip(rules.sizes, phase.drawn, strict=True))
    return phase.position + sum(
        passes[at][1] if at in passes else size - drawn % size for at, (size, drawn) in pairs if size
    )
