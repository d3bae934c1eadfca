"""A Parquet file's footer: its schema, where each column chunk lies, and how large it will be once decoded.

Arrow reads the schema, but the row groups are decoded here: pyarrow's accessors for column chunks abort the process on
some damaged footers, and do not show the decoded size of text. Field numbers are those of parquet.thrift.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from riffle import DataError
from riffle_server.formats.class_names import hugging_face_classes
from riffle_server.formats.columnar import damaged, is_list_of_numbers, stable_schema, with_values_per_row
from riffle_server.formats.limits import MAX_ROW_BYTES
from riffle_server.formats.tables.thrift import Struct, decode_struct
from riffle_server.storage.files import File

T = TypeVar("T")

KIND = "Parquet"
_TAIL_BYTES = 64 << 10  # the first request, which holds most footers whole
_TRAILER_BYTES = 8  # the footer's length and the magic
_PARSED_EXPANSION = 12  # bytes of memory for each byte of footer, roughly
_MAX_COUNT = 1 << 44  # of rows, values or bytes in a column chunk; keeps every sum within 64 bits
_LONGEST_STATISTIC = 4096  # writers leave out a minimum or maximum that is longer
_OFFSET_BYTES = 4
_INDEX_BYTES = 3  # the widest index into a dictionary of the usual size
_PAGE_HEADER_BYTES = 2 * _LONGEST_STATISTIC
_PHYSICAL_BITS = {"BOOLEAN": 1, "INT32": 32, "FLOAT": 32, "INT64": 64, "DOUBLE": 64, "INT96": 64}

_ROW_GROUPS, _ENCRYPTION = 4, 8  # FileMetaData
_COLUMNS, _ROWS = 1, 3  # RowGroup
_METADATA = 3  # ColumnChunk
_VALUES, _UNCOMPRESSED, _COMPRESSED, _DATA_PAGE, _DICTIONARY_PAGE = 5, 6, 7, 9, 11  # ColumnMetaData
_STATISTICS, _SIZE_STATISTICS = 12, 16  # ColumnMetaData too
_NULLS, _EXTREMES = 3, (1, 2, 5, 6)  # Statistics: the maximum and minimum each have an old field and a new one
_UNENCODED = 1  # SizeStatistics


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
    classes: dict[str, list[str]]


class _Chunk(NamedTuple):
    start: int
    stop: int
    size: int
    values: int
    nulls: int  # with empty lists; 0 if not recorded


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
    schema = stable_schema(file, reader.schema_arrow)
    leaves: dict[str, list[int]] = {name: [] for name in schema.names}
    for leaf, path in enumerate(reader.column_paths):
        leaves[path[0]].append(leaf)

    bits = [_value_bits(metadata.schema.column(leaf)) for leaf in range(metadata.num_columns)]
    try:
        fields = decode_struct(raw)
        if _ENCRYPTION in fields:
            raise _encrypted(file)
        groups = [_typed(group, dict) for group in _typed(fields.get(_ROW_GROUPS), list)]
        rows = [_count(group.get(_ROWS)) for group in groups]
        table = np.array([_chunks(file, group, bits) for group in groups], np.int64)
    except ValueError as error:
        raise damaged(file, KIND, f"its footer is damaged ({error})") from error
    starts, stops, sizes, values, nulls = table.reshape(len(groups), len(bits), len(_Chunk._fields)).transpose(2, 0, 1)

    counts = {}
    for field in schema:
        if is_list_of_numbers(field.type) and not nulls[:, leaves[field.name]].any():
            totals = values[:, leaves[field.name][0]].tolist()
            shares = {divmod(total, count) for total, count in zip(totals, rows, strict=True) if count}
            if len(shares) == 1 and not min(shares)[1]:
                counts[field.name] = min(shares)[0]
    digest = hashlib.sha256(raw).digest()
    schema, classes = with_values_per_row(schema, counts), hugging_face_classes(reader.schema_arrow)
    return Footer(metadata, schema, leaves, rows, starts, stops, sizes, digest, classes)


def _typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise ValueError("a field is missing or has the wrong type")
    return value


def _count(value: object) -> int:
    count = _typed(value, int)
    if not 0 <= count < _MAX_COUNT:
        raise ValueError(f"it has a count or size of {count:,}")
    return count


def _value_bits(column: pq.ColumnSchema) -> int | None:
    """The width of one decoded value, or None for text and bytes. Narrow integers are stored as 32 bits."""
    if column.logical_type.type == "INT":
        return int(json.loads(column.logical_type.to_json())["bitWidth"])
    if column.physical_type == "FIXED_LEN_BYTE_ARRAY":
        return 8 * int(column.length)
    return _PHYSICAL_BITS.get(column.physical_type)


def _chunks(file: File, group: Struct, bits: list[int | None]) -> list[_Chunk]:
    if not group[_ROWS]:
        return [_Chunk(0, 0, 0, 0, 0)] * len(bits)
    columns = _typed(group.get(_COLUMNS), list)
    if len(columns) != len(bits):
        raise ValueError(f"a row group has {len(columns)} columns and the schema {len(bits)}")
    chunks = [
        _chunk(file, _typed(_typed(column, dict).get(_METADATA), dict), value_bits)
        for column, value_bits in zip(columns, bits, strict=True)
    ]
    if any(chunk.values < group[_ROWS] for chunk in chunks):
        raise ValueError("a column has fewer values than its row group has rows")
    row_bytes = sum(chunk.size for chunk in chunks) // group[_ROWS]
    if row_bytes > MAX_ROW_BYTES:
        raise DataError(
            f"{file.path} has rows of about {row_bytes:,} bytes, over the limit of {MAX_ROW_BYTES:,}. "
            "Write it with smaller rows."
        )
    return chunks


def _chunk(file: File, column: Struct, value_bits: int | None) -> _Chunk:
    data_start = _count(column.get(_DATA_PAGE))
    start = min(data_start, _count(column.get(_DICTIONARY_PAGE) or data_start))
    stop = start + _count(column.get(_COMPRESSED))
    if not start < stop <= file.size:
        raise ValueError(f"it puts a column at bytes {start:,} to {stop:,} of {file.size:,}")
    values = _count(column.get(_VALUES))
    nulls = min(values, max(0, _typed(_typed(column.get(_STATISTICS, {}), dict).get(_NULLS, 0), int)))
    if value_bits is None:
        only_indices = start < data_start and stop - data_start <= values * _INDEX_BYTES + _PAGE_HEADER_BYTES
        size = values * _OFFSET_BYTES + _text_bytes(column, values - nulls, only_indices=only_indices)
    else:
        size = -(-values * value_bits // 8)
    return _Chunk(start, stop, _count(size), values, nulls)


def _text_bytes(column: Struct, values: int, *, only_indices: bool) -> int:
    """The decoded length of all text or bytes. A dictionary stores each value once, which says too little."""
    recorded = _typed(column.get(_SIZE_STATISTICS, {}), dict).get(_UNENCODED)
    if recorded:
        return _count(recorded)
    stored = _count(column.get(_UNCOMPRESSED))
    if not only_indices or _STATISTICS not in column:
        return stored
    lengths = [len(_typed(column[_STATISTICS][field], bytes)) for field in _EXTREMES if field in column[_STATISTICS]]
    typical = sum(lengths) // len(lengths) if lengths else min(stored, _LONGEST_STATISTIC)
    return max(stored, values * typical)
