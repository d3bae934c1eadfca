"""The parts that token files are made of: tables of integers read by range, and loss masks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from riffle import DataError
from riffle_server.formats.base import Piece, Scan
from riffle_server.formats.tensors import spans
from riffle_server.order.keys import Ints
from riffle_server.storage.files import File

RUN_ENTRIES = 1 << 20  # a scan holds this many entries of a table at once
TOKEN_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
_HEAD_BYTES = 1024


def damaged(file: File, cause: str) -> DataError:
    return DataError(
        f"{file.path} is not a sound token file: {cause}. Copy or prepare it again, or take it out of the source."
    )


def head_of(file: File) -> bytes:
    """The file's first bytes, which hold any header."""
    return file.memo("token file head", lambda: bytes(file.read(0, min(file.size, _HEAD_BYTES)).to_pybytes()), len)


class IntTable:
    """`count` little-endian integers that start at byte `offset` of a file, and are known to fit in it."""

    def __init__(self, file: File, offset: int, dtype: npt.DTypeLike, count: int) -> None:
        self.file = file
        self.offset = offset
        self.dtype: np.dtype[Any] = np.dtype(dtype).newbyteorder("<")
        self.count = count
        self.end = offset + count * self.dtype.itemsize
        if not 0 <= offset <= self.end <= file.size:
            raise damaged(file, f"it has {file.size:,} bytes, but describes a table at {offset:,} to {self.end:,}")

    def buffer(self, start: int, stop: int) -> pa.Buffer:
        """Entries `start` to `stop`. A view of what the file gave, unless that is not aligned."""
        if not 0 <= start <= stop <= self.count:
            raise damaged(self.file, f"it refers to entries {start:,} to {stop:,} of a table of {self.count:,}")
        width = self.dtype.itemsize
        buffer = self.file.read(self.offset + start * width, self.offset + stop * width)
        return pa.py_buffer(np.frombuffer(buffer, self.dtype).copy()) if buffer.address % width else buffer

    def stored(self, start: int, stop: int) -> npt.NDArray[Any]:
        return np.frombuffer(self.buffer(start, stop), self.dtype)

    def read(self, start: int, stop: int) -> Ints:
        return self.stored(start, stop).astype(np.int64, copy=False)

    def ranges(self) -> Iterator[tuple[int, int]]:
        """The whole table, in ranges that are small enough to hold."""
        return spans(0, self.count, RUN_ENTRIES)

    def rising_chunks(self, last: int, what: str) -> Iterator[Ints]:
        """The entries after the first, which must rise from 0 to `last`."""
        previous = 0
        for first, stop in self.ranges():
            chunk = self.read(first, stop)
            if chunk[0] < previous or (chunk[1:] < chunk[:-1]).any() or chunk[-1] > last or (first == 0 and chunk[0]):
                raise damaged(self.file, f"its {what} do not rise from 0 to {last:,}")
            previous = int(chunk[-1])
            yield chunk if first else chunk[1:]
        if previous != last:
            raise damaged(self.file, f"its {what} end at {previous:,}, not {last:,}")

    def pick(self, entries: Ints) -> Ints:
        """The values of some entries, given in rising order, in bounded reads however far apart they lie."""
        values = np.empty(len(entries), np.int64)
        done = 0
        while done < len(entries):
            first = int(entries[done])
            stop = max(done + 1, int(entries.searchsorted(first + RUN_ENTRIES)))
            values[done:stop] = self.read(first, int(entries[stop - 1]) + 1)[entries[done:stop] - first]
            done = stop
        return values


class LossMask(ABC):
    @abstractmethod
    def scan(self, details: dict[str, Any]) -> None:
        """Checks what is stored, and notes in `details` what `read` needs."""

    @abstractmethod
    def read(self, scan: Scan, piece: Piece, offsets: Ints) -> npt.NDArray[np.bool_]:
        """For each token of the piece, whether its loss counts. `offsets` are the edges of the piece's rows."""


def mask_outside_spans(pairs: Ints, counts: Ints, piece: Piece, offsets: Ints) -> npt.NDArray[np.bool_]:
    """False within the spans: half-open pairs, `counts` of them for each row, counted from their document's start.

    As in Fast-LLM, spans may overlap and are cropped to their document.
    """
    rows = np.repeat(np.arange(piece.rows), counts)
    row_starts, row_stops = offsets[rows, None], offsets[rows + 1, None]
    starts, stops = np.clip(pairs - piece.skip + row_starts, row_starts, row_stops).T
    real = starts < stops
    changes = np.bincount(starts[real], minlength=piece.tokens + 1)
    changes -= np.bincount(stops[real], minlength=piece.tokens + 1)
    mask: npt.NDArray[np.bool_] = changes.cumsum()[:-1] == 0
    return mask
