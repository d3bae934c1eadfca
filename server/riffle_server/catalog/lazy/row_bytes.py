"""Rows that a row set names by their first bytes, as a lazy scan does in plain text files."""

from __future__ import annotations

import numpy as np

from riffle import RecipeError
from riffle._wire.columns import numbers_of
from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.catalog.lazy.extents import is_plain
from riffle_server.catalog.lazy.snapshot import LazySnapshot
from riffle_server.catalog.lazy.text_blocks import offsets_of_rows
from riffle_server.order.keys import Ints
from riffle_server.order.runs import Runs
from riffle_server.stages.rows import row_ids, shards_and_rows


def rows_at(snapshot: Snapshot, number: int, offsets: Ints) -> Ints:
    """For a full scan: the numbers of the rows that start at these bytes of a shard, or -1. It reads their pieces."""
    shard, found = snapshot.reader.shards[number].shard, np.full_like(offsets, -1)
    if shard.listed.format.name not in ("jsonl", "json", "text") or shard.scan.details.keys() & {"skip", "array"}:
        return found
    file, pieces = snapshot.reader.pieces.open(shard).file, shard.scan.each_piece("stop").searchsorted(offsets, "right")
    for index in np.unique(pieces[pieces < len(shard.scan.pieces)]).tolist():
        piece, own = shard.scan.piece(index), np.flatnonzero(pieces == index)
        starts = offsets_of_rows(file, shard.listed.format, piece.start, piece.stop)
        if len(starts) == piece.rows:
            places = np.minimum(starts.searchsorted(offsets[own]), len(starts) - 1)
            found[own] = np.where(starts[places] == offsets[own], shard.first_rows[index] + places, -1)
    return found


def check_named_bytes(snapshot: LazySnapshot, block: int, named: Runs) -> None:
    """Raises if a byte that is named among the block's rows starts none. It would be passed over in silence."""
    counter = snapshot.counter
    for part in counter.parts_of(block):
        first, end = row_ids(np.array([[part.shard], [part.shard + 1]]), np.zeros(1, np.int64))
        if not (is_plain(snapshot.listed[part.shard]) and named.count(first, end)):
            continue
        kept = np.concatenate([first[:0], *(numbers_of(batch.column(0)) for batch in counter.rows(block))])
        if not len(kept := kept[(kept >= first) & (kept < end)]):
            continue
        others = Runs.of(kept[:1], kept[-1] - kept[0]).without(Runs.of(kept))
        if named.count(others.starts, others.stops).any():  # a filter may have dropped them
            others = others.without(Runs.of(row_ids(part.shard, counter.parts.read(part).numbers)))
            for byte in shards_and_rows(others.without(others.without(named)).starts[:1])[1]:
                raise RecipeError(
                    f"`ban` names byte {byte:,} of {snapshot.reader.path(part.shard)}, where no row starts. Give the "
                    "offset of the row's first byte, as `riffle explain --json` prints it."
                )
