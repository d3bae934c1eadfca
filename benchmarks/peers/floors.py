"""Plain loops in one process. They cannot resume or serve ranks: they show what the machine can do at all."""

import itertools

import numpy as np

from benchmarks.peers.reading import document_edges, fixed_cuts, mapped_tokens, shards
from benchmarks.workloads import ARRAYS, PACKED, ROW_SHAPE, SEED, TEXT, WEIGHTS

random = np.random.default_rng(SEED)


def _passes(count):
    while True:
        yield from random.permutation(count).tolist()


def _shuffled_batches(count, batch_size):
    return random.permutation(count)[: count - count % batch_size].reshape(-1, batch_size)


def text(data, workers):
    """Decodes ten row groups in the mixture's proportions, permutes their rows and slices them."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def row_groups(source):
        files = [pq.ParquetFile(shard) for shard in shards(f"{data}/{source}")]
        groups = [(file, group) for file in files for group in range(file.num_row_groups)]
        for file, group in map(groups.__getitem__, _passes(len(groups))):
            yield file.read_row_group(group)

    turns = [(row_groups(source), round(10 * weight)) for source, weight in WEIGHTS.items()]
    while True:
        table = pa.concat_tables(group for groups, count in turns for group in itertools.islice(groups, count))
        table = table.take(_shuffled_batches(len(table), TEXT.batch_size).ravel())
        for batch in table.combine_chunks().to_batches(TEXT.batch_size):
            yield {"id": batch["id"].to_numpy(), "text": batch["text"].to_numpy(zero_copy_only=False).tolist()}


def tokens(data, workers):
    """Permutes fixed cuts of the mapped files, whose sizes are in the mixture's proportions."""
    cuts = [cut for source in WEIGHTS for cut in fixed_cuts(mapped_tokens(data, source))]
    while True:
        for chosen in _shuffled_batches(len(cuts), PACKED.batch_size).tolist():
            yield {"input_ids": np.array([cuts[number] for number in chosen], np.int64)}


def tokens_by_document(data, workers):
    """Permutes documents as an Arrow binary column, then cuts them into sequences."""
    import pyarrow as pa

    def stretches(source, documents):
        edges, values = document_edges(data, source), mapped_tokens(data, source)
        buffers = [None, pa.py_buffer(edges * values.itemsize), pa.py_buffer(values)]
        column = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
        while True:
            for chosen in _shuffled_batches(len(column), documents):
                yield fixed_cuts(np.frombuffer(column.take(chosen).buffers()[2], np.uint16))

    for parts in zip(*(stretches(source, round(2000 * weight)) for source, weight in WEIGHTS.items()), strict=True):
        sequences = np.concatenate(parts)
        for chosen in _shuffled_batches(len(sequences), PACKED.batch_size):
            yield {"input_ids": sequences[chosen].astype(np.int64)}


def arrays(data, workers):
    """Has h5py read random rows straight into the batch."""
    import h5py

    columns = [h5py.File(shard)["x"] for shard in shards(data)]
    rows = [(column, row) for column in columns for row in range(len(column))]
    order = map(rows.__getitem__, _passes(len(rows)))
    while True:
        batch = np.empty((ARRAYS.batch_size, *ROW_SHAPE), np.uint16)
        for place, (column, row) in zip(batch, order, strict=False):
            column.read_direct(place, row)
        yield {"x": batch}
