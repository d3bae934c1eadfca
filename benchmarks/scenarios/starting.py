"""How long the first batch takes."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import riffle
from benchmarks.loaders import BY_KEY, LOADERS, Loader, contender, convert
from benchmarks.measuring import Contender, first_batch_seconds
from benchmarks.processes import Failed
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve, write_recipe
from benchmarks.workloads import RECIPE_NAME, TEXT, data_of, recipe_for

FAR_POSITION = 10**9
PRIVATE_SERVER_EXIT_SECONDS = 3  # it ends two seconds after its last client


def far_resume(run: Run) -> Iterator[Figure]:
    """From opening a stream to its first batch. Each start has a new server, which finds the scan cached."""

    def seconds(position: int, resume: str | None) -> float:
        with serve(setup) as server:
            start = time.monotonic()
            with riffle.Stream(RECIPE_NAME, TEXT.batch_size, server=server.address, resume=resume) as stream:
                batch = next(iter(stream))
                TEXT.touch(batch)
                elapsed = time.monotonic() - start
        if batch.position[0] != position:
            raise Failed(f"the stream began at position {batch.position[0]}, not {position}")
        return elapsed

    with tempfile.TemporaryDirectory() as home:
        setup = Setup(recipe_for("text", data_of("text", run.work)), home=Path(home))
        with serve(setup) as server, riffle.Stream(RECIPE_NAME, TEXT.batch_size, server=server.address) as stream:
            stream.seek(FAR_POSITION // TEXT.batch_size)
            checkpoint = stream.checkpoint()
        rounds = [(seconds(0, None), seconds(FAR_POSITION, checkpoint)) for _ in range(run.timing.rounds)]
    near, far = map(median, zip(*rounds, strict=True))
    name = "first batch after a resume at position 10^9, over a start at 0"
    yield Figure(name, far / near, "at most", 1.5, f"{far:.2f} s and {near:.2f} s")


def cold_start(run: Run) -> Iterator[Figure]:
    """From the start of the process to its first batch of raw Parquet, with a private server and nothing cached."""
    streaming = contender(BY_KEY["text/datasets-streaming-batches"], run.work)
    rounds = [(_private_start(run), first_batch_seconds(streaming)) for _ in range(run.timing.rounds)]
    ours, theirs = map(median, zip(*rounds, strict=True))
    name = "process start to first batch"
    yield Figure(f"{name}, over datasets streaming", ours / theirs, "under", 2, f"{ours:.2f} s and {theirs:.2f} s")

    converters = [loader for loader in LOADERS if loader.workload == "text" and loader.converts]
    theirs, peer = min((_converted_start(loader, run), loader.name) for loader in converters)
    detail = f"{ours:.2f} s and {theirs:.2f} s ({peer})"
    yield Figure(f"{name}, over the soonest peer that converts", ours / theirs, "under", 1, detail)


def _private_start(run: Run) -> float:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        recipe = write_recipe(recipe_for("text", data_of("text", run.work)), Path(home))
        empty = {name: tempfile.mkdtemp(dir=home) for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR")}
        arguments = {"server": "local", "batch_size": TEXT.batch_size, "recipe": recipe}
        seconds = first_batch_seconds(Contender("benchmarks.streams:batches", arguments, "text", environment=empty))
        time.sleep(PRIVATE_SERVER_EXIT_SECONDS)
    return seconds


def _converted_start(loader: Loader, run: Run) -> float:
    """The conversion counts as if it had kept all cores busy, since it may have been timed on a busy machine."""
    conversion = convert(loader, run.work)
    least = min(conversion.wall_seconds, conversion.cpu_seconds / len(os.sched_getaffinity(0)))
    row = run.rows.get(loader.key)
    return least + (row.measurement.first_batch_seconds if row else first_batch_seconds(contender(loader, run.work)))
