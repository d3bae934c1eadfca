"""A file as runs of whole records in UTF-8, whatever its compression, encoding and byte order mark."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from riffle import DataError, RecipeError, RiffleError
from riffle_server.formats.base import Ambiguous
from riffle_server.formats.compression import Content
from riffle_server.formats.isolation import LONG_TEXT_BYTES, require_worker, row_bytes_in_memory
from riffle_server.formats.limits import MAX_ROW_BYTES
from riffle_server.order.constants import BLOCK_BYTES
from riffle_server.recipe.encoding import UNMARKED_UTF16, byte_order_mark, detect_encoding
from riffle_server.storage.files import File

# Given text that starts at a record, finds the first edge between records past BLOCK_BYTES, or None if the text ends
# too soon. More text must never change an answer, or the cuts would depend on how the file was read.
FindEdge = Callable[[bytearray], int | None]

LINE_END = re.compile(rb"\n|\r(?=[^\n])")

_HEAD_BYTES = 4096
_SKIP_BYTES = 1 << 20
_CHARACTER_START = re.compile(rb"[^\x80-\xbf\n]")  # nor between the two bytes of a line end
_NOT_TEXT = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or a workbook. Unpack it, or save it as CSV",
    rb"\x04\x22\x4d\x18": "compressed with lz4. Use zstd, gzip, xz or bzip2",
    rb"PAR1\x15|ARROW1\0|\x89HDF|\x93NUMPY": "in a binary format. Name that one with `format`",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
# Encodings that spell each character in one way, so that a run's stored length follows from its text.
_STATELESS = re.compile(r"utf-8|utf-(16|32)-[lb]e|cp125\d|iso8859-\d+|ascii")


class Run(NamedTuple):
    data: bytes  # whole records, in UTF-8
    line: int = 1  # of its first byte
    start: int = 0  # in the stored file, if that can be entered
    stop: int = 0

    def line_at(self, offset: int) -> int:
        return self.line + count_lines(self.data[:offset])


class WrongEncoding(DataError):
    """The bytes are not text in the encoding that was tried."""


class _UnknownEncoding(WrongEncoding, Ambiguous):
    """They may well be text in another."""


def count_lines(data: bytes | bytearray) -> int:
    feeds = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # several times as fast as `count`
    return feeds + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def edge_after(pattern: re.Pattern[bytes]) -> FindEdge:
    """Cuts at the end of the first match of `pattern` that starts past BLOCK_BYTES."""
    return lambda text: match.end() if (match := pattern.search(text, BLOCK_BYTES)) else None


class TextFile:
    """One trip through a file. A byte order mark overrules `encoding`."""

    def __init__(self, file: File, encoding: str | None, max_window: int) -> None:
        self.path = file.path
        self._file = file
        self._stated_encoding = encoding
        self._max_window = max_window
        self.rewind()

    def rewind(self) -> None:
        self.content = Content(self._file, max_window=self._max_window, with_digest=True)
        self.skipped = 0  # bytes of UTF-8 before the first record
        head, chunks = self.content.read(_HEAD_BYTES), iter(self.content)
        for pattern, what in _NOT_TEXT.items():
            if re.match(pattern, head):
                raise Ambiguous(f"{self.path} is not text: it is {what}.")
        mark, marked = byte_order_mark(head)
        self.encoding = (
            marked or self._stated_encoding or (UNMARKED_UTF16.match(head) and detect_encoding(head)) or "utf-8"
        )
        self._is_stated = bool(marked or self._stated_encoding)
        self.can_be_entered = not self.content.compression and bool(_STATELESS.fullmatch(self.encoding))
        self._chunks = self._transcode(chain([head[len(mark) :]], chunks))
        self._buffer = bytearray()
        self._line = 1
        self._offset = len(mark)

    def peek(self, size: int) -> bytes:
        """The next `size` bytes, or all that is left. They may not be valid UTF-8."""
        self._fill(size)
        return bytes(self._buffer[:size])

    def skip(self, size: int) -> None:
        self.skipped += size
        while size:  # bit by bit, since it may be most of the file
            head = self.peek(min(size, _SKIP_BYTES + 4))
            edge = _CHARACTER_START.search(head, _SKIP_BYTES)
            step = edge.start() if edge else min(size, _SKIP_BYTES + 4)
            self._take(step)
            size -= step

    def stored_size(self, data: bytes) -> int:
        """Of valid UTF-8, in a file that can be entered."""
        return len(data if self.encoding == "utf-8" else data.decode().encode(self.encoding))

    def runs(self, find_edge: FindEdge) -> Iterator[Run]:
        wanted = usual = BLOCK_BYTES + BLOCK_BYTES // 16
        limit = min(MAX_ROW_BYTES, row_bytes_in_memory())
        while self._fill(wanted) or self._buffer:
            ended = len(self._buffer) < wanted
            edge = find_edge(self._buffer)
            if (edge or len(self._buffer)) > limit + BLOCK_BYTES:
                raise self._row_too_long(limit)
            if edge or ended:
                yield self._take(edge or len(self._buffer))
                wanted = usual
            else:
                wanted = min(2 * len(self._buffer), limit + BLOCK_BYTES + 1)

    def _fill(self, size: int) -> bool:
        while len(self._buffer) < size:
            if len(self._buffer) > LONG_TEXT_BYTES:
                require_worker()
            if (chunk := next(self._chunks, None)) is None:
                return False
            self._buffer += chunk
        return True

    def _take(self, size: int) -> Run:
        data = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        if self.encoding != "utf-8" and self.can_be_entered:
            size = self.stored_size(data)
        elif not data.isascii():
            try:
                data.decode()
            except UnicodeDecodeError as error:
                raise self._wrong_encoding(error, count_lines(data[: error.start])) from None
        run = Run(data, self._line, self._offset, self._offset + size)
        self._line += count_lines(data)
        self._offset += size
        return run

    def _transcode(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        if self.encoding == "utf-8":
            yield from chunks
            return
        decoder = codecs.getincrementaldecoder(self.encoding)()
        try:
            for chunk in chunks:
                yield decoder.decode(chunk).encode()
            yield decoder.decode(b"", final=True).encode()
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(self.encoding, "replace").encode()
            raise self._wrong_encoding(error, count_lines(self._buffer + before)) from None
        except UnicodeError as error:
            raise WrongEncoding(f"{self.path} is not {self.encoding}: {error}. Change the option `encoding`.") from None

    def _row_too_long(self, limit: int) -> RiffleError:
        cause = f"{self.path} has a row of more than {limit:,} bytes after line {self._line}"
        fix = "Split it, or look for a quote or bracket that is never closed."
        if limit == MAX_ROW_BYTES:
            return DataError(f"{cause}. {fix}")
        # Not a DataError, since what `on_error: skip` leaves out must not depend on the machine.
        return RecipeError(
            f"{cause}, which is too long for this server's memory. {fix} Or raise --memory (RIFFLE_MEMORY for a "
            "private server) to twice the row's size."
        )

    def _wrong_encoding(self, error: UnicodeDecodeError, lines_before: int) -> WrongEncoding:
        is_open = self.encoding == "utf-8" and not self._is_stated and not _is_damaged_utf8(error.object)
        return (_UnknownEncoding if is_open else WrongEncoding)(
            f"{self.path}, line {self._line + lines_before}: byte 0x{error.object[error.start]:02x} is not valid "
            f"{self.encoding}. Save the file as UTF-8, or name its encoding with the format's option `encoding`, "
            "such as cp1252 or shift_jis. If it is damaged UTF-8, `encoding: utf-8` lets `on_error: skip` skip it."
        )


def _is_damaged_utf8(data: bytes) -> bool:
    """Whether it is binary, or most of its bytes outside ASCII are valid. In other encodings few are, by chance."""
    valid = data.decode(errors="ignore")
    valid_bytes, ascii_bytes = len(valid.encode()), len(valid.encode("ascii", "ignore"))
    return b"\0" in data or valid_bytes - ascii_bytes > len(data) - valid_bytes
