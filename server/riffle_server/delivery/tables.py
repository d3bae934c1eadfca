"""Makes the payload of one table: its samples, after the sample stages, and the columns that describe them."""

from __future__ import annotations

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
from riffle_server.delivery.payload import Column, Payload, batch_payload, gather_payload, in_place_payload
from riffle_server.order.keys import Ints, hash_many, key
from riffle_server.order.window import ROW_BITS, ROW_MASK
from riffle_server.run.run_order import RunOrder
from riffle_server.stages.rows import ROW_ID, Mask, shards_and_rows
from riffle_server.stages.samples import SampleBatch

_SHARD, _ROW, _VALID = (
    pa.field(f"riffle.{name}", kind, metadata={ABOUT: name})
    for name, kind in (("shard", pa.dictionary(pa.int32(), pa.string())), ("row", pa.int64()), ("valid", pa.bool_()))
)


class OwnSamples(NamedTuple):
    """Those of a table that this server sends."""

    sources: Ints  # by their numbers in the scanned recipe
    addresses: Ints
    positions: Ints | None  # if the TableMaker needs them


class TableMaker:
    def __init__(self, run_order: RunOrder, with_origins: bool) -> None:
        scanned = self._scanned = run_order.scanned_recipe
        self._stages = [stage for stage in scanned.sample_stages if stage.changes_samples]
        self.needs_positions = bool(self._stages)
        self._seed_key = key(run_order.rules.seed, "sample")
        self._with_origins = with_origins and not scanned.recipe.pack
        self._needs_ids = not scanned.recipe.pack and bool(with_origins or scanned.sample_stages)

    def may_stay_in_files(self, samples: OwnSamples) -> bool:
        return not self._stages and not self._have_stored_ids(samples)

    def stored(self, columns: Columns, samples: OwnSamples) -> Columns:
        """All that a copy of these samples must keep of their blocks."""
        return columns.only([*columns.schema.names, ROW_ID]) if self._have_stored_ids(samples) else columns

    def from_files(self, columns: Columns, samples: OwnSamples, extents: list[list[Extent]]) -> Payload:
        about = self._about(samples, self._ids_of_runs(samples), np.ones(len(extents), bool))
        return in_place_payload(columns, extents, about)

    def from_blocks(self, columns: Columns, samples: OwnSamples, picked: Picked) -> Payload:
        ids, valid = None, np.ones(len(picked.rows), bool)
        if self._needs_ids:
            ids = self._ids_of_runs(samples)
            if self._have_stored_ids(samples):
                stored = gather(columns.only([ROW_ID]), *picked).column(0)
                ids = numbers_of(pc.coalesce(stored, as_array(ids)) if stored.null_count else stored)
                valid, ids = ids >= 0, np.maximum(ids, ~ids)
        if not valid.all():
            picked = with_fillers(columns, picked, valid)
        if self._stages:
            assert samples.positions is not None
            seeds = (hash_many(self._seed_key, samples.positions) >> np.uint64(1)).view(np.int64)
            batch = SampleBatch(gather(columns, *picked), samples.sources, ids, seeds, valid)
            for stage in self._stages:
                batch = stage.apply(batch)
            if (valid := batch.valid).all():
                return batch_payload(batch.rows, self._about(samples, ids, valid))
            columns, rows = Columns(batch.rows.schema), np.arange(len(valid), dtype=np.int64)
            picked = with_fillers(columns, Picked([Block(columns, [batch.rows])], 0 * rows, rows), valid)
        return gather_payload(columns, *picked, self._about(samples, ids, valid))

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
