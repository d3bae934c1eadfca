"""Runs of consecutive integers."""

import numpy as np

from riffle_server.order.keys import Ints


def spread(starts: Ints, counts: Ints) -> Ints:
    """starts[0], starts[0] + 1, ... for counts[0] numbers, then the same for each further start."""
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum(), dtype=np.int64)
