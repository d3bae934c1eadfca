"""A forward walk over a file's bytes, plain or compressed as a whole. Damage is a ValueError that gives the cause."""

from __future__ import annotations

import bz2
import io
import lzma
import re
from typing import Any

import pyarrow as pa

from riffle_server.formats.compression import Content, compression_of
from riffle_server.formats.limits import MAX_EXPANSION, MAX_ROW_BYTES, READ_BATCH_BYTES
from riffle_server.storage.files import File

MAX_SNAPPY_RATIO = 32  # more than the method can reach


def compression_by_content(head: bytes) -> str | None:
    """For a file that starts with `head`, of which ten bytes are enough. Brotli and Snappy have no mark."""
    if re.match(rb"BZh[1-9]1AY&SY", head):
        return "bz2"
    return "xz" if head.startswith(b"\xfd7zXZ\0") else compression_of(head)


class Cursor:
    """Memory follows the bytes that are really there, never the sizes that a damaged file claims."""

    def __init__(self, file: File, compression: str | None, start: int = 0, buffer_size: int = 1 << 20) -> None:
        self.position = start
        self._is_plain = compression is None
        self._limit = file.size if self._is_plain else max(MAX_ROW_BYTES, MAX_EXPANSION * file.size)
        self._stream = _open(file, compression, buffer_size)
        if start:
            self._stream.seek(start)

    def take_some(self, most: int = READ_BATCH_BYTES) -> bytes:
        """The next bytes: fewer than `most` only at the end."""
        try:
            data: bytes = self._stream.read(min(most, self._limit - self.position + 1))
        except EOFError:
            raise ValueError("it is cut short") from None
        except (OSError, lzma.LZMAError, pa.ArrowException) as error:
            raise ValueError(f"it does not decompress ({error})") from None
        self.position += len(data)
        if self.position > self._limit:
            raise ValueError(f"it expands more than {MAX_EXPANSION:,} times, which real data does not")
        return data

    def take(self, count: int) -> bytes:
        if count > READ_BATCH_BYTES:
            return b"".join(self.take(min(left, READ_BATCH_BYTES)) for left in range(count, 0, -READ_BATCH_BYTES))
        data = self.take_some(count)
        if len(data) < count:
            raise ValueError("it is cut short")
        return data

    def skip(self, count: int) -> None:
        if not self._is_plain:
            for left in range(count, 0, -READ_BATCH_BYTES):
                self.take(min(left, READ_BATCH_BYTES))
        elif self.position + count > self._limit:
            raise ValueError("it is cut short")
        else:
            self.position = self._stream.seek(count, io.SEEK_CUR)


def _open(file: File, compression: str | None, buffer_size: int) -> Any:
    match compression:
        case None:
            return file.open(buffer_size)
        case "bz2":
            return bz2.BZ2File(file.open(buffer_size))
        case "xz":
            return lzma.LZMAFile(file.open(buffer_size))
        case "brotli":  # Arrow's decoder streams, so that its output can be bounded
            return pa.CompressedInputStream(pa.BufferReader(file.read(0, file.size)), "brotli")
        case "snappy":
            return pa.BufferReader(_unsnappy(file.read(0, file.size)))
    return Content(file).reader()


def _unsnappy(stored: pa.Buffer) -> pa.Buffer:
    import cramjam

    try:
        size = cramjam.snappy.decompress_raw_len(stored)
        if size > MAX_SNAPPY_RATIO * len(stored):
            raise ValueError("it claims more bytes than it can hold")
        data = pa.allocate_buffer(size)
        cramjam.snappy.decompress_raw_into(stored, data)
    except cramjam.DecompressionError as error:
        raise ValueError(f"it does not decompress ({error})") from None
    return data
