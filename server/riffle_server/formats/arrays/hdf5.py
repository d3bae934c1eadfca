"""HDF5 files. The datasets that share a first dimension are the columns.

With `groups`, each group is such a table, and the shard holds their rows in turn. No piece spans two groups.

h5py finds where the data lies. The data is then read by byte range wherever the stored bytes are the values, or
become them through common filters. The rest, such as variable strings, is read by h5py.
"""

from __future__ import annotations

import math
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle_server.formats.arrays.hdf5_chunks import list_chunks, read_chunked
from riffle_server.formats.arrays.hdf5_datasets import Choice, Dataset, find_tables
from riffle_server.formats.arrays.hdf5_files import load_h5py, with_h5py
from riffle_server.formats.arrays.named_arrays import cut_at_chunks, names_option
from riffle_server.formats.base import VALUES_PER_ROW, VARIES, Format, Piece, Scan, ScanWarning, Shard
from riffle_server.formats.class_names import CLASSES, describe_classes
from riffle_server.formats.limits import MAX_ROW_BYTES, READ_BATCH_BYTES
from riffle_server.formats.options import choice_option
from riffle_server.formats.schema import conform, join_schemas
from riffle_server.formats.tensors import (
    Array,
    arrow_type,
    batch_rows,
    dtype_from_json,
    is_plain_number,
    is_viewable,
    rows_of,
    spans,
    to_arrow,
)
from riffle_server.storage.files import File
from riffle_server.workers.pool import POOL

GROUP = "__group__"  # the column that names each row's group
DECODE_BYTES = 8 * READ_BATCH_BYTES  # the chunks of a larger piece are decoded once for each part of this size
MAX_SHARED_BYTES = 32 << 20  # decoded chunks of up to this size are kept for the other pieces that they reach into
_COPIED_SHARE = 1000  # a file counts as mappable if at most one byte in this many is copied

Layouts = Mapping[str, Mapping[str, Any]]  # of one table's datasets, by column


class Hdf5(Format):
    name = "hdf5"
    option_names = ("datasets", "groups", "sample", "strings")
    version = 3

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        groups = names_option(self, "groups")
        sample = choice_option(self, "sample", "row", "group" if groups else "file")
        self._choice = Choice(names_option(self, "datasets"), groups, sample)
        self._strings = pa.string() if choice_option(self, "strings", "text", "bytes") == "text" else pa.binary()

    def scan(self, shard: Shard) -> Scan:
        file = shard.file
        if not file.size:
            raise DataError(f"{file.path} has no bytes, so it was cut short. Write or copy the file again.")
        tables, warnings = with_h5py(file, lambda root: find_tables(root, file, self._choice))
        pieces: list[Piece] = []
        schemas, described = {}, []
        for group, datasets in tables.items():
            schemas[group] = pa.schema([self._field(file, name, dataset) for name, dataset in datasets.items()])
            first = pieces[-1].stop if pieces else 0
            for piece in _cut(datasets, file, len(tables)):
                pieces.append(piece._replace(start=first + piece.start, stop=first + piece.stop))
            layouts = {name: it.layout for name, it in datasets.items()}
            described.append({"group": group, "first": first, "layouts": layouts})
        enum_of = load_h5py().check_enum_dtype
        enums = {name: enum_of(it.dtype) for datasets in tables.values() for name, it in datasets.items()}
        classes = {
            name: describe_classes({n: word for word, n in enum.items()}) for name, enum in enums.items() if enum
        }
        details = {"tables": described, CLASSES: classes}
        if not self._choice.groups:
            mappable = self._choice.sample == "row" and _is_mappable(list(tables[""].values()))
            return Scan.of(schemas[""], pieces, details, mappable=mappable, warnings=warnings)

        joined = join_schemas((f"group {group!r} of {file.path}", schema) for group, schema in schemas.items())
        for name in joined.names:
            if not all(name in datasets for datasets in tables.values()):
                text = f"Only some groups have {name}, which is null in the others. Name the columns in `datasets`."
                warnings.append(ScanWarning(text, name))
        return Scan.of(joined.append(pa.field(GROUP, pa.string())), pieces, details, warnings=warnings)

    def row_offsets(self, scan: Scan) -> Mapping[str, int]:
        layouts = {} if self._choice.groups else scan.details["tables"][0]["layouts"]
        return {
            name: it["offset"]
            for name, it in layouts.items()
            if "offset" in it and is_plain_number(dtype_from_json(it["dtype"]))
        }

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        tables, schema = scan.details["tables"], scan.schema
        table = tables[bisect_right(tables, piece.start, key=itemgetter("first")) - 1]
        layouts, first_row = table["layouts"], table["first"]
        if list(columns) != schema.names:
            schema = pa.schema([schema.field(name) for name in columns])
        stored = [field for field in schema if field.name in layouts]
        length = batch_rows(piece)
        step = length if all("offset" in layouts[field.name] for field in stored) else batch_rows(piece, DECODE_BYTES)
        for start, stop in spans(piece.start - first_row, piece.stop - first_row, step):
            decoded = {field.name: self._column(shard.file, layouts, field, start, stop) for field in stored}
            if self._choice.groups:
                batch = conform(pa.record_batch(decoded | {GROUP: pa.repeat(table["group"], stop - start)}), schema)
            else:
                batch = pa.RecordBatch.from_arrays(list(decoded.values()), schema=schema)
            if stop - start <= length:
                yield batch
            else:
                yield from (batch.slice(first, length) for first in range(0, stop - start, length))

    def _field(self, file: File, name: str, dataset: Dataset) -> pa.Field:
        try:
            kind = arrow_type(dataset.dtype, dataset.shape[1:], self._strings)
        except ValueError as error:
            raise DataError(
                f"dataset {name!r} of {file.path} cannot be a column: {error}. Leave it out by naming the others: "
                "`format: {name: hdf5, datasets: [NAME, ...]}`."
            ) from None
        return pa.field(name, kind, metadata={VALUES_PER_ROW: VARIES} if pa.types.is_list(kind) else None)

    def _column(self, file: File, layouts: Layouts, field: pa.Field, start: int, stop: int) -> pa.Array:
        name = field.name
        try:
            if self._choice.sample == "row":
                rows = _read_rows(file, layouts, name, start, stop)
            else:
                rows = _read_whole(file, layouts, name)
        except (ValueError, zlib.error) as error:
            raise DataError(
                f"dataset {name!r} of {file.path} is damaged: {error}. Write or copy the file again."
            ) from None
        try:
            # A group's own type may be narrower than that of all groups.
            kind = arrow_type(rows.dtype, rows.shape[1:], self._strings) if self._choice.groups else field.type
            return to_arrow(rows, kind)
        except ValueError as error:
            raise DataError(
                f"dataset {name!r} of {file.path} cannot be read as {field.type}: {error}. If its strings are not "
                "UTF-8 text, set `format: {name: hdf5, strings: bytes}`."
            ) from None


