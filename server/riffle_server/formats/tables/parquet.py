"""Parquet. A piece is a run of row groups: `start` and `stop` are their numbers.

Arrow decodes without the GIL, and calls back only to be handed each column chunk, which was fetched beforehand.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from riffle import DataError, RiffleError
from riffle_server.formats.base import Ambiguous, Format, Piece, Scan, ScanWarning, Shard
from riffle_server.formats.class_names import CLASSES
from riffle_server.formats.columnar import (
    HUGE_PIECE_BYTES,
    damaged,
    join_groups,
    nested_types,
    reporting_damage,
    stable_schema,
    typed_as,
)
from riffle_server.formats.limits import READ_BATCH_BYTES
from riffle_server.formats.schema import FAR_TIMES
from riffle_server.formats.tables.int96 import compare_units
from riffle_server.formats.tables.parquet_footer import KIND, Footer, footer_of
from riffle_server.storage.files import File, Reader

_MAX_GAP_BYTES = 1 << 20  # unwanted bytes that are cheaper to read than to skip with another request
_MAX_LOCAL_GAP_BYTES = 128 << 10
_SMALL_FILE_BYTES = 256 << 10
_COLUMN_BYTES = 1 << 20  # in one batch. Arrow grows a column by copying it, which for text is a third of the work
_STREAM_BUFFER_BYTES = 16 << 20  # shared by the columns of a streamed piece
_MIN_STREAM_BUFFER_BYTES = 64 << 10
_TEXT_TYPES = {each.id for each in (pa.string(), pa.large_string(), pa.string_view())}
_WRAPPED = (
    "Column `{}` has times outside the years 1677 to 2262. This run keeps the wrong years that release 1.0 gave them. "
    "A new run reads them rightly."
)


class Parquet(Format):
    name = "parquet"
    version = 2

    def scan(self, shard: Shard) -> Scan:
        with reporting_damage(shard.file, KIND):
            footer = footer_of(shard.file)
            far, fine = _survey_int96(shard.file, footer)
            is_coarse = far and not self.as_released
            schema = _in_microseconds(shard.file, footer) if is_coarse else footer.schema
        details = {CLASSES: footer.classes, **({"rounded": sorted(fine)} if is_coarse else {})}
        warnings = [ScanWarning(_WRAPPED.format(name), name) for name in sorted(far) if self.as_released]
        pieces = join_groups(footer.rows, footer.sizes.sum(axis=1).tolist())
        return Scan.of(schema, pieces, details, footer.digest, warnings=warnings)

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        file, rows, unit = shard.file, 0, "us" if "rounded" in scan.details else "ns"
        for name in set(columns).intersection(scan.details.get("rounded", ())):
            raise Ambiguous(
                f"column {name!r} of {file.path} has nanoseconds, and the file has times outside the years 1677 to "
                "2262. No Arrow type holds both. Write it in microseconds, or leave it out with `columns`."
            )
        with reporting_damage(file, KIND):
            is_one_group = len(scan.pieces) == 1 == piece.stop - piece.start
            is_small = is_one_group and file.size <= _SMALL_FILE_BYTES and piece.size <= HUGE_PIECE_BYTES
            decoded = (_read_small_file if is_small else _read_piece)(file, piece, columns, unit)
            batches = (_with_valid_text(file, batch) for batch in decoded)
            # Decoding empties the processor's caches, so the Python that follows is cheaper for all batches in a row.
            for batch in list(batches) if piece.size <= HUGE_PIECE_BYTES else batches:
                rows += batch.num_rows
                yield typed_as(scan.schema, batch)
        if rows != piece.rows:
            raise damaged(file, KIND, f"row groups that should hold {piece.rows:,} rows hold {rows:,}")


def _int96_columns(footer: Footer) -> list[str]:
    is_int96 = [footer.metadata.schema.column(leaf).physical_type == "INT96" for leaf in range(footer.starts.shape[1])]
    return [name for name, leaves in footer.leaves.items() if any(is_int96[leaf] for leaf in leaves)]


def _survey_int96(file: File, footer: Footer) -> tuple[set[str], set[str]]:
    """Reads those columns, since writers keep no statistics of them."""
    if not (leaves := sorted(leaf for name in _int96_columns(footer) for leaf in footer.leaves[name])):
        return set(), set()
    groups = [group for group, rows in enumerate(footer.rows) if rows]
    return compare_units(*(_stream(file, footer, groups, leaves, unit) for unit in ("ns", "us")))


def _in_microseconds(file: File, footer: Footer) -> pa.Schema:
    with _reader(_Source(file), footer, 0, "us") as reader:
        coarse, names = stable_schema(file, reader.schema_arrow), _int96_columns(footer)
    marked = {name: coarse.field(name).with_metadata({FAR_TIMES: ""}) for name in names}
    return pa.schema(marked.get(field.name, field) for field in footer.schema)


def _read_small_file(file: File, piece: Piece, columns: Sequence[str], unit: str) -> list[pa.RecordBatch]:
    """One request, and no use for the places of its columns, which would take longer to find than its rows to read."""
    reader, wanted = _open(pa.BufferReader(file.read(0, file.size)), None, 0, unit), set(columns)
    leaves = [leaf for leaf, path in enumerate(reader.column_paths) if path[0] in wanted]
    return list(reader.read_row_groups([piece.start], column_indices=leaves, use_threads=False).to_batches())


def _read_piece(file: File, piece: Piece, columns: Sequence[str], unit: str) -> Iterator[pa.RecordBatch]:
    footer = footer_of(file)
    groups = [group for group in range(piece.start, piece.stop) if footer.rows[group]]
    leaves = sorted({leaf for column in columns for leaf in footer.leaves[column]})
    huge = footer.sizes[piece.start : piece.stop, leaves].sum() > HUGE_PIECE_BYTES
    return (_stream if huge else _read_whole)(file, footer, groups, leaves, unit)


def _read_whole(
    file: File, footer: Footer, groups: list[int], leaves: list[int], unit: str
) -> Iterator[pa.RecordBatch]:
    starts, stops = (edges[groups][:, leaves].ravel().tolist() for edges in (footer.starts, footer.stops))
    # Each row group has a dictionary of its own, and together they may not fit the type of the indices.
    apart = len(groups) > 1 and any(map(pa.types.is_dictionary, nested_types(pa.struct(footer.schema))))
    gap = _MAX_LOCAL_GAP_BYTES if file.is_local else _MAX_GAP_BYTES
    with _reader(_Source(file, _join_ranges(starts, stops, gap)), footer, 0, unit) as reader:
        for run in [[group] for group in groups] if apart else [groups]:
            if (largest := int(footer.sizes[run][:, leaves].sum(axis=0).max(initial=0))) > 2 * _COLUMN_BYTES:
                rows = max(1, sum(footer.rows[group] for group in run) * _COLUMN_BYTES // largest)
                yield from reader.iter_batches(rows, run, column_indices=leaves, use_threads=False)
            else:
                table = reader.read_row_groups(run, column_indices=leaves, use_threads=False)
                yield from table.combine_chunks().to_batches()


def _with_valid_text(file: File, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow does not check that a column which is marked as text is UTF-8."""
    for number, field in enumerate(batch.schema):
        if _has_text(field.type):
            try:
                batch.column(number).validate(full=True)
            except pa.ArrowInvalid as error:
                raise DataError(
                    f"column {field.name!r} of {file.path} is marked as text, but is not valid ({error}). "
                    "Write it as UTF-8 or as binary, or leave it out with `columns`."
                ) from None
    return batch


