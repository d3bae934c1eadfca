"""Counts the rows of each value and length in each part of a source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from riffle._wire.columns import numbers_of
from riffle_server.catalog.index import records
from riffle_server.catalog.index.blocks import Blocks
from riffle_server.catalog.index.members import Entries, Longest, Members
from riffle_server.catalog.index.parts import Part, ShardParts
from riffle_server.order.bucket_edges import Floats
from riffle_server.order.keys import Ints
from riffle_server.stages.buckets import LENGTH
from riffle_server.stages.partition import VALUE, PartitionStage
from riffle_server.stages.tokens.packer import list_lengths
from riffle_server.storage.cache.cache import Cache


class ShardCounts(NamedTuple):
    """A kind is a value together with the upper edge of a bucket."""

    kinds: list[tuple[str, float, int, float]]  # those two, and the sums of its tokens and of its lengths
    longest: tuple[float, int]  # and its row
    table: Ints  # lines of a part's number in the shard, a kind's number, and rows


@dataclass(frozen=True)
class CountTask:
    shard: ShardParts
    parts: Ints  # as the shard's Measure has them

    @property
    def is_local(self) -> bool:
        return self.shard.is_local

    def cached(self, cache: Cache) -> ShardCounts | None:
        if not len(self.parts):
            return ShardCounts([], (0.0, 0), np.empty((0, 3), np.int64))
        if (record := cache.get("counts", self._key)) is None:
            return None
        (kinds, longest), [table] = records.decode(record)
        return ShardCounts(kinds, longest, np.frombuffer(table, "<i8").reshape(-1, 3))

    def run(self, cache: Cache) -> ShardCounts:
        pipeline, columns = self.shard.reader.pipeline, self._columns
        numbers: dict[tuple[str, float], int] = {}
        tables, sums, longest = [], [], (0.0, 0)
        for index, part in enumerate(self.parts.tolist()):
            for rows, arrays in self.shard.read(cache, Part(*part), columns):
                found, nothing = dict(zip(columns, arrays, strict=True)), np.zeros_like(rows)
                values, which = pipeline.partition.classify(found[VALUE]) if pipeline.partition else ([""], nothing)
                lengths = numbers_of(found[LENGTH]) if pipeline.buckets else np.zeros(len(rows))
                uppers = pipeline.buckets.upper_edges(lengths) if pipeline.buckets else nothing + np.inf
                tokens = list_lengths(arrays[-1]) if columns[-1] == self.shard.tokens else nothing
                edges, buckets = np.unique(uppers, return_inverse=True)
                pairs, which = np.unique(which * len(edges) + buckets, return_inverse=True)
                met = zip((pairs // len(edges)).tolist(), edges[pairs % len(edges)].tolist(), strict=True)
                kinds = np.array([numbers.setdefault((values[value], edge), len(numbers)) for value, edge in met])
                tables.append(np.column_stack([np.full_like(kinds, index), kinds, np.bincount(which)]))
                sums.append([np.bincount(which, tokens), np.bincount(which, lengths)])
                if lengths.max() > longest[0]:
                    longest = float(lengths.max()), int(rows[lengths.argmax()])
        table = np.concatenate(tables).astype("<i8")
        totals = zip(numbers, *(np.bincount(table[:, 1], each).tolist() for each in np.hstack(sums)), strict=True)
        described = [(value, edge, int(tokens), length) for (value, edge), tokens, length in totals]
        cache.put("counts", self._key, records.encode([described, longest], table.tobytes()))
        return ShardCounts(described, longest, table)

    @cached_property
    def _columns(self) -> tuple[str, ...]:
        tokens = (self.shard.tokens,) if self.shard.tokens else ()
        return *self.shard.reader.pipeline.member_columns, *tokens

    @cached_property
    def _key(self) -> str:
        pipeline = self.shard.reader.pipeline
        edges = [stage and stage.options.edges for stage in (pipeline.partition, pipeline.buckets)]
        return records.cache_key("members", self.shard.key, self.shard.reader.digest(self._columns), edges)


def most_values(counts: Sequence[ShardCounts]) -> int:
    """In any one shard."""
    return max(len({value for value, *_ in each.kinds}) for each in counts)


def join_counts(counts: Sequence[ShardCounts], blocks: Blocks, partition: PartitionStage | None) -> Members:
    kinds = [kind for each in counts for kind in each.kinds]
    values = partition.in_order({value for value, *_ in kinds}) if partition else [""]
    numbers = {value: number for number, value in enumerate(values)}
    own_edges, own_tokens, own_lengths = np.array([kind[1:] for kind in kinds], np.float64).reshape(-1, 3).T
    edges: Floats = np.unique(np.append(own_edges, np.inf))
    members = np.array([numbers[value] for value, *_ in kinds], np.int64) * len(edges) + edges.searchsorted(own_edges)

    firsts = np.cumsum([0, *(len(each.kinds) for each in counts)])
    shifts = zip(counts, blocks.shard_edges, firsts, strict=False)
    parts, which, rows = np.concatenate([each.table + np.array([part, kind, 0]) for each, part, kind in shifts]).T
    entries = Entries.of(np.repeat(np.arange(len(blocks)), np.diff(blocks.edges))[parts], members[which], rows)
    tokens = np.bincount(members, own_tokens, len(values) * len(edges)).astype(np.int64)
    lengths = np.bincount(members, own_lengths, len(tokens)).astype(np.float64)
    shard = max(range(len(counts)), key=lambda number: counts[number].longest[0])
    length, row = counts[shard].longest
    return Members(tuple(values), edges, entries, entries.rows, tokens, tokens, lengths, Longest(length, shard, row))
