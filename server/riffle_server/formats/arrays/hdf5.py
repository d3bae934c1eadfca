"""HDF5 files. The datasets that share a first dimension are the columns.

h5py finds where the data lies. The data is then read by byte range wherever the stored bytes are the values, or
become them through common filters. The rest, such as variable strings, is read by h5py.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from riffle import DataError, RecipeError
from riffle_server.formats.arrays.hdf5_chunks import list_chunks, read_chunked
from riffle_server.formats.arrays.hdf5_datasets import Dataset, find_datasets
from riffle_server.formats.arrays.hdf5_files import with_h5py
from riffle_server.formats.arrays.named_arrays import names_option
from riffle_server.formats.base import VALUES_PER_ROW, VARIES, Format, Piece, Scan, Shard
from riffle_server.formats.limits import MAX_ROW_BYTES, READ_BATCH_BYTES
from riffle_server.formats.tensors import (
    Array,
    arrow_type,
    batch_rows,
    cut_rows,
    dtype_from_json,
    is_plain_number,
    is_viewable,
    rows_of,
    spans,
    to_arrow,
)
from riffle_server.storage.files import File
from riffle_server.workers.pool import POOL

SLIGHT = 8  # a dataset whose rows are this many times smaller than another's has no say in where pieces end
DECODE_BYTES = 8 * READ_BATCH_BYTES  # the chunks of a larger piece are decoded once for each part of this size
MAX_SHARED_BYTES = 32 << 20  # decoded chunks of up to this size are kept for the other pieces that they reach into
_COPIED_SHARE = 1000  # a file counts as mappable if at most one byte in this many is copied


class Hdf5(Format):
    name = "hdf5"
    option_names = ("datasets", "strings")

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._names = names_option(self.options.get("datasets"), self.name, "datasets")
        strings = self.options.get("strings", "text")
        if strings not in ("text", "bytes"):
            raise RecipeError(f"option strings of format hdf5 is {strings!r}. Use text or bytes.")
        self._strings = pa.string() if strings == "text" else pa.binary()

    def scan(self, shard: Shard) -> Scan:
        file = shard.file
        if not file.size:
            raise DataError(f"{file.path} has no bytes, so it was cut short. Write or copy the file again.")
        datasets = with_h5py(file, lambda root: find_datasets(root, file, self._names))
        schema = pa.schema([self._field(file, name, dataset) for name, dataset in datasets.items()])
        try:
            pieces = _cut(list(datasets.values()), file.size) if datasets else []
        except ValueError as error:
            raise DataError(f"{file.path} cannot be read as HDF5: {error}. Write it again in smaller rows.") from None
        rows = pieces[-1].stop if pieces else 0
        details = {"rows": rows, "layouts": {name: it.layout for name, it in datasets.items()}}
        return Scan.of(schema, pieces, details, mappable=_is_mappable(list(datasets.values())))

    def row_offsets(self, scan: Scan) -> Mapping[str, int]:
        layouts = scan.details["layouts"].items()
        return {
            name: it["offset"]
            for name, it in layouts
            if "offset" in it and is_plain_number(dtype_from_json(it["dtype"]))
        }

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema, layouts = scan.schema, scan.details["layouts"]
        if list(columns) != schema.names:
            schema = pa.schema([schema.field(name) for name in columns])
        is_chunked = any("offset" not in layouts[name] for name in columns)
        length = batch_rows(piece)
        for start, stop in spans(piece.start, piece.stop, batch_rows(piece, DECODE_BYTES) if is_chunked else length):
            decoded = [self._column(shard.file, scan, field, start, stop) for field in schema]
            batch = pa.RecordBatch.from_arrays(decoded, schema=schema)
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

    def _column(self, file: File, scan: Scan, field: pa.Field, start: int, stop: int) -> pa.Array:
        name = field.name
        try:
            rows = _read_rows(file, scan, name, start, stop)
        except (ValueError, zlib.error) as error:
            raise DataError(
                f"dataset {name!r} of {file.path} is damaged: {error}. Write or copy the file again."
            ) from None
        try:
            return to_arrow(rows, field.type)
        except ValueError as error:
            raise DataError(
                f"dataset {name!r} of {file.path} cannot be read as {field.type}: {error}. If its strings are not "
                "UTF-8 text, set `format: {name: hdf5, strings: bytes}`."
            ) from None


def _cut(datasets: Sequence[Dataset], file_size: int) -> list[Piece]:
    rows = datasets[0].shape[0]
    row_bytes = sum(dataset.row_bytes for dataset in datasets)
    widest = max(dataset.row_bytes for dataset in datasets)
    if rows and any(dataset.dtype.hasobject for dataset in datasets):
        # Variable values lie in heaps of no stated size. They are taken to fill the rest of the file.
        heap_bytes = max(min(file_size // rows, MAX_ROW_BYTES) - row_bytes, 0)
        row_bytes, widest = row_bytes + heap_bytes, max(widest, heap_bytes)
    steps = [dataset.chunk_rows for dataset in datasets if dataset.row_bytes * SLIGHT >= widest] or [1]
    common = math.lcm(*steps)
    return cut_rows(rows, row_bytes, file_size, common if common <= SLIGHT * max(steps) else max(steps))


def _is_mappable(datasets: Sequence[Dataset]) -> bool:
    """A label beside large rows may be copied: that costs next to nothing."""
    copied = [it for it in datasets if not ("offset" in it.layout and is_viewable(it.dtype, it.layout["offset"]))]
    is_slight = sum(it.row_bytes for it in copied) * _COPIED_SHARE <= sum(it.row_bytes for it in datasets)
    return is_slight and not any(it.dtype.hasobject for it in copied)


def _read_rows(file: File, scan: Scan, name: str, start: int, stop: int) -> Array:
    layout = scan.details["layouts"][name]
    if "offset" in layout:
        offset, row_bytes = layout["offset"], layout["row_bytes"]
        data = file.read(offset + start * row_bytes, offset + stop * row_bytes)
        return rows_of(data, dtype_from_json(layout["dtype"]), stop - start, layout["shape"])
    if "chunks" not in layout:
        values: Array = with_h5py(file, lambda root: root[name][start:stop], keep_open=True)
        return values

    table, step = _chunk_tables(file, scan)[name], layout["chunks"][0]
    low, high = start - start % step, min(stop + -stop % step, scan.details["rows"])
    shared_bytes = (high - low) * math.prod(layout["shape"]) * layout["item_bytes"]
    if high - low < 2 * (stop - start) or shared_bytes > MAX_SHARED_BYTES:
        return read_chunked(file, layout, table, start, stop)
    key = f"hdf5 rows {low} {high} {name}"
    shared = file.memo(key, lambda: read_chunked(file, layout, table, low, high), lambda rows: rows.nbytes)
    return shared[start - low : stop - low].copy()  # a view would keep the whole chunk in memory


def _chunk_tables(file: File, scan: Scan) -> Mapping[str, Array]:
    """Where the chunks lie. It is too much for a scan's details, so it is found on the first read."""
    names = [name for name, layout in scan.details["layouts"].items() if "chunks" in layout]
    return file.memo(
        f"hdf5 chunks {names}",
        lambda: POOL.run(_list_all_chunks, (file, names), shard=file.path),  # the chunks themselves are read here
        lambda tables: sum(table.nbytes for table in tables.values()),
    )


def _list_all_chunks(file: File, names: Sequence[str]) -> Mapping[str, Array]:
    return with_h5py(file, lambda root: {name: list_chunks(root[name]) for name in names})
