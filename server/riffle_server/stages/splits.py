"""Deals a source's rows to splits. No seed has a part in it, so a row never moves from one split to another."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import numpy.typing as npt

from riffle_server.order.keys import Ints, hash_many, key
from riffle_server.recipe.values import Splits

_HASH_BITS = 62


@dataclass(frozen=True, slots=True)
class ShardSplit:
    """The rows of one shard that belong to a split: those whose number, or its hash, lies from `low` up to `high`."""

    low: int
    high: int
    hash_key: int | None = None

    def keeps(self, rows: Ints) -> npt.NDArray[np.bool_]:
        if self.hash_key is not None:
            rows = (hash_many(self.hash_key, rows) >> np.uint64(64 - _HASH_BITS)).view(np.int64)
        return (rows >= self.low) & (rows < self.high)

    def verdict(self, first: int, count: int) -> bool | None:
        """True if all of these rows are kept, False if none is, and None if that takes a look at each."""
        if self.hash_key is None and self.low <= first and first + count <= self.high:
            return True
        return False if self.hash_key is None and (first >= self.high or first + count <= self.low) else None


def deal(splits: Splits, name: str, shards: list[tuple[str, int]]) -> list[ShardSplit]:
    """The part of split `name` in each shard, given the shards' names and numbers of rows."""
    if splits.by == "hash":
        # By name, so that the order of the keys in the recipe moves no row.
        before = sum((share for other, share in splits.shares if other < name), Fraction(0))
        low, high = (int(edge * (1 << _HASH_BITS)) for edge in (before, before + dict(splits.shares)[name]))
        return [ShardSplit(low, high, key("split", shard)) for shard, _ in shards]
    # Megatron adds up floats and rounds half to even. Doing the same gives the same cuts.
    index, edges = [split for split, _ in splits.shares].index(name), [0.0]
    for _, share in splits.shares:
        edges.append(edges[-1] + float(share))
    total = sum(rows for _, rows in shards)
    low, high = (round(edge * float(total)) for edge in edges[index : index + 2])
    parts = []
    for _, rows in shards:
        parts.append(ShardSplit(min(max(low, 0), rows), min(max(high, 0), rows)))
        low, high = low - rows, high - rows
    return parts
