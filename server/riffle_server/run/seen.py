"""What a recipe's `seen` leaves of each subset for its first pass, which is then a short pass.

Under `pack` such a pass has blocks of its own, packed without the documents that sit out. Their numbers are those of
the usual blocks plus REPACKED, so an address alone says which of the two it lies in.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from riffle import RecipeError
from riffle_server.catalog.catalog import Found
from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.catalog.index.unseen import Unseen
from riffle_server.catalog.leaves import Subset
from riffle_server.catalog.runners.tasks import Progress
from riffle_server.order.keys import Ints
from riffle_server.order.runs import NOTHING, Runs
from riffle_server.order.window import ROW_BITS
from riffle_server.stages.editing.matching import Matched, match
from riffle_server.stages.editing.row_set import RowSet
from riffle_server.stages.editing.seen import SeenStage
from riffle_server.storage.secrets import redact_path

REPACKED = 1 << 30
_MISSES_SHOWN = 3


class Seen:
    """Without the key, nothing sits out. Threads may share it."""

    def __init__(
        self,
        found: Found,
        snapshots: Sequence[Snapshot],
        subsets: Sequence[Subset],
        evaluation: bool,
        progress: Progress,
    ) -> None:
        self.row_set: RowSet | None = None
        self.matched = Matched({}, [])
        self.rows = [NOTHING] * len(snapshots)  # the IDs that the file names, by source
        self.samples: dict[int, Runs] = {}  # the addresses in the short pass, by the number of each subset with one
        self.digests: dict[int, bytes] = {}  # for the same subsets
        self.block_samples: dict[int, Ints] = {}  # of the short pass's blocks, by source
        self.sizes = np.array([subset.samples for subset in subsets], np.int64)  # of each subset's first pass
        self.position = 0  # of the checkpoint from which the file was written, if it says so
        self.repacked = 0  # the bit that marks a repacked block. Without `seen`, lazy sources may need it for numbers
        self.notes: list[str] = []
        if (options := SeenStage.of(found.sources[0])) is None:
            return
        row_set = self.row_set = found.loaded[SeenStage.key][found.sources[0].key].value
        self.matched, self.repacked = match(row_set, found.shards, options.folders), REPACKED
        self.position = int(row_set.table["checkpoint_position"].to_numpy().max(initial=0))
        self._describe(row_set)
        self.rows = [self.matched.rows(source.key) for source in found.sources]
        unseen = {at: Unseen(snapshots[at], rows, progress) for at, rows in enumerate(self.rows) if rows}
        self.block_samples = {at: each.block_samples for at, each in unseen.items()}
        digests = {at: bytes.fromhex(self.rows[at].digest())[:6] for at in unseen}
        first_blocks = np.cumsum([0, *(len(snapshot.block_samples) for snapshot in snapshots)])
        for subset in (each for each in subsets if each.source in unseen and each.samples):
            if (left := unseen[subset.source].of_member(subset.member)) is not None:
                first = int(first_blocks[subset.source]) + REPACKED * bool(snapshots[subset.source].reader.pack)
                self.samples[subset.number] = Runs(left.starts + (first << ROW_BITS), left.stops + (first << ROW_BITS))
                self.digests[subset.number], self.sizes[subset.number] = digests[subset.source], len(left)
        if evaluation:
            self._leave_out_repeated(row_set, found, snapshots, subsets, progress)
            if any(each.samples for each in subsets) and not self.sizes.any():
                raise RecipeError(
                    f"{options.place}: training has seen every row of this evaluation. Use a split that it has not "
                    "read, or take `seen` out."
                )

    def _describe(self, row_set: RowSet) -> None:
        misses = self.matched.misses
        self.notes += row_set.notes
        self.notes += [
            f"{row_set.place(entry)}: {problem}. `seen` passes over it." for entry, problem, _ in misses[:_MISSES_SHOWN]
        ]
        if (more := len(misses) - _MISSES_SHOWN) > 0:
            self.notes.append(f"{redact_path(row_set.file.path)} has such entries for {more:,} more shards.")

    def _leave_out_repeated(
        self,
        row_set: RowSet,
        found: Found,
        snapshots: Sequence[Snapshot],
        subsets: Sequence[Subset],
        progress: Progress,
    ) -> None:
        """The file holds one pass. Where that was not the first, training has seen the other rows before it."""
        is_later = row_set.table["pass"].to_numpy() > 0
        for at, source in enumerate(found.sources):
            if not (rows := self.matched.rows(source.key, is_later)):
                continue
            unseen, own = Unseen(snapshots[at], rows, progress), (each for each in subsets if each.source == at)
            numbers = [each.number for each in own if each.samples and unseen.of_member(each.member) is not None]
            for number in numbers:
                self.samples[number], self.sizes[number] = NOTHING, 0
                self.digests[number] += b"all"
            if numbers:
                self.notes.append(
                    f'Source "{source.name}" was past its first pass when `seen` was written, so the evaluation also '
                    "leaves out the rows that earlier passes gave. To keep those, remove the file's column `pass`."
                )
