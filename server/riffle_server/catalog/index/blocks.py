"""Joins the parts of a source's shards into blocks. Only counts and sizes from the files decide the cuts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from riffle_server.catalog.index.clips import VIEW_BYTES, check_shards
from riffle_server.catalog.index.parts import Measure, Part, ShardParts
from riffle_server.order import constants
from riffle_server.order.keys import Ints
from riffle_server.recipe.values import Pack
from riffle_server.stages.tokens.pack_layout import width


@dataclass(frozen=True, slots=True)
class Blocks:
    parts: Ints  # one line for each part of the source, with the fields of Part
    shard_edges: Ints  # the parts of shard s are shard_edges[s] up to shard_edges[s + 1]
    edges: Ints  # the same for blocks
    rows: Ints  # for each block; a document that is cut counts in each of its blocks
    tokens: Ints
    unfinished: Ints  # documents that go on in another part
    sizes: Ints  # bytes once decoded, as estimated from the files

    def __len__(self) -> int:
        return len(self.rows)

    def parts_of(self, block: int) -> list[tuple[int, Part]]:
        """The block's parts, each with the number of its shard."""
        first, last = self.edges[block : block + 2].tolist()
        shards = self.shard_edges.searchsorted(np.arange(first, last), side="right") - 1
        return [
            (shard, Part(*part)) for shard, part in zip(shards.tolist(), self.parts[first:last].tolist(), strict=True)
        ]


_NO_COUNTS, _NO_EDGES = np.empty(0, np.int64), np.zeros(1, np.int64)
NO_BLOCKS = Blocks(_NO_COUNTS.reshape(0, len(Part._fields)), _NO_EDGES, _NO_EDGES, *[_NO_COUNTS] * 4)


def join_parts(
    shards: Sequence[ShardParts], measures: Sequence[Measure], pack: Pack | None, members: int = 1
) -> Blocks:
    """`members` of a partition may lie in one block."""
    check_shards(shards[0].reader.source, [each.shard for each in shards])
    parts = np.concatenate([measure.parts for measure in measures])
    facts = [_facts(shard, measure.parts) for shard, measure in zip(shards, measures, strict=True)]
    sizes, read_sizes, unfinished = (np.concatenate(each) for each in zip(*facts, strict=True))
    rows, tokens = parts[:, 2], parts[:, 3]
    if pack:
        sizes = tokens * constants.TOKEN_BYTES
        kept = tokens
        if pack.too_long in ("truncate", "drop"):  # what is left out fills no sequence
            kept = np.maximum(np.minimum(tokens, rows * width(pack)), tokens // constants.MAX_READ_RATIO)
        for_members = min(members * constants.MEMBER_SEQUENCES * pack.length, constants.MOST_PARTITION_TOKENS)
        edges = _fill(kept, max(constants.PIECE_TOKENS, constants.MIN_BLOCK_SEQUENCES * pack.length, for_members))
    else:
        edges = _fit(np.maximum(sizes, read_sizes // constants.MAX_READ_RATIO), constants.BLOCK_BYTES)
    totals = [np.diff(np.append(0, np.cumsum(each))[edges]) for each in (rows, tokens, unfinished, sizes)]
    return Blocks(parts, np.cumsum([0, *(len(measure.parts) for measure in measures)]), edges, *totals)


def _facts(shard: ShardParts, parts: Ints) -> tuple[Ints, Ints, Ints]:
    """For each part: its size, the size of what is read to get it, and whether its last document is unfinished."""
    scan, pieces, rows = shard.shard.scan, parts[:, 0], parts[:, 2]
    piece_rows = scan.each_piece("rows")[pieces]
    read_sizes = np.maximum(scan.each_piece("size")[pieces], piece_rows * constants.MIN_ROW_BYTES)
    sizes = np.where(rows == piece_rows, read_sizes, read_sizes // piece_rows * rows)
    if clips := shard.reader.pipeline.clips:  # they share their rows, some of which lie in later pieces
        later = np.minimum(clips.options.length - 1, shard.shard.rows - shard.shard.first_rows[pieces + 1])
        held = np.minimum(piece_rows + later, rows * clips.options.length)
        sizes = read_sizes // piece_rows * held + rows * VIEW_BYTES
    if shard.reader.pipeline.tokenized:
        sizes = read_sizes = sizes + parts[:, 3] * constants.TOKEN_BYTES
    return sizes, read_sizes, scan.each_piece("unfinished")[pieces]


def _fit(sizes: Ints, limit: int) -> Ints:
    """Edges such that no block of several parts is larger than `limit`."""
    edges, filled = [], limit + 1
    for index, size in enumerate(sizes.tolist()):
        filled += size
        if filled > limit:
            edges.append(index)
            filled = size
    return np.array([*edges, len(sizes)], np.int64)


def _fill(tokens: Ints, least: int) -> Ints:
    """Edges such that every block has `least` tokens. What is left over joins the last."""
    edges, filled = [0], 0
    for index, count in enumerate(tokens.tolist(), 1):
        filled += count
        if filled >= least:
            edges.append(index)
            filled = 0
    return np.array([*edges[: max(1, len(edges) - 1)], len(tokens)] if len(tokens) else [0], np.int64)
