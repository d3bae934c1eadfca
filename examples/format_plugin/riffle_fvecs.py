"""Reads .fvecs files. A row is an int32 count of dimensions, then that many float32 values."""

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle_server.formats import BLOCK_BYTES, Format, Piece, Scan


class Fvecs(Format):
    name = "fvecs"
    suffixes = (".fvecs",)

    def scan(self, shard):
        file = shard.file
        dimensions = int.from_bytes(file.read(0, 4), "little", signed=True)
        row_bytes = 4 + 4 * dimensions
        if dimensions < 1 or file.size % row_bytes:
            raise DataError(f"{file.path} does not hold whole vectors of {dimensions} values. Copy it again.")
        step = max(BLOCK_BYTES // row_bytes, 1) * row_bytes
        edges = [(start, min(start + step, file.size)) for start in range(0, file.size, step)]
        pieces = [Piece((stop - start) // row_bytes, stop - start, start, stop) for start, stop in edges]
        return Scan.of(pa.schema({"vector": pa.list_(pa.float32(), dimensions)}), pieces, {"dimensions": dimensions})

    def read(self, shard, scan, piece, columns):
        dimensions = scan.details["dimensions"]
        rows = np.frombuffer(shard.file.read(piece.start, piece.stop), "<i4").reshape(piece.rows, -1)
        if (rows[:, 0] != dimensions).any():
            raise DataError(f"{shard.file.path} has vectors of several lengths. Write each length to its own file.")
        values = rows[:, 1:].view("<f4").ravel()
        yield pa.record_batch([pa.FixedSizeListArray.from_arrays(values, dimensions)], schema=scan.schema)
