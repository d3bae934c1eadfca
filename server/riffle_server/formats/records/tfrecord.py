"""TFRecord files. A record is its length, a checksum of that, its bytes, and a checksum of those.

A piece's `start` and `stop` are byte offsets. A compressed file is one piece.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Iterator, Sequence

import pyarrow as pa

from riffle_server.formats.base import Piece, Scan, Shard
from riffle_server.formats.columnar import damaged
from riffle_server.formats.compression import CHUNK_BYTES, Content
from riffle_server.formats.extras import require_extra
from riffle_server.formats.isolation import require_worker
from riffle_server.formats.limits import MAX_ROW_BYTES
from riffle_server.formats.records.examples import RecordFormat
from riffle_server.order.constants import BLOCK_BYTES, MIN_ROW_BYTES
from riffle_server.storage.files import File

_HEADER = struct.Struct("<8sI")


class TfRecord(RecordFormat):
    name = "tfrecord"

    def scan(self, shard: Shard) -> Scan:
        require_extra("tfrecord", "google_crc32c", "TFRecord files")
        require_worker()
        file, pieces = shard.file, list[Piece]()
        content = Content(file, _compression(file), with_digest=True)

        def counted() -> Iterator[bytes]:
            start = rows = 0
            for record in _records(content, file):
                yield record
                rows, size = rows + 1, content.position - start
                if max(size, rows * MIN_ROW_BYTES) >= BLOCK_BYTES and not content.compression:
                    pieces.append(Piece(rows, size, start, content.position))
                    start, rows = content.position, 0
            pieces.append(Piece(rows, content.position - start, start, content.position))

        schema = self.schema_of(records := counted(), file.path)
        deque(records, 0)
        return Scan.of(schema, pieces, {"compression": content.compression}, content.digest(), digest_covers_all=True)

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        require_extra("tfrecord", "google_crc32c", "TFRecord files")
        require_worker()
        file, compression = shard.file, scan.details["compression"]
        request_bytes = 0 if compression else min(piece.size, 32 * CHUNK_BYTES)
        content = Content(file, compression, start=piece.start, request_bytes=request_bytes)
        records = (record for _, record in zip(range(piece.rows), _records(content, file), strict=False))
        yield from self.batches(records, pa.schema(map(scan.schema.field, columns)), file.path)


def _compression(file: File) -> str | None:
    """A length may look like any mark, so the checksum of the first decides."""
    head = file.read(0, min(file.size, _HEADER.size)).to_pybytes()
    if not head or head[8:] == _checksum(head[:8]).to_bytes(4, "little"):
        return None
    return "zlib" if head[0] & 0x0F == 8 and int.from_bytes(head[:2]) % 31 == 0 else "by content"


def _records(content: Content, file: File) -> Iterator[bytes]:
    while header := content.read(_HEADER.size):
        start = content.position - len(header)
        try:
            length, checksum = _HEADER.unpack(header + content.take(_HEADER.size - len(header)))
            if _checksum(length) != checksum:
                raise ValueError("its length has a wrong checksum")
            if (size := int.from_bytes(length, "little")) > MAX_ROW_BYTES:
                raise ValueError(f"it has {size:,} bytes, over the limit of {MAX_ROW_BYTES:,}")
            record = content.take(size)
            if _checksum(record) != int.from_bytes(content.take(4), "little"):
                raise ValueError("it has a wrong checksum")
        except ValueError as error:
            raise damaged(file, "TFRecord", f"in the record at byte {start:,}, {error}") from None
        yield record


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as the format has it."""
    import google_crc32c

    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
