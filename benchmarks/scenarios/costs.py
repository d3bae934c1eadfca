"""What a server pays for each byte, span, position and consumer. These have no targets: they are for sizing."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.calls import BareConsumer, close_all, join_job
from benchmarks.measuring import measure, warm_page_cache
from benchmarks.results import Figure, Run
from benchmarks.scenarios.order import order_contender
from benchmarks.servers import Server, Setup, serve
from benchmarks.workloads import SEQUENCE_LENGTH, TOKENS, data_of, recipe_for

BATCH_SIZE = 8
SPAN_STEPS = (8, 128)  # spans of 256 KiB and 4 MiB
PASS_STEPS = TOKENS // SEQUENCE_LENGTH // BATCH_SIZE
WORLD_SIZE, FIRST_RANKS = 1024, 256


async def _stream(server: Server, span_steps: int) -> np.ndarray:
    """The server's CPU seconds, and the gigabytes and spans that it sent, in a stretch as long as a pass.

    Blocks are read in bursts as windows fill, so a stretch of another length would not hold its share of the reading.
    """
    consumer, totals = await BareConsumer(server.address).start(BATCH_SIZE, span_steps=span_steps), []
    for step in PASS_STEPS // 10, PASS_STEPS // 10 + PASS_STEPS:
        await consumer.take(step)
        totals.append([server.program.cpu_seconds(), consumer.bytes / 1e9, consumer.spans])
    await consumer.close()
    return np.diff(totals, axis=0)[0]


async def _memory_with_few_and_all(server: Server) -> list[int]:
    """The ranks stand at the same step, so the later ones add no block. Larger spans come out of a fixed budget."""
    consumers, memory = [], []
    for ranks in range(FIRST_RANKS), range(FIRST_RANKS, WORLD_SIZE):
        consumers += await join_job(server.address, BATCH_SIZE, ranks, WORLD_SIZE, span_steps=1)
        busy = -1.0
        while (now := server.program.cpu_seconds()) > busy + 0.05:  # until it has run as far ahead as it may
            busy = now
            await asyncio.sleep(1)
        memory.append(server.program.usage().memory)
    await close_all(consumers)
    return memory


class Costs(NamedTuple):
    """In the server's CPU seconds."""

    gigabyte: float
    span: float
    detail: str


def byte_and_span_costs(setup: Setup) -> Costs:
    """Two sizes of span give two equations: CPU time = gigabytes * one cost + spans * the other."""
    measured = []
    for span_steps in SPAN_STEPS:
        with serve(setup) as server:
            measured.append(asyncio.run(_stream(server, span_steps)))
    seconds, amounts = np.array(measured)[:, 0], np.array(measured)[:, 1:]
    detail = "; ".join(f"{cpu:.2f} s for {size:.2f} GB in {spans:,.0f} spans" for cpu, size, spans in measured)
    return Costs(*np.linalg.solve(amounts, seconds).tolist(), detail)


def costs(run: Run) -> Iterator[Figure]:
    warm_page_cache(data := data_of("tokens", run.work))
    found = byte_and_span_costs(setup := Setup(recipe_for("tokens", data), tcp=True))
    name = "cost: server CPU s for each GB of packed uint16 tokens, read and sent over TCP"
    yield Figure(name, found.gigabyte, detail=found.detail)
    yield Figure("cost: server CPU ms for each span", found.span * 1000, detail="from the same two measurements")

    (order,) = measure([order_contender(10)], run.timing.halved())
    yield Figure("cost: CPU ns for each position ordered", order.cpu_cost * 1000, detail="10 sources")

    with serve(setup) as server:
        few, many = asyncio.run(_memory_with_few_and_all(server))
    detail = f"{many >> 20:,} MiB with {WORLD_SIZE:,} and {few >> 20:,} with {FIRST_RANKS}; "
    detail += f"spans of one batch of {BATCH_SIZE} x {SEQUENCE_LENGTH:,} over TCP"
    each = (many - few) / (WORLD_SIZE - FIRST_RANKS) / 1024
    yield Figure("cost: server KiB for each open consumer", each, detail=detail)
