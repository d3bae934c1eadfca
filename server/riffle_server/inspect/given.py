"""The rows that each source of a run has given in its current pass, as a row set.

A pass is current until the first sample of the next has come. Finished blocks whose rows follow each other are known
from the scan, and only the others are read.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from riffle_server.catalog.index.row_ids import in_each_block
from riffle_server.catalog.index.unseen import block_row_ids
from riffle_server.catalog.runners.tasks import Progress, ThreadRunner
from riffle_server.order.ranges import spread
from riffle_server.order.runs import Runs
from riffle_server.order.window import ROW_BITS, ROW_MASK
from riffle_server.run.run_order import StreamState
from riffle_server.run.seen import REPACKED
from riffle_server.stages.editing.names import written_name, written_path
from riffle_server.stages.editing.row_set import SCHEMA
from riffle_server.stages.rows import shards_and_rows
from riffle_server.stages.tokens.pack_layout import lay_out


class SourceSummary(NamedTuple):
    name: str
    passes: list[int]  # the current ones, rising. The members of a partition may differ
    rows: int  # in the row set


class GivenRows:
    def __init__(self, stream: StreamState, progress: Progress) -> None:
        self._run_order, self._scanned = stream.run_order, stream.run_order.scanned_recipe
        self._drawn, self._position = stream.run_order.drawn(stream.mark).tolist(), stream.mark.position
        self._progress, self._threads = progress, ThreadRunner()

    def row_set(self) -> tuple[pa.Table, list[SourceSummary]]:
        """It includes the recipe's own `seen`, for as long as those rows sit out."""
        seen, tables, summaries = self._scanned.seen, [], []
        is_carried = np.ones(0 if seen.row_set is None else len(seen.row_set.table), bool)
        for number, source in enumerate(self._scanned.sources):
            members = [at for at in np.flatnonzero(self._run_order.source_numbers == number).tolist() if self._size(at)]
            by_pass = self._given(number, members)
            for pass_number, rows in self._sitting_out(number, members).items():
                by_pass[pass_number].append(rows)
            is_carried[seen.matched.entries(source.key)] = False
            joined = {pass_number: Runs.union(rows) for pass_number, rows in sorted(by_pass.items())}
            tables += [self._table(number, pass_number, rows) for pass_number, rows in joined.items()]
            passes = sorted(set(map(self._current_pass, members))) or [0]
            summaries.append(SourceSummary(source.name, passes, sum(map(len, joined.values()))))
        if seen.row_set:  # of shards and sources that are gone, and may come back
            tables.append(seen.row_set.table.filter(pa.array(is_carried)))
        return pa.concat_tables([SCHEMA.empty_table(), *tables]), summaries

    def _size(self, member: int) -> int:
        return self._run_order.members[member].samples

    def _current_pass(self, member: int) -> int:
        return max((self._drawn[member] - 1) // self._size(member), self._run_order.members[member].seen_pass)

    def _given(self, source: int, members: list[int]) -> defaultdict[int, list[Runs]]:
        addresses: dict[int, list[Runs]] = defaultdict(list)
        for member in members:
            number, drawn = self._current_pass(member), self._drawn[member]
            is_whole = drawn == (number + 1) * self._size(member)
            given = (
                self._run_order.samples_in(member, number) if is_whole else self._run_order.order.given(member, drawn)
            )
            addresses[number].append(given)
        rows = {number: [self._rows_at(source, Runs.union(each), number)] for number, each in addresses.items()}
        return defaultdict(list, rows)

    def _sitting_out(self, source: int, members: list[int]) -> dict[int, Runs]:
        """The rows of the recipe's `seen`, by the pass that it names, without those that have returned."""
        run_order, seen, key = self._run_order, self._scanned.seen, self._scanned.sources[source].key
        short = [each for each in members if run_order.members[each].seen_digest]
        over = [each for each in short if self._current_pass(each) > run_order.members[each].seen_pass]
        if seen.row_set is None or (over and over == short):
            return {}
        returned = self._rows_at(source, Runs.union(run_order.samples_in(each, None) for each in over), 0)
        passes = seen.row_set.table["pass"].to_numpy()
        named = np.unique(passes[seen.matched.entries(key)]).tolist()
        return {number: seen.matched.rows(key, passes == number).without(returned) for number in named}

    def _rows_at(self, source: int, addresses: Runs, pass_number: int) -> Runs:
        """The IDs of the rows of which these samples hold anything."""
        scanned, snapshot = self._scanned, self._scanned.snapshots[source]
        reader, parts = snapshot.reader, snapshot.part_rows
        blocks = addresses.starts >> ROW_BITS
        blocks = blocks[np.diff(blocks, prepend=-1) > 0]
        own = (blocks & ~REPACKED) - scanned.first_blocks[source]
        sizes = snapshot.block_samples[own]
        if source in scanned.seen.block_samples:
            sizes = np.where(blocks & REPACKED, scanned.seen.block_samples[source][own], sizes)
        numbers = snapshot.block_numbers[own]
        is_known = addresses.count(blocks << ROW_BITS, (blocks + 1) << ROW_BITS) == sizes
        is_known &= in_each_block(reader.blocks, ~parts.is_run)[numbers] == 0
        if reader.pack and reader.pack.too_long == "drop":  # a longer sequence may hold what this one dropped
            is_known[:] = False
        edges, known = reader.blocks.edges, numbers[is_known]
        whole = spread(edges[known], edges[known + 1] - edges[known])
        others = blocks[~is_known].tolist()
        self._progress.expect(f"reading {scanned.sources[source].name}", len(others))
        read = partial(self._rows_in, addresses, pass_number)
        found = self._threads.map(read, others, self._progress, is_local=reader.shards[0].is_local)
        return Runs.union([Runs.of(parts.starts[whole], parts.stops[whole] - parts.starts[whole]), *found])

    def _rows_in(self, addresses: Runs, pass_number: int, block: int) -> Runs:
        scanned, bounds = self._scanned, np.array([block, block + 1], np.int64) << ROW_BITS
        source, own = scanned.locate(block)
        snapshot, inside = scanned.snapshots[source], addresses.within(bounds[:1], bounds[1:])
        number, places = int(snapshot.block_numbers[own]), spread(inside.starts & ROW_MASK, inside.lengths)
        if (pack := snapshot.reader.pack) is None:
            return Runs.of(block_row_ids(snapshot, number)[places])
        documents = snapshot.reader.documents(number)
        absent = scanned.seen.rows[source].contains(documents.ids) if block & REPACKED else None
        key = scanned.packing_key(self._run_order.rules.seed, source, own, pass_number)
        layout = lay_out(pack, documents.packed_lengths(pack), key, snapshot.reader.member_rows(number), absent)
        segments = spread((np.cumsum(layout.counts) - layout.counts)[places], layout.counts[places])
        held, stored = layout.documents[segments], documents.packed_lengths(pack) - documents.ends_with_eos
        has_text = layout.starts[segments] < np.maximum(stored[held], 1)  # and not only the `eos` that follows it
        return Runs.of(documents.ids[held[has_text]])

    def _table(self, source: int, pass_number: int, rows: Runs) -> pa.Table:
        if loose := self._scanned.loose_files.get(source):
            shards, firsts = loose.of_ids(spread(rows.starts, rows.lengths))
            names, paths, lengths = loose.names, loose.paths, np.ones_like(firsts)
        else:
            listed = [each.shard.listed for each in self._scanned.snapshots[source].reader.shards]
            (shards, firsts), lengths = shards_and_rows(rows.starts), rows.lengths
            names = pa.array([written_name(each.name) for each in listed], pa.string())
            paths = pa.array([written_path(each.file.path) for each in listed], pa.string())

        def for_all(value: str | int) -> pa.Array:
            return pa.repeat(value, len(firsts))

        columns = {
            "source": for_all(written_name(self._scanned.sources[source].name)),
            "shard": names.take(shards),
            "row": firsts,
            "rows": lengths,
            "pass": for_all(pass_number),
            "path": paths.take(shards),
            "checkpoint_position": for_all(self._position),
        }
        return pa.table(columns, SCHEMA)
