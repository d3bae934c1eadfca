"""Sources whose values say which row they are in, and row sets that name those rows."""

import itertools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

import riffle
from tests.cases.streams import write_jsonl
from tests.promises.corpus import BLOCK_FILE_BYTES
from tests.support.commands import run_here

PER_SHARD, PER_ROW = 1000, 100


def write_shard(folder, shard, rows, is_block=False):
    """Row r of shard s has the `id` 1000 (s + 1) + r, and its tokens count from 100 times that."""
    ids, draws = range((shard + 1) * PER_SHARD, (shard + 1) * PER_SHARD + rows), random.Random(shard)
    tokens = [list(range(id * PER_ROW, id * PER_ROW + draws.choice([1, 2, 3, 5, 8, 13, 40]))) for id in ids]
    columns = {"id": list(ids), "kind": [id % 5 for id in ids], "input_ids": tokens}
    if is_block:
        columns["pad"] = [draws.randbytes(BLOCK_FILE_BYTES)] + [b""] * (rows - 1)
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), folder / f"{shard:02}.parquet", compression="none")
    return tokens


def write_source(folder, shard_rows, are_blocks=False, **keys):
    for shard, rows in enumerate(shard_rows):
        write_shard(folder, shard, rows, are_blocks)
    return {"name": folder.name, "path": str(folder), "columns": ["id", "kind", "input_ids"], **keys}


def entry(id, source="a"):
    return {"source": source, "shard": f"{id // PER_SHARD - 1:02}.parquet", "row": id % PER_SHARD}


def write_row_set(path, ids, source="a"):
    return str(write_jsonl(path, [entry(id, source) for id in ids]))


def ids_in(path):
    """(source, id) for each row that a row set names."""
    is_parquet = str(path).endswith(".parquet")
    entries = pq.read_table(path).to_pylist() if is_parquet else map(json.loads, path.read_text().splitlines())
    return [
        (each["source"], (int(each["shard"][:2]) + 1) * PER_SHARD + each["row"] + offset)
        for each in entries
        for offset in range(each["rows"])
    ]


def samples(recipe, batch_size=16, steps=None, world_size=1, **options):
    """What all ranks get, by position, with each sample's columns and what its batch says of it."""
    found = []
    for rank in range(world_size):
        with riffle.Stream(recipe, batch_size, rank=rank, world_size=world_size, **options) as stream:
            for batch in itertools.islice(stream, steps):
                about = zip(batch.position.tolist(), batch.valid.tolist(), batch.source, strict=True)
                found += [
                    row | {"position": position, "valid": valid, "source": source}
                    for row, (position, valid, source) in zip(batch.rows(), about, strict=True)
                ]
    by_position = {row["position"]: row for row in sorted(found, key=lambda row: row["valid"])}  # copies are dropped
    return [row for _, row in sorted(by_position.items())]


def checkpoint_after(recipe, steps, batch_size=16, **options):
    with riffle.Stream(recipe, batch_size, **options) as stream:
        list(itertools.islice(stream, steps))
        return stream.checkpoint()


def write_seen(recipe, checkpoint, output):
    """Runs `riffle seen`, and gives the cells of its table."""
    printed = run_here("seen", recipe, "--checkpoint", checkpoint, "--output", output)[0]
    return [line.split(None, 1)[:1] + line.split(None, 1)[1].rsplit(None, 1) for line in printed.splitlines()[1:]]
