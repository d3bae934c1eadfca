"""A Parquet file's footer: its schema, where each column chunk lies, and how large it will be once decoded."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from riffle import DataError
from riffle_server.formats.columnar import damaged, is_list_of_numbers, stable_schema, with_values_per_row
from riffle_server.formats.limits import MAX_ROW_BYTES
from riffle_server.storage.files import File

KIND = "Parquet"
_TAIL_BYTES = 64 << 10  # the first request, which holds most footers whole
_TRAILER_BYTES = 8  # the footer's length and the magic
_SIGNATURE_BYTES = 28  # follows a readable footer whose columns are encrypted
_PARSED_EXPANSION = 12  # bytes of memory for each byte of footer, roughly
_MAX_COUNT = 1 << 44  # of rows, values or bytes in a column chunk; keeps every sum within 64 bits
_LONGEST_STATISTIC = 4096  # writers leave out a minimum or maximum that is longer
_OFFSET_BYTES = 4
_PHYSICAL_BITS = {"BOOLEAN": 1, "INT32": 32, "FLOAT": 32, "INT64": 64, "DOUBLE": 64, "INT96": 64}


@dataclass(frozen=True, slots=True)
class Footer:
    metadata: pq.FileMetaData
    schema: pa.Schema
    leaves: dict[str, list[int]]  # the Parquet columns that make up each column of the schema
    rows: list[int]  # for each row group
    starts: npt.NDArray[np.int64]  # these three have a line for each row group and a column for each leaf
    stops: npt.NDArray[np.int64]
    sizes: npt.NDArray[np.int64]  # bytes once decoded
    digest: bytes


def footer_of(file: File) -> Footer:
    return file.memo("parquet footer", lambda: _parse(file), _memory)


def _memory(footer: Footer) -> int:
    return 4096 + _PARSED_EXPANSION * int(footer.metadata.serialized_size)


def _encrypted(file: File) -> DataError:
    return DataError(f"{file.path} is an encrypted Parquet file, which Riffle cannot read. Use a decrypted copy.")


def _fetch(file: File) -> bytes:
    """The footer and the trailer after it."""
    if file.size < _TRAILER_BYTES + 4:
        raise damaged(file, KIND, f"it has only {file.size} bytes")
    tail: bytes = file.read(max(0, file.size - _TAIL_BYTES), file.size).to_pybytes()
    if tail.endswith(b"PARE"):
        raise _encrypted(file)
    if not tail.endswith(b"PAR1"):
        raise damaged(file, KIND, "it does not end in a footer, so it was cut short or has another format")
    length = int.from_bytes(tail[-_TRAILER_BYTES:-4], "little") + _TRAILER_BYTES
    if length > file.size:
        raise damaged(file, KIND, f"its footer claims {length:,} of its {file.size:,} bytes")
    if length > len(tail):
        tail = file.read(file.size - length, file.size - len(tail)).to_pybytes() + tail
    return tail[-length:]


def _parse(file: File) -> Footer:
    raw = _fetch(file)
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(raw), arrow_extensions_enabled=True)
    metadata = reader.metadata
    if len(raw) - _TRAILER_BYTES - metadata.serialized_size == _SIGNATURE_BYTES:
        raise _encrypted(file)
    schema = stable_schema(file, reader.schema_arrow)
    leaves: dict[str, list[int]] = {name: [] for name in schema.names}
    for leaf, path in enumerate(reader.column_paths):
        leaves[path[0]].append(leaf)

    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    bits = [_value_bits(metadata.schema.column(leaf)) for leaf in range(metadata.num_columns)]
    facts = np.array([_group_facts(file, group, bits) for group in groups], np.int64)
    starts, stops, sizes = facts.reshape(len(groups), len(bits), 3).transpose(2, 0, 1)
    counts = {
        field.name: count
        for field in schema
        if is_list_of_numbers(field.type) and (count := _values_per_row(groups, leaves[field.name][0]))
    }
    rows = [group.num_rows for group in groups]
    digest = hashlib.sha256(raw).digest()
    return Footer(metadata, with_values_per_row(schema, counts), leaves, rows, starts, stops, sizes, digest)


def _value_bits(column: pq.ColumnSchema) -> int | None:
    """The width of one decoded value, or None for text and bytes. Narrow integers are stored as 32 bits."""
    if column.logical_type.type == "INT":
        return int(json.loads(column.logical_type.to_json())["bitWidth"])
    if column.physical_type == "FIXED_LEN_BYTE_ARRAY":
        return 8 * int(column.length)
    return _PHYSICAL_BITS.get(column.physical_type)


def _group_facts(file: File, group: pq.RowGroupMetaData, bits: list[int | None]) -> list[tuple[int, int, int]]:
    """Each column chunk's first byte, end and decoded size."""
    if group.num_columns != len(bits) or not 0 <= group.num_rows < _MAX_COUNT:
        raise damaged(file, KIND, "a row group in its footer does not fit its schema")
    if not group.num_rows:
        return [(0, 0, 0)] * len(bits)
    facts = []
    for leaf, value_bits in enumerate(bits):
        chunk = group.column(leaf)
        start = chunk.data_page_offset
        if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
            start = chunk.dictionary_page_offset
        stop = start + chunk.total_compressed_size
        if not 0 <= start < stop <= file.size:
            raise damaged(file, KIND, f"its footer puts a column at bytes {start:,} to {stop:,} of {file.size:,}")
        size = _bytes_size(chunk, start) if value_bits is None else -(-chunk.num_values * value_bits // 8)
        if not 0 <= size < _MAX_COUNT:
            raise damaged(file, KIND, f"its footer gives a column {size:,} bytes")
        facts.append((start, stop, size))
    row_bytes = sum(size for _, _, size in facts) // group.num_rows
    if row_bytes > MAX_ROW_BYTES:
        raise DataError(
            f"{file.path} has rows of about {row_bytes:,} bytes, over the limit of {MAX_ROW_BYTES:,}. "
            "Write it with smaller rows."
        )
    return facts


def _bytes_size(chunk: pq.ColumnChunkMetaData, start: int) -> int:
    """The decoded size of text or bytes. A dictionary holds each value once, so its size says too little."""
    stored, values = int(chunk.total_uncompressed_size), int(chunk.num_values)
    dictionary_bytes = chunk.data_page_offset - start
    only_indices = dictionary_bytes and chunk.total_compressed_size - dictionary_bytes <= 3 * values + 2 * 4096
    statistics = chunk.statistics if only_indices else None
    if statistics is None:
        return max(stored, values * _OFFSET_BYTES)
    if statistics.has_min_max:
        typical = (len(statistics.min_raw) + len(statistics.max_raw)) // 2
    else:
        typical = min(stored, _LONGEST_STATISTIC)
    present = values - (statistics.null_count or 0)
    return max(stored, values * _OFFSET_BYTES + int(present) * typical)


def _values_per_row(groups: list[pq.RowGroupMetaData], leaf: int) -> int | None:
    """The count of values in a row, if it is whole and the same in every row group, with nothing null or empty."""
    counts = set()
    for group in groups:
        if group.num_rows:
            chunk = group.column(leaf)
            count, rest = divmod(chunk.num_values, group.num_rows)
            if rest or (chunk.is_stats_set and chunk.statistics.null_count):
                return None
            counts.add(int(count))
    return counts.pop() if len(counts) == 1 else None
