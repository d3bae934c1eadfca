"""WebDataset tars. Members whose names agree up to the first dot are a row, and the rest names the column.

A piece's `start` and `stop` are byte offsets of the plain archive. An archive is one piece if it is compressed, or if a
row's members need not be adjacent.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from riffle_server.formats.archives.tar_rows import GROUPINGS, KEY, Row, RowWalk, SplitSamples
from riffle_server.formats.base import Ambiguous, Format, Piece, Scan, ScanWarning, Shard
from riffle_server.formats.columnar import damaged
from riffle_server.formats.compression import Content
from riffle_server.formats.limits import MAX_COLUMNS, READ_BATCH_BYTES
from riffle_server.formats.options import choice_option, flag_option
from riffle_server.order.constants import BLOCK_BYTES
from riffle_server.storage.files import File

KIND = "a WebDataset tar"
TEXT_EXTENSIONS = ("txt", "text", "transcript", "json", "cls")
LOCAL_SCAN_BYTES = 64 << 10  # a disk can skip large members cheaply
REMOTE_SCAN_BYTES = 16 << 20  # a store is better read through than asked for each header

_INTEGER = re.compile(r"\s*(0|-?[1-9][0-9]{0,17})\s*", re.ASCII)  # "007" is a code, not a number
_SAME_KEY = (
    "Members with one key lie apart, so they make several rows that each lack columns. Set the format's option "
    "`group: key` to join them, or `group: adjacent` to keep them apart."
)
_SAME_NAME = (
    "Members with one name and different endings lie in different folders, so they make different rows. Set the "
    "format's option `group: name` to join them, or `group: adjacent` to keep them apart."
)
_LEAVE_OUT = "or set the format's option `other_members: skip` to leave them out with no warning."
_LINKS = f"Its links are left out. Pack it with `tar --dereference --hard-dereference`, {_LEAVE_OUT}"
_UNNAMED = f"Files whose names have no dot, or start with one, are left out. Name them like `0001.jpg`, {_LEAVE_OUT}"


class WebDataset(Format):
    name = "webdataset"
    option_names = ("decode", "group", "other_members")

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._decode = flag_option(self, "decode", True)
        self._grouping = choice_option(self, "group", *GROUPINGS)
        self._warns_of_others = choice_option(self, "other_members", "warn", "skip") == "warn"

    def scan(self, shard: Shard) -> Scan:
        file = shard.file
        content = Content(file, request_bytes=LOCAL_SCAN_BYTES if file.is_local else REMOTE_SCAN_BYTES)
        types: dict[str, pa.DataType] = {KEY: pa.string()}
        pieces: list[Piece] = []
        walk, split = RowWalk(self._grouping, self._is_text, self._decode), SplitSamples()
        is_one_piece = content.compression or self._grouping != "adjacent"
        try:
            for row in walk.rows(content, None):
                _note_types(file, row, types)
                split.add(row.key, row.values)
                if pieces and (is_one_piece or pieces[-1].size + row.size <= BLOCK_BYTES):
                    last = pieces[-1]
                    pieces[-1] = Piece(last.rows + 1, last.size + row.size, last.start, max(last.stop, row.stop))
                else:
                    pieces.append(Piece(1, row.size, row.start, row.stop))
        except ValueError as error:
            raise damaged(file, KIND, str(error)) from None
        warnings = map(ScanWarning, self._warnings(file, walk, split))
        return Scan.of(pa.schema(types), pieces, {"compression": content.compression}, warnings=warnings)

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema, compression = pa.schema([scan.schema.field(name) for name in columns]), scan.details["compression"]
        start = 0 if compression else piece.start
        content = Content(shard.file, compression, start=start, request_bytes=min(piece.stop - start, READ_BATCH_BYTES))
        rows: list[Row] = []
        size = 0
        try:
            for row in RowWalk(self._grouping, set(columns).__contains__, self._decode).rows(content, piece.stop):
                if size >= READ_BATCH_BYTES:
                    yield _batch(rows, schema)
                    rows, size = [], 0
                rows.append(row)
                size += max(row.size, sum(map(len, filter(None, row.values.values()))))
            yield _batch(rows, schema)
        except ValueError as error:
            raise damaged(shard.file, KIND, str(error)) from None

    def _is_text(self, column: str) -> bool:
        return self._decode and _extension(column) in TEXT_EXTENSIONS

    def _warnings(self, file: File, walk: RowWalk, split: SplitSamples) -> Iterator[str]:
        if self.options.get("group") is None:
            if split.same_key and not self.as_released:
                raise Ambiguous(f"{file.path}, key {split.same_key!r}: {_SAME_KEY}")
            if split.same_key or split.same_name:
                yield _SAME_KEY if split.same_key else _SAME_NAME
        if self._warns_of_others:
            yield from [_LINKS] * walk.saw_links + [_UNNAMED] * walk.saw_unnamed


def _extension(column: str) -> str:
    return column.removesuffix(".gz").rpartition(".")[2]


def _note_types(file: File, row: Row, types: dict[str, pa.DataType]) -> None:
    """Brings `types` up to date with a row of which only the text was read."""
    for column, value in row.values.items():
        if value is None:
            types.setdefault(column, pa.binary())
            continue
        try:
            text = value.decode()
        except UnicodeDecodeError:
            raise Ambiguous(
                f"{row.key}.{column} in {file.path} is not UTF-8 text. Write it again, or keep every member as bytes "
                "with `format: {name: webdataset, decode: false}`."
            ) from None
        if _extension(column) == "cls" and _INTEGER.fullmatch(text):
            types.setdefault(column, pa.int64())
        else:
            types[column] = pa.string()
    if len(types) > MAX_COLUMNS:
        raise ValueError(f"its members have over {MAX_COLUMNS:,} endings (a key ends at the first dot of a name)")


def _batch(rows: Sequence[Row], schema: pa.Schema) -> pa.RecordBatch:
    arrays = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        values: list[Any] = [row.key for row in rows] if name == KEY else [row.values.get(name) for row in rows]
        arrays.append(pa.array([value and int(value) for value in values] if kind == pa.int64() else values, kind))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
