"""Keeps the scans of a source with many shards in one more cache entry, so that a later start reads one file.

It only repeats the shards' own entries. A shard that it lacks, or has in another version, is looked up or scanned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from riffle_server.catalog.index import records
from riffle_server.catalog.index.shards import ScannedShard, ScanTask, reading_key, stamp
from riffle_server.formats.base import Piece
from riffle_server.storage.cache.cache import Cache

MANY_SHARDS = 256


def scan_all(
    tasks: Sequence[ScanTask], cache: Cache, scan: Callable[[Sequence[ScanTask]], list[ScannedShard]]
) -> list[ScannedShard]:
    """`scan` gets those that the source's entry does not answer."""
    if len(tasks) < MANY_SHARDS:
        return scan(tasks)
    choices = {id(task.listed.format): task.listed.format for task in tasks}
    readings = {number: reading_key(choice, tasks[0].for_packing) for number, choice in choices.items()}
    stamps = [readings[id(task.listed.format)] + stamp(task.listed) for task in tasks]
    # Named after one shard only, so that a source that grows replaces its entry.
    key = reading_key(tasks[0].listed.format, tasks[0].for_packing, ["source", tasks[0].listed.file.path])
    found = _restore(cache.get("scans", key), dict(zip(stamps, tasks, strict=True)))
    missing = {each: task for each, task in zip(stamps, tasks, strict=True) if each not in found}
    if len(missing) + len(found) < len(tasks):  # a file is listed twice
        return scan(tasks)
    if missing:
        found.update(zip(missing, scan(list(missing.values())), strict=True))
        if not all(found[each].damage for each in missing):
            cache.put("scans", key, _encode({each: shard for each, shard in found.items() if not shard.damage}))
    return [found[each] for each in stamps]


def _encode(shards: dict[str, ScannedShard]) -> bytes:
    schemas = {id(shard.scan.schema): shard.scan.schema for shard in shards.values()}  # equal ones are mostly one
    numbers = {each: number for number, each in enumerate(schemas)}
    lines = [
        (each, shard.header, numbers[id(shard.scan.schema)], len(shard.scan.pieces)) for each, shard in shards.items()
    ]
    pieces = np.concatenate([shard.scan.pieces for shard in shards.values()]).astype("<i8").tobytes()
    return records.encode(lines, pieces, *(schema.serialize().to_pybytes() for schema in schemas.values()))


def _restore(record: bytes | None, tasks: dict[str, ScanTask]) -> dict[str, ScannedShard]:
    if record is None:
        return {}
    lines, (pieces, *schemas) = records.decode(record)
    table, first, found = np.frombuffer(pieces, "<i8").reshape(-1, len(Piece._fields)), 0, {}
    for each, header, schema, count in lines:
        if each in tasks:
            found[each] = tasks[each].restore(header, schemas[schema], table[first : first + count])
        first += count
    return found