def _cut(columns: Mapping[str, Dataset], file: File, tables: int) -> list[Piece]:
    """One of the file's `tables`."""
    if not (datasets := list(columns.values())):
        return []
    rows = datasets[0].shape[0]
    arrays, heap_bytes = [(dataset.row_bytes, dataset.chunk_rows) for dataset in datasets], 0
    if rows and any(dataset.dtype.hasobject for dataset in datasets):
        # Variable values lie in heaps of no stated size. They are taken to fill the rest of the file.
        heap_bytes = max(min(file.size // (rows * tables), MAX_ROW_BYTES) - sum(size for size, _ in arrays), 0)
    try:
        return cut_at_chunks(rows, arrays, file.size, heap_bytes)
    except ValueError as error:
        raise DataError(f"{file.path} cannot be read as HDF5: {error}. Write it again in smaller rows.") from None


def _is_mappable(datasets: Sequence[Dataset]) -> bool:
    """A label beside large rows may be copied: that costs next to nothing."""
    copied = [it for it in datasets if not ("offset" in it.layout and is_viewable(it.dtype, it.layout["offset"]))]
    is_slight = sum(it.row_bytes for it in copied) * _COPIED_SHARE <= sum(it.row_bytes for it in datasets)
    return is_slight and not any(it.dtype.hasobject for it in copied)


def _read_whole(file: File, layouts: Layouts, name: str) -> Array:
    """A dataset as one row."""
    layout = layouts[name]
    if layout["rows"]:
        return _read_rows(file, layouts, name, 0, layout["rows"])[np.newaxis]
    values: Array = with_h5py(file, lambda root: root[layout["path"]][...], keep_open=True)
    return values[np.newaxis]


def _read_rows(file: File, layouts: Layouts, name: str, start: int, stop: int) -> Array:
    layout = layouts[name]
    if "offset" in layout:
        offset, row_bytes = layout["offset"], layout["row_bytes"]
        data = file.read(offset + start * row_bytes, offset + stop * row_bytes)
        return rows_of(data, dtype_from_json(layout["dtype"]), stop - start, layout["shape"])
    if "chunks" not in layout:
        values: Array = with_h5py(file, lambda root: root[layout["path"]][start:stop], keep_open=True)
        return values

    table, step = _chunk_tables(file, layouts)[layout["path"]], layout["chunks"][0]
    low, high = start - start % step, min(stop + -stop % step, layout["rows"])
    shared_bytes = (high - low) * math.prod(layout["shape"]) * layout["item_bytes"]
    if high - low < 2 * (stop - start) or shared_bytes > MAX_SHARED_BYTES:
        return read_chunked(file, layout, table, start, stop)
    key = f"hdf5 rows {low} {high} {layout['path']}"
    shared = file.memo(key, lambda: read_chunked(file, layout, table, low, high), lambda rows: rows.nbytes)
    return shared[start - low : stop - low].copy()  # a view would keep the whole chunk in memory


def _chunk_tables(file: File, layouts: Layouts) -> Mapping[str, Array]:
    """Where the chunks lie. It is too much for a scan's details, so it is found on the first read."""
    names = [layout["path"] for layout in layouts.values() if "chunks" in layout]
    return file.memo(
        f"hdf5 chunks {names}",
        lambda: POOL.run(_list_all_chunks, (file, names), shard=file.path),  # the chunks themselves are read here
        lambda tables: sum(table.nbytes for table in tables.values()),
    )


def _list_all_chunks(file: File, names: Sequence[str]) -> Mapping[str, Array]:
    return with_h5py(file, lambda root: {name: list_chunks(root[name]) for name in names}, keep_open=True)
