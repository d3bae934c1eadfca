"""What one job's data can cost another job on the same server."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import riffle
from benchmarks.processes import Failed
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME

T = TypeVar("T")
NUMBERS = 30_000_000


def _beside(stream: riffle.Stream, work: Callable[[], T]) -> tuple[T, float, str]:
    """What `work` gives, and the longest that `stream`, read as fast as it goes, waits for a batch meanwhile."""
    with ThreadPoolExecutor(1) as thread:
        began = last = time.monotonic()
        done, longest = thread.submit(work), 0.0
        while not done.done():
            for _ in stream:
                longest, last = max(longest, time.monotonic() - last), time.monotonic()
                if done.done():
                    break
    return done.result(), longest, f"the row took {time.monotonic() - began:.1f} s"


def long_row(run: Run) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(dir=run.work) as scratch:
        usual, long = Path(scratch, "usual.jsonl"), Path(scratch, "long.jsonl")
        usual.write_text("".join(json.dumps({"text": f"{row:>1000}"}) + "\n" for row in range(20_000)))
        long.write_text('{"numbers": [' + "12, " * (NUMBERS - 1) + "12]}\n")
        recipe = {"sources": [{"path": {"train": str(usual), "test": str(long)}}]}
        with serve(Setup(recipe)) as server, riffle.Stream(RECIPE_NAME, 256, server=server.address) as other:
            next(iter(other))

            def scan() -> riffle.Stream:
                stream = riffle.Stream(RECIPE_NAME, 1, split="test", server=server.address)
                if stream.sources[0].rows != 1:
                    raise Failed("the scan did not find the one row")
                return stream

            name = "a JSON row of 30 million numbers"
            stream, wait, detail = _beside(other, scan)
            yield Figure(f"{name}: another job's longest wait during the scan, s", wait, "under", 1, detail)
            with stream:
                numbers, wait, detail = _beside(other, lambda: len(next(iter(stream))["numbers"][0]))
            if numbers != NUMBERS:
                raise Failed(f"the row came with {numbers:,} numbers")
            yield Figure(f"{name}: another job's longest wait during the read, s", wait, "under", 1, detail)
