"""`splits` deals a source's rows to splits. No seed has a part in it, so no row moves from one split to another."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from riffle_server.order.keys import hash_many, key
from riffle_server.recipe.node import Node, parse_number
from riffle_server.recipe.settings import Parser, Scope
from riffle_server.recipe.splits import by_split
from riffle_server.recipe.values import Source
from riffle_server.stages.base import Context, Filter
from riffle_server.stages.rows import Mask, Rows, ShardInfo

_HASH_BITS = 62
_MEGATRON_SPLITS = ("train", "validation", "test")
_FORMS = 'shares such as {train: 98, validation: 2}, or two or three numbers such as "969,30,1"'


@dataclass(frozen=True, slots=True)
class Splits:
    shares: tuple[tuple[str, Fraction], ...]  # in the recipe's order; they sum to 1
    by: str = "hash"


class SplitsStage(Filter[Splits]):
    """Keeps the rows whose hash, or whose number in the source, lies from `_low` up to `_high`."""

    key = "splits"
    level = "any"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Splits | None:
        if node.is_off:
            return None
        if node.is_mapping:
            shares = {name: entry.number() for name, entry in by_split(node, _FORMS).items()}
            if "train" not in shares:
                raise node.error(
                    "`train` has no share, so no rows would be left to train on. Give every split its share, as in "
                    "{train: 0.9, validation: 0.1}."
                )
        else:
            shares = dict(zip(_MEGATRON_SPLITS, _megatron_shares(node), strict=False))
        total = sum(shares.values())
        if not total:
            raise node.error("all shares are 0. Give at least one split a share above 0.")
        normalised = tuple((name, share / total) for name, share in shares.items() if share)
        return Splits(normalised, "hash" if node.is_mapping else "range")

    @classmethod
    def parsers(cls) -> Mapping[str, Parser]:
        return {"splits": cls.parse, "split_by": _split_by}

    @classmethod
    def options_in(cls, settings: Mapping[str, Any]) -> Splits | None:
        splits: Splits | None = settings.get("splits")
        return splits and replace(splits, **settings.get("split_by", {}))

    @staticmethod
    def applies(options: Splits, source: Source, context: Context) -> bool:
        return context.split is not None

    def prepare(self, context: Context) -> None:
        assert context.split is not None
        shares, self.keeps_runs = dict(self.options.shares), self.options.by == "range"
        if self.keeps_runs:
            # Megatron adds up floats and rounds half to even. Doing the same gives the same cuts.
            edges = np.cumsum([0.0, *map(float, shares.values())]) * sum(shard.rows for shard in context.shards)
            index = list(shares).index(context.split)
            self._low, self._high = map(round, edges[index : index + 2].tolist())
        else:
            # By name, so that the order of the keys in the recipe moves no row.
            before = sum((share for other, share in shares.items() if other < context.split), Fraction(0))
            self._low, self._high = (int(edge * (1 << _HASH_BITS)) for edge in (before, before + shares[context.split]))

    def keep(self, rows: Rows) -> Mask:
        if self.keeps_runs:
            values = rows.shard.rows_before + rows.numbers
        else:
            values = (hash_many(key("split", rows.shard.name), rows.numbers) >> np.uint64(64 - _HASH_BITS)).view(
                np.int64
            )
        return np.asarray((values >= self._low) & (values < self._high))

    def verdict(self, shard: ShardInfo, first: int, count: int) -> bool | None:
        if not self.keeps_runs:
            return None
        low, high = self._range_in(shard)
        if low <= first and first + count <= high:
            return True
        return False if first >= high or first + count <= low else None

    def shard_digest(self, shard: ShardInfo) -> object:
        return self._range_in(shard) if self.keeps_runs else (self._low, self._high, shard.name)

    def _range_in(self, shard: ShardInfo) -> list[int]:
        return [min(max(edge - shard.rows_before, 0), shard.rows) for edge in (self._low, self._high)]


def _split_by(node: Node, scope: Scope) -> dict[str, Any]:
    """The fields of Splits that it sets."""
    return {"by": node.choice(("hash", "range"))}


def _megatron_shares(node: Node) -> list[Fraction]:
    if node.is_list:
        parsed: list[Fraction | None] = [member.number() for member in node.members(_FORMS)]
    else:
        parsed = [parse_number(word) for word in re.findall(r"[^\s,;:/\[\]]+", node.text(_FORMS))]
    shares = [share for share in parsed if share is not None and share >= 0]
    # A lone 0.9 is a mistake, but a lone 1 or 100 says that all is for training.
    if len(shares) < len(parsed) or (len(shares) not in (2, 3) and shares not in ([1], [100])):
        raise node.expected(_FORMS)
    return shares
