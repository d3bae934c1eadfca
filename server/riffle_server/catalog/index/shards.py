"""Scans one shard, and later makes sure that what is read is still that shard."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from riffle import DataError, RiffleError
from riffle_server.catalog.index import records
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.formats.base import Ambiguous, Format, Piece, Scan, ScanWarning, Shard, TokenFormat
from riffle_server.formats.isolation import scan_shard
from riffle_server.formats.pointers import check_pointers
from riffle_server.formats.registry import find_format
from riffle_server.order.constants import DIGEST_SAMPLE_BYTES, DIGEST_WHOLE_BYTES
from riffle_server.order.keys import Ints
from riffle_server.recipe.values import FormatChoice
from riffle_server.storage.access import Storage, remote_protocol
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.files import File, FileChanged, FileInfo
from riffle_server.storage.shard_folder import ShardFolder, ShardFolderInfo
from riffle_server.workers.pool import WorkerFailed

_RECORD_VERSION = 3  # raise it when the cached scans of all formats no longer hold


@dataclass(frozen=True)
class ScannedShard:
    listed: ListedShard
    scan: Scan
    digest: str  # of its size and content, wherever it lies
    digest_is_thorough: bool  # it would show an edit anywhere in the shard, not only where it was sampled
    for_packing: bool
    damage: str = ""  # why `on_error: skip` leaves it out
    samples: str = ""  # a digest of fixed ranges of its local files, which tells a new inode number from a new file

    @cached_property
    def first_rows(self) -> Ints:
        """The number of each piece's first row, and then the number of rows."""
        firsts = np.zeros(len(self.scan.pieces) + 1, np.int64)
        (self.scan.each_piece("rows") - self.scan.each_piece("unfinished")).cumsum(out=firsts[1:])
        return firsts

    @cached_property
    def rows(self) -> int:
        return int(self.first_rows[-1])

    @cached_property
    def format(self) -> Format:
        return find_format(self.listed.format)

    @cached_property
    def cache_key(self) -> str:
        return records.cache_key(_cache_key(self.listed, self.for_packing), self.digest, self.samples)

    @property
    def header(self) -> dict[str, Any]:
        """What the cache keeps besides its schema and pieces, as JSON values."""
        return {
            "details": self.scan.details,
            "mappable": self.scan.mappable,
            "warnings": self.scan.warnings,
            "digest": self.digest,
            "thorough": self.digest_is_thorough,
            "inodes": _inodes(self.listed),
            "samples": self.samples,
        }


def open_shard(listed: ListedShard, storage: Storage) -> Shard:
    if isinstance(listed.file, ShardFolderInfo):
        return Shard(ShardFolder(listed.file, storage.file))
    return Shard(storage.file(listed.file), {role: storage.file(info) for role, info in listed.companions.items()})


@dataclass(frozen=True, slots=True)
class ScanTask:
    listed: ListedShard
    storage: Mapping[str, Any]
    for_packing: bool
    skip_damaged: bool = False

    @property
    def is_local(self) -> bool:
        return remote_protocol(self.listed.file.path) is None

    @property
    def stored_bytes(self) -> int:
        return self.listed.file.size

    def cached(self, cache: Cache) -> ScannedShard | None:
        record = cache.get("scans", _cache_key(self.listed, self.for_packing))
        if record is None:
            return None
        header, (schema, pieces) = records.decode(record)
        if header["inodes"] != _inodes(self.listed) and not _has_samples(self.listed, header["samples"]):
            return None
        return self.restore(header, schema, np.frombuffer(pieces, "<i8").reshape(-1, len(Piece._fields)))

    def restore(self, header: Mapping[str, Any], schema: bytes, pieces: Ints) -> ScannedShard:
        warnings = tuple(ScanWarning(*each) for each in header["warnings"])
        scan = Scan(_read_schema(schema), pieces, header["details"], mappable=header["mappable"], warnings=warnings)
        return ScannedShard(
            self.listed, scan, header["digest"], header["thorough"], self.for_packing, samples=header["samples"]
        )

    def run(self, cache: Cache) -> ScannedShard:
        try:
            shard = self.scan()
        except DataError as error:
            was_skipped = self.listed.format.as_released and isinstance(error, Ambiguous)
            if not (self.skip_damaged and (is_damage(error) or was_skipped)):
                raise
            return ScannedShard(self.listed, Scan.of(pa.schema([]), []), "damaged", True, self.for_packing, str(error))
        parts = shard.scan.schema.serialize().to_pybytes(), shard.scan.pieces.astype("<i8").tobytes()
        cache.put("scans", _cache_key(self.listed, self.for_packing), records.encode(shard.header, *parts))
        return shard

    def scan(self) -> ScannedShard:
        reader, shard = find_format(self.listed.format), open_shard(self.listed, Storage(self.storage))
        warnings = check_pointers(shard, reader.as_released)
        try:
            scan = scan_shard(self.listed.format, shard, self.for_packing)
        except (RiffleError, MemoryError):
            raise
        except Exception as error:
            raise unreadable(shard.file, reader, error) from error
        files = [] if scan.digest_covers_all else [shard.file]
        files += [shard.companions[role] for role in sorted(shard.companions)]
        digest = hashlib.sha256(scan.digest)
        for file in files:
            sample_file(file, digest)
        thorough = all(file.size <= DIGEST_WHOLE_BYTES for file in files)
        schema = _read_schema(scan.schema.remove_metadata().serialize().to_pybytes())
        scan = replace(scan, schema=schema, warnings=warnings + scan.warnings)
        return ScannedShard(
            self.listed, scan, digest.hexdigest()[:32], thorough, self.for_packing, samples=_samples(self.listed)
        )


