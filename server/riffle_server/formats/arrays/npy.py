"""NumPy's .npy and .npz files. The first axis holds the rows, and pieces' `start` and `stop` are row numbers."""

from __future__ import annotations

import io
import math
import struct
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any, ClassVar, NamedTuple
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import numpy as np
import pyarrow as pa

from riffle import DataError, RecipeError
from riffle_server.formats.arrays.named_arrays import check_names, choose_columns, is_named, names_option
from riffle_server.formats.arrays.side_by_side import SideBySide
from riffle_server.formats.base import Ambiguous, Format, Piece, Scan, Shard
from riffle_server.formats.columnar import damaged
from riffle_server.formats.limits import MAX_COLUMNS, MAX_ROW_BYTES, READ_BATCH_BYTES
from riffle_server.formats.options import choice_option
from riffle_server.formats.tensors import (
    Array,
    arrow_type,
    batch_rows,
    cut_rows,
    dtype_from_json,
    dtype_to_json,
    is_plain_number,
    is_viewable,
    rows_of,
    spans,
    to_arrow,
)
from riffle_server.storage.files import File

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 18
HEADER_BUFFER_BYTES = 16 << 10
LANE_BYTES = 64 << 10  # in Fortran order, a piece takes at least this much from each place that it touches
MAX_DEFLATE_RATIO = 1032  # the most that the method can reach

_DAMAGE = ValueError, OSError, EOFError, OverflowError, NotImplementedError, BadZipFile, zlib.error, struct.error
_PICKLED = "holds pickled objects, which are never loaded. Save it as numbers or text"
_parsing = threading.Lock()  # NumPy parses headers with `ast`, which threads cannot share before Python 3.11.8


class _Stored(NamedTuple):
    """One array in a file. As a list it is JSON, for a scan's details."""

    dtype: Any  # as dtype_to_json gives it
    shape: list[int]
    fortran: bool
    offset: int  # of the values: in the file, or in the member if it is deflated
    deflated_member: str | None = None

    @property
    def item_bytes(self) -> int:
        return dtype_from_json(self.dtype).itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.item_bytes

    @property
    def is_plain(self) -> bool:
        """Whether the file holds its rows end to end, as Arrow would."""
        return not self.deflated_member and not self.fortran and is_plain_number(dtype_from_json(self.dtype))

    @property
    def is_mappable(self) -> bool:
        return self.is_plain and is_viewable(dtype_from_json(self.dtype), self.offset)


class _NumPy(Format):
    """Its scans' details have the `arrays` by name, and say whether the columns are the `fields` of the only one."""

    version = 3
    kind: ClassVar[str]

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._is_one_row = choice_option(self, "sample", "row", "file") == "file"

    def row_offsets(self, scan: Scan) -> Mapping[str, int]:
        arrays = {name: _Stored(*stored) for name, stored in scan.details["arrays"].items()}
        return {name: it.offset for name, it in arrays.items() if it.is_plain and name not in scan.details["elsewhere"]}

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema, arrays = pa.schema([scan.schema.field(name) for name in columns]), scan.details["arrays"]
        has_fields = scan.details["fields"]
        files = {name: shard.companions.get(name, shard.file) for name in (arrays if has_fields else columns)}
        with _reporting_damage(shard.file, self.kind):
            for parts in zip(*(_batches(files[name], _Stored(*arrays[name]), piece) for name in files), strict=True):
                values = [parts[0][name] for name in columns] if has_fields else parts
                yield pa.RecordBatch.from_arrays(list(map(to_arrow, values, schema.types)), schema=schema)

    def _scan_of(self, shard: Shard, arrays: Mapping[str, _Stored], has_fields: bool = False) -> Scan:
        with _reporting_damage(shard.file, self.kind):
            fields = [(name, arrow_type(dtype_from_json(it.dtype), it.shape[1:])) for name, it in arrays.items()]
            size = sum(file.size for file in (shard.file, *shard.companions.values()))
            pieces = _cut(list(arrays.values()), size) if arrays else []
        stored = {name: list(each) for name, each in arrays.items()}
        details = {"arrays": stored, "fields": has_fields, "elsewhere": list(shard.companions)}
        schema = pa.schema(list(fields[0][1]) if has_fields else fields)
        return Scan.of(schema, pieces, details, mappable=all(each.is_mappable for each in arrays.values()))


