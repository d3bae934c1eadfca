"""The contract that every format keeps, built in or plug-in. It needs no test framework."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from riffle import AccessDenied, DataError, RiffleError, Unavailable
from riffle._wire.columns import dtype_of
from riffle_server.formats.base import Format, Piece, Scan, Shard, TokenFormat
from riffle_server.formats.schema import conform, join_schemas
from riffle_server.storage.access import Storage
from riffle_server.storage.files import File, FileChanged, FileInfo
from riffle_server.storage.shard_folder import ShardFolder, ShardFolderInfo

MAX_DETAILS_BYTES = 1 << 20
Row = Mapping[str, Any]


class BrokenContract(AssertionError):
    """A format breaks the rule that the message states."""


def check_format(format: Format, path: str | os.PathLike[str], expected_rows: Iterable[Row]) -> None:
    """Raises BrokenContract unless `format` reads the small shard at `path` as `expected_rows`, and by the rules.

    Rows are dicts of Python values or NumPy arrays; a key that is left out means null. The file is never changed.
    """
    storage, location = Storage(), os.path.abspath(path)  # noqa: PTH100 (resolving links could change the suffix)
    shard, copy = (_folder if storage.is_folder(location) else _files)(format, storage, location)
    scan = format.scan(shard)
    _check_scan(scan)
    pieces = [scan.piece(index) for index in range(len(scan.pieces))]
    parts = [_read(format, shard, scan, piece, scan.schema.names) for piece in pieces]
    rows = [row for part in parts for row in part]
    _check_rows(rows, list(expected_rows))
    _check_row_offsets(format, shard, scan, rows)
    _check_cached(format, copy, scan, pieces, parts)
    for name in scan.schema.names:
        for piece, part in zip(pieces[:2], parts, strict=False):
            alone = _read(format, shard, scan, piece, [name])
            require(same_values(alone, [{name: row[name]} for row in part]), f"column {name!r} differs when read alone")
    if isinstance(format, TokenFormat):
        for piece, part in zip(pieces, parts, strict=True):
            lengths = [len(row["input_ids"]) for row in part]
            require(format.lengths(shard, scan, piece).tolist() == lengths, "`lengths` disagrees with `read`")
    _check_faults(format, copy, scan, pieces)
    _check_cuts(format, copy)


def _files(format: Format, storage: Storage, location: str) -> tuple[Shard, Callable[..., Shard]]:
    """The shard, and what makes copies of it: with a fault, or with a file cut to the size that `cut` gives."""
    found = {role: storage.stat(other) for role, other in {**format.companions(location), "": location}.items()}
    files = {role: storage.file(info) for role, info in found.items() if info}
    require("" in files, f"there is no file at {location}")
    contents = {role: (os.path.basename(file.path), file.read(0, file.size)) for role, file in files.items()}  # noqa: PTH119

    def copy(fault: _Fault | None = None, cut: Callable[[int], int] = int) -> Shard:
        copies: dict[str, File] = {
            role: _Copy(name, data if role else data[: cut(len(data))], fault)
            for role, (name, data) in contents.items()
        }
        return Shard(copies.pop(""), copies)

    return Shard(files.pop(""), files), copy


def _folder(format: Format, storage: Storage, location: str) -> tuple[Shard, Callable[..., Shard]]:
    """As `_files`, for a folder that is one shard. It is the largest file that is cut."""
    members = {info.path[len(location) + 1 :]: info for info in storage.walk(location)}
    contents = {name: storage.file(info).read(0, info.size) for name, info in members.items()}
    largest = max(contents, key=lambda name: len(contents[name]))

    def copy(fault: _Fault | None = None, cut: Callable[[int], int] = int) -> Shard:
        cut_contents = contents | {largest: contents[largest][: cut(len(contents[largest]))]}
        copies = {name: _Copy(f"folder/{name}", data, fault) for name, data in cut_contents.items()}
        info = ShardFolderInfo.of("contract://copy/folder", {name: file.info for name, file in copies.items()})
        return Shard(ShardFolder(info, {file.info: file for file in copies.values()}.__getitem__))

    return Shard(ShardFolder(ShardFolderInfo.of(location, members), storage.file)), copy


@dataclass(slots=True)
class _Fault:
    kind: type[RiffleError]
    good_reads: int  # that succeed first


class _Copy(File):
    """A file in another store, which only `File` can reach. Its version is new, so no memo applies to it."""

    def __init__(self, name: str, data: pa.Buffer, fault: _Fault | None) -> None:
        super().__init__(FileInfo(f"contract://copy/{name}", len(data), os.urandom(8).hex(), 0.0))
        self._data, self._fault = data, fault

    def check(self) -> None:
        if self._fault:
            self._fault.good_reads -= 1
            if self._fault.good_reads < 0:
                raise self._fault.kind("the store failed")

    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        self.check()
        return self._data[start:stop]


def require(holds: object, broken_rule: str) -> None:
    if not holds:
        raise BrokenContract(broken_rule)


def _check_scan(scan: Scan) -> None:
    pieces = scan.pieces
    require(pieces.dtype == np.int64 and pieces.shape[1:] == (len(Piece._fields),), "make the scan with Scan.of")
    require((scan.each_piece("rows") > 0).all(), "every piece must have rows")
    require((scan.each_piece("size") >= 0).all(), "a piece's size must not be negative")
    require(len(set(scan.schema.names)) == len(scan.schema), "every column needs a name of its own")
    try:
        details = json.dumps(dict(scan.details))
    except (TypeError, ValueError) as error:
        raise BrokenContract(f"the scan's details must be JSON values: {error}") from None
    require(len(details) <= MAX_DETAILS_BYTES, "the scan's details must be small")


def _read(format: Format, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> list[Row]:
    plain = join_schemas([(shard.file.path, pa.schema([scan.schema.field(name) for name in columns]))])
    rows = []
    for batch in list(format.read(shard, scan, piece, columns)):  # all first: a batch must outlive the next one
        batch.validate(full=True)
        for name in columns:
            require(name in batch.schema.names, f"`read` left out column {name!r}")
            kind, stated = batch.schema.field(name).type, scan.schema.field(name).type
            require(kind == stated, f"column {name!r} is {stated} in the scan, but {kind} in `read`")
        rows += conform(batch, plain).to_pylist()
    require(len(rows) == piece.rows, f"a piece of {piece.rows} rows gave {len(rows)}")
    return rows


def _check_rows(rows: Sequence[Row], expected: Sequence[Row]) -> None:
    require(len(rows) == len(expected), f"the shard gave {len(rows)} rows instead of {len(expected)}")
    for number, (row, wanted) in enumerate(zip(rows, expected, strict=True)):
        if not same_values(row, wanted):
            raise BrokenContract(f"row {number} is {str(row)[:300]} instead of {str(wanted)[:300]}")


def _check_row_offsets(format: Format, shard: Shard, scan: Scan, rows: Sequence[Row]) -> None:
    for name, offset in format.row_offsets(scan).items() if rows else ():
        kind, shape = scan.schema.field(name).type, [len(rows)]
        while pa.types.is_fixed_size_list(kind):
            kind, shape = kind.value_type, [*shape, kind.list_size]
        rule = f"`row_offsets` must name only columns that lie there as plain numbers, and {name!r} does not"
        require(pa.types.is_integer(kind) or pa.types.is_floating(kind), rule)
        stop = offset + math.prod(shape) * kind.byte_width
        require(0 <= offset <= stop <= shard.file.size, rule)
        stored = np.ndarray(shape, dtype_of(kind), shard.file.read(offset, stop))
        require(same_values([row[name] for row in rows], stored), rule)


def same_values(value: Any, expected: Any) -> bool:
    if isinstance(expected, np.ndarray | np.generic):
        expected = expected.tolist()
    if isinstance(value, Mapping) and isinstance(expected, Mapping):
        return all(same_values(value.get(key), expected.get(key)) for key in {*value, *expected})
    if isinstance(value, list) and isinstance(expected, list):
        return value == expected or (len(value) == len(expected) and all(map(same_values, value, expected)))
    if isinstance(value, float) and isinstance(expected, float) and math.isnan(value):
        return math.isnan(expected)
    return bool(value == expected)


def _check_cached(
    format: Format, copy: Callable[[], Shard], scan: Scan, pieces: Sequence[Piece], parts: Sequence[list[Row]]
) -> None:
    """A scan is stored, and used by another process, on a copy of the data, by many threads in any order."""
    details = json.loads(json.dumps(dict(scan.details)))
    try:
        again = format.scan(copy())
    except Exception as error:
        raise BrokenContract(f"a copy in another store must scan too, so read only through File: {error!r}") from error
    require(
        again.schema.equals(scan.schema, check_metadata=True)
        and np.array_equal(again.pieces, scan.pieces)
        and (json.loads(json.dumps(dict(again.details))), again.digest) == (details, scan.digest),
        "a copy in another store must give the same scan, with no path in it",
    )
    cached = Scan(pa.ipc.read_schema(scan.schema.serialize()), scan.pieces.copy(), details, scan.digest)
    fresh, shard = type(format)(format.options), copy()
    with ThreadPoolExecutor(4) as threads:
        read = list(
            threads.map(lambda piece: _read(fresh, shard, cached, piece, scan.schema.names), [*reversed(pieces)] * 2)
        )
    require(same_values(read, [*reversed(parts)] * 2), "pieces must give the same rows in any order, and on any thread")


def _check_faults(format: Format, copy: Callable[..., Shard], scan: Scan, pieces: Sequence[Piece]) -> None:
    """`on_error: skip` leaves out damaged shards, so a storage fault must never pass for damage."""
    steps: dict[str, Callable[[Shard], object]] = {"scan": format.scan}
    if pieces:
        steps["read"] = lambda shard: _read(format, shard, scan, pieces[-1], scan.schema.names)
    for name, step in steps.items():
        for good_reads, kind in itertools.product(range(3), (Unavailable, AccessDenied, FileChanged)):
            fault, outcome = _Fault(kind, good_reads), None
            try:
                step(copy(fault))
            except Exception as error:
                outcome = error
            require(
                type(outcome) is kind or (fault.good_reads >= 0 and outcome is None),
                f"{kind.__name__} from File must leave `{name}` as itself, not as {outcome!r}",
            )


def _check_cuts(format: Format, copy: Callable[..., Shard]) -> None:
    """Some formats cannot tell that they were cut short, so valid rows are allowed too."""
    for share, more in ((0, 0), (0, 1), (0, 9), (1 / 3, 0), (3 / 5, 0), (1, -1)):
        shard = copy(cut=lambda size, share=share, more=more: max(min(int(size * share) + more, size), 0))
        try:
            scan = format.scan(shard)
            for index in range(len(scan.pieces)):
                _read(format, shard, scan, scan.piece(index), scan.schema.names)
        except DataError as error:
            paths = [file.path for file in (shard.file, *shard.companions.values())]
            require(any(path in str(error) for path in paths), f"an error must name the file, unlike: {error}")
        except Exception as error:
            raise BrokenContract(f"a file that is cut short must give a DataError, not {error!r}") from error
