"""Parquet's INT96 timestamps, which Spark and Hive write. They hold nanoseconds of any year, and no Arrow type does.

As nanoseconds, the years before 1677 and after 2262 wrap around. A file that has those is read in microseconds.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

_MOST_MICROSECONDS = (2**63 - 1) // 1000


def compare_units(
    as_nanoseconds: Iterable[pa.RecordBatch], as_microseconds: Iterable[pa.RecordBatch]
) -> tuple[set[str], set[str]]:
    """From the same rows read in both units: the columns that need microseconds, and those that need nanoseconds."""
    far, fine = set(), set()
    for first, second in zip(as_nanoseconds, as_microseconds, strict=True):
        for name in first.schema.names:
            for nano, micro in zip(_times(first[name]), _times(second[name]), strict=True):
                if nano.type != micro.type:
                    nano, micro = (each.drop_null().view(pa.int64()).to_numpy() for each in (nano, micro))
                    if (np.abs(micro) > _MOST_MICROSECONDS).any():
                        far.add(name)
                    if (nano != micro * 1000).any():  # the product wraps around as the nanoseconds did
                        fine.add(name)
    return far, fine


def _times(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_timestamp(array.type):
        yield array
    elif array.type.num_fields:
        for part in array.flatten() if pa.types.is_struct(array.type) else [array.values]:
            yield from _times(part)
