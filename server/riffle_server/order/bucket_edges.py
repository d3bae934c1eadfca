"""Chooses the edges of buckets from the lengths that a scan found.

Only sums, products and quotients of floats are used, one after another, so every machine chooses the same.
"""

from fractions import Fraction

import numpy as np
import numpy.typing as npt

from riffle_server.order.constants import BUCKET_TOLERANCE, EDGE_BITS, EDGE_RANGE_BITS, MOST_DEFAULT_BUCKETS
from riffle_server.order.keys import Ints

Floats = npt.NDArray[np.float64]


def rounded_up(lengths: Floats) -> Floats:
    """The numbers that may be edges have EDGE_BITS significant bits, so a scan need only count those."""
    fractions, exponents = np.frexp(lengths)
    rounded: Floats = np.ldexp(np.ceil(fractions * (1 << EDGE_BITS)), exponents - EDGE_BITS)
    return rounded


def samples_within(budget: Fraction, edge: float) -> int:
    """How many samples of up to this length fit a batch. The edge counts as it is written: ten of 0.1 fit 1."""
    return max(1, int(budget / Fraction(repr(edge)))) if edge else 1 << 62


def choose_edges(lengths: Floats, rows: Ints, longest: float, budget: Fraction, count: int | None) -> tuple[float, ...]:
    """The edges between `count` buckets, or between the fewest that waste little more than many would.

    `rows[i]` samples have a length that rounds up to `lengths[i]`, which rise. The last bucket ends at `longest`.
    What a bucket costs is its samples, padded to its edge, and the whole budget for each batch that they take.
    """
    kept = lengths > longest / (1 << EDGE_RANGE_BITS)  # shorter ones join the first bucket, which bounds the work
    if not kept.any():
        return ()
    edges, up_to = np.minimum(lengths[kept], longest), np.cumsum(rows)[kept]
    sizes = np.array([float(samples_within(budget, edge)) for edge in edges.tolist()])
    held = up_to - np.append(0, up_to[:-1])[:, None]  # by a bucket from the length of its line to that of its column
    costs = np.where(held > 0, held * edges + np.ceil(held / sizes) * float(budget), np.inf)

    # least[k][j] is the least cost of the lengths up to j in k + 1 buckets. Then the last begins after cuts[k - 1][j].
    least, cuts = [costs[0]], []
    for _ in range(min(count or MOST_DEFAULT_BUCKETS, len(edges)) - 1):
        totals = least[-1][:-1, None] + costs[1:]
        least.append(totals.min(axis=0))
        cuts.append(totals.argmin(axis=0))
    if count is None:
        whole = np.array([each[-1] for each in least])
        del cuts[int(np.argmax(whole <= whole.min() * (1 + BUCKET_TOLERANCE))) :]
    chosen, end = [], len(edges) - 1
    for cut in reversed(cuts):
        end = cut[end]
        chosen.append(float(edges[end]))
    return tuple(reversed(chosen))
