"""Writes tar and MDS shards, reads MDS the plain way, and reads or damages any shard."""

import bz2
import gzip
import io
import json
import struct
import tarfile
import tracemalloc

import cramjam
import numpy as np
import pyarrow as pa
import zstandard

from riffle import DataError
from riffle_server.formats.base import Shard
from riffle_server.storage.access import Storage

MDS_COMPRESSORS = {
    "": bytes,
    ".br": cramjam.brotli.compress,
    ".bz2": bz2.compress,
    ".gz": gzip.compress,
    ".snappy": cramjam.snappy.compress_raw,
    ".zstd": zstandard.compress,
}
NUMBERS = {
    f"{kind}{bits}": bits + code for code, kind in enumerate(["uint", "int", "float"]) for bits in (8, 16, 32, 64)
}
del NUMBERS["float8"]


def shard_at(path, **storage_options):
    storage = Storage(**storage_options)
    return Shard(storage.file(storage.stat(str(path))))


def pieces_of(format, path):
    scan = format.scan(shard_at(path))
    return [scan.piece(index) for index in range(len(scan.pieces))]


def batches_of(format, path):
    shard = shard_at(path)
    scan = format.scan(shard)
    for index in range(len(scan.pieces)):
        batches = list(format.read(shard, scan, scan.piece(index), scan.schema.names))
        assert sum(map(len, batches)) == scan.piece(index).rows
        yield from batches


def table_of(format, path):
    table = pa.Table.from_batches(batches_of(format, path), format.scan(shard_at(path)).schema)
    table.validate(full=True)
    return table


def to_numpy(column):
    """A column of nested fixed-size lists, as one array."""
    column, shape = column.combine_chunks(), [len(column)]
    while pa.types.is_fixed_size_list(column.type):
        shape.append(column.type.list_size)
        column = column.flatten()
    return column.to_numpy(zero_copy_only=False).reshape(shape)


def refusals_of_damaged_copies(format, path, trials, repair=bytes):
    """Reads seeded, damaged copies. Each must give valid rows or a DataError that names it, in little memory."""
    sound, random, refusals = path.read_bytes(), np.random.default_rng(5), 0
    for trial in range(trials):
        data = bytearray(sound)
        for _ in range(random.integers(1, 4)):
            at = int(random.integers(min(len(sound), random.choice([200, 2000, len(sound)]))))
            noise = [random.bytes(1), random.bytes(4), b"\xff\xff\xff\x3f", bytes(4), b"7777777", b"9"][trial % 6]
            data[at : at + len(noise)] = noise
        copy = path.with_name(f"{trial}-{path.name}")
        copy.write_bytes(repair(data[: random.integers(len(data))] if trial % 10 == 9 else data))
        tracemalloc.start()
        try:
            assert table_of(format, copy).nbytes < 1 << 20
        except DataError as error:
            assert str(copy) in str(error)
            refusals += 1
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 80 << 20, f"trial {trial} allocated {peak:,} bytes"
    return refusals


def write_tar(path, members, mode="w", **options):
    """`members` are pairs of a name and its bytes."""
    with tarfile.open(path, mode, **options) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def _fixed_size(encoding):
    if encoding == "int" or encoding in NUMBERS:
        return np.dtype(encoding).itemsize
    if encoding.count(":") == 2:
        _, dtype, shape = encoding.split(":")
        return np.empty([int(size) for size in shape.split(",")], dtype).nbytes
    return None


def _encode(encoding, value):
    if isinstance(value, bytes):
        return value
    if encoding == "int" or encoding in NUMBERS:
        return np.array(value, encoding).tobytes()
    if encoding.startswith("ndarray"):
        width = int(max(value.shape) > 255)
        shape = bytes([value.ndim * 4 + width]) + np.array(value.shape, f"<u{1 << width}").tobytes()
        return b"".join([bytes([NUMBERS[value.dtype.name]]), shape, value.tobytes()][encoding.count(":") :])
    if isinstance(value, list):
        head = struct.pack(f"<{len(value) + 1}I", len(value), *map(len, value))
        return bytes(4 * encoding.startswith("list")) + head + b"".join(value)
    return str(value).encode()


def mds_bytes(encodings, rows):
    names, samples = sorted(encodings), []
    for row in rows:
        values = {name: _encode(encodings[name], row[name]) for name in names}
        sizes = [struct.pack("<I", len(values[name])) for name in names if _fixed_size(encodings[name]) is None]
        samples.append(b"".join([*sizes, *values.values()]))
    description = {
        "column_encodings": [encodings[name] for name in names],
        "column_names": names,
        "column_sizes": [_fixed_size(encodings[name]) for name in names],
    }
    text = json.dumps(description).encode()
    offsets = np.cumsum([4 * len(rows) + 8 + len(text), *map(len, samples)]).astype("<u4")
    return struct.pack("<I", len(rows)) + offsets.tobytes() + text + b"".join(samples)


def write_mds(path, encodings, rows):
    path.write_bytes(MDS_COMPRESSORS[path.name.partition(".mds")[2]](mds_bytes(encodings, rows)))
    return path


def read_mds_plainly(path):
    """An uncompressed shard of numbers, text and arrays of a stated dtype, by its index.json, one value at a time."""
    (entry,) = json.loads(path.with_name("index.json").read_text())["shards"]
    data, rows = path.read_bytes(), []
    for number in range(entry["samples"]):
        sample, row = io.BytesIO(data[slice(*struct.unpack_from("<2I", data, 4 + 4 * number))]), {}
        sizes = [size or int.from_bytes(sample.read(4), "little") for size in entry["column_sizes"]]
        for name, encoding, size in zip(entry["column_names"], entry["column_encodings"], sizes, strict=True):
            value = sample.read(size)
            if encoding == "str":
                row[name] = value.decode()
            elif encoding.startswith("ndarray:"):
                shape = np.frombuffer(value, f"<u{1 << value[0] % 4}", count=value[0] // 4, offset=1)
                row[name] = np.frombuffer(value[1 + shape.nbytes :], encoding.split(":")[1]).reshape(shape)
            else:
                row[name] = np.frombuffer(value, encoding)[0]
        rows.append(row)
    return rows
