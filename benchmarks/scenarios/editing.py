"""What it costs to edit a run: `riffle seen`, a large ban, and `reweight` at every step."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import riffle
from benchmarks.corpora import corpus
from benchmarks.environment import ROOT
from benchmarks.loaders import riffle_contender
from benchmarks.measuring import measure, warm_page_cache
from benchmarks.processes import Failed
from benchmarks.results import Figure, Run
from benchmarks.scenarios.sizes import scanned_trillion
from benchmarks.servers import Setup, serve
from benchmarks.workloads import PACKED, RECIPE_NAME, SEED, TEXT, WEIGHTS, data_of, recipe_for
from riffle._wire.checkpoint import decode

BANNED_ROWS = 1_000_000
REWEIGHTS = 200


def seen_of_a_trillion(run: Run) -> Iterator[Figure]:
    """At 42% of the first pass. Neither time includes the start of Python."""
    setup = scanned_trillion(run)
    with serve(setup) as server:
        start = time.monotonic()
        with riffle.Stream(RECIPE_NAME, PACKED.batch_size, server=server.address) as stream:
            opening = time.monotonic() - start
            stream.seek(len(stream) * 42 // 100)
            checkpoint, rows = stream.checkpoint(), stream.sources[0].rows
    with tempfile.TemporaryDirectory() as scratch:
        output, home = Path(scratch) / "seen.parquet", setup.home
        command = [sys.executable, "-m", "benchmarks.seen_command", home / f"{RECIPE_NAME}.yaml", "--output", output]
        command += ["--checkpoint", checkpoint, "--state", home / "state", "--cache", home / "cache"]
        ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if ran.returncode:
            raise Failed(f"riffle seen failed: {ran.stderr[-2000:]}")
        share = pq.read_table(output)["rows"].to_numpy().sum() / rows
    if not 0.41 < share < 0.44:
        raise Failed(f"riffle seen named {share:.1%} of the rows")
    seconds, opens, read = map(float, ran.stdout.splitlines()[-1].split())
    name, window = "`riffle seen` on a trillion tokens", decode(checkpoint).phase.sources[0].window
    detail = f"{seconds:.1f} s and {opening:.1f} s"
    yield Figure(f"{name}: time over that to open them", seconds / opening, "at most", 2, detail)
    detail = f"{opens:,.0f} files and {read / 1024:,.0f} KiB for {window} blocks, each of which may span two files"
    yield Figure(f"{name}: files opened for each open block", opens / window, "at most", 2, detail)


def large_ban(run: Run) -> Iterator[Figure]:
    """A tenth of the rows, one by one and at random, so that every batch has fillers."""
    warm_page_cache(folder := corpus("text-ten-times", run.work))
    shards = sorted(folder.glob("*/*.parquet"))
    edges = np.cumsum([0, *(pq.read_metadata(shard).num_rows for shard in shards)])
    rows = np.random.default_rng(SEED).choice(edges[-1], BANNED_ROWS, replace=False)
    numbers = edges.searchsorted(rows, "right") - 1
    names = {"source": [shard.parent.name for shard in shards], "shard": [shard.name for shard in shards]}
    with tempfile.TemporaryDirectory() as scratch:
        table = pa.table(names).take(numbers).append_column("row", pa.array(rows - edges[numbers]))
        pq.write_table(table, ban := f"{scratch}/ban.parquet")
        recipes = recipe_for("text", folder), recipe_for("text", folder) | {"ban": ban}
        plain, banned = measure([riffle_contender("text", Setup(each)) for each in recipes], run.timing)
    detail = f"{banned.rate:,.0f} and {plain.rate:,.0f} a second, fillers included"
    yield Figure("a ban of a million rows: rate over that without", banned.rate / plain.rate, "at least", 0.9, detail)


def reweight_at_every_step(run: Run) -> Iterator[Figure]:
    warm_page_cache(data := data_of("text", run.work))
    random, calls, steps = np.random.default_rng(SEED), [], []
    with (
        serve(Setup(recipe_for("text", data))) as server,
        riffle.Stream(RECIPE_NAME, TEXT.batch_size, server=server.address) as stream,
    ):
        batches = iter(stream)
        list(islice(batches, 100))
        for _ in range(REWEIGHTS):
            weights, start = {name: each * random.uniform(0.5, 1.5) for name, each in WEIGHTS.items()}, time.monotonic()
            stream.reweight(weights)
            calls.append(time.monotonic() - start)
            next(batches)
            steps.append(time.monotonic() - start)
            time.sleep(0.02)  # the step's training
    detail = f"the median of {REWEIGHTS}; {median(steps) * 1000:.1f} ms until the next batch has come"
    yield Figure("`reweight` at every step: ms for a call", median(calls) * 1000, "under", 10, detail)
