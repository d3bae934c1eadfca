"""Zephon, from the Parquet files as they are. It runs its own threads, and advises against a DataLoader."""

from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

from benchmarks.workloads import SEED, TEXT, WEIGHTS


def text(data, workers):
    sources = [Dataset.from_path(source, f"{data}/{source}") for source in WEIGHTS]
    work = StaticMixtureWorkSource(
        sources, MixtureSpec(WEIGHTS), seed=SEED, shuffle_within_shard=True, exhausted_policy="repeat"
    )
    for batch in Pipeline(work).fetch(max_batch=4096).batch(TEXT.batch_size):
        rows = [record.payload for record in batch.records]
        yield {"id": [row["id"] for row in rows], "text": [row["text"] for row in rows]}
