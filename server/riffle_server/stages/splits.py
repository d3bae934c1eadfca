"""`splits` deals a source's rows to splits. No seed has a part in it, so no row moves from one split to another."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from riffle_server.formats.base import Ambiguous
from riffle_server.order.keys import Hashes, hash_many, key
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
    by: str = "hash"  # or "range", "content" or "column"
    column: str = ""
    states_by: bool = field(default=False, compare=False)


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
            self._prepare_hashes(context)

    def _prepare_hashes(self, context: Context) -> None:
        if self.options.by == "column":
            self.reads = (self.options.column,)
            kind = self.find_column(self.options.column, context).type
            try:
                _as_text(pa.nulls(0, kind))
            except pa.ArrowException:
                raise self.error(
                    f"`split_by` cannot read column {self.options.column!r}, which holds {kind}, as text. "
                    "Name a column of text, numbers or dates."
                ) from None
            return
        names = context.survey.contents() if self.options.by == "content" else [each.name for each in context.shards]
        self._keys = np.array([key("split", name) for name in names], np.uint64)
        in_folder = next((name for name in names if "/" in name), None)
        if in_folder and not self.options.states_by and len(self.options.shares) > 1:
            self.warn(
                f"`splits` deals rows by their shard's name, such as {in_folder}, so another `path` to the same files "
                "would move held-out rows into training. Set `split_by: content` for a new run, or `split_by: hash` "
                "to keep today's splits and end this warning."
            )

    def keep(self, rows: Rows) -> Mask:
        if self.keeps_runs:
            values = rows.shard.rows_before + rows.numbers
        else:
            values = (self._hashes(rows) >> np.uint64(64 - _HASH_BITS)).view(np.int64)
        return np.asarray((values >= self._low) & (values < self._high))

    def _hashes(self, rows: Rows) -> Hashes:
        if not self.reads:
            return hash_many(int(self._keys[rows.shard.number]), rows.numbers)
        name, texts = self.options.column, _as_text(rows.columns[self.options.column])
        if texts.null_count:
            raise Ambiguous(
                f"row {rows.numbers[texts.is_null().index(True).as_py()]:,} has no value in column {name!r}, so "
                "`split_by` cannot place it. Give every row a value, or name another column."
            )
        slices = rows._replace(columns={name: texts}).slices()
        return np.concatenate([_hash_texts(each.columns[name]) for each in slices])

    def verdict(self, shard: ShardInfo, first: int, count: int) -> bool | None:
        if not self.keeps_runs:
            return None
        low, high = self._range_in(shard)
        if low <= first and first + count <= high:
            return True
        return False if first >= high or first + count <= low else None

    def shard_digest(self, shard: ShardInfo) -> object:
        if self.keeps_runs:
            return self._range_in(shard)
        return self._low, self._high, None if self.reads else int(self._keys[shard.number])

    def _range_in(self, shard: ShardInfo) -> list[int]:
        return [min(max(edge - shard.rows_before, 0), shard.rows) for edge in (self._low, self._high)]


def _split_by(node: Node, scope: Scope) -> dict[str, Any]:
    """The fields of Splits that it sets."""
    if node.is_mapping:
        column = node.fields(("column",), "{column: NAME}", required=("column",))["column"]
        return {"by": "column", "column": column.text("the name of a column")}
    return {"by": node.choice(("content", "hash", "range"), ", or {column: NAME}"), "states_by": True}


def _as_text(values: pa.Array) -> pa.Array:
    """A whole number has one spelling, since pandas stores integers as floats where one is missing."""
    if pa.types.is_floating(values.type):
        import pyarrow.compute as pc

        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_whole = (np.abs(numbers) < 2**63) & (numbers == np.trunc(numbers))
        whole = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=np.isnan(numbers)).cast(pa.string())
        values = pc.if_else(is_whole | np.isnan(numbers), whole, values.cast(pa.string()))
    is_bytes = values.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(values.type)
    return (values if is_bytes else values.cast(pa.large_string())).cast(pa.large_binary())


def _hash_texts(texts: pa.Array) -> Hashes:
    """The sum of a hash of each byte and its place, hashed with the length. That takes no Python for each row."""
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    starts, lengths = edges[:-1] - edges[0], np.diff(edges)
    octets = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    places = np.arange(len(octets)) - np.repeat(starts, lengths)
    sums = np.append(np.uint64(0), np.cumsum(hash_many(key("split by column"), places * 256 + octets)))
    return hash_many(sums[starts + lengths] - sums[starts], lengths)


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