def is_damage(error: DataError) -> bool:
    """Whether `on_error: skip` may leave the shard out. One that changed, or whose worker died, may be sound."""
    return not isinstance(error, FileChanged | Ambiguous | WorkerFailed)


def unreadable(file: File, reader: Format, error: Exception) -> DataError:
    return DataError(
        f"{file.path} could not be read as {reader.name} ({type(error).__name__}: {error}). "
        "Replace the file, or set `format` if it is of another kind."
    )


def checked_again(shard: ScannedShard, options: Mapping[str, Any]) -> ListedShard:
    """The shard's files as they are now, if only their times, ETags or inode numbers have changed."""
    storage = Storage(options)
    fix = "Restore it, or resume with `accept_changes: [data]` to start a new pass of its source."

    def again(info: FileInfo) -> FileInfo:
        if isinstance(info, ShardFolderInfo):
            raise FileChanged(f"a file in shard {storage.file(info).path} has changed since it was scanned. {fix}")
        found = storage.stat(info.path)
        if found is None:
            raise FileChanged(f"shard {storage.file(info).path} has vanished since it was scanned. {fix}")
        return found

    companions = {role: again(info) for role, info in shard.listed.companions.items()}
    listed = replace(shard.listed, file=again(shard.listed.file), companions=companions)
    is_renumbered = _versions(listed) == _versions(shard.listed) and any(_inodes(listed))
    if is_renumbered and _has_samples(listed, shard.samples):
        return listed
    path = storage.file(listed.file).path
    try:
        same = ScanTask(listed, options, shard.for_packing).scan().digest == shard.digest
    except DataError as error:
        raise FileChanged(f"shard {path} has changed since it was scanned, and is damaged: {error} {fix}") from None
    if not same:
        raise FileChanged(f"shard {path} has changed since it was scanned. {fix}")
    if not shard.digest_is_thorough:
        raise FileChanged(
            f"shard {path} was written to since it was scanned, and is too large to compare in full. "
            "If its content is the same, resume from your last checkpoint."
        )
    return listed


def sample_file(file: File, digest: Any) -> None:
    digest.update(file.size.to_bytes(8, "little"))
    if file.size > DIGEST_WHOLE_BYTES:
        for start in (0, file.size // 2, file.size - DIGEST_SAMPLE_BYTES):
            digest.update(file.read(start, start + DIGEST_SAMPLE_BYTES))
    elif file.size:
        digest.update(file.read(0, file.size))


def _has_samples(listed: ListedShard, samples: str) -> bool:
    return bool(samples) and _samples(listed) == samples


def _samples(listed: ListedShard) -> str:
    if all(info.size <= DIGEST_WHOLE_BYTES for info in _files(listed)):
        return ""  # another scan reads no more, and its digest covers every byte
    digest = hashlib.sha256()
    for info in _files(listed):
        if info.inode:
            sample_file(Storage().file(info), digest)
    return digest.hexdigest()[:32]


def _files(listed: ListedShard) -> list[FileInfo]:
    return [listed.file, *listed.companions.values()]


def _inodes(listed: ListedShard) -> list[int]:
    return [info.inode for info in _files(listed)]


def _versions(listed: ListedShard) -> list[tuple[str, int, str]]:
    return [(info.path, info.size, info.version) for info in _files(listed)]


def stamp(listed: ListedShard) -> str:
    """It changes whenever the shard's files may have."""
    return ascii((_versions(listed), _inodes(listed)))


def reading_key(choice: FormatChoice, for_packing: bool, files: object = None) -> str:
    """Of all that decides a scan, given its files."""
    reader = find_format(choice)
    for_packing = for_packing and isinstance(reader, TokenFormat)
    reading = reader.name, reader.version, reader.options, reader.as_released, for_packing
    return records.cache_key(_RECORD_VERSION, files, *reading)


def _cache_key(listed: ListedShard, for_packing: bool) -> str:
    return reading_key(listed.format, for_packing, _versions(listed))


@lru_cache(256)  # thousands of shards then share one object
def _read_schema(serialized: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(serialized))
