"""Writes a text shard and reads it back through a format, as the catalog and the engine would."""

import json
from dataclasses import replace

from riffle_server.formats.base import Shard
from riffle_server.storage.access import Storage


def shard_at(path, content=None):
    if content is not None:
        path.unlink(missing_ok=True)  # much quicker than overwriting on some file systems
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    storage = Storage()
    return Shard(storage.file(storage.stat(str(path))))


def read_rows(format, shard, scan=None, columns=None):
    scan = scan or format.scan(shard)
    scan = replace(scan, details=json.loads(json.dumps(scan.details)))  # as it comes back from the cache
    columns = columns or scan.schema.names
    rows = []
    for index in range(len(scan.pieces)):
        for batch in format.read(shard, scan, scan.piece(index), columns):
            batch.validate(full=True)
            assert [batch.schema.field(c).type for c in columns] == [scan.schema.field(c).type for c in columns]
            rows += batch.select(columns).to_pylist()
    return rows


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def damage(content, random):
    """`content` with a few bytes changed, dropped or added."""
    damaged = bytearray(content)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(damaged))
        damaged[at : at + random.randint(0, 2)] = random.choices(b'"\\{}[],;:\t\r\n 0e-\xff\0', k=random.randint(0, 2))
    return bytes(damaged)


def use_small_blocks(monkeypatch, size):
    """Makes small files have many pieces, and hands them over a few bytes at a time."""
    for module in ("text_file", "csv_records", "json_array"):
        monkeypatch.setattr(f"riffle_server.formats.text.{module}.BLOCK_BYTES", size)
    monkeypatch.setattr("riffle_server.formats.compression.CHUNK_BYTES", 7)
    monkeypatch.setattr("riffle_server.formats.text.text_file._HEAD_BYTES", 32)
