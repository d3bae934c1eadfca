"""Which samples of a snapshot are left once some of its rows sit out.

Rows keep their places in their blocks. Packed blocks are repacked from the other documents, and so hold fewer
sequences. A block is read only if the set covers a part of it and counts alone do not tell which, and then only once,
since the answer is cached.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from riffle_server.catalog.index import records
from riffle_server.catalog.index.row_ids import in_each_block
from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.catalog.runners.tasks import JsonTask, Progress, ThreadRunner
from riffle_server.order.keys import Ints
from riffle_server.order.ranges import spread
from riffle_server.order.runs import Runs
from riffle_server.order.window import ROW_BITS
from riffle_server.stages.tokens.pack_layout import lay_out

_BLOCKS_IN_TASK = 16
_THREADS = ThreadRunner()


class Unseen:
    """Addresses count the snapshot's blocks from 0."""

    def __init__(self, snapshot: Snapshot, seen: Runs, progress: Progress) -> None:
        """`seen` holds row IDs."""
        reader, parts = snapshot.reader, snapshot.part_rows
        # There is an entry for each block of the reader or, with members, for each member in each block.
        if reader.members is None:
            blocks, members, whole = snapshot.block_numbers, 0 * snapshot.block_numbers, snapshot.block_samples
        else:
            has_samples = np.isin(reader.members.entries.blocks, snapshot.block_numbers)
            blocks, members, whole = (
                each[has_samples] for each in (*reader.members.entries[:2], reader.members.samples)
            )
        inside = seen.count(parts.starts, parts.stops)
        is_touched = in_each_block(reader.blocks, inside)[blocks] > 0
        is_covered = in_each_block(reader.blocks, inside < parts.stops - parts.starts)[blocks] == 0
        kept, is_hit = whole * ~is_covered, is_covered & (whole > 0)
        in_part = is_touched & ~is_covered
        examined = np.unique(blocks[in_part])
        found = _examine_all(snapshot, seen, examined, progress)
        if found:
            kept[in_part], is_hit[in_part] = np.concatenate([counts for counts, _ in found]).T

        sizes = kept if reader.pack else whole
        numbers, before = snapshot.block_numbers.searchsorted(blocks), np.cumsum(sizes) - sizes
        firsts = (numbers << ROW_BITS) + before - before[blocks.searchsorted(blocks)]
        is_run = (kept == sizes) & (~in_part | bool(reader.pack))
        bases = (snapshot.block_numbers.searchsorted(examined) << ROW_BITS).tolist()
        single = (Runs.of(base + _places(bits)) for base, (_, bits) in zip(bases, found, strict=True))
        self._kept = Runs.union([Runs.of(firsts[is_run], sizes[is_run]), *single])
        by_member = np.argsort(members, kind="stable")
        self._members, self._firsts, self._sizes = members[by_member], firsts[by_member], sizes[by_member]
        self._is_hit = is_hit[by_member]
        self.block_samples = np.bincount(numbers, sizes, len(snapshot.block_numbers)).astype(np.int64)

    def of_member(self, member: int | None) -> Runs | None:
        """The addresses that are left, or None if none of its rows sits out."""
        own = slice(*self._members.searchsorted([member or 0, (member or 0) + 1]).tolist())
        if not self._is_hit[own].any():
            return None
        return self._kept.within(self._firsts[own], self._firsts[own] + self._sizes[own])


def block_row_ids(snapshot: Snapshot, block: int) -> Ints:
    """`block` is a number of the reader's. It is read only if a filter has left gaps, or its rows are sorted."""
    reader, parts = snapshot.reader, snapshot.part_rows
    own = slice(*reader.blocks.edges[block : block + 2].tolist())
    if reader.members is None and parts.is_run[own].all():
        return spread(parts.starts[own], parts.stops[own] - parts.starts[own])
    return reader.documents(block).ids


def _examine_all(snapshot: Snapshot, seen: Runs, blocks: Ints, progress: Progress) -> list[Any]:
    if not len(blocks):
        return []
    reader, pieces = snapshot.reader, snapshot.reader.pieces
    cuts = records.digest_of_bytes(reader.blocks.shard_edges.tobytes() + reader.blocks.edges.tobytes())
    sorting = None
    if reader.members is not None:
        sorting = pieces.digest(pieces.pipeline.member_columns), reader.members.values, reader.members.edges.tolist()
    key = records.cache_key(
        [shard.key for shard in reader.shards], cuts, reader.pack, reader.eos, sorting, seen.digest()
    )
    groups = [blocks[first : first + _BLOCKS_IN_TASK].tolist() for first in range(0, len(blocks), _BLOCKS_IN_TASK)]
    tasks = [
        JsonTask(partial(_examine, snapshot, seen, each), records.digest_of(key, each), reader.shards[0].is_local)
        for each in groups
    ]
    results = _THREADS.run(tasks, reader.cache, f"finding unseen rows of {pieces.source.name}", progress)
    return [each for result in results for each in result]


def _examine(snapshot: Snapshot, seen: Runs, blocks: list[int]) -> list[tuple[list[tuple[int, bool]], str]]:
    """For each block: each entry's samples and whether any of its rows sit out, and the rows that stay, as bits."""
    reader, pack, found = snapshot.reader, snapshot.reader.pack, []
    for block in blocks:
        cuts = [] if (rows := reader.member_rows(block)) is None else np.cumsum(rows)[:-1].tolist()
        if pack:
            documents = reader.documents(block)
            lengths = documents.packed_lengths(pack)
            absent = seen.contains(documents.ids) & (lengths > 0)
            entries = zip(np.split(lengths, cuts), np.split(absent, cuts), strict=True)
            counts = [(len(lay_out(pack, own, None, absent=out).counts), bool(out.any())) for own, out in entries]
            found.append((counts, ""))
        else:
            stays = ~seen.contains(block_row_ids(snapshot, block))
            counts = [(int(own.sum()), not own.all()) for own in np.split(stays, cuts)]
            found.append((counts, np.packbits(stays).tobytes().rstrip(b"\0").hex()))
    return found


def _places(bits: str) -> Ints:
    return np.flatnonzero(np.unpackbits(np.frombuffer(bytes.fromhex(bits), np.uint8)))
