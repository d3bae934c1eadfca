"""Hugging Face `datasets`: streaming from the files as they are, and map-style from an Arrow copy."""

import itertools
import tempfile

import datasets
import numpy as np
from torch.utils.data import DataLoader

from benchmarks.peers.reading import array_rows, fixed_cuts, forever, mapped_tokens, shards, worker_options
from benchmarks.workloads import ARRAYS, PACKED, ROW_SHAPE, SEED, SEQUENCE_LENGTH, TEXT, WEIGHTS

SHUFFLE_BUFFER_ROWS = 10_000
# By default it sleeps for five seconds whenever a shuffled Parquet source ends. Here they end every few seconds.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0


def _interleave(sources):
    return datasets.interleave_datasets(list(sources), list(WEIGHTS.values()), SEED, stopping_strategy="all_exhausted")


def _streams(data, storage):
    for source in WEIGHTS:
        files = f"{data}/{source}/*.parquet"
        yield datasets.load_dataset("parquet", data_files=files, split="train", streaming=True, storage_options=storage)


def _epochs(stream, loader):
    for epoch in itertools.count():
        stream.set_epoch(epoch)
        yield from loader


def _as_it_is(batch):
    return batch


def text_streaming_batches(data, workers, storage=None):
    """Its fastest way to stream, at the price of one source in each batch."""
    stream = _interleave(
        source.shuffle(seed=SEED, buffer_size=SHUFFLE_BUFFER_ROWS).batch(TEXT.batch_size, drop_last_batch=True)
        for source in _streams(data, storage)
    )
    yield from _epochs(stream, DataLoader(stream, None, collate_fn=_as_it_is, **worker_options(workers)))


def text_streaming_rows(data, workers):
    stream = _interleave(_streams(data, None)).shuffle(seed=SEED, buffer_size=SHUFFLE_BUFFER_ROWS)
    yield from _epochs(stream, DataLoader(stream, TEXT.batch_size, drop_last=True, **worker_options(workers)))


class _RandomBatches:
    """A sampler of whole batches, since one look-up of many rows is far faster than many of one."""

    def __init__(self, rows, batch_size):
        self.rows, self.batch_size, self.random = rows, batch_size, np.random.default_rng(SEED)

    def __iter__(self):
        order = self.random.permutation(self.rows)[: self.rows - self.rows % self.batch_size]
        return (batch.tolist() for batch in order.reshape(-1, self.batch_size))


def _map_style(dataset, batch_size, workers, collate=None):
    """With no `collate`, arrays become tensors, which leave a worker through shared memory."""
    sampler = _RandomBatches(len(dataset), batch_size)
    return forever(DataLoader(dataset, None, sampler=sampler, collate_fn=collate, **worker_options(workers)))


def _mixed_copies(data):
    return _interleave(datasets.load_from_disk(f"{data}/{source}") for source in WEIGHTS)


def convert_text(data, out):
    for source in WEIGHTS:
        with tempfile.TemporaryDirectory(dir=out) as cache:
            datasets.Dataset.from_parquet(shards(f"{data}/{source}"), cache_dir=cache).save_to_disk(f"{out}/{source}")


def text(data, workers):
    yield from _map_style(_mixed_copies(data), TEXT.batch_size, workers, _as_it_is)


def convert_tokens(data, out):
    import pyarrow as pa

    for source in WEIGHTS:
        packed = pa.FixedSizeListArray.from_arrays(fixed_cuts(mapped_tokens(data, source)).ravel(), SEQUENCE_LENGTH)
        datasets.Dataset(pa.table({"input_ids": packed}), fingerprint=source).save_to_disk(f"{out}/{source}")


def tokens(data, workers):
    yield from _map_style(_mixed_copies(data).with_format("numpy"), PACKED.batch_size, workers)


def convert_arrays(data, out):
    features = datasets.Features({"id": datasets.Value("int64"), "x": datasets.Array4D(ROW_SHAPE, "uint16")})
    parts = []
    for shard in shards(data):
        rows = list(array_rows(shard))
        columns = {"id": [row["id"] for row in rows], "x": np.stack([row["x"] for row in rows])}
        parts.append(datasets.Dataset.from_dict(columns, features))
    datasets.concatenate_datasets(parts).save_to_disk(out)


def arrays(data, workers):
    dataset = datasets.load_from_disk(data).with_format("numpy", columns=["x"], dtype=np.uint16)
    yield from _map_style(dataset, ARRAYS.batch_size, workers)
