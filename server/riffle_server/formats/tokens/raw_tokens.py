"""Files that are little more than tokens: nanoGPT, llm.c, OLMo and datatrove.

Documents are told apart by the token that the recipe names, else by an index beside the file. With neither, the file
is one document.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from riffle import DataError, RecipeError
from riffle_server.formats.base import Piece, Scan, Shard
from riffle_server.formats.tokens.token_file import Documents, TokenFile
from riffle_server.formats.tokens.token_tables import TOKEN_DTYPES, IntTable, LossMask, damaged, head_of
from riffle_server.order.keys import Ints
from riffle_server.storage.files import File

_LLM_C_HEADER = struct.Struct("<iiI")  # magic, version, tokens
_LLM_C_HEADER_BYTES = 1024
_LLM_C_LAYOUTS = {20240520: (1, "uint16"), 20240801: (7, "uint32")}
_LLM_C_EVALUATION = 20240522
_NUMPY_MAGIC = b"\x93NUMPY"
_FLAT_NUMPY_HEADER = re.compile(rb"\{'descr': '[<|]([iu][1248])', 'fortran_order': \w+, 'shape': \((\d+),\), \} *\n")
_DATATROVE_DTYPES = {b"2": "uint16", b"4": "uint32"}


class RawTokens(TokenFile):
    name = "tokens"
    option_names = ("dtype", "eos", "bos")

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._dtype: str | None = self.options.get("dtype")
        if self._dtype is not None and self._dtype not in TOKEN_DTYPES:
            raise RecipeError(f"format tokens has `dtype: {self._dtype}`. Use one of: {', '.join(TOKEN_DTYPES)}.")
        markers = [option for option in ("eos", "bos") if self.options.get(option) is not None]
        if len(markers) > 1:
            raise RecipeError("format tokens has both `eos` and `bos`. Keep one: either tells documents apart.")
        self._marker = markers[0] if markers else None
        if self._marker and (type(token := self.options[self._marker]) is not int or token < 0):
            raise RecipeError(f"format tokens has `{self._marker}: {token}`. Give the token's ID, such as 50256.")

    def companions(self, path: str) -> Mapping[str, str]:
        if path.lower().endswith(".ds"):
            return {role: f"{path}.{role}" for role in ("index", "loss", "metadata")}
        if path.lower().endswith(".npy"):
            return {"csv": path[: -len(".npy")] + ".csv.gz"}
        return {}

    def _documents(self, shard: Shard) -> Documents:
        tokens, companions = self._tokens(shard), shard.companions
        mask = _ByteMask(companions["loss"], tokens) if "loss" in companions else None
        if self._marker:
            token = self.options[self._marker]
            if tokens.count and token > np.iinfo(tokens.dtype).max:
                raise RecipeError(
                    f"{shard.file.path} holds {tokens.dtype} tokens, so `{self._marker}: {token}` cannot occur in it. "
                    f"Correct `dtype` or `{self._marker}` in its format."
                )
            return _Marked(tokens, mask, token, closes=self._marker == "eos")
        if "index" in companions:
            return _Indexed(tokens, mask, _whole_table(companions["index"], "int64"))
        if listing := companions.get("csv"):
            parse = partial(_olmo_ends, listing)
            return _Listed(tokens, None, lambda: listing.memo("document ends", parse, lambda ends: ends.nbytes))
        return _Listed(tokens, mask, lambda: np.array([tokens.count]))

    def _tokens(self, shard: Shard) -> IntTable:
        file, metadata = shard.file, shard.companions.get("metadata")
        offset, dtype, count = _datatrove_metadata(metadata) if metadata else _header(file)
        if dtype and self._dtype and dtype != self._dtype:
            raise RecipeError(
                f"{(metadata or file).path} says that its tokens are {dtype}, but the recipe has "
                f"`dtype: {self._dtype}`. Remove `dtype` from its format."
            )
        dtype = dtype or self._dtype
        if dtype is None and not file.size:
            dtype = "uint8"  # it has no tokens, and this type widens no other shard's
        if dtype is None and file.size < _LLM_C_HEADER.size:
            raise damaged(file, f"its {file.size} bytes are too few for a header, and its format gives no `dtype`")
        if dtype is None:
            raise RecipeError(
                f"{file.path} does not say how wide its tokens are. Add `format: {{name: tokens, dtype: uint16}}` to "
                "its source, or `dtype: uint32` if it was written for a vocabulary of over 65,536."
            )
        if count is None:
            return _whole_table(file, dtype)
        expected = offset + count * np.dtype(dtype).itemsize
        if file.size != expected:
            source = metadata.path if metadata else "its header"
            raise damaged(file, f"it has {file.size:,} bytes, but {source} calls for {expected:,}")
        return IntTable(file, offset, dtype, count)


def _whole_table(file: File, dtype: str) -> IntTable:
    width = np.dtype(dtype).itemsize
    if file.size % width:
        raise DataError(
            f"{file.path} has {file.size:,} bytes, which is not a multiple of the {width} bytes of one {dtype}. "
            "Check the `dtype` of its format, or copy the file again if it was cut short."
        )
    return IntTable(file, 0, dtype, file.size // width)


def _header(file: File) -> tuple[int, str | None, int | None]:
    """The offset, type and number of the tokens, as far as the file reveals them."""
    head = head_of(file)
    if head.startswith(_NUMPY_MAGIC):
        if not (match := _FLAT_NUMPY_HEADER.search(head)):
            raise DataError(f"{file.path} is a NumPy array, but not a flat one of integers. Use `format: npy`.")
        return match.end(), np.dtype(match[1].decode()).name, int(match[2])
    magic, version, count = _LLM_C_HEADER.unpack_from(head.ljust(_LLM_C_HEADER.size, b"\0"))
    if magic == _LLM_C_EVALUATION:
        raise DataError(f"{file.path} holds llm.c's multiple-choice questions, not tokens. Take it out of the source.")
    if magic not in _LLM_C_LAYOUTS:
        return 0, None, None
    known_version, dtype = _LLM_C_LAYOUTS[magic]
    if version != known_version:
        raise damaged(file, f"its llm.c header has version {version}, and only {known_version} is known")
    return _LLM_C_HEADER_BYTES, dtype, count


def _datatrove_metadata(file: File) -> tuple[int, str | None, int | None]:
    """As `_header`. The first line is `tokenizer|width`, or in old files the tokenizer alone; then comes the count."""
    first, second, *_ = [line.strip() for line in head_of(file).splitlines()] + [b"", b""]
    _, bar, width = first.rpartition(b"|")
    if bar and width not in _DATATROVE_DTYPES:
        raise damaged(file, "its first line does not end in a width of 2 or 4")
    return 0, _DATATROVE_DTYPES[width] if bar else None, int(second) if second.isdigit() else None


class _Marked(Documents):
    """A token closes each document, or opens it, and stays part of it."""

    def __init__(self, tokens: IntTable, mask: LossMask | None, token: int, *, closes: bool) -> None:
        super().__init__(tokens, mask)
        self._token = token
        self._shift = int(closes)

    def scan_ends(self, details: dict[str, Any]) -> Iterator[Ints]:
        for start, stop in self.tokens.ranges():
            yield self._ends(start, stop, 0, self.tokens.count)
        if self.tokens.count:
            yield np.array([self.tokens.count])

    def inner_ends(self, scan: Scan, piece: Piece) -> Ints:
        start = piece.stop - piece.tokens
        return self._ends(start, piece.stop, start, piece.stop)

    def _ends(self, start: int, stop: int, above: int, below: int) -> Ints:
        ends = np.flatnonzero(self.tokens.stored(start, stop) == self._token) + (start + self._shift)
        return ends[(ends > above) & (ends < below)]


class _Indexed(Documents):
    """datatrove's .ds.index holds the end of each document."""

    def __init__(self, tokens: IntTable, mask: LossMask | None, ends: IntTable) -> None:
        super().__init__(tokens, mask)
        self._ends = ends

    def scan_ends(self, details: dict[str, Any]) -> Iterator[Ints]:
        return (self._ends.read(first, stop) for first, stop in self._ends.ranges())

    def inner_ends(self, scan: Scan, piece: Piece) -> Ints:
        return self._ends.read(piece.start, piece.start + piece.rows - 1)


