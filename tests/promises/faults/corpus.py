"""The data of a fault run, and the order that it has when nothing goes wrong."""

import gzip
import json
import random
import zlib

import pyarrow as pa
import pyarrow.parquet as pq

import riffle
from tests.support.servers import ServerProcess, write_recipe

EPOCH = 499  # a prime, so that epochs end within a step
SHARDS = {"tables": 32, "lines": 24, "lazy": 9}
ROWS_IN_SHARD = 42  # about a third of a block
ROWS_IN_WINDOWS = 1024  # of all sources, with what is prefetched
SIZES = {source: shards * ROWS_IN_SHARD for source, shards in SHARDS.items()}


def checksum(text):
    return zlib.crc32(text.encode())


def write_corpus(folder):
    """Returns each row's source and the checksum of its text, by id."""
    rng, written = random.Random(0), []
    for source, shards in SHARDS.items():
        (folder / source).mkdir(parents=True)
        for shard in range(shards):
            texts = [rng.randbytes(rng.randrange(2000, 6000)).hex() for _ in range(ROWS_IN_SHARD)]
            rows = [{"id": number, "text": text} for number, text in enumerate(texts, len(written))]
            written += [(source, checksum(text)) for text in texts]
            stem = folder / source / f"{shard:02}"
            if source == "tables":  # plain pages, in which only the run's own checksums would notice damage
                pq.write_table(pa.Table.from_pylist(rows), f"{stem}.parquet", compression="none", use_dictionary=False)
            elif source == "lazy" and shard % 3:
                stem.with_suffix(".jsonl.gz").write_bytes(gzip.compress(_as_lines(rows), 1))
            else:
                stem.with_suffix(".jsonl").write_bytes(_as_lines(rows))
    return written


def _as_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def recipe(root, **in_each_source):
    lazy = {"scan": "lazy", "shuffle": {"window": "512KiB"}}  # a shard is five of its blocks
    own = {"tables": {"weight": 0.5}, "lines": {"weight": 0.3}, "lazy": {"weight": 0.2, **lazy}}
    sources = [{"name": name, "path": f"{root}/{name}/", **own[name], **in_each_source} for name in SHARDS]
    return {"seed": 7, "epoch": EPOCH, "shuffle": {"window": "3MiB"}, "sources": sources}


def calm_order(folder, home, positions):
    """The id at each position, from one rank on a fresh server that reads local files."""
    served = write_recipe(home / "calm.yaml", recipe(folder, columns=["id"]))
    ids = []
    with ServerProcess(served, home) as server, riffle.Stream("calm", EPOCH, server=server.address) as stream:
        while len(ids) < positions:
            ids += [number for batch in stream for number in batch["id"].tolist()]
    return ids
