"""Reading a file through a format, as the catalog and the engine do."""

import json
import random
from dataclasses import replace

import pyarrow as pa

from riffle_server.formats import Shard
from riffle_server.storage.access import Storage
from riffle_server.storage.files import File


class WatchedFile(File):
    """Notes the ranges that are read, and raises `fault` instead once that is set."""

    def __init__(self, file):
        super().__init__(file.info)
        self._file = file
        self.ranges = []
        self.fault = None

    is_local = True

    def check(self):
        self._file.check()

    def _fetch(self, start, stop):
        if self.fault:
            raise self.fault
        self.ranges.append((start, stop))
        return self._file.read(start, stop)


def shard_at(format, path, *, mapped=False):
    storage = Storage(mapped=mapped)
    found = {role: storage.stat(other) for role, other in format.companions(str(path)).items()}
    companions = {role: WatchedFile(storage.file(info)) for role, info in found.items() if info}
    return Shard(WatchedFile(storage.file(storage.stat(str(path)))), companions)


def pieces_of(scan):
    return [scan.piece(index) for index in range(len(scan.pieces))]


def read_pieces(format, shard, scan, columns=None):
    """Reads the pieces last to first, with the scan as a cache would give it back, and checks each one."""
    scan = replace(scan, details=json.loads(json.dumps(scan.details)))
    columns = columns or scan.schema.names
    batches = []
    for piece in reversed(pieces_of(scan)):
        read = [batch.select(columns) for batch in format.read(shard, scan, piece, columns)]
        assert sum(batch.num_rows for batch in read) == piece.rows
        batches[:0] = read
    return pa.Table.from_batches(batches, pa.schema([scan.schema.field(column) for column in columns]))


def read_table(format, path, columns=None):
    shard = shard_at(format, path)
    return read_pieces(format, shard, format.scan(shard), columns)


def damaged_copies(content, count, seed=0):
    """Copies with a byte changed, a word made extreme, the end cut off or bytes added."""
    rng = random.Random(seed)
    for _ in range(count):
        copy, at, kind = bytearray(content), rng.randrange(len(content)), rng.random()
        if kind < 0.6:
            copy[at] ^= rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
        elif kind < 0.85:
            word = rng.choice([b"\xff" * 8, b"\xff\xff\xff\x7f", b"\xff" * 7 + b"\x7f", bytes(8)])
            copy[at : at + len(word)] = word[: len(copy) - at]
        elif kind < 0.95:
            del copy[at:]
        else:
            copy += rng.randbytes(rng.randrange(1, 20))
        yield bytes(copy)
