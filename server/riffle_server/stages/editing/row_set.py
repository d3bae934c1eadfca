"""Reads and writes row sets: Parquet or JSON Lines files that name rows by source, shard, and number or byte."""

from __future__ import annotations

import difflib
import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from riffle import RecipeError
from riffle_server.recipe.document import decode_text
from riffle_server.recipe.node import suggestion
from riffle_server.stages.rows import MOST_ROWS, Mask
from riffle_server.storage.access import Storage
from riffle_server.storage.files import FileInfo
from riffle_server.storage.secrets import redact_path

# `path` finds a shard whose name has changed with its neighbours. `pass` is the one in which the rows were given, and
# `checkpoint_position` that of the checkpoint from which `riffle seen` worked them out.
SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "shard": pa.string(),
        "row": pa.int64(),
        "rows": pa.int64(),
        "pass": pa.int64(),
        "path": pa.string(),
        "checkpoint_position": pa.int64(),
    }
)
_DEFAULTS = {"rows": 1, "pass": 0, "path": "", "checkpoint_position": 0}
_LEAST = {"row": 0, "byte": 0, "rows": 1, "pass": 0, "checkpoint_position": 0}
_IN_SHARD = ("row", "rows", "byte")
_OF_EXPLAIN = ("step", "optimizer_step", "position", "tokens", "offset", "eos", "text")
_EXAMPLE = '{"source": "web", "shard": "part-07.jsonl", "row": 120}'
_TEXTS = pa.schema(field for field in SCHEMA if field.type == pa.string())  # or a name such as 2024-01-01 is a date


@dataclass(frozen=True, eq=False)
class RowSet:
    """A file's entries, checked for form but not yet against any data."""

    table: pa.Table  # in SCHEMA, without nulls
    by_byte: Mask  # the entries that gave a `byte`, which `table` has as their `row`
    file: FileInfo
    storage: Storage
    lines: bytes | None  # the text of JSON Lines
    notes: tuple[str, ...]
    named_at: str  # the place in the recipe

    def place(self, entry: int) -> str:
        return _place(self.file.path, self.lines, entry)

    def is_outdated(self) -> bool:
        """Whether the file now holds other entries. It raises if the file is gone or unsound."""
        now = self.storage.stat(self.file.path)
        if now is not None and now.version == self.file.version:
            return False
        other = _read(self.storage, self.file.path, self.named_at)
        return not (other.table.equals(self.table) and np.array_equal(other.by_byte, self.by_byte))


def read_row_set(path: str, storage_options: Mapping[str, Any], place: str) -> RowSet:
    """`place` is where the recipe names the file."""
    return _read(Storage(storage_options), path, place)


def _read(storage: Storage, path: str, place: str) -> RowSet:
    shown = redact_path(path)
    if (file := storage.stat(path)) is None:
        cause = "is a folder, not one file" if storage.is_folder(path) else "does not exist"
        raise RecipeError(f"{place}: {shown} {cause}. Name a row set, such as `riffle explain --json` prints.")
    raw = storage.file(file).read(0, file.size).to_pybytes()
    is_parquet = raw.startswith(b"PAR1")
    lines = None if is_parquet else decode_text(raw).encode()
    found = _read_parquet(shown, raw) if lines is None else _read_lines(shown, lines)
    notes = tuple(_unknown_columns(shown, found.schema.names))
    try:
        found, by_byte = _with_bytes_as_rows(found)
        table = pa.table([_checked(found, field) for field in SCHEMA], SCHEMA)
    except _BadEntry as error:
        raise RecipeError(f"{_place(path, lines, error.entry)}: {error}. An entry looks like {_EXAMPLE}.") from None
    return RowSet(table, by_byte, file, storage, lines, notes, place)


def write_row_set(table: pa.Table, file: BinaryIO, as_parquet: bool) -> None:
    """`table` is in SCHEMA."""
    if as_parquet:
        pq.write_table(table, file, compression="zstd")
        return
    for batch in table.to_batches(1 << 16):
        file.write("".join(json.dumps(entry) + "\n" for entry in batch.to_pylist()).encode())


class _BadEntry(ValueError):
    def __init__(self, entry: int, problem: str) -> None:
        super().__init__(problem)
        self.entry = entry


def _place(path: str, lines: bytes | None, entry: int) -> str:
    if lines is None:
        return f"{redact_path(path)} line {entry + 1:,}"
    return f"{redact_path(path)} line {next(islice(_filled_lines(lines), entry, None), (entry + 1,))[0]:,}"


def _filled_lines(lines: bytes) -> Iterator[tuple[int, bytes]]:
    return ((number, line) for number, line in enumerate(io.BytesIO(lines), 1) if line.strip())


