"""WebDataset tars. Adjacent members whose names agree up to the first dot are a row, and the rest names the column.

A piece's `start` and `stop` are byte offsets of the plain archive. A compressed archive is one piece.
"""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from riffle import DataError
from riffle_server.formats.archives import tar
from riffle_server.formats.base import Format, Piece, Scan, Shard
from riffle_server.formats.columnar import damaged
from riffle_server.formats.compression import Content
from riffle_server.formats.limits import MAX_COLUMNS, MAX_ROW_BYTES, READ_BATCH_BYTES
from riffle_server.formats.options import flag_option
from riffle_server.order.constants import BLOCK_BYTES, MIN_ROW_BYTES
from riffle_server.storage.files import File

KIND = "a WebDataset tar"
KEY = "__key__"
TEXT_EXTENSIONS = ("txt", "text", "transcript", "json", "cls")
LOCAL_SCAN_BYTES = 64 << 10  # a disk can skip large members cheaply
REMOTE_SCAN_BYTES = 16 << 20  # a store is better read through than asked for each header

_METADATA = re.compile(r"__[^/]*__(/|$)")
_INTEGER = re.compile(r"\s*(0|-?[1-9][0-9]{0,17})\s*", re.ASCII)  # "007" is a code, not a number


@dataclass(slots=True)
class _Row:
    key: str
    start: int
    stop: int = 0
    size: int = 0
    values: dict[str, bytes | None] = field(default_factory=dict)  # None for members that were not wanted


class WebDataset(Format):
    name = "webdataset"
    option_names = ("decode",)

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._decode = flag_option(self, "decode", True)

    def scan(self, shard: Shard) -> Scan:
        file = shard.file
        content = Content(file, request_bytes=LOCAL_SCAN_BYTES if file.is_local else REMOTE_SCAN_BYTES)
        types: dict[str, pa.DataType] = {KEY: pa.string()}
        pieces: list[Piece] = []
        try:
            for row in self._rows(content, None, self._is_text):
                _note_types(file, row, types)
                if pieces and (content.compression or pieces[-1].size + row.size <= BLOCK_BYTES):
                    last = pieces[-1]
                    pieces[-1] = Piece(last.rows + 1, last.size + row.size, last.start, row.stop)
                else:
                    pieces.append(Piece(1, row.size, row.start, row.stop))
        except ValueError as error:
            raise damaged(file, KIND, str(error)) from None
        return Scan.of(pa.schema(types), pieces, {"compression": content.compression})

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema, compression = pa.schema([scan.schema.field(name) for name in columns]), scan.details["compression"]
        start = 0 if compression else piece.start
        content = Content(shard.file, compression, start=start, request_bytes=min(piece.stop - start, READ_BATCH_BYTES))
        rows: list[_Row] = []
        size = 0
        try:
            for row in self._rows(content, piece.stop, set(columns).__contains__):
                if size >= READ_BATCH_BYTES:
                    yield _batch(rows, schema)
                    rows, size = [], 0
                rows.append(row)
                size += max(row.size, sum(map(len, filter(None, row.values.values()))))
            yield _batch(rows, schema)
        except ValueError as error:
            raise damaged(shard.file, KIND, str(error)) from None

    def _is_text(self, column: str) -> bool:
        return bool(self._decode) and _extension(column) in TEXT_EXTENSIONS

    def _rows(self, content: Content, stop: int | None, is_wanted: Callable[[str], bool]) -> Iterator[_Row]:
        row = None
        for member in tar.members(content, stop):
            parts = _split_name(member.name)
            if parts is None:
                continue
            key, column = parts
            if row is None or key != row.key:
                if row:
                    yield row
                row = _Row(key, member.start, size=max(len(key), MIN_ROW_BYTES))
            if column in row.values or column == KEY:
                raise ValueError(f"sample {key!r} has two values for {column!r}")
            row.stop, row.size = member.stop, row.size + member.size
            if row.size > MAX_ROW_BYTES:
                raise ValueError(f"sample {key!r} is over the limit of {MAX_ROW_BYTES:,} bytes")
            value = content.take(member.size) if is_wanted(column) else None
            is_gzipped = self._decode and f".{column}".endswith(".gz")
            row.values[column] = _gunzip(member.name, value) if value and is_gzipped else value
        if row:
            yield row


def _split_name(name: str) -> tuple[str, str] | None:
    """The key and column of a member, or None if it belongs to no sample."""
    if _METADATA.match(name) or name.rpartition("/")[2].startswith("."):  # such as the ._ twins that macOS adds
        return None
    dot = name.find(".", name.rfind("/") + 1)
    return None if dot < 0 else (name[:dot], name[dot + 1 :].lower())


def _extension(column: str) -> str:
    return column.removesuffix(".gz").rpartition(".")[2]


def _gunzip(name: str, stored: bytes) -> bytes:
    parts, size = [], 0
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(stored)) as content:
            while part := content.read(64 << 10):
                parts.append(part)
                if (size := size + len(part)) > MAX_ROW_BYTES:
                    raise ValueError(f"{name!r} expands past the limit of {MAX_ROW_BYTES:,} bytes")
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{name!r} does not decompress ({error})") from None
    return b"".join(parts)


def _note_types(file: File, row: _Row, types: dict[str, pa.DataType]) -> None:
    """Brings `types` up to date with a row of which only the text was read."""
    for column, value in row.values.items():
        if value is None:
            types.setdefault(column, pa.binary())
            continue
        try:
            text = value.decode()
        except UnicodeDecodeError:
            raise DataError(
                f"{row.key}.{column} in {file.path} is not UTF-8 text. Write it again, or keep every member as bytes "
                "with `format: {name: webdataset, decode: false}`."
            ) from None
        if _extension(column) == "cls" and _INTEGER.fullmatch(text):
            types.setdefault(column, pa.int64())
        else:
            types[column] = pa.string()
    if len(types) > MAX_COLUMNS:
        raise ValueError(f"its members have over {MAX_COLUMNS:,} endings (a key ends at the first dot of a name)")


def _batch(rows: Sequence[_Row], schema: pa.Schema) -> pa.RecordBatch:
    arrays = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        values: list[Any] = [row.key for row in rows] if name == KEY else [row.values.get(name) for row in rows]
        arrays.append(pa.array([value and int(value) for value in values] if kind == pa.int64() else values, kind))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
