"""Makes the payload of one table: its samples, after the sample stages, and the columns that describe them."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from riffle._wire.columns import as_array, numbers_of
from riffle._wire.table import ABOUT
from riffle_server.blocks.block import Block, Columns
from riffle_server.delivery.fillers import Picked, with_fillers
from riffle_server.delivery.gather import gather
from riffle_server.delivery.in_place import Extent
from riffle_server.delivery.payload import Column, Payload, gather_payload, in_place_payload
from riffle_server.delivery.staging import Staging
from riffle_server.order.keys import Ints, hash_many, key
from riffle_server.order.ranges import spread
from riffle_server.order.window import ROW_BITS, ROW_MASK
from riffle_server.run.run_order import RunOrder
from riffle_server.stages.rows import ROW_ID, Mask, shards_and_rows
from riffle_server.stages.samples import SampleBatch

Slices = list[Future[SampleBatch]]
_SHARD, _ROW, _VALID = (
    pa.field(f"riffle.{name}", kind, metadata={ABOUT: name})
    for name, kind in (("shard", pa.dictionary(pa.int32(), pa.string())), ("row", pa.int64()), ("valid", pa.bool_()))
)


class OwnSamples(NamedTuple):
    """Those of a table that this server sends."""

    sources: Ints  # by their numbers in the scanned recipe
    addresses: Ints
    positions: Ints | None  # if stages change the samples


class TableMaker:
    def __init__(self, run_order: RunOrder, with_origins: bool) -> None:
        scanned = self._scanned = run_order.scanned_recipe
        self.is_closed = False  # then slices that have not begun are dropped
        self._seed_key = key(run_order.rules.seed, "sample")
        self._with_origins = with_origins and not scanned.recipe.pack
        self._needs_ids = not scanned.recipe.pack and bool(with_origins or scanned.sample_stages)

    def may_stay_in_files(self, samples: OwnSamples) -> bool:
        return not self._scanned.changing_stages and not self._have_stored_ids(samples)

    def stored(self, columns: Columns, samples: OwnSamples) -> Columns:
        """All that a copy of these samples must keep of their blocks."""
        return columns.only([*columns.schema.names, ROW_ID]) if self._have_stored_ids(samples) else columns

    def from_files(self, columns: Columns, samples: OwnSamples, extents: list[list[Extent]]) -> Payload:
        about = self._about(samples, self._ids_of_runs(samples), np.ones(len(extents), bool))
        return in_place_payload(columns, extents, about)

    def from_blocks(self, columns: Columns, samples: OwnSamples, picked: Picked) -> Payload:
        picked, ids, valid = self._without_withheld(columns, samples, picked)
        return gather_payload(columns, *picked, self._about(samples, ids, valid))

    def start_stages(self, staging: Staging, columns: Columns, samples: OwnSamples, picked: Picked) -> Slices:
        (blocks, which, rows), ids, valid = self._without_withheld(columns, samples, picked)
        assert samples.positions is not None
        seeds = (hash_many(self._seed_key, samples.positions) >> np.uint64(1)).view(np.int64)

        def batch(part: slice) -> SampleBatch:
            if self.is_closed:
                raise CancelledError
            gathered = gather(columns, blocks, which[part], rows[part])
            return SampleBatch(
                gathered, samples.sources[part], None if ids is None else ids[part], seeds[part], valid[part]
            )

        return staging.start(samples.sources, batch)

    def from_stages(self, samples: OwnSamples, slices: Sequence[SampleBatch]) -> Payload:
        columns, counts = Columns(slices[0].rows.schema), np.array([len(each.valid) for each in slices])
        blocks = [Block(columns, [each.rows]) for each in slices]
        picked = Picked(blocks, np.arange(len(slices)).repeat(counts), spread(0 * counts, counts))
        valid, own_ids = np.concatenate([each.valid for each in slices]), [each.row_ids for each in slices]
        ids = np.concatenate([each for each in own_ids if each is not None]) if self._needs_ids else None
        if not valid.all():
            picked = with_fillers(columns, picked, valid)
        return gather_payload(columns, *picked, self._about(samples, ids, valid))

    def _without_withheld(
        self, columns: Columns, samples: OwnSamples, picked: Picked
    ) -> tuple[Picked, Ints | None, Mask]:
        """Also gives the rows' IDs, and which are not fillers."""
        ids, valid = None, np.ones(len(picked.rows), bool)
        if self._needs_ids:
            ids = self._ids_of_runs(samples)
            if self._have_stored_ids(samples):
                stored = gather(columns.only([ROW_ID]), *picked).column(0)
                ids = numbers_of(pc.coalesce(stored, as_array(ids)) if stored.null_count else stored)
                valid, ids = ids >= 0, np.maximum(ids, ~ids)
        return picked if valid.all() else with_fillers(columns, picked, valid), ids, valid

    def _have_stored_ids(self, samples: OwnSamples) -> bool:
        return self._needs_ids and bool((self._scanned.first_row_ids[samples.addresses >> ROW_BITS] < 0).any())

    def _ids_of_runs(self, samples: OwnSamples) -> Ints:
        """Right only for blocks that store no IDs."""
        ids: Ints = self._scanned.first_row_ids[samples.addresses >> ROW_BITS] + (samples.addresses & ROW_MASK)
        return ids

    def _about(self, samples: OwnSamples, ids: Ints | None, valid: Mask) -> list[Column]:
        about = [(_VALID, as_array(valid))] if self._scanned.makes_fillers else []
        if self._with_origins and ids is not None:
            (names, first_shards), (shards, rows) = self._scanned.shard_names, shards_and_rows(ids)
            numbers = as_array(first_shards[samples.sources] + shards).dictionary_encode()
            used = pa.DictionaryArray.from_arrays(numbers.indices, names.take(numbers.dictionary), safe=False)
            about += [(_SHARD, used), (_ROW, as_array(rows))]
        return about
