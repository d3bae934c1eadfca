"""Decodes HDF5 chunks from byte ranges, so that threads read and inflate them side by side, outside h5py's lock."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from riffle_server.formats.limits import READ_BATCH_BYTES
from riffle_server.formats.tensors import Array, dtype_from_json
from riffle_server.storage.files import File

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3  # HDF5's numbers for its filters
MAX_GAP_BYTES = 64 << 10  # chunks this close share a request


def can_undo(filters: Sequence[int]) -> bool:
    # A file may leave its edge chunks unfiltered. Only inflating would notice, so shuffling alone is left to h5py.
    return set(filters) <= {DEFLATE, SHUFFLE, FLETCHER32} and (SHUFFLE not in filters or DEFLATE in filters)


def list_chunks(dataset: Any) -> Array:
    """A line for each stored chunk, sorted: its first index on each axis, its offset, size and skipped filters."""
    lines: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda it: lines.append((*it.chunk_offset, it.byte_offset, it.size, it.filter_mask)))
    return np.array(sorted(lines), np.int64, order="F").reshape(len(lines), dataset.ndim + 3, order="F")


def read_chunked(file: File, layout: Mapping[str, Any], table: Array, start: int, stop: int) -> Array:
    """Rows `start` to `stop` of the dataset whose chunks `table` lists."""
    dtype, chunk_shape = dtype_from_json(layout["dtype"]), layout["chunks"]
    rows = np.empty((stop - start, *layout["shape"]), dtype)
    first_row = start - start % chunk_shape[0]
    low, high = np.searchsorted(table[:, 0], [first_row, stop])
    extent = zip((stop - first_row, *layout["shape"]), chunk_shape, strict=True)
    covered = 0
    if high - low < math.prod(-(-size // step) for size, step in extent):  # some chunks were never written
        rows[...] = np.frombuffer(bytes.fromhex(layout["fill"]), dtype)[0]
        covered = rows.size
    for corner, data in _decode(file, table[low:high], layout, math.prod(chunk_shape) * dtype.itemsize):
        chunk = np.frombuffer(data, dtype).reshape(chunk_shape)[max(start - corner[0], 0) :]
        corner[0] = max(corner[0] - start, 0)
        target = rows[tuple(slice(at, at + size) for at, size in zip(corner, chunk.shape, strict=True))]
        target[...] = chunk[tuple(map(slice, target.shape))]
        covered += target.size
    if covered < rows.size:
        raise ValueError("its index of chunks is damaged")
    return rows


def _decode(file: File, table: Array, layout: Mapping[str, Any], size: int) -> Iterator[tuple[list[int], Any]]:
    for run in _runs(table[np.argsort(table[:, -3])].tolist()):
        base = run[0][-3]
        stored = memoryview(file.read(base, run[-1][-3] + run[-1][-2])).cast("B")
        for *corner, offset, length, skipped in run:
            data: Any = stored[offset - base : offset - base + length]
            for place, code in reversed(list(enumerate(layout["filters"]))):
                if not skipped >> place & 1:
                    data = _undo(code, data, size, layout["item_bytes"])
            if len(data) != size:
                raise ValueError(f"the chunk at byte {offset:,} has {len(data):,} bytes instead of {size:,}")
            yield corner, data


def _runs(lines: list[list[int]]) -> Iterator[list[list[int]]]:
    """Groups chunks, sorted by offset, into those that one request fetches."""
    run: list[list[int]] = []
    for line in lines:
        if run and (line[-3] - sum(run[-1][-3:-1]) > MAX_GAP_BYTES or line[-3] - run[0][-3] > READ_BATCH_BYTES):
            yield run
            run = []
        run.append(line)
    if run:
        yield run


def _undo(code: int, data: Any, size: int, item_bytes: int) -> Any:
    if code == DEFLATE:
        inflater = zlib.decompressobj()
        inflated = inflater.decompress(data, size + 5)  # there may be a checksum inside
        if not inflater.eof:
            raise ValueError("a compressed chunk is cut short or too long")
        return inflated
    if code == FLETCHER32:
        _verify_fletcher32(data[:-4], bytes(data[-4:]))
        return data[:-4]
    shuffled = np.frombuffer(data, np.uint8)
    items = len(shuffled) // item_bytes
    plain = np.empty_like(shuffled)
    for byte in range(item_bytes):  # several times quicker than transposing
        plain[byte : items * item_bytes : item_bytes] = shuffled[byte * items : (byte + 1) * items]
    plain[items * item_bytes :] = shuffled[items * item_bytes :]
    return plain.data


def _verify_fletcher32(data: Any, stored: bytes) -> None:
    words = np.frombuffer(bytes(data) + b"\0" * (len(data) % 2), ">u2")
    total = total_of_totals = 0
    for start in range(0, len(words), 1 << 20):  # short enough for 64 bits
        running = np.cumsum(words[start : start + (1 << 20)], dtype=np.int64)
        total_of_totals += int(running.sum()) + total * len(running)
        total += int(running[-1])
    # Before version 1.6.3, HDF5 swapped the bytes of each half.
    written = [[half % 0xFFFF for half in np.frombuffer(stored, order).tolist()] for order in ("<u2", ">u2")]
    if [total % 0xFFFF, total_of_totals % 0xFFFF] not in written:
        raise ValueError("a chunk does not match its checksum")