class Npy(_NumPy):
    """One array: a column, or a column for each field if it is a plain table of records.

    With `files`, a shard is the first of several files, each of which is a column.
    """

    name, kind = "npy", "a NumPy array"
    option_names = ("column", "files", "sample")

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._column = self.options.get("column", "array")
        if not isinstance(self._column, str) or not self._column:
            raise RecipeError(f"option column of format npy is {self._column!r}. Give a name, as in `column: image`.")
        self._files = SideBySide(self.options["files"]) if "files" in self.options else None
        if self._files and "column" in self.options:
            raise RecipeError("options `column` and `files` of format npy both name columns. Remove `column`.")

    def companions(self, path: str) -> Mapping[str, str]:
        return self._files.companions(path) if self._files else {}

    def scan(self, shard: Shard) -> Scan:
        files, arrays = self._files.columns(shard) if self._files else {self._column: shard.file}, {}
        for name, file in files.items():
            pickled = DataError(f"{file.path} {_PICKLED}.")
            with _reporting_damage(file, self.kind), file.open(HEADER_BUFFER_BYTES) as stream:
                arrays[name] = stored = _read_header(stream, file.size, self._is_one_row, pickled)
                if not stored.shape:
                    raise ValueError("it holds one value, not rows")
        if len({each.shape[0] for each in arrays.values()}) > 1:
            lengths = ", ".join(f"{arrays[name].shape[0]:,} in {file.path}" for name, file in files.items())
            raise Ambiguous(
                f"files that are columns of one table differ in their rows: {lengths}. Write them again, or if they "
                "are together one sample, set the format's option `sample: file`."
            )
        has_name = bool(self._files) or "column" in self.options
        return self._scan_of(shard, arrays, isinstance(stored.dtype, dict) and len(stored.shape) == 1 and not has_name)


class Npz(_NumPy):
    """A zip file of arrays. Those that share a first dimension are the columns."""

    name, kind = "npz", "a NumPy archive"
    option_names = ("arrays", "sample")

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._names = names_option(self, "arrays")

    def scan(self, shard: Shard) -> Scan:
        with _reporting_damage(shard.file, self.kind), shard.file.open(HEADER_BUFFER_BYTES) as stream:
            found = dict(self._members(shard.file, stream))
        shapes = {name: (tuple(stored.shape), stored.item_bytes) for name, stored in found.items()}
        names, warnings = choose_columns(shapes, self._names, shard.file.path, "arrays")
        return replace(self._scan_of(shard, {name: found[name] for name in names}), warnings=tuple(warnings))

    def _members(self, file: File, stream: IO[bytes]) -> Iterator[tuple[str, _Stored]]:
        archive = ZipFile(stream)
        if len(archive.infolist()) > MAX_COLUMNS:
            raise ValueError(f"it has over {MAX_COLUMNS:,} arrays")
        check_names(self._names, [name.removesuffix(".npy") for name in archive.namelist()], file.path, "arrays")
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if self._names and not is_named(name, self._names):
                continue
            if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) or member.flag_bits & 1:
                raise ValueError(f"{name!r} is encrypted, or compressed in a way that NumPy does not write")
            is_deflated = member.compress_type == ZIP_DEFLATED
            if member.file_size > min(member.compress_size, file.size) * (MAX_DEFLATE_RATIO if is_deflated else 1):
                raise ValueError(f"{name!r} claims more bytes than it can hold")
            with archive.open(member) as content:  # which checks the name against the member's own header
                if name == member.filename:
                    continue
                fix = "leave it out by naming the others: `format: {name: npz, arrays: [NAME, ...]}`"
                pickled = Ambiguous(f"{name!r} in {file.path} {_PICKLED}, or {fix}.")
                stored = _read_header(content, member.file_size, self._is_one_row, pickled)
            if is_deflated:
                yield name, stored._replace(deflated_member=member.filename)
            else:
                stream.seek(member.header_offset)
                header_bytes = 30 + sum(struct.unpack("<26xHH", stream.read(30)))
                yield name, stored._replace(offset=member.header_offset + header_bytes + stored.offset)


