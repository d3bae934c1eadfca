"""The format protocol: scan a shard once, then read any of its pieces alone.

A format object is shared by threads and holds only its options. How it cuts a shard into pieces shapes the order,
so the cuts follow from facts in the file, never from a library's version or memory figures.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from riffle import DataError, RecipeError
from riffle._wire.columns import VALUES_PER_ROW as VALUES_PER_ROW
from riffle._wire.columns import VARIES as VARIES
from riffle_server.storage.files import File


class Piece(NamedTuple):
    """Consecutive rows of one shard that can be read alone."""

    rows: int
    size: int  # bytes once decoded, estimated from facts in the file
    start: int  # `start` and `stop` are the format's own: byte offsets, row groups, row numbers
    stop: int
    tokens: int = 0  # token formats only
    skip: int = 0  # token formats only: tokens of the first row that earlier pieces hold
    unfinished: int = 0  # token formats only: 1 if the last row goes on in the next piece


class Ambiguous(DataError):
    """The file is sound, and an option has to say how to read it. So `on_error: skip` does not leave it out."""


class ScanWarning(NamedTuple):
    """Says what was assumed, left out or retyped. Equal ones are logged once for a source, with the shards' names."""

    text: str  # whole sentences with no path in them, which name the option that ends the warning
    column: str = ""  # if it concerns only those who use this column


@dataclass(frozen=True, slots=True)
class Shard:
    file: File
    companions: Mapping[str, File] = field(default_factory=dict)  # those of `Format.companions` that exist


@dataclass(frozen=True, slots=True)
class Scan:
    """What one shard holds. It is cached, so `read` gets it back in another process."""

    schema: pa.Schema
    pieces: npt.NDArray[np.int64]  # one line for each piece that has rows, with the fields of Piece
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON values that `read` needs; small, and no paths
    digest: bytes = b""  # of what the scan read, such as a footer
    digest_covers_all: bool = False  # every byte of the file went into `digest`
    mappable: bool = False  # `read` gives views of `File.read`, so a mapped file costs no memory
    warnings: tuple[ScanWarning, ...] = ()

    @classmethod
    def of(
        cls,
        schema: pa.Schema,
        pieces: Iterable[Piece],
        details: Mapping[str, Any] | None = None,
        digest: bytes = b"",
        *,
        digest_covers_all: bool = False,
        mappable: bool = False,
        warnings: Iterable[ScanWarning] = (),
    ) -> Scan:
        table = np.array([piece for piece in pieces if piece.rows], np.int64).reshape(-1, len(Piece._fields))
        return cls(schema, table, details or {}, digest, digest_covers_all, mappable, tuple(warnings))

    def piece(self, index: int) -> Piece:
        return Piece(*self.pieces[index].tolist())

    def each_piece(self, name: str) -> npt.NDArray[np.int64]:
        """One field of Piece, for all pieces."""
        return self.pieces[:, Piece._fields.index(name)]


class Format(ABC):
    """Reads one kind of shard. Damage is a DataError that names the file, the cause and the fix."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()  # of a plug-in, such as ".fvecs"; the registry has the built-in ones
    option_names: ClassVar[tuple[str, ...]] = ()
    version: ClassVar[int] = 1  # raise it when cached scans no longer hold
    as_released = False  # the run began under release 1.0, and keeps the rows and values that it had

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})
        for option in self.options:
            if option not in self.option_names:
                known = f"Its options are: {', '.join(self.option_names)}." if self.option_names else "Remove it."
                raise RecipeError(f"format {self.name} has no option {option!r}. {known}")

    def companions(self, path: str) -> Mapping[str, str]:
        """Paths, by role, of other files that may belong to the shard at `path`. They are not shards themselves."""
        return {}

    def row_offsets(self, scan: Scan) -> Mapping[str, int]:
        """Where row 0 starts, for each column whose rows lie end to end in the file as the numbers that `read` gives.

        Large rows of such columns can go from file to wire without being decoded.
        """
        return {}

    @abstractmethod
    def scan(self, shard: Shard) -> Scan:
        """Finds the schema, and cuts the shard into pieces of about BLOCK_BYTES where it can be entered."""

    @abstractmethod
    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yields the piece's rows in order, with at least `columns` (never empty), typed as in `scan.schema`.

        A huge piece comes bit by bit, in batches of some tens of MiB or of one row.
        """


class TokenFormat(Format):
    """A format whose rows are documents: an `input_ids` column of lists. A piece's size is TOKEN_BYTES a token."""

    @abstractmethod
    def scan_for_packing(self, shard: Shard) -> Scan:
        """As `scan`, but a document longer than PIECE_TOKENS is cut by range into pieces of one row each."""

    @abstractmethod
    def lengths(self, shard: Shard, scan: Scan, piece: Piece) -> npt.NDArray[np.int64]:
        """The tokens in each row that `read` would give, from the index alone where there is one."""