def _has_text(kind: pa.DataType) -> bool:
    values = (each.value_type if pa.types.is_dictionary(each) else each for each in nested_types(kind))
    return any(each.id in _TEXT_TYPES for each in values)


def _stream(file: File, footer: Footer, groups: list[int], leaves: list[int], unit: str) -> Iterator[pa.RecordBatch]:
    buffer_size = max(_MIN_STREAM_BUFFER_BYTES, _STREAM_BUFFER_BYTES // len(leaves))
    with _reader(_Source(file), footer, buffer_size, unit) as reader:
        for group in groups:
            size = max(1, int(footer.sizes[group, leaves].sum()))
            batch_rows = max(1, min(footer.rows[group], footer.rows[group] * READ_BATCH_BYTES // size))
            yield from reader.iter_batches(batch_rows, [group], column_indices=leaves, use_threads=False)


def _join_ranges(starts: list[int], stops: list[int], gap: int) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(zip(starts, stops, strict=True)):
        if joined and start - joined[-1][1] <= gap:
            joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
        else:
            joined.append((start, stop))
    return joined


def _open(source: pa.NativeFile, metadata: pq.FileMetaData | None, buffer_size: int, unit: str) -> pq.ParquetReader:
    reader = pq.ParquetReader()
    reader.open(
        source,
        metadata=metadata,
        buffer_size=buffer_size,
        pre_buffer=False,
        coerce_int96_timestamp_unit=unit,
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
    )
    return reader


@contextmanager
def _reader(source: _Source, footer: Footer, buffer_size: int, int96_unit: str) -> Iterator[pq.ParquetReader]:
    try:
        yield _open(pa.PythonFile(source, mode="r"), footer.metadata, buffer_size, int96_unit)
    except (pa.ArrowException, OSError):
        if source.fault:  # Arrow rewords some errors on their way through it, and a storage fault is not damage
            raise source.fault from None
        raise


class _Source(Reader):
    """A file object for Arrow. Reads within the `fetched` ranges are views; any other is a request."""

    def __init__(self, file: File, fetched: Sequence[tuple[int, int]] = ()) -> None:
        super().__init__(file)
        self.fault: RiffleError | None = None
        self._starts = [start for start, _ in fetched]
        self._buffers = [file.read(start, stop) for start, stop in fetched]

    def read(self, count: int) -> pa.Buffer:  # type: ignore[override]
        start = self._position
        self._position = stop = min(start + count, self.file.size)
        index = bisect_right(self._starts, start) - 1
        if index >= 0 and stop <= self._starts[index] + self._buffers[index].size:
            return self._buffers[index].slice(start - self._starts[index], stop - start)
        try:
            return self.file.read(start, stop)
        except RiffleError as error:
            self.fault = error
            raise

    read_buffer = read  # Arrow takes what this gives without a copy
