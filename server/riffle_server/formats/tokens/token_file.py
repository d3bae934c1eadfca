"""What all token formats share: documents lie end to end in one file, and something says where each one ends.

A piece's `start` is the number of its first document, and its `stop` is the number of tokens in the file up to its
end. So its tokens can be read without the index, which only tells them apart.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle_server.formats.base import Piece, Scan, Shard, TokenFormat
from riffle_server.formats.limits import MAX_ROW_BYTES
from riffle_server.formats.tokens.token_tables import IntTable, LossMask, damaged
from riffle_server.order.constants import PIECE_TOKENS, TOKEN_BYTES
from riffle_server.order.keys import Ints


class Documents(ABC):
    """Where the documents of one shard lie. Making one reads only the header."""

    def __init__(self, tokens: IntTable, mask: LossMask | None = None) -> None:
        self.tokens = tokens
        self.mask = mask

    @abstractmethod
    def scan_ends(self, details: dict[str, Any]) -> Iterator[Ints]:
        """Checks the index, and yields the documents' ends in chunks. What `inner_ends` needs goes into `details`."""

    @abstractmethod
    def inner_ends(self, scan: Scan, piece: Piece) -> Ints:
        """Where each document of the piece ends, except the last."""

    @property
    def gives_views(self) -> bool:
        """Whether `read_tokens` copies nothing."""
        return self.tokens.offset % self.tokens.dtype.itemsize == 0

    def read_tokens(self, start: int, stop: int) -> pa.Buffer:
        return self.tokens.buffer(start, stop)


class TokenFile(TokenFormat):
    @abstractmethod
    def _documents(self, shard: Shard) -> Documents:
        """Reads the header, and checks it against the sizes of the files."""

    def scan(self, shard: Shard) -> Scan:
        return self._scan(shard, packing=False)

    def scan_for_packing(self, shard: Shard) -> Scan:
        return self._scan(shard, packing=True)

    def _scan(self, shard: Shard, *, packing: bool) -> Scan:
        documents = self._documents(shard)
        details: dict[str, Any] = {}
        fields = [("input_ids", pa.list_(pa.from_numpy_dtype(documents.tokens.dtype)))]
        if documents.mask:
            fields.append(("loss_mask", pa.list_(pa.bool_())))
            documents.mask.scan(details)
        ends = _checked(shard, documents.tokens, documents.scan_ends(details))
        pieces = _cut(documents.tokens, ends, packing=packing)
        return Scan.of(pa.schema(fields), pieces, details, mappable=documents.gives_views)

    def lengths(self, shard: Shard, scan: Scan, piece: Piece) -> Ints:
        return np.diff(_offsets(shard, self._documents(shard), scan, piece))

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        documents = self._documents(shard)
        offsets = _offsets(shard, documents, scan, piece)
        values = {"input_ids": documents.read_tokens(piece.stop - piece.tokens, piece.stop)}
        if documents.mask and "loss_mask" in columns:
            mask = documents.mask.read(scan, piece, offsets)
            values["loss_mask"] = pa.py_buffer(np.packbits(mask, bitorder="little"))

        # 32 bits are enough: a piece holds under PIECE_TOKENS tokens and then one row of at most MAX_ROW_BYTES.
        buffers = [None, pa.py_buffer(offsets.astype(np.int32))]
        arrays = []
        for name, buffer in values.items():
            kind = scan.schema.field(name).type
            flat = pa.Array.from_buffers(kind.value_type, piece.tokens, [None, buffer])
            arrays.append(pa.Array.from_buffers(kind, piece.rows, buffers, children=[flat]))
        yield pa.RecordBatch.from_arrays(arrays, names=list(values))


def _offsets(shard: Shard, documents: Documents, scan: Scan, piece: Piece) -> Ints:
    """The edges of the piece's rows, counted from its first token. Checked, since rows are copied by them."""
    inner = documents.inner_ends(scan, piece) if piece.rows > 1 else np.empty(0, np.int64)
    offsets = np.concatenate(([0], inner - (piece.stop - piece.tokens), [piece.tokens]))
    if len(offsets) != piece.rows + 1 or (offsets[1:] < offsets[:-1]).any():
        raise damaged(shard.file, "its documents are no longer where they were when it was scanned")
    return offsets


def _checked(shard: Shard, tokens: IntTable, chunks: Iterable[Ints]) -> Iterator[Ints]:
    """The chunks of document ends, which must rise from 0 to exactly the number of tokens."""
    last = 0
    for ends in chunks:
        if not len(ends):
            continue
        if ends[0] < last or (ends[1:] < ends[:-1]).any():
            raise damaged(shard.file, "its index has a document that ends before it starts")
        last = int(ends[-1])
        if last > tokens.count:
            break
        yield ends
    if last != tokens.count:
        raise damaged(shard.file, f"it holds {tokens.count:,} tokens, but its index has a last end at {last:,}")


def _cut(tokens: IntTable, chunks: Iterable[Ints], *, packing: bool) -> Iterator[Piece]:
    """Ends each piece with the document that brings it to PIECE_TOKENS, however the ends are divided into chunks."""
    first = start = 0  # the document and the token at which the next piece starts
    earlier = earlier_end = 0  # the documents and the tokens of earlier chunks
    for ends in chunks:
        while (index := int(ends.searchsorted(start + PIECE_TOKENS))) < len(ends):
            document, stop = earlier + index, int(ends[index])
            document_start = int(ends[index - 1]) if index else earlier_end
            length = stop - document_start
            if packing and length > PIECE_TOKENS:
                yield _piece(first, document, start, document_start)
                yield from _fragments(document, document_start, length)
            elif length * tokens.dtype.itemsize > MAX_ROW_BYTES:
                raise DataError(
                    f"{tokens.file.path} has a document of {length:,} tokens, over the limit of {MAX_ROW_BYTES:,} "
                    "bytes for a row. Add `pack: {length: 2048}` to the recipe, which cuts it into sequences."
                )
            else:
                yield _piece(first, document + 1, start, stop)
            first, start = document + 1, stop
        earlier, earlier_end = earlier + len(ends), int(ends[-1])
    yield _piece(first, earlier, start, earlier_end)


def _piece(first: int, stop_document: int, start: int, stop: int) -> Piece:
    return Piece(stop_document - first, (stop - start) * TOKEN_BYTES, first, stop, stop - start)


def _fragments(document: int, start: int, length: int) -> Iterator[Piece]:
    """One long document, in pieces of PIECE_TOKENS. The last one takes the remainder too, so none is tiny."""
    last_skip = (length // PIECE_TOKENS - 1) * PIECE_TOKENS
    for skip in range(0, last_skip + 1, PIECE_TOKENS):
        count = PIECE_TOKENS if skip < last_skip else length - skip
        yield Piece(1, count * TOKEN_BYTES, document, start + skip + count, count, skip, int(skip < last_skip))
