"""From samples to the rows of shards that they are made of, and back."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from riffle_server.catalog.index.snapshot import Documents
from riffle_server.order.keys import Ints
from riffle_server.order.window import ROW_BITS, ROW_MASK
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seen import REPACKED
from riffle_server.stages.tokens.pack_layout import Layout, lay_out

_KEPT_BLOCKS = 512


class Row(NamedTuple):
    source: int
    shard: int  # its number in the source
    number: int  # in the shard, from 0, whatever `where` and `splits` leave out


class Origin(NamedTuple):
    """What a sample holds of one row."""

    row: Row
    tokens: tuple[int, int] | None = None  # from and up to, among the row's own; None where tokens are not counted
    offset: int | None = None  # of those tokens in a packed sequence
    eos: bool = False  # whether the added `eos` follows them there


class Origins:
    """Reads only the blocks that it is asked about."""

    def __init__(self, scanned: ScannedRecipe, seed: int) -> None:
        self._scanned, self._seed, self._pack = scanned, seed, scanned.recipe.pack
        self._documents = lru_cache(_KEPT_BLOCKS)(self._read_documents)
        self._layout = lru_cache(_KEPT_BLOCKS)(self._lay_out)

    def of(self, address: int, pass_number: int) -> Iterator[Origin]:
        """One for a row, and one for each segment of a packed sequence."""
        (source, block), index = self._scanned.locate(address >> ROW_BITS), address & ROW_MASK
        documents = self._documents(source, block)

        def row_of(document: int) -> Row:
            return Row(source, int(documents.shards[document]), int(documents.rows[document]))

        if self._pack is None:
            skip, counted = int(documents.skips[index]), self._scanned.snapshots[source].token_column
            yield Origin(row_of(index), (skip, skip + int(documents.lengths[index])) if counted else None)
            return
        is_repacked = bool(address >> ROW_BITS & self._scanned.seen.repacked)
        layout, edges, stored = self._layout(source, block, pass_number, is_repacked)
        offset = 0
        for segment in range(edges[index], edges[index + 1]):
            document, start, length = (int(each[segment]) for each in (layout.documents, layout.starts, layout.lengths))
            skip, stop = int(documents.skips[document]), min(start + length, int(stored[document]))
            yield Origin(row_of(document), (skip + start, skip + stop), offset, start + length > stop)
            offset += length

    def blocks_of(self, row: Row) -> list[tuple[int, int]]:
        """The source's blocks that hold the row, each with its index there. A long document may be cut over several."""
        snapshot, wanted = self._scanned.snapshots[row.source], (row.shard, row.number)
        first_part, end_part = snapshot.reader.blocks.shard_edges[row.shard : row.shard + 2]
        edges, numbers = snapshot.reader.blocks.edges, snapshot.block_numbers
        of_shard = range(edges[numbers + 1].searchsorted(first_part, "right"), edges[numbers].searchsorted(end_part))

        def last_row(block: int) -> tuple[int, int]:
            documents = self._documents(row.source, block)
            return int(documents.shards[-1]), int(documents.rows[-1])

        found = []
        for block in of_shard[bisect_left(of_shard, wanted, key=last_row) :]:
            documents = self._documents(row.source, block)
            matches = np.flatnonzero((documents.shards == row.shard) & (documents.rows == row.number))
            found += [(block, index) for index in matches.tolist()]
            if last_row(block) != wanted:
                break
        return found

    def addresses(self, source: int, documents: list[tuple[int, int]], pass_number: int, is_short: bool) -> set[int]:
        """The samples of one pass that hold anything of `documents`, which come from `blocks_of`."""
        addresses, first = set(), int(self._scanned.first_blocks[source]) + REPACKED * (is_short and bool(self._pack))
        for block, index in documents:
            samples = [index]
            if self._pack:
                layout, edges, _ = self._layout(source, block, pass_number, is_short)
                samples = (edges.searchsorted(np.flatnonzero(layout.documents == index), "right") - 1).tolist()
            addresses |= {(first + block) << ROW_BITS | each for each in samples}
        return addresses

    def _read_documents(self, source: int, block: int) -> Documents:
        snapshot = self._scanned.snapshots[source]
        return snapshot.reader.documents(snapshot.number_of(block))

    def _lay_out(self, source: int, block: int, pass_number: int, repacked: bool) -> tuple[Layout, Ints, Ints]:
        """Also where each sequence's segments begin, and how many of each document's own tokens are packed."""
        snapshot = self._scanned.snapshots[source]
        pack, members = snapshot.reader.pack, snapshot.reader.member_rows(snapshot.number_of(block))
        assert pack
        documents = self._documents(source, block)
        lengths = documents.packed_lengths(pack)
        absent = self._scanned.seen.rows[source].contains(documents.ids) if repacked else None
        layout = lay_out(
            pack, lengths, self._scanned.packing_key(self._seed, source, block, pass_number), members, absent
        )
        return layout, np.append(0, np.cumsum(layout.counts)), lengths - documents.ends_with_eos
