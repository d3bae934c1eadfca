"""Copies many ranges of memory into one buffer, in one call that releases the GIL.

A batch draws on hundreds of blocks, and a call for each would cost more than the copying. So the whole address space
is presented to Arrow as one binary array whose values are the wanted ranges, and `take` does the work. Nothing
checks the addresses: callers derive them from validated arrays, and keep those alive during the call.
"""

import numpy as np
import pyarrow as pa

from riffle_server.order.keys import Ints

_BASE = 8  # Arrow refuses a buffer at address 0
_MEMORY = pa.foreign_buffer(_BASE, 1 << 60)
_BYTES = pa.large_binary()


def copy_ranges(addresses: Ints, lengths: Ints | int) -> pa.Buffer:
    """The bytes of each range, one after another."""
    count = len(addresses)
    total = count * lengths if isinstance(lengths, int) else int(lengths.sum())
    if not total:
        return pa.allocate_buffer(0)
    # The odd values are the ranges. The even ones, the gaps between them, are never touched.
    offsets = np.empty(2 * count + 2, np.int64)
    starts = np.subtract(addresses, _BASE, out=offsets[1:-1:2])
    np.add(starts, lengths, out=offsets[2:-1:2])
    # `take` reserves room by the mean length of all values, which it works out from the first and last offsets.
    # With any more room than it needs, it would copy the result again to shrink it.
    offsets[0], offsets[-1] = 0, -(-total * (2 * count + 1) // count) + 1
    values = pa.Array.from_buffers(_BYTES, 2 * count + 1, [None, pa.py_buffer(offsets), _MEMORY], null_count=0)
    odd = pa.Array.from_buffers(pa.int64(), count, [None, pa.py_buffer(np.arange(1, 2 * count, 2, dtype=np.int64))])
    return values.take(odd).buffers()[2]


def view(address: int, length: int, owner: object) -> pa.Buffer:
    """One range without a copy. It keeps `owner` alive."""
    return pa.foreign_buffer(address, length, owner)


def spread(starts: Ints, counts: Ints) -> Ints:
    """starts[0], starts[0] + 1, ... for counts[0] numbers, then the same for each further start."""
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum(), dtype=np.int64)
