"""One trip through a file's bytes, decompressed if need be.

Joined members and frames are all read. A file that ends early is an error, never a shorter stream.
"""

from __future__ import annotations

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa
import zstandard

from riffle import DataError
from riffle_server.formats.base import Ambiguous
from riffle_server.formats.limits import MAX_EXPANSION, MAX_ROW_BYTES
from riffle_server.storage.files import File

MAX_WINDOW = 1 << 31  # of `zstd --long=31`, and the most that the library can decode
MAX_SNAPPY_RATIO = 32  # more than the method can reach
CHUNK_BYTES = 1 << 20
_MARKS = {
    rb".{257}ustar": None,  # a tar starts with a name, which may look like any mark
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",  # a frame, or a skippable one
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": "bz2",  # a block, or the end of an empty stream
    rb"\xfd7zXZ\0": "xz",
}
# zstd cannot bound its output, so its input is bounded: this much expands to 128 MiB at most, and gzip's to 33.
_FEED_BYTES = {"zstd": 4 << 10, "gzip": 32 << 10, "zlib": 32 << 10}


class Content:
    """Memory follows the bytes that are really there, never the sizes that a damaged file claims."""

    def __init__(
        self,
        file: File,
        compression: str | None = "by content",
        *,
        start: int = 0,
        request_bytes: int = 0,
        max_window: int = MAX_WINDOW,
        with_digest: bool = False,
    ) -> None:
        """Only a plain file can be entered at a `start`. Brotli, Snappy and zlib have no mark, and must be named."""
        self.position = self._stored_position = start
        self._file, self._request_bytes, self._max_window = file, request_bytes, max_window
        self._with_digest, self._checksum = with_digest, 0
        head = self._read_stored()
        if compression == "by content":
            compression = next((name for mark, name in _MARKS.items() if re.match(mark, head, re.DOTALL)), None)
        self.compression = compression
        stored = chain([head], iter(self._read_stored, b""))
        self._chunks = self._decompress(stored) if compression else stored
        self._chunk = io.BytesIO()

    def __iter__(self) -> Iterator[bytes]:
        """The rest, in chunks."""
        return iter(lambda: self.read(CHUNK_BYTES), b"")

    def read(self, most: int) -> bytes:
        """The next bytes: fewer than `most` only at the end."""
        parts = [self._chunk.read(most)]
        left = most - len(parts[0])
        while left and (chunk := next(self._chunks, None)) is not None:
            self._chunk = io.BytesIO(chunk)
            parts.append(self._chunk.read(left))
            left -= len(parts[-1])
        self.position += most - left
        return b"".join(parts)

    def take(self, count: int) -> bytes:
        """Exactly so many bytes, or a ValueError."""
        if len(data := self.read(count)) < count:
            raise ValueError("it is cut short")
        return data

    def skip(self, count: int) -> None:
        """As `take`, but it requests none of a plain file's bytes."""
        stop = self.position + count
        if not self.compression and self._stored_position < stop <= self._file.size:
            self._chunks, self._chunk = iter(self._read_stored, b""), io.BytesIO()
            self.position = self._stored_position = stop
        while self.position < stop:
            self.take(min(stop - self.position, CHUNK_BYTES))

    def digest(self) -> bytes:
        """Of all stored bytes, given `with_digest` and no `skip`. It reads the rest, and so ends the trip."""
        while self._read_stored():
            pass
        return self._checksum.to_bytes(4, "little") + self._stored_position.to_bytes(8, "little")

    def _read_stored(self) -> bytes:
        start = self._stored_position
        # Requests grow, so that a look at the start is cheap and a long trip to a remote store makes few of them.
        size = self._request_bytes or (CHUNK_BYTES if self._file.is_local or not start else 8 * CHUNK_BYTES)
        self._stored_position = stop = min(self._file.size, start + size)
        chunk: bytes = self._file.read(start, stop).to_pybytes() if start < stop else b""
        if self._with_digest:
            self._checksum = zlib.crc32(chunk, self._checksum)
        return chunk

    def _decompress(self, stored: Iterator[bytes]) -> Iterator[bytes]:
        path, decoded_bytes = self._file.path, 0
        decode = {"brotli": _unbrotli, "snappy": _unsnappy}.get(self.compression or "", self._decode_parts)
        try:
            for chunk in decode(stored):
                if (decoded_bytes := decoded_bytes + len(chunk)) > max(MAX_ROW_BYTES, MAX_EXPANSION * self._file.size):
                    raise DataError(
                        f"{path} expands more than {MAX_EXPANSION:,} times, which real data does not. "
                        "If it is what you meant to read, decompress it first."
                    )
                yield chunk
        except (ValueError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            if "too much memory" in str(error):
                raise (Ambiguous if self._max_window < MAX_WINDOW else DataError)(
                    f"{path} needs a zstd window of more than {self._max_window:,} bytes of memory. Raise the format's "
                    "option `max_window`, which can be at most 2GiB, or compress the file with a smaller `--long`."
                ) from None
            raise DataError(f"{path} is a damaged {self.compression} file: {error}. Copy or write it again.") from None

    def _decode_parts(self, stored: Iterator[bytes]) -> Iterator[bytes]:
        """The libraries' file objects take a damaged later part, or a zstd frame that is cut short, for the end."""
        zstd = zstandard.ZstdDecompressor(max_window_size=self._max_window)
        new_part: Any = {
            "gzip": lambda: zlib.decompressobj(wbits=31),
            "zlib": zlib.decompressobj,
            "zstd": zstd.decompressobj,
            "bz2": bz2.BZ2Decompressor,
            "xz": lzma.LZMADecompressor,
        }[self.compression or ""]
        size = _FEED_BYTES.get(self.compression or "", CHUNK_BYTES)
        padding = b"" if self.compression == "zstd" else b"\0"  # tapes and `tar` fill the last block
        part = None
        for feed in (chunk[start : start + size] for chunk in stored for start in range(0, len(chunk), size)):
            while feed := feed if part else feed.lstrip(padding):
                part = part or new_part()
                if self.compression in _FEED_BYTES:
                    yield part.decompress(feed)
                else:
                    yield part.decompress(feed, CHUNK_BYTES)
                    while not (part.eof or part.needs_input):
                        yield part.decompress(b"", CHUNK_BYTES)
                feed, part = (part.unused_data, None) if part.eof else (b"", part)
        if part:
            raise ValueError("it is cut short")


def _unbrotli(stored: Iterator[bytes]) -> Iterator[bytes]:
    """Arrow's decoder streams, so that its output can be bounded."""
    stream = pa.CompressedInputStream(pa.BufferReader(b"".join(stored)), "brotli")
    return iter(lambda: stream.read(CHUNK_BYTES), b"")


def _unsnappy(stored: Iterator[bytes]) -> Iterator[bytes]:
    import cramjam

    data = b"".join(stored)
    try:
        if cramjam.snappy.decompress_raw_len(data) > MAX_SNAPPY_RATIO * len(data):
            raise ValueError("it claims more bytes than it can hold")
        yield bytes(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError as error:
        raise ValueError(error) from None
