"""Google's Grain: shuffle, mix, batch."""

import grain
import numpy as np

from benchmarks.peers.reading import fixed_cuts, mapped_tokens, shards, text_rows
from benchmarks.workloads import PACKED, SEED, TEXT, WEIGHTS


def _batches(sources, batch_size, collate, workers):
    shuffled = [grain.MapDataset.source(source).shuffle(SEED + n).repeat() for n, source in enumerate(sources)]
    mixed = grain.MapDataset.mix(shuffled, list(WEIGHTS.values())).batch(batch_size, batch_fn=collate)
    # Its guide advises no reader threads for data that is in memory: they only contend for the interpreter.
    batches = mixed.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if workers:
        from absl import flags

        flags.FLAGS.mark_as_parsed()
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=8))
    return batches


def convert_text(data, out):
    from array_record.python.array_record_module import ArrayRecordWriter

    for source in WEIGHTS:
        writer = ArrayRecordWriter(f"{out}/{source}.array_record", "group_size:1,uncompressed")
        for shard in shards(f"{data}/{source}"):
            for row in text_rows(shard):
                writer.write(row["id"].to_bytes(8, "little") + row["text"].encode())
        writer.close()


def _collate_text(records):
    ids = np.frombuffer(b"".join([record[:8] for record in records]), "<i8")
    return {"id": ids, "text": [record[8:].decode() for record in records]}


def text(data, workers):
    options = {"index_storage_option": "in_memory"}  # several times faster than reading the index for each record
    sources = [grain.sources.ArrayRecordDataSource(f"{data}/{source}.array_record", options) for source in WEIGHTS]
    yield from _batches(sources, TEXT.batch_size, _collate_text, workers)


class _Cuts:
    """Fixed cuts of a mapped file. A worker maps the file again, instead of receiving its contents."""

    def __init__(self, data, source):
        self.arguments, self.cuts = (data, source), fixed_cuts(mapped_tokens(data, source))

    def __reduce__(self):
        return _Cuts, self.arguments

    def __len__(self):
        return len(self.cuts)

    def __getitem__(self, number):
        return self.cuts[number]


def _collate_tokens(cuts):
    return {"input_ids": np.array(cuts, np.int64)}


def tokens(data, workers):
    yield from _batches([_Cuts(data, source) for source in WEIGHTS], PACKED.batch_size, _collate_tokens, workers)
