"""Fast-LLM's single file: sections between text markers, and a JSON description that says where each one lies."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from riffle_server.formats.base import Piece, Scan, Shard
from riffle_server.formats.tokens.token_file import Documents, TokenFile
from riffle_server.formats.tokens.token_tables import (
    TOKEN_DTYPES,
    IntTable,
    LossMask,
    damaged,
    head_of,
    mask_outside_spans,
)
from riffle_server.order.keys import Ints
from riffle_server.storage.files import File

MAGIC = b"fast_llm_prepared_dataset"

_MAX_DESCRIPTION_BYTES = 1 << 20
_DESCRIPTION_MEMORY = 1024


class FastLlm(TokenFile):
    name = "fast_llm"

    def _documents(self, shard: Shard) -> Documents:
        file = shard.file
        layout = file.memo("fast_llm layout", lambda: _parse(file), lambda _: _DESCRIPTION_MEMORY)
        tokens = IntTable(file, layout.tokens_offset, layout.dtype, layout.tokens)
        mask = None
        if layout.spans_offset is not None:
            spans = IntTable(file, layout.spans_offset, np.int32, 2 * layout.spans)
            mask = _Spans(spans, IntTable(file, spans.end, np.int32, layout.documents + 1))
        return _Prepared(tokens, IntTable(file, tokens.end, np.int64, layout.documents + 1), mask)


class _Layout(NamedTuple):
    dtype: str
    documents: int
    tokens: int
    tokens_offset: int
    spans: int = 0
    spans_offset: int | None = None


def _parse(file: File) -> _Layout:
    description = _description(file)
    section = description.get("tokens")
    documents, tokens = _number(file, section, "num_documents"), _number(file, section, "num_tokens")
    dtype = description["tokens"].get("data_type")
    if dtype not in TOKEN_DTYPES:
        raise damaged(file, f"its tokens have the type {dtype!r}, which is not an integer type")
    offset = _section(file, section, "token", tokens * np.dtype(dtype).itemsize + 8 * (documents + 1))

    section = description.get("loss_masking_spans")
    if not section or (isinstance(section, dict) and section.get("type") == "none"):
        return _Layout(dtype, documents, tokens, offset)
    spans = _number(file, section, "num_ranges")
    spans_offset = _section(file, section, "range", 8 * spans + 4 * (documents + 1))
    return _Layout(dtype, documents, tokens, offset, spans, spans_offset)


def _description(file: File) -> dict[str, Any]:
    head = head_of(file)
    if not head.startswith(MAGIC):
        raise damaged(file, "it does not start as a Fast-LLM dataset does")
    start = int.from_bytes(head[len(MAGIC) : len(MAGIC) + 8], "big") + 4
    if start > file.size:
        raise damaged(file, f"it has {file.size:,} bytes, but its description should start at {start:,}")
    rest = file.read(start - 4, min(file.size, start + _MAX_DESCRIPTION_BYTES)).to_pybytes()
    try:
        description = json.loads(rest[4 : 4 + int.from_bytes(rest[:4], "big")])
    except (ValueError, RecursionError):
        description = None
    if not isinstance(description, dict):
        raise damaged(file, "its description is cut short, or is not a JSON object")
    return description


def _number(file: File, section: object, key: str) -> int:
    value = section.get(key) if isinstance(section, dict) else None
    if not isinstance(value, int) or not 0 <= value <= file.size:
        raise damaged(file, f"its description lacks a possible value for {key}")
    return value


def _section(file: File, section: object, name: str, size: int) -> int:
    """Where the section's content starts, having checked its size and the markers around it."""
    opening, closing = f"{name} begin".encode(), f"{name} end".encode()
    begin, end = _number(file, section, "begin"), _number(file, section, "end")
    expected = len(opening) + size + len(closing)
    if end - begin != expected:
        raise damaged(file, f"its {name} section has {end - begin:,} bytes, but its counts call for {expected:,}")
    found = file.read(begin, begin + len(opening)).to_pybytes(), file.read(end - len(closing), end).to_pybytes()
    if found != (opening, closing):
        raise damaged(file, f"its {name} section is not where its description says")
    return begin + len(opening)


class _Prepared(Documents):
    def __init__(self, tokens: IntTable, edges: IntTable, mask: LossMask | None) -> None:
        super().__init__(tokens, mask)
        self._edges = edges

    def scan_ends(self, details: dict[str, Any]) -> Iterator[Ints]:
        return self._edges.rising_chunks(self.tokens.count, "running totals of tokens")

    def inner_ends(self, scan: Scan, piece: Piece) -> Ints:
        return self._edges.read(piece.start + 1, piece.start + piece.rows)


class _Spans(LossMask):
    """Half-open pairs, and a running total of them for each document."""

    def __init__(self, spans: IntTable, totals: IntTable) -> None:
        self._spans = spans
        self._totals = totals

    def scan(self, details: dict[str, Any]) -> None:
        deque(self._totals.rising_chunks(self._spans.count // 2, "running totals of spans"), maxlen=0)

    def read(self, scan: Scan, piece: Piece, offsets: Ints) -> npt.NDArray[np.bool_]:
        totals = self._totals.read(piece.start, piece.start + piece.rows + 1)
        spans = self._spans.read(2 * int(totals[0]), 2 * int(totals[-1])).reshape(-1, 2)
        return mask_outside_spans(spans, np.diff(totals), piece, offsets)
