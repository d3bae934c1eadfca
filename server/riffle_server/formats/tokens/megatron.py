"""Megatron's .idx and .bin pairs, and their relatives from GPT-NeoX, fairseq and early Fast-LLM.

The .bin holds sequences end to end. The .idx gives each one's length and start, and in most variants a document table
of sequence numbers. The variants share their magic, so they are told apart by the exact size of the index.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from riffle import DataError
from riffle_server.formats.base import Piece, Scan, Shard
from riffle_server.formats.tokens.token_file import Documents, TokenFile
from riffle_server.formats.tokens.token_tables import IntTable, LossMask, damaged, head_of, mask_outside_spans
from riffle_server.order.keys import Ints
from riffle_server.storage.files import File

MAGIC = b"MMIDIDX\0\0"
OLD_MAGIC = b"TNTIDX\0\0"

_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 9: "uint32", 10: "uint64"}
_FLOAT_CODES = (6, 7)
_LONGEST_HEADER = 56
_DOCUMENTS_PER_TOTAL = 1 << 15  # the scan notes how many spans come before every so many documents


class Megatron(TokenFile):
    name = "megatron"

    def companions(self, path: str) -> Mapping[str, str]:
        return {"bin": re.sub(r"(?i)\.idx$", "", path) + (".BIN" if path.endswith(".IDX") else ".bin")}

    def _documents(self, shard: Shard) -> Documents:
        file = shard.file
        head = head_of(file).ljust(_LONGEST_HEADER, b"\0")  # an index that is too short fails a check of its size
        if head.startswith(MAGIC):
            index = _parse_index(file, head)
        elif head.startswith(OLD_MAGIC):
            index = _parse_old_index(file, head)
        else:
            raise damaged(file, "it does not start as a Megatron index does")
        if "bin" not in shard.companions:
            raise DataError(
                f"{file.path} is an index, but its tokens in {self.companions(file.path)['bin']} are missing. "
                "Put that file beside it."
            )
        return _Pair(file, index, shard.companions["bin"])


@dataclass(frozen=True, slots=True)
class _Index:
    dtype: np.dtype[Any]
    lengths: IntTable  # of each sequence, in tokens
    starts: IntTable  # of each sequence
    start_unit: int  # what one token adds to a start: its width in bytes, or 1
    documents: IntTable | None = None  # the sequence at which each document starts, and then the number of sequences
    mask: LossMask | None = None
    ids_from_one: bool = False


def _dtype(file: File, code: int) -> np.dtype[Any]:
    if code in _FLOAT_CODES:
        raise DataError(
            f"{file.path} describes floating-point numbers (dtype code {code}), not tokens. "
            "Prepare it with an integer type, or take it out of the source."
        )
    if code not in _DTYPES:
        raise damaged(file, f"its dtype code {code} is unknown")
    return np.dtype(_DTYPES[code])


def _wrong_size(file: File, expected: int) -> DataError:
    return damaged(file, f"it has {file.size:,} bytes, but its header calls for {expected:,}")


def _document_table(file: File, offset: int, entries: int) -> IntTable | None:
    """None if the writer never ended a document. Each sequence then is one, as Megatron's GPT reader takes it."""
    return IntTable(file, offset, np.int64, entries) if entries > 1 else None


def _parse_index(file: File, head: bytes) -> _Index:
    (version,) = struct.unpack_from("<Q", head, len(MAGIC))
    if version not in (1, 2, 3):
        raise damaged(file, f"its version is {version}, and only 1 to 3 are known")
    fields = struct.Struct(f"<{len(MAGIC) + 8}x{version}BQQ")  # each of Fast-LLM's versions added a flag
    *flags, code, sequences, entries = fields.unpack_from(head)
    dtype = _dtype(file, code)

    is_fairseq = version == 1 and file.size == fields.size - 8 + 12 * sequences  # it has no count of entries
    offset = fields.size - 8 * is_fairseq
    expected = offset + 12 * sequences + 8 * entries
    if version == 1 and not is_fairseq and file.size not in (expected, expected + sequences):  # with modes
        raise _wrong_size(file, expected)
    lengths = IntTable(file, offset, np.int32, sequences)
    starts = IntTable(file, lengths.end, np.int64, sequences)
    if version == 1 and not is_fairseq:
        return _Index(dtype, lengths, starts, dtype.itemsize, _document_table(file, starts.end, entries))
    mask = _CountedSpans(IntTable(file, starts.end, np.int32, sequences)) if flags and flags[0] else None
    return _Index(dtype, lengths, starts, dtype.itemsize, mask=mask)


