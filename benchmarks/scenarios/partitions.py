"""What partitions read, and what buckets waste."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import riffle
from benchmarks.corpora import CLASS_SHARD_ROWS, CLASSES, UTTERANCES, corpus
from benchmarks.environment import peers_python
from benchmarks.processes import Failed, Program
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME

BY_LABEL = {"partition": {"by": "label"}}
WINDOW = {"shuffle": {"window": "16MiB"}}
BUDGETS = (80, 600)  # seconds in a batch
LHOTSE_BUCKETS = (10, 30)  # its default, and about as many as Riffle may choose


class _Epoch(NamedTuple):
    read: float  # over the bytes of the files, with the scan
    detail: str
    ids: np.ndarray
    labels: np.ndarray


def _epoch(recipe: Mapping[str, Any], shards: Sequence[Path], flags: Sequence[str]) -> _Epoch:
    size = sum(shard.stat().st_size for shard in shards)
    with serve(Setup(recipe, flags, metrics=True)) as server:
        with riffle.Stream(RECIPE_NAME, 256, server=server.address) as stream:
            scan = server.reads().bytes
            ids, labels = np.hstack([(batch["id"], batch["label"]) for batch in stream])
        read = server.reads().bytes
    if len(ids) != len(shards) * CLASS_SHARD_ROWS:
        raise Failed(f"the epoch had {len(ids):,} samples")
    return _Epoch(read / size, f"{read / 1e6:,.0f} MB of {size / 1e6:,.0f}, {scan / 1e6:,.0f} in the scan", ids, labels)


def proportional_members(run: Run) -> Iterator[Figure]:
    shards, flags = sorted(corpus("skewed-classes", run.work).iterdir()), ["--memory", "64MiB", "--disk", "36MiB"]
    source = {"name": "data", "path": list(map(str, shards)), **WINDOW}
    ours, whole = (_epoch({"sources": [source | keys]}, shards, flags) for keys in (BY_LABEL, {}))
    if not np.array_equal(np.sort(ours.ids), np.arange(len(ours.ids))):
        raise Failed("one pass did not hold each row once")
    name = f"{CLASSES} proportional members, ten times memory and disk: bytes read over the data's"
    yield Figure(name, ours.read, "at most", 1.5, f"{ours.detail}; {whole.read:.2f} without a partition")


def balanced_classes(run: Run) -> Iterator[Figure]:
    """The peer is a source for each class. It reads so much that it gets one shard, and a partition gets that too."""
    shards, flags = sorted(corpus("skewed-classes", run.work).iterdir()), ["--memory", "128MiB", "--disk", "4GiB"]

    def balanced(count: int, with_partition: bool) -> _Epoch:
        source = {"name": "data", "path": list(map(str, shards[:count])), **WINDOW}
        filtered = [source | {"name": str(label), "where": [["label", "==", label]]} for label in range(CLASSES)]
        sources = [source | BY_LABEL | {"mix": "equal"}] if with_partition else filtered
        epoch = _epoch({"sources": sources, "mix": "equal"}, shards[:count], flags)
        if np.ptp(np.bincount(epoch.labels, minlength=CLASSES)) > 16:
            raise Failed("the classes were not balanced")
        return epoch

    name, epoch = f"{CLASSES} balanced classes that fit the cache: bytes read over the data's", balanced(8, True)
    yield Figure(name, epoch.read, "at most", 2, epoch.detail)
    ours, theirs = balanced(1, True), balanced(1, False)
    name = f"{CLASSES} balanced classes: bytes read by a source for each, over a partition's"
    yield Figure(name, theirs.read / ours.read, detail=f"{theirs.read:.1f} and {ours.read:.2f} times one shard")


def _waste(batches: Sequence[Sequence[float]], budget: int) -> tuple[float, float]:
    """The percentage of padding once each batch is padded to its longest, and that of the budget that sound fills."""
    padded = [len(batch) * max(batch) for batch in batches]
    if sum(map(len, batches)) != UTTERANCES:
        raise Failed("one epoch did not hold every utterance")
    real = sum(map(sum, batches))
    return 100 * (1 - real / sum(padded)), 100 * real / (len(batches) * budget)


def buckets(run: Run) -> Iterator[Figure]:
    file = corpus("utterances", run.work) / "utterances.parquet"
    for budget in BUDGETS:
        setup = Setup({"sources": [str(file)], "buckets": {"by": "duration", "budget": budget}}, flags=())
        with serve(setup) as server, riffle.Stream(RECIPE_NAME, 4096, server=server.address) as stream:
            batches = [batch["duration"].tolist() for batch in stream]
        if any(len(batch) * max(batch) > budget + 1e-9 for batch in batches):
            raise Failed("a batch was over the budget")
        peer = {}
        for count in LHOTSE_BUCKETS:
            sampler = Program([peers_python(run.work), "-m", "benchmarks.peers.lhotse_sampler", file, budget, count])
            peer[count] = _waste(json.loads(sampler.finish().splitlines()[-1]), budget)
        measures = ("padding", "under", 10), ("budget filled", "at least", 80)
        for at, ((measure, test, bound), ours) in enumerate(zip(measures, _waste(batches, budget), strict=True)):
            detail = "Lhotse: " + ", ".join(f"{each[at]:.2f} with {count} buckets" for count, each in peer.items())
            yield Figure(f"default buckets, batches of {budget} s: {measure}, %", ours, test, bound, detail)
