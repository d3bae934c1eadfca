"""`limit` keeps a number or a share of a source's rows: those with the lowest hashes.

No seed has a part in it, and a smaller limit is part of a larger one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import repeat

import numpy as np

from riffle_server.order.keys import hash_many, key
from riffle_server.recipe.node import Node, parse_number
from riffle_server.recipe.settings import Scope
from riffle_server.stages.base import Context, Filter
from riffle_server.stages.rows import Mask, Rows, ShardInfo
from riffle_server.stages.survey import Survey

_LARGEST_HASH = (1 << 64) - 1


@dataclass(frozen=True, slots=True)
class Limit:
    rows: int = 0
    share: Fraction = Fraction(0)  # in place of `rows`


class LimitStage(Filter[Limit]):
    key = "limit"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Limit | None:
        if node.is_off:
            return None
        number, is_share = parse_number(node.item.text) or 0, "%" in node.item.text
        if is_share and 0 < number <= 1:
            return Limit(share=Fraction(number))
        if not is_share and number > 0 and number == int(number):
            return Limit(int(number))
        raise node.expected("a whole number of rows above 0, or a share up to 100%", "Only % means a share, as in 1%.")

    def prepare(self, context: Context) -> None:
        self._keys, copies = [], Counter[str]()
        for content in context.survey.contents():
            self._keys.append(key("limit", content, copies[content]))  # or the hashes of equal shards would tie
            copies[content] += 1
        total = sum(context.survey.summaries(_count, ()))
        wanted = self.options.rows or max(1, math.floor(self.options.share * total + Fraction(1, 2)))
        self.keeps_runs = wanted >= total
        self._highest = _LARGEST_HASH if self.keeps_runs else _nth_hash(context.survey, self._keys, wanted, total)

    def keep(self, rows: Rows) -> Mask:
        return hash_many(self._keys[rows.shard.number], rows.numbers) <= np.uint64(self._highest)

    def verdict(self, shard: ShardInfo, first: int, count: int) -> bool | None:
        return self.keeps_runs or None

    def shard_digest(self, shard: ShardInfo) -> object:
        return self._highest, self._keys[shard.number]


def _nth_hash(survey: Survey, keys: list[int], n: int, total: int) -> int:
    """Counting from 1. Hashes are even, so only those near n / total of the way up need to be held and sorted."""
    margin = 8 * math.isqrt(n) + 64  # in rows: eight standard deviations
    while True:
        low, high = (min(max(rank, 0), total) * _LARGEST_HASH // total for rank in (n - margin, n + margin))
        found = survey.summaries(_count_below_and_list, (), keys, repeat(low), repeat(high))
        index = n - 1 - sum(below for below, _ in found)
        near: list[int] = sorted(each for _, hashes in found for each in hashes)
        if 0 <= index < len(near) or margin > total:
            return near[index]
        margin *= 4


def _count(batches: Iterator[Rows]) -> int:
    return sum(len(rows.numbers) for rows in batches)


def _count_below_and_list(batches: Iterator[Rows], shard_key: int, low: int, high: int) -> tuple[int, list[int]]:
    below, near = 0, []
    for hashes in (hash_many(shard_key, rows.numbers) for rows in batches):
        below += int(np.count_nonzero(hashes < np.uint64(low)))
        near += hashes[(hashes >= np.uint64(low)) & (hashes <= np.uint64(high))].tolist()
    return below, near