def _read_parquet(shown: str, raw: bytes) -> pa.Table:
    try:
        return pq.ParquetFile(pa.BufferReader(raw)).read()
    except (pa.ArrowException, OSError) as error:
        raise RecipeError(f"{shown} is cut short or damaged ({error}). Write or copy it again.") from None


def _read_lines(shown: str, lines: bytes) -> pa.Table:
    if not lines.strip():
        return SCHEMA.empty_table()
    # One block, so that a line with a long `text` fits.
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(lines) + 1, (1 << 31) - 1))
    try:
        table = pyarrow.json.read_json(pa.BufferReader(lines), whole, pyarrow.json.ParseOptions(_TEXTS))
        table.validate(full=True)
    except pa.ArrowException as error:
        place, problem = next(_bad_lines(lines), ("", str(error)))
        raise RecipeError(
            f"{shown}{place}: it cannot be read as a row set: {problem}. Write Parquet, or JSON Lines such as "
            f"{_EXAMPLE}."
        ) from None
    return table


def _bad_lines(lines: bytes) -> Iterator[tuple[str, str]]:
    """Arrow does not always say where it failed."""
    kinds: dict[str, type] = dict.fromkeys(_TEXTS.names, str)
    for number, line in _filled_lines(lines):
        try:
            entry = json.loads(line, parse_int=float)
        except (ValueError, RecursionError):
            entry = None
        if not isinstance(entry, dict):
            yield f" line {number:,}", "this is not one JSON object"
            continue
        for name, value in entry.items():
            if value is not None and kinds.setdefault(name, type(value)) is not type(value):
                yield f" line {number:,}", f"`{name[:60]}` has another type here than it should have"


def _unknown_columns(shown: str, names: list[str]) -> Iterator[str]:
    """A misspelt `rows` would leave all but the first row of each run out of the set."""
    if len(set(names)) < len(names):
        raise RecipeError(f"{shown} has two columns of one name. Keep one.")
    for name in names:
        if name in (*SCHEMA.names, "byte", *_OF_EXPLAIN):
            continue
        if difflib.get_close_matches(name[:200].strip().lower(), ("source", "shard", "row", "rows"), 1, 0.75):
            raise RecipeError(f"{shown}: a row set has no column {name!r}. {suggestion(name, SCHEMA.names)}".rstrip())
        yield f"{shown}: the column {name[:60]!r} is ignored. Only `source`, `shard`, `row` and `rows` name rows."


def _with_bytes_as_rows(table: pa.Table) -> tuple[pa.Table, Mask]:
    if "byte" not in table.schema.names:
        return table, np.zeros(len(table), bool)
    by_byte, has_row = np.asarray(table["byte"].is_valid()), "row" in table.schema.names
    is_run = _checked(table, SCHEMA.field("rows")).to_numpy() > 1
    for entry in np.flatnonzero(by_byte & (is_run | (has_row and np.asarray(table["row"].is_valid()))))[:1]:
        raise _BadEntry(int(entry), "`byte` names one row, and goes with neither `row` nor `rows`")
    offsets = _checked(table, pa.field("byte", pa.int64()), needed=by_byte).to_numpy()
    numbers = _checked(table, SCHEMA.field("row"), needed=~by_byte).to_numpy()
    return table.drop_columns(["row"] * has_row).append_column("row", pa.array(offsets + numbers)), by_byte


def _checked(table: pa.Table, field: pa.Field, needed: Mask | bool = True) -> pa.Array:
    """Entries that do not need the column get 0 for a null."""
    name = field.name
    values = table.column(name).combine_chunks() if name in table.schema.names else pa.nulls(len(table))
    if name not in _DEFAULTS and (lacking := np.asarray(values.is_null()) & needed).any():
        raise _BadEntry(int(lacking.argmax()), f"`{name}` is missing")
    what = f"a whole number that is {_LEAST[name]} or more" if name in _LEAST else "text"
    if (column := _cast(values, field.type)) is None:
        low, high = 0, len(values)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if _cast(values[low:middle], field.type) is None else (middle, high)
        raise _BadEntry(low, f"`{name}` is {str(values[low])[:60]}, not {what}")
    column = column.fill_null(_DEFAULTS.get(name, 0)) if column.null_count else column
    if name in _LEAST:
        numbers = column.to_numpy()
        if len(wrong := np.flatnonzero((numbers < _LEAST[name]) | (numbers > MOST_ROWS) & (name in _IN_SHARD))):
            raise _BadEntry(int(wrong[0]), f"`{name}` is {numbers[wrong[0]]:,}, not {what}, within a shard")
    return column


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    try:
        return None if pa.types.is_boolean(values.type) else values.cast(kind)
    except pa.ArrowException:
        return None
