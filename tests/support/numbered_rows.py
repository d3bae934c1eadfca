"""Small Parquet sources whose rows tell where they came from, and a plain record of batches to compare."""

import itertools
import random

import pyarrow as pa
import pyarrow.parquet as pq


def text_of(number, size):
    return random.Random(number).randbytes(size // 2).hex()


def shard_bytes(ids, text_size):
    sink = pa.BufferOutputStream()
    table = pa.table({"id": list(ids), "text": [text_of(number, text_size) for number in ids]})
    pq.write_table(table, sink, compression="none")
    return sink.getvalue().to_pybytes()


def write_shards(folder, shards, rows, text_size, first_id=0):
    folder.mkdir(parents=True)
    for shard in range(shards):
        ids = range(first_id + shard * rows, first_id + (shard + 1) * rows)
        (folder / f"{shard:03}.parquet").write_bytes(shard_bytes(ids, text_size))
    return folder


def described(batch):
    labels = batch.position.tolist(), batch.valid.tolist(), batch.source
    return batch.step, batch.epoch, *labels, batch.checkpoint, batch.arrow


def take(stream, steps):
    """The next steps, across epochs."""
    epochs = itertools.chain.from_iterable(itertools.repeat(stream))
    return [described(batch) for batch in itertools.islice(epochs, steps)]
