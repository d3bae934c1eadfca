"""Chooses the few places in the data from which its size is estimated."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_POINTS = 8
_GOLDEN = (5**0.5 - 1) / 2  # its multiples never fall into step with files of one size


def spread_over(sizes: Sequence[int]) -> list[tuple[int, float]]:
    """A point in each of some equal parts of the total: the size that it falls in, and how far into that, below 1."""
    ends, parts = np.cumsum([0, *sizes]), np.arange(_POINTS)
    points = (parts + (0.5 + parts * _GOLDEN) % 1) / _POINTS * ends[-1] if ends[-1] else np.empty(0)
    found = zip((ends.searchsorted(points, "right") - 1).tolist(), points.tolist(), strict=True)
    return [(at, (point - int(ends[at])) / sizes[at]) for at, point in found]
