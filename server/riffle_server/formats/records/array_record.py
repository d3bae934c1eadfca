"""ArrayRecord files: chunks of records, a footer that lists the chunks, and a postscript that locates the footer.

The library verifies and decodes them, but opens only paths. So it gets a sparse copy in memory, which holds just the
range that is being read. To know those ranges, the footer is parsed here too. A piece's `start` and `stop` are byte
offsets.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence

import cramjam
import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from riffle import RiffleError
from riffle_server.formats.base import Piece, Scan, Shard
from riffle_server.formats.columnar import damaged, join_groups
from riffle_server.formats.extras import require_extra
from riffle_server.formats.isolation import require_worker
from riffle_server.formats.limits import MAX_ROW_BYTES, READ_BATCH_BYTES
from riffle_server.formats.records.examples import RecordFormat
from riffle_server.formats.records.messages import Footer
from riffle_server.formats.tensors import batch_rows, spans
from riffle_server.storage.files import File

_BLOCK_BYTES = 64 << 10  # a header interrupts the file at each multiple of this. The postscript is the last block
_BLOCK_HEADER_BYTES = 24
_CHUNK_HEADER_BYTES = 40
_CODECS = {
    0: bytes,
    ord("b"): cramjam.brotli.decompress,
    ord("s"): cramjam.snappy.decompress_raw,
    ord("z"): cramjam.zstd.decompress,
}
_NO_READ_AHEAD = "readahead_buffer_size:0,max_parallelism:0,index_storage_option:in_memory"
_TAIL_BYTES = 1 << 20  # that the library may read at once as it opens a file, and keep
_OPEN_BYTES = 2 << 20  # what an open copy counts for at least, which bounds how many stay open


class ArrayRecord(RecordFormat):
    name = "array_record"

    def scan(self, shard: Shard) -> Scan:
        file = shard.file
        copy = _open(file)
        with _reporting_damage(file):
            footer = Footer.FromString(_simple_chunk(copy.footer, copy.footer_start, skip_first=True))
            if sum(footer.records) != copy.rows or max(footer.sizes, default=0) > 4 * MAX_ROW_BYTES:
                raise ValueError("its footer disagrees with itself, or has a group of records of over 4 GiB")
        offsets = [*footer.offsets, copy.footer_start]
        pieces = [
            piece._replace(start=offsets[piece.start], stop=offsets[piece.stop])
            for piece in join_groups(footer.records[:], footer.sizes[:])
        ]

        def records() -> Iterator[bytes]:
            first = 0
            for some in join_groups([piece.rows for piece in pieces], [piece.size // 8 for piece in pieces]):
                start, stop = pieces[some.start].start, pieces[some.stop - 1].stop
                yield from copy.records(file, Piece(some.rows, 8 * some.size, start, stop), first)
                first += some.rows

        return Scan.of(self.schema_of(records(), file.path), pieces, digest=hashlib.sha256(copy.footer).digest())

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        file = shard.file
        first = int(scan.each_piece("rows")[scan.each_piece("start") < piece.start].sum())
        records = _open(file).records(file, piece, first)
        yield from self.batches(records, pa.schema(map(scan.schema.field, columns)), file.path)


class _SparseCopy:
    """Threads take turns with it."""

    def __init__(self, file: File) -> None:
        from array_record.python.array_record_module import ArrayRecordReader

        if file.size < 2 * _BLOCK_BYTES or file.size % _BLOCK_BYTES:
            raise ValueError("it is cut short, or its writer was not closed")
        self._lock, self._descriptor = threading.Lock(), os.memfd_create("array_record")
        weakref.finalize(self, os.close, self._descriptor)
        start = max(file.size - _TAIL_BYTES, 0)
        tail = file.read(start, file.size).to_pybytes()
        self.footer_start: int = Footer.FromString(_simple_chunk(tail[-_BLOCK_BYTES:], 0)).offsets[0]
        if self.footer_start < start:
            start, tail = self.footer_start, file.read(self.footer_start, start).to_pybytes() + tail
        self.footer = tail[self.footer_start - start : -_BLOCK_BYTES]
        with self._holding(file.size, start, tail):
            self._reader = ArrayRecordReader(f"/proc/self/fd/{self._descriptor}", _NO_READ_AHEAD)
            self.rows: int = self._reader.num_records()

    def records(self, file: File, piece: Piece, first: int) -> Iterator[bytes]:
        data = file.read(piece.start, piece.stop)
        # A group is decoded for each call that takes records from it, so the calls are few.
        for start, stop in spans(first, first + piece.rows, batch_rows(piece, 8 * READ_BATCH_BYTES)):
            with _reporting_damage(file), self._holding(file.size, piece.start, data):
                records = self._reader.read(start, stop)
            yield from records

    @contextlib.contextmanager
    def _holding(self, size: int, start: int, data: bytes | pa.Buffer) -> Iterator[None]:
        with self._lock, open(self._descriptor, "r+b", closefd=False) as copy:
            try:
                copy.truncate(size)
                copy.seek(start)
                copy.write(data)
                copy.flush()
                yield
            finally:
                copy.truncate(0)


def _open(file: File) -> _SparseCopy:
    require_extra("array-record", "array_record", "ArrayRecord files")
    require_worker()
    with _reporting_damage(file):
        return file.memo("array_record", lambda: _SparseCopy(file), lambda copy: _OPEN_BYTES + 8 * len(copy.footer))


@contextlib.contextmanager
def _reporting_damage(file: File) -> Iterator[None]:
    try:
        yield
    except RiffleError:
        raise
    except (RuntimeError, ValueError, LookupError, DecodeError, cramjam.DecompressionError) as error:
        raise damaged(file, "ArrayRecord", str(error).partition(";")[0].rstrip(".")) from None


def _simple_chunk(stored: bytes, offset: int, skip_first: bool = False) -> bytes:
    """The records, end to end, of the chunk that starts `stored`, which lies at `offset` in its file."""
    is_data = (np.arange(offset, offset + len(stored)) % _BLOCK_BYTES) >= _BLOCK_HEADER_BYTES
    chunk = np.frombuffer(stored, np.uint8)[is_data].tobytes()
    data = chunk[_CHUNK_HEADER_BYTES:][: int.from_bytes(chunk[8:16], "little")]
    codec, (sizes_bytes, rest) = data[0], _varint(data[1:])
    sizes, values = (
        bytes(_CODECS[codec](_varint(part)[1] if codec else part))  # type: ignore[operator]
        for part in (rest[:sizes_bytes], rest[sizes_bytes:])
    )
    return values[_varint(sizes)[0] :] if skip_first else values


def _varint(data: bytes) -> tuple[int, bytes]:
    """The number that starts `data`, and the rest."""
    length = [byte < 0x80 for byte in data[:10]].index(True) + 1
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[:length])), data[length:]
