"""What the batches hold: how well they are shuffled, and how much of them is padding."""

import itertools
from collections.abc import Iterator

import numpy as np

import riffle
from benchmarks.corpora import LABELS, ROWS_PER_LABEL, corpus
from benchmarks.processes import Failed
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import PACKED, RECIPE_NAME, SEED, data_of, recipe_for

BATCH_SIZE = 256


def _shards_per_batch(labels: np.ndarray) -> float:
    batches = np.sort(labels[: len(labels) - len(labels) % BATCH_SIZE].reshape(-1, BATCH_SIZE))
    return 1 + float(np.count_nonzero(np.diff(batches), axis=1).mean())


def shuffle(run: Run) -> Iterator[Figure]:
    """The mean over a whole pass, whose start and end count too. A row's label is the number of its shard."""
    folder = corpus("sorted-by-label", run.work)
    setup = Setup({"sources": [{"path": str(folder), "columns": ["label"]}]}, flags=())
    with serve(setup) as server, riffle.Stream(RECIPE_NAME, BATCH_SIZE, server=server.address) as stream:
        labels = np.concatenate([batch["label"] for batch in stream])
    if np.bincount(labels).tolist() != [ROWS_PER_LABEL] * LABELS:
        raise Failed("one epoch did not hold every shard's rows")
    ours, perfect = _shards_per_batch(labels), _shards_per_batch(np.random.default_rng(SEED).permutation(labels))
    detail = f"{ours:.1f} and {perfect:.1f} of {LABELS} shards"
    yield Figure(
        f"shards in a batch of {BATCH_SIZE}, over a perfect shuffle's", ours / perfect, "at least", 0.9, detail
    )


def padding(run: Run) -> Iterator[Figure]:
    steps, setup = 5000, Setup(recipe_for("tokens", data_of("tokens", run.work)))
    with serve(setup) as server, riffle.Stream(RECIPE_NAME, PACKED.batch_size, server=server.address) as stream:
        share = np.mean([(batch["segment_ids"] == 0).mean() for batch in itertools.islice(stream, steps)])
    yield Figure(
        "padding under concat, %", 100 * float(share), "under", 0.5, f"{steps * PACKED.batch_size:,} sequences"
    )
