"""Today's code beside release 1.0, taken from this repository's history. Each runs its own client and server."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

import riffle
from benchmarks.corpora import MANY_SHARDS, corpus
from benchmarks.loaders import riffle_contender
from benchmarks.measuring import Contender, Measurement, measure, warm_page_cache
from benchmarks.processes import Failed
from benchmarks.results import Figure, Run
from benchmarks.scenarios.costs import byte_and_span_costs
from benchmarks.scenarios.s3 import DELAY_SECONDS, link_to
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME, data_of, recipe_for
from tests.support.release import Release
from tests.support.s3 import S3Server

SMALL_WINDOW = "32MiB"


@contextmanager
def _release() -> Iterator[Release]:
    with tempfile.TemporaryDirectory() as folder:
        yield Release(folder)


def _both(workload: str, setup: Setup, release: Release) -> list[Contender]:
    released = riffle_contender(workload, replace(setup, environment=release.env))
    return [riffle_contender(workload, setup), replace(released, environment=release.env)]


def _spread(one: Measurement) -> str:
    return f"{one.rate:,.0f} ({min(one.rates):,.0f} to {max(one.rates):,.0f})"


def _figures(name: str, today: Measurement, released: Measurement, least: float) -> Iterator[Figure]:
    detail = f"{_spread(today)} and {_spread(released)} a second"
    yield Figure(f"{name}: rate over release 1.0's", today.rate / released.rate, "at least", least, detail)
    detail = f"{today.cpu_cost:,.1f} and {released.cpu_cost:,.1f} CPU s a million"
    yield Figure(f"{name}: CPU time a sample over release 1.0's", today.cpu_cost / released.cpu_cost, detail=detail)


def _with_control(run: Run, workload: str, least: float, tcp: bool = False) -> Iterator[Figure]:
    """The release runs twice. The gap between the two is noise, and a gain counts only if it is well outside that."""
    warm_page_cache(data := data_of(workload, run.work))
    with _release() as release:
        both = _both(workload, Setup(recipe_for(workload, data), tcp=tcp), release)
        today, released, control = measure([*both, both[1]], run.timing)
    name = f"{workload} over TCP" if tcp else workload
    yield from _figures(name, today, released, least)
    yield Figure(f"{name}: release 1.0's rate over its own", control.rate / released.rate, detail=_spread(control))
    if workload != "arrays" and not tcp:
        detail = f"{released.peak_bytes >> 20:,} with release 1.0"
        yield Figure(f"{name}: memory of all processes, MiB", today.peak_bytes >> 20, "at most", 1200, detail)


def workloads(run: Run) -> Iterator[Figure]:
    for workload, least in ("text", 1.3), ("tokens", 1.3), ("arrays", 0.95):
        yield from _with_control(run, workload, least)


def over_tcp(run: Run) -> Iterator[Figure]:
    for workload, least in ("tokens", 1.7), ("arrays", 0.95):
        yield from _with_control(run, workload, least, tcp=True)


def small_windows(run: Run) -> Iterator[Figure]:
    warm_page_cache(data := data_of("text", run.work))
    with _release() as release:
        both = _both("text", Setup(recipe_for("text", data, shuffle={"window": SMALL_WINDOW})), release)
        small, released, default = measure(
            [*both, riffle_contender("text", Setup(recipe_for("text", data)))], run.timing
        )
    name = f"text with windows of {SMALL_WINDOW}"
    detail = f"{_spread(small)} and {_spread(default)} a second; {_spread(released)} with release 1.0"
    yield Figure(f"{name}: rate over the default's", small.rate / default.rate, "at least", 0.8, detail)
    detail = f"{released.peak_bytes >> 20:,} with release 1.0"
    yield Figure(f"{name}: memory of all processes, MiB", small.peak_bytes >> 20, "at most", 450, detail)


def spans(run: Run) -> Iterator[Figure]:
    warm_page_cache(data := data_of("tokens", run.work))
    setup = Setup(recipe_for("tokens", data), tcp=True)
    with _release() as release:
        rounds = [
            [byte_and_span_costs(each).span for each in (setup, replace(setup, environment=release.env))]
            for _ in range(run.timing.rounds)
        ]
    today, released = map(median, zip(*rounds, strict=True))
    detail = f"{today * 1000:.2f} and {released * 1000:.2f} ms"
    yield Figure("server CPU time for each span, over release 1.0's", today / released, "at most", 0.25, detail)


def _start_and_pass(setup: Setup) -> float:
    """The server's CPU seconds, from its process's start."""
    with serve(setup) as server, riffle.Stream(RECIPE_NAME, 256, server=server.address) as stream:
        ids = np.concatenate([batch["id"] for batch in stream])
        if not np.array_equal(np.sort(ids), np.arange(stream.sources[0].rows)):
            raise Failed("one epoch did not hold each row once")
        return server.program.cpu_seconds()


def second_start(run: Run) -> Iterator[Figure]:
    warm_page_cache(folder := corpus("small-parquet", run.work) / str(MANY_SHARDS))
    seconds = []
    with _release() as release:
        for environment in {}, release.env:
            with tempfile.TemporaryDirectory() as home:
                setup = Setup({"sources": [{"path": str(folder)}]}, (), home=Path(home), environment=environment)
                with serve(setup) as server:
                    riffle.Stream(RECIPE_NAME, 256, server=server.address).close()
                seconds.append(_start_and_pass(setup))
    name = f"a second start and pass on {MANY_SHARDS:,} Parquet shards: server CPU time over release 1.0's"
    yield Figure(name, seconds[0] / seconds[1], "at most", 0.2, "{:.1f} and {:.1f} s".format(*seconds))


def slow_store(run: Run) -> Iterator[Figure]:
    """As in the scenario `s3`, every round starts new processes with empty caches."""
    with _release() as release, S3Server() as store, ExitStack() as stack:
        url = store.upload(data_of("text", run.work))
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
