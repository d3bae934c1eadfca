"""A thousand consumers on a small memory budget, for twenty minutes. It takes no rate, and needs about one core."""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mean

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from benchmarks.calls import close_all, join_job, take_step
from benchmarks.corpora import corpus
from benchmarks.processes import Failed, peak_gibibytes
from benchmarks.results import Figure, Run
from benchmarks.servers import Server, Setup, serve
from benchmarks.workloads import TEXT_ROWS, recipe_for

CONSUMERS, FEW_CONSUMERS, BATCH_SIZE = 1024, 16, 64
ROWS = 5 * TEXT_ROWS  # 4.8 GiB
SECONDS, STEP_SECONDS = 1200, 5
HEALTH_SECONDS = 5  # an answer that takes longer counts as none


@contextmanager
def _health_checks(address: str) -> Iterator[list[float]]:
    """How long the check of each second took. Infinity stands for one that failed."""
    waits, done = [], threading.Event()

    def check(health: HealthStub) -> None:
        while not done.wait(1):
            began = time.monotonic()
            try:
                serving = health.Check(HealthCheckRequest(), HEALTH_SECONDS).status == HealthCheckResponse.SERVING
            except grpc.RpcError:
                serving = False
            waits.append(time.monotonic() - began if serving else math.inf)

    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        thread = threading.Thread(target=check, args=(HealthStub(channel),))
        thread.start()
        try:
            yield waits
        finally:
            done.set()
            thread.join()


async def _train(server: Server) -> tuple[int, int]:
    """Runs the job. Gives the server's threads while it had few consumers, and the steps taken."""
    with server.program.watched(0.2) as early:
        consumers = await join_job(server.address, BATCH_SIZE, range(FEW_CONSUMERS), CONSUMERS)
        await asyncio.sleep(STEP_SECONDS)
    consumers += await join_job(server.address, BATCH_SIZE, range(FEW_CONSUMERS, CONSUMERS), CONSUMERS)
    # Every tenth stops reading. They do so one by one during the first tenth of the run, so each wants other blocks.
    stalls = {consumer: rank / CONSUMERS * SECONDS / 10 for rank, consumer in enumerate(consumers) if rank % 10 == 0}
    start, steps = time.monotonic(), 1
    while (elapsed := time.monotonic() - start) < SECONDS:
        await take_step([consumer for consumer in consumers if elapsed < stalls.get(consumer, math.inf)], steps)
        if steps % 12 == 0:
            usage = server.program.usage()
            print(f"{elapsed:5.0f} s, step {steps}: {usage.memory >> 20} MiB, {usage.threads} threads", file=sys.stderr)
        await asyncio.sleep(start + steps * STEP_SECONDS - time.monotonic())
        steps += 1
    if ended := sum(not consumer.is_open for consumer in consumers):
        raise Failed(f"the calls of {ended} consumers were ended")
    await close_all(consumers)
    return max(usage.threads for usage in early), steps


def endurance(run: Run) -> Iterator[Figure]:
    """The disk budget is below the data's size too, so blocks keep being read, spilled and dropped."""
    recipe = recipe_for("text", corpus("text-five-times", run.work))
    setup = Setup(recipe, ["--memory", "1GiB", "--disk", "2GiB"], tcp=True)
    with serve(setup) as server, server.program.watched(0.1) as history, _health_checks(server.address) as waits:
        few_threads, steps = asyncio.run(_train(server))
        end = time.monotonic()

    def mean_mebibytes(before: float) -> float:
        return mean(usage.memory for usage in history if before - SECONDS / 20 < usage.time < before) / 2**20

    name, passes = f"{CONSUMERS:,} consumers, a tenth stalled", steps * CONSUMERS * BATCH_SIZE / ROWS
    detail = f"{steps} steps; a machine that is too busy takes fewer, and then the figures below prove less"
    yield Figure(f"{name}: passes over 4.8 GiB", passes, "at least", 2, detail)
    yield Figure(f"{name}: server memory, GiB", peak_gibibytes(history), "at most", 1.5, "--memory 1GiB")
    early, late = mean_mebibytes(end - SECONDS * 3 / 4), mean_mebibytes(end)
    detail = f"means of {early:,.0f} and {late:,.0f} MiB in those minutes"
    yield Figure(f"{name}: growth from minute 5 to minute 20, %", 100 * (late / early - 1), "under", 5, detail)
    threads = max(usage.threads for usage in history)
    detail = f"at most {threads} and {few_threads} threads"
    yield Figure(f"{name}: threads over those with {FEW_CONSUMERS}", threads / few_threads, "at most", 2, detail)
    slowest = max(filter(math.isfinite, waits), default=math.inf)
    detail = f"{len(waits):,} checks; the slowest answer took {slowest:.2f} s"
    yield Figure(f"{name}: health checks unanswered in {HEALTH_SECONDS} s", waits.count(math.inf), "at most", 0, detail)
