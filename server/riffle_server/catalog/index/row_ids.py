"""Which rows a source's parts and blocks hold, as far as their counts tell without any reading."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from riffle_server.catalog.index.blocks import Blocks
from riffle_server.catalog.index.parts import ShardParts
from riffle_server.order.keys import Ints
from riffle_server.stages.rows import Mask, row_ids


class PartRows(NamedTuple):
    """For each part, the IDs from and up to which its rows lie, and whether it holds all of those."""

    starts: Ints
    stops: Ints
    is_run: Mask


def part_rows(shards: Sequence[ShardParts], blocks: Blocks) -> PartRows:
    scans = [each.shard.scan for each in shards]
    counts = np.array([len(scan.pieces) for scan in scans], np.int64)
    piece_rows = np.concatenate([scan.each_piece("rows") for scan in scans])
    before = np.append(0, np.cumsum(piece_rows - np.concatenate([scan.each_piece("unfinished") for scan in scans])))
    numbers = np.repeat(np.arange(len(shards), dtype=np.int64), np.diff(blocks.shard_edges))
    first_pieces = (np.cumsum(counts) - counts)[numbers]
    pieces, rows = first_pieces + blocks.parts[:, 0], blocks.parts[:, 2]
    starts = row_ids(numbers, before[pieces] - before[first_pieces])

    # A piece that is tokenized may give several parts. Where no filter has dropped a row, they follow each other.
    earlier = np.append(0, np.cumsum(rows))
    first, last = earlier[pieces.searchsorted(pieces, "left")], earlier[pieces.searchsorted(pieces, "right")]
    is_run = last - first == piece_rows[pieces]
    starts += np.where(is_run, earlier[:-1] - first, 0)
    return PartRows(starts, starts + np.where(is_run, rows, piece_rows[pieces]), is_run)


def first_row_ids(parts: PartRows, blocks: Blocks) -> Ints:
    """For each block, the ID of its first row if it is one run of a shard, or else -1."""
    follows = parts.starts == np.roll(parts.stops, 1)
    follows[blocks.edges[:-1]] = True
    return np.where(in_each_block(blocks, ~(parts.is_run & follows)) == 0, parts.starts[blocks.edges[:-1]], -1)


class FirstRowIds:
    """Those of the blocks of all sources, indexed as an array is. A lazy source lists none: all its are -1."""

    def __init__(self, of_sources: Sequence[Ints], first_blocks: Ints) -> None:
        self._ids, self._first_blocks = np.concatenate([*of_sources, [-1]]), first_blocks
        self._edges = np.cumsum([0, *map(len, of_sources)])
        self._lists_all = self._edges[-1] == first_blocks[-1]

    def __getitem__(self, blocks: Ints) -> Ints:
        if not self._lists_all:
            sources = self._first_blocks.searchsorted(blocks, "right") - 1
            places = blocks - self._first_blocks[sources] + self._edges[sources]
            blocks = np.where(places < self._edges[sources + 1], places, -1)
        ids: Ints = self._ids[blocks]
        return ids


def in_each_block(blocks: Blocks, of_parts: Ints | Mask) -> Ints:
    """The sum over each block's parts."""
    return np.diff(np.append(0, np.cumsum(of_parts))[blocks.edges])