class _Listed(Documents):
    """The ends of all documents are held in memory."""

    def __init__(self, tokens: IntTable, mask: LossMask | None, ends: Callable[[], Ints]) -> None:
        super().__init__(tokens, mask)
        self._ends = ends

    def scan_ends(self, details: dict[str, Any]) -> Iterator[Ints]:
        if self.tokens.count:
            yield self._ends()

    def inner_ends(self, scan: Scan, piece: Piece) -> Ints:
        return self._ends()[piece.start : piece.start + piece.rows - 1]


def _olmo_ends(file: File) -> Ints:
    """OLMo's .csv.gz has a line for each document, which begins with its start and end. It can only be read whole."""
    from pyarrow import csv

    compressed = pa.BufferReader(file.read(0, file.size))
    columns = {"f0": pa.int64(), "f1": pa.int64()}
    try:
        table = csv.read_csv(
            pa.CompressedInputStream(compressed, "gzip"),
            csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
            csv.ParseOptions(newlines_in_values=True),
            csv.ConvertOptions(column_types=columns, include_columns=list(columns), null_values=[]),
        )
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(file, f"it is not a gzipped list of documents ({error})") from error
    starts, ends = (np.asarray(np.from_dlpack(column.combine_chunks()), np.int64) for column in table.columns)
    if not np.array_equal(starts, np.concatenate(([0], ends[:-1]))):
        raise damaged(file, "its documents do not follow one another from token 0")
    return ends


class _ByteMask(LossMask):
    """datatrove's .ds.loss holds a byte for each token."""

    def __init__(self, file: File, tokens: IntTable) -> None:
        self._bytes = IntTable(file, 0, np.uint8, file.size)
        self._tokens = tokens

    def scan(self, details: dict[str, Any]) -> None:
        if self._bytes.count != self._tokens.count:
            raise damaged(self._bytes.file, f"it has {self._bytes.count:,} bytes for {self._tokens.count:,} tokens")

    def read(self, scan: Scan, piece: Piece, offsets: Ints) -> npt.NDArray[np.bool_]:
        return self._bytes.stored(piece.stop - piece.tokens, piece.stop).astype(np.bool_)
