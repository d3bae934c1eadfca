"""The order alone, with no files and no server: a generator for `benchmarks.consumer`."""

import itertools
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from benchmarks.workloads import SEED
from riffle_server.order import constants
from riffle_server.order.samples import Order
from riffle_server.order.shares import integer_weights
from riffle_server.order.timeline import Rules, Timeline, Weighting
from riffle_server.order.window import ROW_BITS, ROW_MASK, source_order

BLOCKS, BLOCK_ROWS = 8192, 1000  # in each source: 8 GiB of the text workload's rows
SPAN_POSITIONS = 1 << 14


def blocks_and_rows(sources: int) -> Iterator[int]:
    """Works out the block and row of each position, under default windows, and yields how many it did."""
    random = np.random.default_rng(SEED)
    window = min(constants.WINDOW_BYTES, constants.ALL_WINDOWS_BYTES // sources) // constants.BLOCK_BYTES
    sizes = random.integers(BLOCK_ROWS * 9 // 10, BLOCK_ROWS * 11 // 10, (sources, BLOCKS))
    orders = [source_order(SEED, str(number), sizes[number], window, number * BLOCKS) for number in range(sources)]
    timeline = Timeline(Rules(SEED, tuple(order.size for order in orders), "endless"))
    phase = timeline.origin(Weighting(integer_weights([Fraction(int(n)) for n in random.integers(1, 10, sources)])))
    order = Order(timeline, orders, BLOCK_ROWS)
    # At position 0 all windows fill at once, which would do much of the work before the clock starts.
    for first in itertools.count(sources * BLOCKS * BLOCK_ROWS // 4, SPAN_POSITIONS):
        addresses = order.samples(phase, np.arange(first, first + SPAN_POSITIONS)).addresses
        blocks, rows = addresses >> ROW_BITS, addresses & ROW_MASK
        if rows[-1] >= sizes.flat[blocks[-1]]:
            raise ValueError(f"block {blocks[-1]} has no row {rows[-1]}")
        yield len(rows)
