"""Riffle's side of the measurements: generators for `benchmarks.consumer`."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing.synchronize import Barrier

import riffle
from benchmarks.workloads import RECIPE_NAME, WORKLOADS


def batches(server: str, batch_size: int, recipe: str = RECIPE_NAME) -> Iterator[riffle.Batch]:
    with riffle.Stream(recipe, batch_size, server=server) as stream:
        yield from stream


def ranks_in_step(server: str, workload: str, world_size: int, processes: int) -> Iterator[int]:
    """One job's ranks, dealt to this process and others. As in training, none starts a step until all have the last."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(processes)
    own, *others = (range(first, world_size, processes) for first in range(processes))
    for ranks in others:
        context.Process(target=_follow, args=(server, workload, ranks, world_size, barrier), daemon=True).start()
    for _ in _steps(server, workload, own, world_size, barrier):
        yield world_size * WORKLOADS[workload].batch_size


def _follow(server: str, workload: str, ranks: range, world_size: int, barrier: Barrier) -> None:
    try:
        for _ in _steps(server, workload, ranks, world_size, barrier):
            pass
    finally:
        barrier.abort()


def _steps(server: str, workload: str, ranks: range, world_size: int, barrier: Barrier) -> Iterator[None]:
    batch_size, touch = WORKLOADS[workload].batch_size, WORKLOADS[workload].touch
    with ExitStack() as stack:
        streams = [
            stack.enter_context(riffle.Stream(RECIPE_NAME, batch_size, server=server, rank=rank, world_size=world_size))
            for rank in ranks
        ]
        for step in zip(*streams, strict=True):
            for batch in step:
                touch(batch)
            if barrier.parties > 1:
                barrier.wait()
            yield