@contextmanager
def _reporting_damage(file: File, kind: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise damaged(file, kind, str(error).rstrip(".") or "it is cut short") from None


def _read_header(stream: IO[bytes], size: int, as_one_row: bool, pickled: DataError) -> _Stored:
    """Describes the array that fills the `size` bytes of `stream`. A first axis of length 1 moves none of its bytes."""
    start = stream.read(8)
    if len(start) < 8:
        raise ValueError("it is cut short")
    if not start.startswith(MAGIC) or start[6] not in (1, 2, 3):
        raise ValueError("it has no NumPy header (bare token IDs need `format: {name: tokens, dtype: ...}`)")
    length_bytes = 2 if start[6] == 1 else 4
    length = int.from_bytes(stream.read(length_bytes), "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
    # Versions differ only in the width of the length and in the encoding, and NumPy offers no reader for the third.
    text = stream.read(length).decode("utf-8" if start[6] == 3 else "latin-1").encode("ascii", "backslashreplace")
    try:
        with _parsing:
            header = io.BytesIO(struct.pack("<I", len(text)) + text)
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(header, max_header_size=len(text))
    except Exception:  # the parser raises errors of many kinds
        raise ValueError("its header is damaged") from None
    shape = (1, *shape) if as_one_row else shape
    if dtype.hasobject and shape:
        raise pickled
    offset = 8 + length_bytes + length
    expected = offset + math.prod(shape) * dtype.itemsize
    if shape and (expected != size or min(shape) < 0):  # a single value is never read
        raise ValueError(f"an array of shape {shape} takes {expected:,} bytes, but there are {size:,}")
    return _Stored(dtype_to_json(dtype), list(map(int, shape)), fortran and len(shape) > 1, offset)


def _cut(arrays: Sequence[_Stored], file_size: int) -> list[Piece]:
    rows, step = arrays[0].shape[0], 1
    for stored in arrays:
        if stored.deflated_member and stored.fortran and rows * stored.row_bytes > MAX_ROW_BYTES:
            raise ValueError(f"a compressed array in Fortran order is over the limit of {MAX_ROW_BYTES:,} bytes")
        if stored.deflated_member:
            step = max(step, rows)
        elif stored.fortran:
            step = max(step, LANE_BYTES // stored.item_bytes)
    return cut_rows(rows, sum(stored.row_bytes for stored in arrays), file_size, step)


def _batches(file: File, stored: _Stored, piece: Piece) -> Iterator[Array]:
    length, dtype = batch_rows(piece), dtype_from_json(stored.dtype)
    shape, row_bytes = stored.shape[1:], stored.row_bytes
    if stored.deflated_member:
        with file.open() as stream, ZipFile(stream).open(stored.deflated_member) as content:
            content.read(stored.offset)
            for start, stop in spans(0, piece.rows, piece.rows if stored.fortran else length):
                data = content.read((stop - start) * row_bytes)
                if len(data) < (stop - start) * row_bytes:
                    raise EOFError
                rows = np.ndarray((stop - start, *shape), dtype, data, order="F" if stored.fortran else "C")
                yield from (rows[first : first + length] for first in range(0, len(rows), length))
    elif stored.fortran:
        # Gathering may pass over the whole array, so each pass serves several batches.
        for start, stop in spans(piece.start, piece.stop, 8 * length):
            rows = _gather_fortran(file, stored, start, stop)
            yield from (rows[first : first + length] for first in range(0, len(rows), length))
    else:
        for start, stop in spans(piece.start, piece.stop, length):
            data = file.read(stored.offset + start * row_bytes, stored.offset + stop * row_bytes)
            yield rows_of(data, dtype, stop - start, shape)


def _gather_fortran(file: File, stored: _Stored, start: int, stop: int) -> Array:
    """The file holds lanes: one element of every row, then the next element of every row, and so on."""
    dtype, shape = dtype_from_json(stored.dtype), stored.shape[1:]
    item, rows = dtype.itemsize, stop - start
    lane_bytes = stored.shape[0] * item
    lanes = np.empty((math.prod(shape), rows), dtype)
    at_once = 1 if lane_bytes - rows * item > LANE_BYTES else max(READ_BATCH_BYTES // lane_bytes, 1)
    for first, last in spans(0, len(lanes), at_once):
        data = file.read(
            stored.offset + first * lane_bytes + start * item, stored.offset + (last - 1) * lane_bytes + stop * item
        )
        lanes[first:last] = np.ndarray((last - first, rows), dtype, data, strides=(lane_bytes, item))
    return lanes.reshape(*reversed(shape), rows).T
