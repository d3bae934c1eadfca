"""More consumers, and more data."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

import riffle
from benchmarks.corpora import corpus
from benchmarks.loaders import riffle_contender
from benchmarks.measuring import Contender, measure
from benchmarks.processes import Failed
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME, TEXT, TEXT_ROWS, WEIGHTS, data_of, recipe_for

BUDGET_GIB = 2


def many_consumers(run: Run) -> Iterator[Figure]:
    def job(world_size: int, processes: int) -> Contender:
        arguments = {"workload": "text", "world_size": world_size, "processes": processes}
        setup = Setup(recipe_for("text", data_of("text", run.work)))
        return Contender("benchmarks.streams:ranks_in_step", arguments, setup=setup)

    one, many = measure([job(1, processes=1), job(64, processes=4)], run.timing)
    detail = f"{many.rate:,.0f} and {one.rate:,.0f} a second"
    yield Figure("64 consumers of one job: rate over one consumer's", many.rate / one.rate, "at least", 0.8, detail)


def ten_times_the_data(run: Run) -> Iterator[Figure]:
    folders = data_of("text", run.work), corpus("text-ten-times", run.work)
    setups = [Setup(recipe_for("text", folder), ["--reread", "--memory", f"{BUDGET_GIB}GiB"]) for folder in folders]
    small, large = measure([riffle_contender("text", setup) for setup in setups], run.timing)
    detail = f"{large.rate:,.0f} and {small.rate:,.0f} a second"
    yield Figure("10 times the data: change in rate, %", 100 * abs(large.rate / small.rate - 1), "at most", 20, detail)
    detail = f"{small.server_peak_bytes / 2**30:.2f} GiB with the original data; the target is the budget"
    yield Figure(
        "10 times the data: server memory, GiB", large.server_peak_bytes / 2**30, "at most", BUDGET_GIB, detail
    )


def one_read_for_all_ranks(run: Run) -> Iterator[Figure]:
    """What the server reads, its scan included, while eight ranks go through one epoch of each row once."""
    text, ranks, ids = data_of("text", run.work), 8, []
    recipe = {"sources": [{"name": name, "path": str(text / name)} for name in WEIGHTS]}
    with serve(Setup(recipe, flags=())) as server, ExitStack() as stack:
        before = server.program.bytes_read()
        streams = [
            riffle.Stream(RECIPE_NAME, TEXT.batch_size, server=server.address, rank=rank, world_size=ranks)
            for rank in range(ranks)
        ]
        for step in zip(*map(stack.enter_context, streams), strict=True):
            ids += [batch["id"][batch.valid] for batch in step]
        read = server.program.bytes_read() - before
    size = sum(shard.stat().st_size for shard in text.glob("*/*.parquet"))
    if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(TEXT_ROWS)):
        raise Failed("the ranks did not get each row once")
    if read < 0.95 * size:
        raise Failed(f"only {read:,} of {size:,} bytes went through read calls, so their count proves nothing")
    detail = f"{read / 1e6:,.0f} MB and {size / 1e6:,.0f} MB"
    yield Figure("8 ranks: bytes read over the data's bytes", read / size, "at most", 1.05, detail)
