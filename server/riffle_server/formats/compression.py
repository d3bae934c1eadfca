"""Streaming decompression of gzip and zstd, told by their first bytes.

Joined members and frames are all read. A file that ends early is an error, never a shorter stream.
"""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any

from riffle import DataError
from riffle_server.formats.limits import MAX_EXPANSION, MAX_ROW_BYTES
from riffle_server.storage.files import File

MAX_WINDOW = 1 << 31  # of `zstd --long=31`, and the most that the library can decode
CHUNK_BYTES = 1 << 20
# The zstd library cannot bound its output, so its input is bounded: this much expands to 128 MiB at the very most.
_ZSTD_FEED_BYTES = 4 << 10


def compression_of(head: bytes) -> str | None:
    """Gives "gzip", "zstd" or None for a file that starts with `head`, of which four bytes are enough."""
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    skippable_frame = head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5
    return "zstd" if head.startswith(b"\x28\xb5\x2f\xfd") or skippable_frame else None


class Content:
    """One trip through a file, decompressed if need be. Iterate over it for chunks, or use `reader`."""

    def __init__(self, file: File, max_window: int = MAX_WINDOW) -> None:
        self._file = file
        self._max_window = max_window
        self._checksum = 0
        self._stored_bytes = 0
        self._head = self._read_next()
        self.compression = compression_of(self._head)

    def digest(self) -> bytes:
        """Of all stored bytes. It reads those that are left, and so ends the trip."""
        while self._read_next():
            pass
        return self._checksum.to_bytes(4, "little") + self._stored_bytes.to_bytes(8, "little")

    def reader(self) -> io.BufferedReader:
        """The content as a file object that cannot seek."""
        return io.BufferedReader(_ChunkReader(iter(self)), CHUNK_BYTES)

    def __iter__(self) -> Iterator[bytes]:
        if self.compression is None:
            yield from self._stored()
            return
        decoded_bytes = 0
        for chunk in self._gunzip() if self.compression == "gzip" else self._unzstd():
            decoded_bytes += len(chunk)
            if decoded_bytes > max(MAX_ROW_BYTES, MAX_EXPANSION * self._file.size):
                raise DataError(
                    f"{self._file.path} expands more than {MAX_EXPANSION:,} times, which real data does not. "
                    "If it is what you meant to read, decompress it first."
                )
            yield chunk

    def _read_next(self) -> bytes:
        start = self._stored_bytes
        # Requests grow, so that a look at the start is cheap and a long trip to a remote store makes few of them.
        stop = min(self._file.size, start + (CHUNK_BYTES if self._file.is_local or not start else 8 * CHUNK_BYTES))
        chunk: bytes = self._file.read(start, stop).to_pybytes() if start < stop else b""
        self._checksum = zlib.crc32(chunk, self._checksum)
        self._stored_bytes = stop
        return chunk

    def _stored(self) -> Iterator[bytes]:
        chunk, self._head = self._head, b""
        while chunk:
            yield chunk
            chunk = self._read_next()

    def _gunzip(self) -> Iterator[bytes]:
        try:
            with gzip.GzipFile(fileobj=io.BufferedReader(_ChunkReader(self._stored()))) as members:
                while chunk := members.read(CHUNK_BYTES):
                    yield chunk
        except EOFError:
            raise self._damaged("it is cut short") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self._damaged(str(error)) from None

    def _unzstd(self) -> Iterator[bytes]:
        import zstandard

        decompressor = zstandard.ZstdDecompressor(max_window_size=self._max_window)
        frame = None
        try:
            for chunk in self._stored():
                for start in range(0, len(chunk), _ZSTD_FEED_BYTES):
                    feed = chunk[start : start + _ZSTD_FEED_BYTES]
                    while feed:
                        frame = frame or decompressor.decompressobj()
                        if decoded := frame.decompress(feed):
                            yield decoded
                        feed, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        except zstandard.ZstdError as error:
            raise self._window_too_large() if "too much memory" in str(error) else self._damaged(str(error)) from None
        if frame is not None:
            raise self._damaged("it is cut short")

    def _damaged(self, cause: str) -> DataError:
        return DataError(f"{self._file.path} is a damaged {self.compression} file: {cause}. Copy or write it again.")

    def _window_too_large(self) -> DataError:
        return DataError(
            f"{self._file.path} needs a zstd window of more than {self._max_window:,} bytes of memory. Raise the "
            "format's option `max_window`, which can be at most 2GiB, or compress the file with a smaller `--long`."
        )


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
