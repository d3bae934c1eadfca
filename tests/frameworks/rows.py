"""Numbered rows, and what a stream alone makes of them."""

import itertools

import pyarrow as pa
import pyarrow.parquet as pq

import riffle


def write_rows(folder, *sizes, **keys):
    """Source `s0` has the IDs from 0, `s1` those from 10,000, and so on. A list of sizes gives several shards."""
    sources = []
    for number, shards in enumerate(sizes):
        (path := folder / f"s{number}").mkdir(exist_ok=True)
        counter = itertools.count(number * 10_000)
        for shard, size in enumerate([shards] if isinstance(shards, int) else shards):
            pq.write_table(pa.table({"id": list(itertools.islice(counter, size))}), path / f"part-{shard}.parquet")
        sources.append({"name": f"s{number}", "path": str(path)})
    return {"seed": 3, "sources": sources, **keys}


def ids(batches, count=None):
    return [batch["id"].tolist() for batch in itertools.islice(batches, count)]


def unbroken(recipe, batch_size, steps, **options):
    """The IDs of the first steps, across epochs, with no loader or framework."""
    with riffle.Stream(recipe, batch_size, **options) as stream:
        return ids(itertools.chain.from_iterable(itertools.repeat(stream)), steps)
