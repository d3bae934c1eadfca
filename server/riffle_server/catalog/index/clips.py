"""Joins rows into clips. A clip belongs to the piece of its first row, and may reach into later pieces.

Clips overlap, so a block does not hold a copy of each. Its columns are list views of the rows, which the gather
turns into the fixed-size lists that the schema states.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from riffle import RecipeError
from riffle._wire.columns import as_array
from riffle_server.catalog.index.shards import ScannedShard
from riffle_server.formats.limits import MAX_ROW_BYTES, READ_BATCH_BYTES
from riffle_server.formats.schema import conform
from riffle_server.order.keys import Ints
from riffle_server.recipe.sizes import format_size
from riffle_server.recipe.values import Source
from riffle_server.stages.clips import ClipsStage
from riffle_server.stages.partition import VALUE
from riffle_server.stages.rows import Rows
from riffle_server.storage.file_list import FileListInfo

VIEW_BYTES = 8  # an offset and a size


def check_shards(source: Source, shards: Sequence[ScannedShard]) -> None:
    if not (clips := ClipsStage.of(source)):
        return
    place = f'{source.place}: source "{source.name}"'
    if any(isinstance(shard.listed.file, FileListInfo) for shard in shards):
        raise RecipeError(
            f"{place}: loose files are not listed in the order of time, so they give no `clips`. Write a table with a "
            "row for each frame, and fetch the files with `load`."
        )
    if (size := clip_bytes(clips.length, shards)) > MAX_ROW_BYTES:
        raise RecipeError(
            f"{place}: a clip of {clips.length:,} rows would take about {format_size(size)}, and a sample may take "
            f"{format_size(MAX_ROW_BYTES)}. Lower the `length` of `clips`."
        )


def clip_bytes(length: int, shards: Sequence[ScannedShard]) -> int:
    """The mean, as estimated from the files."""
    size = sum(int(shard.scan.each_piece("size").sum()) for shard in shards)
    return max(1, length * size // max(sum(shard.rows for shard in shards), 1))


def join_rows(batches: Iterable[Rows], starts: Ints, length: int) -> Iterator[Rows]:
    """The clips that begin at the rows `starts`. `batches` has all their rows, and no others."""
    held: list[Rows] = []
    count = size = 0
    for rows in batches:
        held.append(rows)
        count, size = count + len(rows.numbers), size + sum(each.nbytes for each in rows.columns.values())
        is_last = rows.numbers[-1] == starts[-1] + length - 1
        # The rows of unfinished clips are held again with the next ones, so wait until they are the lesser part.
        if is_last or (size >= READ_BATCH_BYTES and count >= 4 * length):
            joined = _concatenated(held)
            done, starts = np.split(starts, [starts.searchsorted(rows.numbers[-1] - length + 1, "right")])
            yield _as_views(joined, done, length)
            if is_last:
                return
            held, count, size = [joined.filter(joined.numbers >= starts[0])], 0, 0


def conform_clips(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """As `conform`, but the clips stay views, unless another source gives their column another length."""
    columns = []
    for field in schema:
        clips = batch[field.name]
        if pa.types.is_fixed_size_list(field.type) and field.type.list_size == clips.sizes[0].as_py():
            rows = conform(pa.record_batch({field.name: clips.values}), pa.schema({field.name: field.type.value_type}))
            columns.append(pa.ListViewArray.from_arrays(clips.offsets, clips.sizes, rows.column(0)))
        else:
            columns.append(conform(batch, pa.schema([field])).column(0))
    return pa.RecordBatch.from_arrays(columns, schema.names)


def _concatenated(batches: Sequence[Rows]) -> Rows:
    """Always a copy, so that a few rows of the next piece do not keep all of it in memory."""
    columns = {name: pa.concat_arrays([each.columns[name] for each in batches]) for name in batches[0].columns}
    return Rows(batches[0].shard, np.concatenate([each.numbers for each in batches]), columns)


def _as_views(rows: Rows, starts: Ints, length: int) -> Rows:
    offsets = as_array(rows.numbers.searchsorted(starts).astype(np.int32))
    sizes = as_array(np.full(len(starts), length, np.int32))
    views = {name: pa.ListViewArray.from_arrays(offsets, sizes, values) for name, values in rows.columns.items()}
    if VALUE in views:  # a clip is in the member of its first row
        views[VALUE] = rows.columns[VALUE].take(offsets)
    return Rows(rows.shard, starts, views)
