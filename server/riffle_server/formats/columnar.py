"""What Parquet and Arrow files share: a stored Arrow schema, and rows that come in groups which cannot be split."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import pyarrow as pa

from riffle import DataError
from riffle_server.formats.base import VALUES_PER_ROW, Piece
from riffle_server.formats.limits import MAX_COLUMNS, MAX_NESTING, READ_BATCH_BYTES
from riffle_server.order.constants import BLOCK_BYTES, MIN_ROW_BYTES
from riffle_server.storage.files import File

HUGE_PIECE_BYTES = 2 * READ_BATCH_BYTES  # a piece that decodes to more comes in several batches
_EXTENSION_NAME = b"ARROW:extension:name"


def damaged(file: File, kind: str, cause: str) -> DataError:
    return DataError(
        f"{file.path} cannot be read as {kind}: {cause}. Copy or write the file again, or take it out of the source."
    )


@contextmanager
def reporting_damage(file: File, kind: str, *others: type[Exception]) -> Iterator[None]:
    """Turns Arrow's complaints into a DataError. Riffle's own errors, storage faults among them, pass unchanged."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError, *others) as error:
        raise damaged(file, kind, " ".join(str(error).split()).rstrip(".")) from error


def join_groups(rows: Sequence[int], sizes: Sequence[int]) -> Iterator[Piece]:
    """Joins small groups of rows into pieces of about BLOCK_BYTES. `start` and `stop` are group numbers."""
    start = piece_rows = piece_size = 0
    for stop, (group_rows, group_size) in enumerate(zip(rows, sizes, strict=True), 1):
        piece_rows += group_rows
        piece_size += group_size
        if max(piece_size, piece_rows * MIN_ROW_BYTES) >= BLOCK_BYTES or stop == len(rows):
            yield Piece(piece_rows, piece_size, start, stop)
            start, piece_rows, piece_size = stop, 0, 0


def stable_schema(file: File, stored: pa.Schema) -> pa.Schema:
    """The stored schema, the same whichever libraries have registered their extension types in this process."""
    if len(stored) > MAX_COLUMNS:
        raise DataError(f"{file.path} has {len(stored):,} columns, over the limit of {MAX_COLUMNS:,}. Write fewer.")
    for name, count in Counter(stored.names).items():
        if count > 1:
            raise DataError(f"{file.path} has {count} columns named {name!r}. Write it with a name for each.")
    return pa.schema([_stable_field(file, field, 0) for field in stored])


def _stable_field(file: File, field: pa.Field, depth: int) -> pa.Field:
    if depth > MAX_NESTING:
        raise DataError(f"{file.path} nests values over {MAX_NESTING} levels deep. Write it with flatter columns.")
    kind = field.type
    if isinstance(kind, pa.BaseExtensionType) and not kind.extension_name.startswith("arrow."):
        kind = kind.storage_type
    if pa.types.is_struct(kind):
        kind = pa.struct([_stable_field(file, child, depth + 1) for child in kind])
    elif pa.types.is_list(kind):
        kind = pa.list_(_stable_field(file, kind.value_field.with_name("item"), depth + 1))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_stable_field(file, kind.value_field.with_name("item"), depth + 1))
    elif pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_stable_field(file, kind.value_field.with_name("item"), depth + 1), kind.list_size)
    metadata = field.metadata or {}
    return pa.field(field.name, kind, field.nullable, None if _EXTENSION_NAME in metadata else field.metadata)


def typed_as(schema: pa.Schema, batch: pa.RecordBatch) -> pa.RecordBatch:
    """The batch, with its columns typed as `stable_schema` typed them. Nothing is copied."""
    if batch.schema.equals(schema):
        return pa.RecordBatch.from_arrays(batch.columns, schema=schema)
    fields = [schema.field(name) for name in batch.schema.names]
    arrays = [
        array if array.type == field.type else array.cast(field.type)
        for array, field in zip(batch.columns, fields, strict=True)
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def as_stream(rows: pa.RecordBatch | pa.Table) -> pa.Buffer:
    """In Arrow's stream format."""
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), rows.schema) as writer:
        writer.write(rows)
    return sink.getvalue()


def nested_types(kind: pa.DataType) -> Iterator[pa.DataType]:
    """The type and all that are nested in it, depth first. An extension type counts as its storage."""
    while isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    yield kind
    for child in range(kind.num_fields):
        yield from nested_types(kind.field(child).type)


def is_list_of_numbers(kind: pa.DataType) -> bool:
    """Whether these are lists of numbers, to any depth, with at least one level of variable length."""
    open_length = False
    while pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        open_length = open_length or not pa.types.is_fixed_size_list(kind)
        kind = kind.value_type
    return open_length and bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def with_values_per_row(schema: pa.Schema, counts: Mapping[str, int]) -> pa.Schema:
    def marked(field: pa.Field) -> pa.Field:
        return field.with_metadata({**(field.metadata or {}), VALUES_PER_ROW: str(counts[field.name])})

    return pa.schema(marked(field) if field.name in counts else field for field in schema)
