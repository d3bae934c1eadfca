"""Today's code beside release 1.0, taken from this repository's history. Each runs its own client and server."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.loaders import riffle_contender
from benchmarks.measuring import Contender, Measurement, measure, warm_page_cache
from benchmarks.results import Figure, Run
from benchmarks.scenarios.s3 import DELAY_SECONDS, link_to
from benchmarks.servers import Setup
from benchmarks.workloads import WORKLOADS, data_of, recipe_for
from tests.support.release import Release
from tests.support.s3 import S3Server


def _both(workload: str, setup: Setup, release: Release) -> list[Contender]:
    released = riffle_contender(workload, replace(setup, environment=release.env))
    return [riffle_contender(workload, setup), replace(released, environment=release.env)]


def _figures(name: str, today: Measurement, released: Measurement, least: float) -> Iterator[Figure]:
    def spread(one: Measurement) -> str:
        return f"{one.rate:,.0f} ({min(one.rates):,.0f} to {max(one.rates):,.0f})"

    detail = f"{spread(today)} and {spread(released)} a second"
    yield Figure(f"{name}: rate over release 1.0's", today.rate / released.rate, "at least", least, detail)
    detail = f"{today.cpu_cost:,.1f} and {released.cpu_cost:,.1f} CPU s a million"
    yield Figure(f"{name}: CPU time a sample over release 1.0's", today.cpu_cost / released.cpu_cost, detail=detail)


def workloads(run: Run) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        release = Release(folder)
        for workload in WORKLOADS:
            warm_page_cache(data := data_of(workload, run.work))
            both = _both(workload, Setup(recipe_for(workload, data)), release)
            yield from _figures(workload, *measure(both, run.timing), least=0.95)


def slow_store(run: Run) -> Iterator[Figure]:
    """As in the scenario `s3`, every round starts new processes with empty caches."""
    with tempfile.TemporaryDirectory() as folder, S3Server() as store, ExitStack() as stack:
        release, url = Release(folder), store.upload(data_of("text", run.work))
        for delay in 0, DELAY_SECONDS:
            storage = store.options | {"endpoint_url": link_to(store, stack, delay)}
            both = _both("text", Setup(recipe_for("text", url, storage=storage)), release)
            totals = [Measurement(), Measurement()]
            for _ in range(run.timing.rounds):
                for one, total in zip(both, totals, strict=True):
                    (measured,) = measure([one], replace(run.timing, rounds=1))
                    total.rates += measured.rates
                    total.cpu_costs += measured.cpu_costs
            yield from _figures(f"text from S3, {delay * 1000:.0f} ms added", *totals, least=0.8)
