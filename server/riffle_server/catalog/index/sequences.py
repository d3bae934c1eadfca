"""Counts the sequences that each block of a source packs into."""

from __future__ import annotations

from functools import partial

import numpy as np

from riffle import DataError
from riffle_server.catalog.index import records
from riffle_server.catalog.index.snapshot import BlockReader
from riffle_server.catalog.runners.tasks import JsonTask, Progress, Runner
from riffle_server.order.keys import Ints
from riffle_server.recipe.values import Pack
from riffle_server.stages.tokens.pack_layout import lay_out, sequences_in, width

_BLOCKS_IN_TASK = 64
_COUNTS = ("sequences", "real tokens", "documents that are too long", "length of the longest")


def count_sequences(
    reader: BlockReader, pack: Pack, runner: Runner, progress: Progress
) -> tuple[Ints, Ints, int | None]:
    """The sequences and the real tokens of each block, and the documents that are too long if lengths were read.

    With a partition they are those of each member in each block, as the entries of `reader.members` list them.
    """
    blocks, name = reader.blocks, reader.pieces.source.name
    if not len(blocks) or (pack.method == "concat" and pack.too_long == "split" and reader.members is None):
        tokens = blocks.tokens + (reader.eos is not None) * (blocks.rows - blocks.unfinished)
        return sequences_in(pack, tokens), tokens, None
    cuts = records.digest_of_bytes(blocks.shard_edges.tobytes() + blocks.edges.tobytes())
    key = records.cache_key([shard.key for shard in reader.shards], cuts, pack, reader.eos, _COUNTS)
    if reader.members is not None:
        pieces = reader.pieces
        edges = pieces.pipeline.partition and pieces.pipeline.partition.options.edges
        key = records.digest_of(key, pieces.digest(pieces.pipeline.member_columns), edges)
    tasks = [
        JsonTask(partial(_count, reader, pack, first), records.digest_of(key, first), reader.shards[0].is_local)
        for first in range(0, len(blocks), _BLOCKS_IN_TASK)
    ]
    counts = np.concatenate(runner.run(tasks, reader.cache, f"packing {name}", progress))
    sequences, tokens, too_long, longest = counts.T
    count, rows = int(too_long.sum()), int(blocks.rows.sum())
    if count and (pack.too_long == "error" or (pack.too_long == "drop" and not sequences.any())):
        line = int(longest.argmax())
        documents = reader.documents(line if reader.members is None else int(reader.members.entries.blocks[line]))
        at = int(documents.lengths.argmax())
        fix = "" if pack.too_long == "drop" else ", or set `too_long` to drop, truncate or split"
        raise DataError(
            f"row {documents.rows[at]:,} of {reader.path(documents.shards[at])} has {longest.max():,} tokens, more "
            f'than a sequence holds ({width(pack):,}). Of the {rows:,} rows of source "{name}", {count:,} '
            f"{'is' if count == 1 else 'are'} too long. Raise `pack.length`{fix}."
        )
    return sequences, tokens, count


def _count(reader: BlockReader, pack: Pack, first: int) -> list[list[int]]:
    """A line of `_COUNTS` for each block of a task, or for each member in it."""
    lines = []
    for block in range(first, min(first + _BLOCKS_IN_TASK, len(reader.blocks))):
        documents = reader.documents(block)
        whole, packed = documents.lengths + documents.ends_with_eos, documents.packed_lengths(pack)
        cuts = [] if (rows := reader.member_rows(block)) is None else np.cumsum(rows)[:-1].tolist()
        for stored, kept in zip(np.split(whole, cuts), np.split(packed, cuts), strict=True):
            sequences = len(lay_out(pack, kept, None).counts)
            lines.append([sequences, int(kept.sum()), int((stored > width(pack)).sum()), int(stored.max())])
    return lines
