"""Thousands of ranks that each read through their own `riffle.Stream`, from one server."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import Array
from multiprocessing.synchronize import Barrier

import grpc
import numpy as np
import pyarrow as pa

import riffle
from benchmarks.corpora import corpus
from benchmarks.processes import Failed, peak_gibibytes
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME, TEXT_ROWS, recipe_for

RANKS, PROCESSES, BATCH_SIZE = 4096, 32, 4
SECONDS, STEP_SECONDS, BUDGET_GIB = 600, 2, 2
PATIENCE_SECONDS = 900


def _read(address: str, ranks: range, barrier: Barrier, ids: Array) -> None:
    """Some ranks' loops. As in training, none starts a step until all have the last."""
    os.nice(19)  # they stand for other machines, so the server comes first
    # All ranks have 16,000 threads. gRPC wakes each idle one ten times a second, and Python each that waits for its
    # lock 200 times, which would take both cores.
    sys.setswitchinterval(1)
    grpc._common.MAXIMUM_WAIT_TIMEOUT = PATIENCE_SECONDS
    pa.set_memory_pool(pa.system_memory_pool())  # the default takes huge pages for each stream's thread
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    own = np.frombuffer(ids, np.int64).reshape(RANKS, BATCH_SIZE)
    try:
        with ExitStack() as stack:
            streams = [
                stack.enter_context(riffle.Stream(RECIPE_NAME, BATCH_SIZE, server=address, rank=rank, world_size=RANKS))
                for rank in ranks
            ]
            while True:
                for rank, stream in zip(ranks, streams, strict=True):
                    batch = next(iter(stream))
                    own[rank] = batch["id"]
                    if not all(batch["text"]):
                        raise Failed(f"rank {rank} got a row without text")
                barrier.wait()
                barrier.wait()
    except BaseException:
        barrier.abort()
        raise


def many_ranks(run: Run) -> Iterator[Figure]:
    """The data is larger than the budget. Afterwards one rank reads the same positions, and must get the same rows."""
    recipe = recipe_for("text", corpus("text-five-times", run.work))
    context, steps = multiprocessing.get_context("spawn"), []
    barrier = context.Barrier(PROCESSES + 1, timeout=PATIENCE_SECONDS)
    ids = context.RawArray("q", RANKS * BATCH_SIZE)
    with serve(Setup(recipe, ["--memory", f"{BUDGET_GIB}GiB"], tcp=True)) as server:
        with server.program.watched(0.1) as history, ExitStack() as stack:
            opening = time.monotonic()
            for first in range(PROCESSES):
                arguments = server.address, range(first, RANKS, PROCESSES), barrier, ids
                (process := context.Process(target=_read, args=arguments)).start()
                stack.callback(process.join)
                stack.callback(process.kill)
            barrier.wait()
            start, cpu = time.monotonic(), server.program.cpu_seconds()
            while (elapsed := time.monotonic() - start) < SECONDS:
                steps.append(np.array(ids))
                if len(steps) % 15 == 1:
                    print(f"{elapsed:4.0f} s, step {len(steps)}: {history[-1].memory >> 20} MiB", file=sys.stderr)
                time.sleep(max(0.0, start + len(steps) * STEP_SECONDS - time.monotonic()))
                barrier.wait()
                barrier.wait()
            cores = (server.program.cpu_seconds() - cpu) / elapsed
        with riffle.Stream(RECIPE_NAME, RANKS * BATCH_SIZE, server=server.address) as alone:
            wrong = sum(not np.array_equal(step, batch["id"]) for step, batch in zip(steps, alone, strict=False))

    name = f"{RANKS:,} streams for {SECONDS / 60:g} minutes"
    detail = f"--memory {BUDGET_GIB}GiB; {start - opening:.0f} s until all had a batch"
    yield Figure(f"{name}: server memory, GiB", peak_gibibytes(history), "at most", BUDGET_GIB, detail)
    detail = f"of {len(steps)} steps, which made {len(steps) * len(ids) / (5 * TEXT_ROWS):.2f} passes over 4.8 GiB"
    yield Figure(f"{name}: steps that differ from one rank's", wrong, "at most", 0, detail)
    yield Figure(f"{name}: cores that the server used", cores, detail=f"at {len(steps) / elapsed:.2f} steps a second")
