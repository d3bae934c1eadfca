"""Members of a source that go through their passes at one pace share a window, and each block is read once for them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.catalog.leaves import Subset

_SAME_PACE = 1.001  # weights are rounded


def by_pace(subsets: Sequence[Subset], rates: Sequence[float]) -> list[tuple[float, list[Subset]]]:
    """Those that have a rate, grouped by their rate for each of their samples."""
    paces = sorted((rate / subsets[at].samples, at) for at, rate in enumerate(rates) if rate and subsets[at].samples)
    groups: list[tuple[float, list[Subset]]] = []
    for pace, at in paces:
        if not groups or pace > groups[-1][0] * _SAME_PACE:
            groups.append((pace, []))
        groups[-1][1].append(subsets[at])
    return groups


def windows_at_once(snapshot: Snapshot, subsets: Sequence[Subset], weights: Sequence[int]) -> float:
    """About how many of a source's windows are held. One counts for less if its members are in only some blocks."""
    if snapshot.members is None:
        return 1
    blocks = snapshot.members.block_counts
    held = (sum(int(blocks[each.member]) for each in group) for _, group in by_pace(subsets, weights))
    return max(1.0, sum(min(1, count / len(snapshot.block_samples)) for count in held))


def bytes_read(snapshot: Snapshot, subsets: Sequence[Subset], drawn: Sequence[float]) -> float:
    """About how many decoded bytes it takes to draw so many samples of each, if no block is kept for a later pass."""
    total = 0.0
    for passes, group in by_pace(subsets, drawn):
        needed = np.zeros(len(snapshot.block_samples), bool)
        for subset in group:
            needed[slice(None) if subset.member is None else snapshot.runs_of(subset.member)[0]] = True
        total += passes * int(snapshot.block_bytes[needed].sum())
    return total
