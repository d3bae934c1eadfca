"""What the text formats share: their common options, and how runs of records become pieces and are read back."""

from __future__ import annotations

import codecs
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from riffle import DataError
from riffle_server.formats.base import Ambiguous, Format, Piece, Scan, ScanWarning, Shard
from riffle_server.formats.compression import MAX_WINDOW, Content
from riffle_server.formats.isolation import LONG_TEXT_BYTES, require_worker
from riffle_server.formats.options import bad_option
from riffle_server.formats.text.text_file import Run, TextFile, WrongEncoding
from riffle_server.recipe.encoding import detect_encoding

COMMON_OPTIONS = ("encoding", "max_window")

# Western text has its accents one by one. Longer stretches are another alphabet, or UTF-8 with damage in it.
_NOT_WESTERN = re.compile(
    rb"[\x80-\x9f\xa1-\xff]{4}|[\xc2-\xd1][\x80-\xbf]|[\xe0-\xef][\x80-\x9f\xa1-\xbf][\x80-\xbf]|\0"
)
_ASSUMED_ENCODING = ScanWarning(
    "It is not UTF-8, and is read as Windows-1252, which spoils the letters of Turkish, Polish and other languages. "
    "Set the format's option `encoding: cp1252` if that is right, or name another, such as cp1254 or cp1250."
)


class TextScan(NamedTuple):
    schema: pa.Schema
    pieces: list[Piece]  # one for each run
    details: Mapping[str, Any] = {}  # what `runs` and `parse` need
    warnings: Sequence[ScanWarning] = ()


def piece_of(run: Run, rows: int) -> Piece:
    return Piece(rows, len(run.data), run.start, run.stop)


class TextFormat(Format):
    """A plain file is cut into ranges of bytes. One that cannot be entered is one piece, read run by run."""

    may_be_windows_1252: ClassVar[bool] = True

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._encoding = self._parse_encoding()
        self.max_window = self._parse_max_window()

    @abstractmethod
    def scan_text(self, text: TextFile) -> TextScan: ...

    @abstractmethod
    def runs(self, text: TextFile, details: Mapping[str, Any]) -> Iterator[Run]:
        """The runs that the scan saw, from the first record on."""

    @abstractmethod
    def parse(self, path: str, data: pa.Buffer, scan: Scan, columns: Sequence[str]) -> pa.Table:
        """The rows of a run that the scan has checked."""

    def scan(self, shard: Shard) -> Scan:
        try:
            return self._scan(shard, self._encoding)
        except WrongEncoding:
            if self._encoding or not self.may_be_windows_1252:
                raise
            chunks = Content(shard.file, max_window=self.max_window)
            if any(_NOT_WESTERN.search(chunk) or not detect_encoding(chunk) for chunk in chunks):
                raise
        scan = self._scan(shard, "cp1252")
        return replace(scan, warnings=(_ASSUMED_ENCODING, *scan.warnings))

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        path, rows = shard.file.path, 0
        try:
            for data in self._runs_of(shard, scan, piece):
                table = self.parse(path, data, scan, columns)
                rows += table.num_rows
                yield from (batch for batch in table.to_batches() if batch.num_rows)
        except (pa.ArrowInvalid, UnicodeError) as error:
            raise DataError(f"{path} has changed since it was scanned: {error}. Restore it.") from None
        if rows != piece.rows:
            raise DataError(f"{path} has changed since it was scanned: {piece.rows} rows are now {rows}. Restore it.")

    def _scan(self, shard: Shard, encoding: str | None) -> Scan:
        text = TextFile(shard.file, encoding, self.max_window)
        if self.as_released and text.content.compression in ("bz2", "xz"):  # so that a run that skipped it still does
            raise Ambiguous(f"{text.path} is compressed with xz or bzip2, which 1.0 did not read. Start a new run.")
        schema, pieces, details, warnings = self.scan_text(text)
        details = {**details, "encoding": text.encoding}
        if not text.can_be_entered:
            details["skip"] = text.skipped
            pieces = [Piece(sum(p.rows for p in pieces), sum(p.size for p in pieces), 0, shard.file.size)]
        return Scan.of(schema, pieces, details, text.content.digest(), digest_covers_all=True, warnings=warnings)

    def _runs_of(self, shard: Shard, scan: Scan, piece: Piece) -> Iterator[pa.Buffer]:
        encoding = scan.details["encoding"]
        if "skip" in scan.details:
            text = TextFile(shard.file, encoding, self.max_window)
            text.skip(scan.details["skip"])
            yield from (pa.py_buffer(run.data) for run in self.runs(text, scan.details))
        else:
            if piece.size > LONG_TEXT_BYTES:
                require_worker()
            data = shard.file.read(piece.start, piece.stop)
            yield data if encoding == "utf-8" else pa.py_buffer(str(data, encoding).encode())

    def _parse_encoding(self) -> str | None:
        if (name := self.options.get("encoding")) is None:
            return None
        try:
            "text".encode(name)
        except (LookupError, TypeError, ValueError):
            raise bad_option(self, "encoding", "the name of an encoding, such as cp1252") from None
        return codecs.lookup(name).name.removesuffix("-sig")

    def _parse_max_window(self) -> int:
        match = re.fullmatch(r"(\d{1,12}) ?(?:([KMG])iB)?", str(self.options.get("max_window", MAX_WINDOW)))
        size = int(match[1]) << 10 * " KMG".index(match[2] or " ") if match else 0
        if not 1 << 10 <= size <= MAX_WINDOW:
            raise bad_option(self, "max_window", "a size from 1KiB to 2GiB")
        return size
