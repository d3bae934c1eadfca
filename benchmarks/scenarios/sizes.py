"""Data that is extreme in one way: very many tokens, very large rows, or very many shards."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import riffle
from benchmarks import corpora
from benchmarks.corpora import FEW_SHARDS, HUGE_SHAPE, MANY_SHARDS, corpus
from benchmarks.measuring import warm_page_cache
from benchmarks.processes import Failed, peak_gibibytes
from benchmarks.results import Figure, Run
from benchmarks.servers import Reads, Setup, serve
from benchmarks.workloads import PACKED, RECIPE_NAME, SEED, SEQUENCE_LENGTH

SEEKS = 8
HUGE_BATCH_SIZE = 4


def _check_each_once(ids: list[np.ndarray], rows: int) -> None:
    if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(rows)):
        raise Failed("one epoch did not hold each row once")


def scanned_trillion(run: Run) -> Setup:
    """The scan is kept in the work folder. A server that is not measured makes sure of it."""
    tokens = corpora.SPARSE_FILES * corpora.SPARSE_FILE_TOKENS
    source = {"path": str(corpus("trillion-tokens", run.work)), "expect": {"tokens": tokens}}
    (home := run.work / "scans/trillion-tokens").mkdir(parents=True, exist_ok=True)
    setup = Setup({"sources": [source], "pack": {"length": SEQUENCE_LENGTH}}, flags=(), home=home, metrics=True)
    with serve(setup) as server:
        riffle.Stream(RECIPE_NAME, PACKED.batch_size, server=server.address).close()
    return setup


def trillion_tokens(run: Run) -> Iterator[Figure]:
    with serve(scanned_trillion(run)) as server, server.program.watched() as history:
        start = time.monotonic()
        with riffle.Stream(RECIPE_NAME, PACKED.batch_size, server=server.address) as stream:
            opened = time.monotonic()
            if read := server.reads().bytes:
                raise Failed(f"opening read {read:,.0f} bytes of shards, so the scan was not cached")
            steps = [
                0,
                len(stream) - 2,
                *np.random.default_rng(SEED).integers(10 * len(stream), size=SEEKS - 2).tolist(),
            ]
            for step in steps:
                stream.seek(step)
                PACKED.touch(batch := next(iter(stream)))
                if batch.step != step:
                    raise Failed(f"a seek to step {step} gave step {batch.step}")
            seek = (time.monotonic() - opened) / SEEKS
    detail = f"{opened - start:.1f} s to open; {seek:.1f} s from a seek to its batch, the mean of {SEEKS}"
    name = f"a trillion tokens in {corpora.SPARSE_FILES:,} files: server memory, GiB"
    yield Figure(name, peak_gibibytes(history), "at most", 2, detail)


def _stream_huge_rows(folder: Path, rows: int, dtype: type) -> tuple[float, Reads, list[np.ndarray]]:
    """One pass with the scan before it. Gives the server's peak memory, its reads and each batch's ids."""
    setup, ids = (
        Setup({"sources": [{"path": str(folder), "columns": ["id", "x"]}]}, ["--memory", "2GiB"], metrics=True),
        [],
    )
    with serve(setup) as server, server.program.watched() as history:
        with riffle.Stream(RECIPE_NAME, HUGE_BATCH_SIZE, server=server.address) as stream:
            for batch in stream:
                ids.append(batch["id"].copy())  # a view would keep the whole batch
                values = batch["x"]
                if values.shape[1:] != HUGE_SHAPE or values.dtype != dtype:
                    raise Failed(f"the rows came as {values.dtype} of shape {values.shape}")
                if (values.reshape(len(values), -1)[:, [0, -1]] != ids[-1][:, None]).any():
                    raise Failed(f"rows {ids[-1]} came with other rows' values")
        reads = server.reads()
    _check_each_once(ids, rows)
    return peak_gibibytes(history), reads, ids


def huge_rows(run: Run) -> Iterator[Figure]:
    name, rows = "6 GiB of 71 MB rows in 20 HDF5 files", corpora.HUGE_HDF5_ROWS
    memory, reads, ids = _stream_huge_rows(corpus("huge-hdf5", run.work), sum(rows), np.float32)
    yield Figure(f"{name}: server memory, GiB", memory, "under", 3, "--memory 2GiB")
    shard_of = np.repeat(np.arange(len(rows)), rows)
    files = float(np.mean([len(set(shard_of[batch])) for batch in ids]))
    yield Figure(f"{name}: files in a batch of {HUGE_BATCH_SIZE}", files, "at least", 3, f"{len(ids)} batches")
    detail = f"{reads.opens:.0f} opens took {reads.open_seconds * 1000:.1f} ms of {reads.seconds:.1f} s"
    yield Figure(f"{name}: reading time spent opening, %", 100 * reads.open_seconds / reads.seconds, "under", 5, detail)

    memory, _, _ = _stream_huge_rows(corpus("huge-parquet", run.work), corpora.HUGE_PARQUET_ROWS, np.uint8)
    yield Figure("a Parquet row group of 50 rows of 18 MB: server memory, GiB", memory, "under", 3, "--memory 2GiB")


class _Start(NamedTuple):
    seconds: float  # from opening the stream to the end of its first pass
    gibibytes: float
    opening: Reads
    passing: Reads


def _start(setup: Setup) -> _Start:
    with serve(setup) as server, server.program.watched(0.05) as history:
        began = time.monotonic()
        with riffle.Stream(RECIPE_NAME, 256, server=server.address) as stream:
            opening, ids = server.reads(), [batch["id"] for batch in stream]
            seconds, passing = time.monotonic() - began, server.reads().since(opening)
            _check_each_once(ids, stream.sources[0].rows)
    return _Start(seconds, peak_gibibytes(history), opening, passing)


def _two_starts(folder: Path) -> tuple[_Start, _Start]:
    warm_page_cache(folder)
    setup = Setup({"sources": [{"path": str(folder)}]}, flags=(), metrics=True)
    with tempfile.TemporaryDirectory() as home:
        return _start(setup := replace(setup, home=Path(home))), _start(setup)


def many_shards(run: Run) -> Iterator[Figure]:
    for kind in "HDF5", "Parquet":
        folder, name = corpus(f"small-{kind.lower()}", run.work), f"{MANY_SHARDS:,} {kind} shards"
        few, many = (_two_starts(folder / str(count)) for count in (FEW_SHARDS, MANY_SHARDS))
        first, second = many
        detail = f"{first.opening.opens:,.0f} at the first start"
        yield Figure(f"{name}: files opened at a second start", int(second.opening.opens), "at most", 0, detail)
        opens = second.passing.opens
        yield Figure(f"{name}: opens for each file in a pass", opens / MANY_SHARDS, "at most", 2, f"{opens:,.0f} opens")
        large, small = (sum(start.seconds for start in starts) for starts in (many, few))
        detail = " and ".join(f"{one.seconds:.1f} + {two.seconds:.1f} s" for one, two in (many, few))
        yield Figure(
            f"{name}: time of two starts and passes, over {FEW_SHARDS:,}", large / small, "at most", 12, detail
        )
        large, small = (max(start.gibibytes for start in starts) for starts in (many, few))
        detail = f"{large * 1024:,.0f} and {small * 1024:,.0f} MiB"
        yield Figure(f"{name}: server memory, over {FEW_SHARDS:,}", large / small, "at most", 12, detail)
