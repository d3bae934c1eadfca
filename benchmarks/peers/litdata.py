"""Lightning's litdata, from its own chunks of 64 MB."""

import itertools
import os

import litdata
import numpy as np
import torch

from benchmarks.peers.reading import array_rows, document_edges, forever, mapped_tokens, shards, text_rows
from benchmarks.workloads import ARRAYS, PACKED, SEED, SEQUENCE_LENGTH, TEXT, WEIGHTS

CHUNK_BYTES = 64_000_000


def _optimize(read, inputs, out, **options):
    litdata.optimize(read, inputs, out, num_workers=len(os.sched_getaffinity(0)), start_method="fork", **options)


def _full_batches(dataset, batch_size, workers):
    """A mixture ends each epoch with a short batch, whatever `drop_last` says."""
    loader = litdata.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=workers, drop_last=True)
    for batch in forever(loader):
        if len(batch["id"] if isinstance(batch, dict) else batch) == batch_size:
            yield batch


def _source(folder, **options):
    return litdata.StreamingDataset(folder, shuffle=True, drop_last=True, seed=SEED, **options)


def _mixed(sources):
    return litdata.CombinedStreamingDataset(sources, SEED, list(WEIGHTS.values()), iterate_over_all=False)


def _text_rows(shard):
    yield from text_rows(shard)


def convert_text(data, out):
    for source in WEIGHTS:
        _optimize(_text_rows, shards(f"{data}/{source}"), f"{out}/{source}", chunk_bytes=CHUNK_BYTES)


def text(data, workers):
    yield from _full_batches(_mixed([_source(f"{data}/{source}") for source in WEIGHTS]), TEXT.batch_size, workers)


def _documents(part):
    data, source, half = part
    values, edges = mapped_tokens(data, source), document_edges(data, source)
    middle = len(edges) // 2
    for start, end in itertools.pairwise((edges[middle:] if half else edges[: middle + 1]).tolist()):
        yield np.array(values[start:end])


def convert_tokens(data, out):
    for source in WEIGHTS:
        halves = [(data, source, half) for half in range(2)]
        chunk_tokens = CHUNK_BYTES // 2 // SEQUENCE_LENGTH * SEQUENCE_LENGTH
        _optimize(_documents, halves, f"{out}/{source}", chunk_size=chunk_tokens, item_loader=litdata.TokensLoader())


def tokens(data, workers):
    sources = [_source(f"{data}/{source}", item_loader=litdata.TokensLoader(SEQUENCE_LENGTH)) for source in WEIGHTS]
    for batch in _full_batches(_mixed(sources), PACKED.batch_size, workers):
        yield {"input_ids": batch.to(torch.int64)}


def convert_arrays(data, out):
    _optimize(array_rows, shards(data), out, chunk_bytes=CHUNK_BYTES)


def arrays(data, workers):
    # The default decodes rows ahead in groups, which is several times slower for rows this large.
    yield from _full_batches(_source(data, batch_decode=1), ARRAYS.batch_size, workers)
