"""How much of a training loop's time goes to its data."""

import time
from collections.abc import Iterator

import riffle
from benchmarks.measuring import warm_page_cache
from benchmarks.processes import Failed
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME, SEQUENCE_LENGTH, data_of, recipe_for

BATCH_SIZE, STEP_SECONDS = 8, 0.02


def waiting_for_tensors(run: Run) -> Iterator[Figure]:
    """The clock starts after the first batch. The run is long enough for many spans to arrive."""
    import torch

    warm_page_cache(data := data_of("tokens", run.work))
    steps, getting = round(run.timing.rounds * run.timing.seconds / STEP_SECONDS), 0.0
    setup = Setup(recipe_for("tokens", data))
    with serve(setup) as server, riffle.Stream(RECIPE_NAME, BATCH_SIZE, server=server.address) as stream:
        batches = iter(stream)
        tensors = next(batches).torch("cpu")
        start = time.perf_counter()
        for _ in range(steps):
            time.sleep(STEP_SECONDS)
            asked = time.perf_counter()
            tensors = dict(next(batches).torch("cpu"))
            getting += time.perf_counter() - asked
        elapsed = time.perf_counter() - start
    if any(not torch.is_tensor(one) or one.shape != (BATCH_SIZE, SEQUENCE_LENGTH) for one in tensors.values()):
        raise Failed(f"expected tensors of {BATCH_SIZE} x {SEQUENCE_LENGTH}, but got {tensors}")
    detail = f"{getting / steps * 1000:.2f} ms for {len(tensors)} tensors, over {steps} steps"
    yield Figure(
        "a loop with steps of 20 ms: time spent getting tensors, %", 100 * getting / elapsed, "at most", 1, detail
    )