def _parse_old_index(file: File, head: bytes) -> _Index:
    version, code, width, sequences, sizes, entries = struct.unpack_from("<6Q", head, len(OLD_MAGIC))
    dtype = _dtype(file, code)
    if version != 1 or width != dtype.itemsize or sizes != sequences:
        raise damaged(file, "its header does not describe flat sequences of tokens")
    tables = 16 * (sequences + 1) + 8 * sequences
    is_fairseq = file.size == _LONGEST_HEADER - 8 + tables
    if not is_fairseq and file.size != _LONGEST_HEADER + tables + 8 * entries:
        raise _wrong_size(file, _LONGEST_HEADER + tables + 8 * entries)
    dimensions = IntTable(file, _LONGEST_HEADER - 8 * is_fairseq, np.int64, sequences + 1)
    starts = IntTable(file, dimensions.end, np.int64, sequences)
    lengths = IntTable(file, starts.end + 8, np.int64, sequences)
    if is_fairseq:  # it stores each ID plus one, as Lua counted, and takes that off when reading
        return _Index(dtype, lengths, starts, 1, ids_from_one=True)
    return _Index(dtype, lengths, starts, 1, _document_table(file, lengths.end, entries))


class _Pair(Documents):
    def __init__(self, file: File, index: _Index, data: File) -> None:
        super().__init__(IntTable(data, 0, index.dtype, data.size // index.dtype.itemsize), index.mask)
        self._file = file
        self._index = index

    def scan_ends(self, details: dict[str, Any]) -> Iterator[Ints]:
        self._check_sequences()
        sequences, table = self._index.lengths.count, self._index.documents
        details["joined"] = False  # whether reading needs the document table
        if table is None:
            for first, stop in self._index.lengths.ranges():
                yield self._starts_of(np.arange(first, stop) + 1)
            return
        documents = 0
        for chunk in table.rising_chunks(sequences, "document boundaries"):
            details["joined"] |= not np.array_equal(chunk, np.arange(documents, documents + len(chunk)) + 1)
            documents += len(chunk)
            yield self._starts_of(chunk)

    def inner_ends(self, scan: Scan, piece: Piece) -> Ints:
        first, stop = piece.start + 1, piece.start + piece.rows
        table = self._index.documents
        if table and scan.details["joined"]:
            return self._starts_of(table.read(first, stop))
        return self._index.starts.read(first, stop) // self._index.start_unit

    @property
    def gives_views(self) -> bool:
        return not self._index.ids_from_one

    def read_tokens(self, start: int, stop: int) -> pa.Buffer:
        if self._index.ids_from_one:
            return pa.py_buffer(self.tokens.stored(start, stop) - 1)
        return super().read_tokens(start, stop)

    def _starts_of(self, sequences: Ints) -> Ints:
        """The token at which each of these sequences starts. The one past the last starts at the end."""
        real = int(sequences.searchsorted(self._index.starts.count))
        starts = np.full(len(sequences), self.tokens.count, np.int64)
        starts[:real] = self._index.starts.pick(sequences[:real]) // self._index.start_unit
        return starts

    def _check_sequences(self) -> None:
        index, data = self._index, self.tokens.file
        total = 0
        for first, stop in index.lengths.ranges():
            lengths = index.lengths.read(first, stop)
            ends = total + lengths.cumsum()
            wrong = (lengths < 0) | (ends < 0) | (index.starts.read(first, stop) != (ends - lengths) * index.start_unit)
            if wrong.any():
                raise damaged(self._file, f"its lengths and starts disagree at sequence {first + wrong.argmax():,}")
            total = int(ends[-1])
        if data.size != total * index.dtype.itemsize:
            raise DataError(
                f"{data.path} has {data.size:,} bytes, but its index {self._file.path} describes "
                f"{total * index.dtype.itemsize:,} ({total:,} tokens of {index.dtype}). Copy both files again."
            )


class _CountedSpans(LossMask):
    """Fast-LLM's: a count of spans for each document, then the spans as pairs whose end is included."""

    def __init__(self, counts: IntTable) -> None:
        self._counts = counts

    def scan(self, details: dict[str, Any]) -> None:
        totals, total = [], 0
        for first in range(0, self._counts.count, _DOCUMENTS_PER_TOTAL):
            counts = self._counts.read(first, min(first + _DOCUMENTS_PER_TOTAL, self._counts.count))
            if counts.min() < 0:
                raise damaged(self._counts.file, "it has a negative count of spans")
            totals.append(total)
            total += int(counts.sum())
        details.update(span_marks=totals, spans=total)
        self._spans(total)  # they must fit in the file

    def read(self, scan: Scan, piece: Piece, offsets: Ints) -> npt.NDArray[np.bool_]:
        group, earlier = divmod(piece.start, _DOCUMENTS_PER_TOTAL)
        counts = self._counts.read(piece.start - earlier, piece.start + piece.rows)
        first = scan.details["span_marks"][group] + int(counts[:earlier].sum())
        stop = first + int(counts[earlier:].sum())
        spans = self._spans(scan.details["spans"]).read(2 * first, 2 * stop).reshape(-1, 2) + np.array([0, 1])
        return mask_outside_spans(spans, counts[earlier:], piece, offsets)

    def _spans(self, count: int) -> IntTable:
        return IntTable(self._counts.file, self._counts.end, np.int32, 2 * count)
