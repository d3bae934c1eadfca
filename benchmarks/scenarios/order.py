"""The speed of the order, and what a thousand sources cost."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import riffle
from benchmarks.corpora import MANY_SOURCES, corpus
from benchmarks.loaders import BY_KEY, contender, riffle_contender
from benchmarks.measuring import Contender, measure, warm_page_cache
from benchmarks.processes import Failed
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME, TEXT, TEXT_ROWS, data_of, recipe_for

FAR_POSITION = 10**12  # a checkpoint's numbers take more bytes late in a run


def order_contender(sources: int) -> Contender:
    return Contender("benchmarks.positions:blocks_and_rows", {"sources": sources})


def order_alone(run: Run) -> Iterator[Figure]:
    warm_page_cache(data_of("text", run.work))
    plain_loop = replace(contender(BY_KEY["text/floor"], run.work), python=Path(sys.executable))
    contenders = [plain_loop, order_contender(10), order_contender(MANY_SOURCES)]
    floor, few, many = (one.rate for one in measure(contenders, run.timing.halved()))
    detail = f"{few:,.0f} positions and {floor:,.0f} rows a second"
    yield Figure("the order with 10 sources: rate over the text floor's", few / floor, "at least", 20, detail)
    detail = f"{many:,.0f} and {few:,.0f} positions a second"
    yield Figure(
        f"the order with {MANY_SOURCES:,} sources: rate over that with 10", many / few, "at least", 0.2, detail
    )


def many_sources(run: Run) -> Iterator[Figure]:
    """The same files, each as a source of its own and as three sources."""
    folder, name = corpus("text-in-small-shards", run.work), f"{MANY_SOURCES:,} sources"
    warm_page_cache(folder)
    three = recipe_for("text", folder)
    sources = [{"name": f"{path.parent.name}-{path.stem}", "path": str(path)} for path in sorted(folder.glob("*/*"))]
    with tempfile.TemporaryDirectory() as home:
        setup = Setup(three | {"sources": sources}, home=Path(home))
        with serve(setup) as server, riffle.Stream(RECIPE_NAME, TEXT.batch_size, server=server.address) as stream:
            stream.seek(FAR_POSITION // TEXT.batch_size)
            stream.reweight({source["name"]: number for number, source in enumerate(sources, 1)})
            size, names = len(stream.checkpoint()), sum(len(source["name"]) for source in sources)
        each, detail = (size - names) / len(sources), f"{size:,} bytes, with names of {names:,}"
        yield Figure(f"{name}: checkpoint bytes for each, besides its name", each, "at most", 100, detail)
        few, many = measure([riffle_contender("text", one) for one in (Setup(three), setup)], run.timing)
    detail = f"{many.rate:,.0f} and {few.rate:,.0f} a second"
    yield Figure(f"{name}: rate over 3 sources of the same rows", many.rate / few.rate, "at least", 0.5, detail)


def _epoch_seconds(setup: Setup) -> float:
    """The server's CPU time for one epoch, once the stream is open."""
    with serve(setup) as server, riffle.Stream(RECIPE_NAME, TEXT.batch_size, server=server.address) as stream:
        before, samples = server.program.cpu_seconds(), sum(len(batch["id"]) for batch in stream)
        if samples != TEXT_ROWS:
            raise Failed(f"an epoch had {samples:,} samples")
        return server.program.cpu_seconds() - before


def each_once(run: Run) -> Iterator[Figure]:
    """Under `each_once` every source that runs out begins a new phase. The weights differ, so they do so one by one."""
    warm_page_cache(folder := corpus("text-in-small-shards", run.work))
    paths = enumerate(sorted(folder.glob("*/*")), 1)
    sources = [{"name": f"s{number}", "path": str(path), "weight": MANY_SOURCES + number} for number, path in paths]
    with tempfile.TemporaryDirectory() as home:
        setups = [Setup({"sources": sources, **keys}, (), home=Path(home)) for keys in ({"epoch": "each_once"}, {})]
        rounds = [list(map(_epoch_seconds, setups)) for _ in range(run.timing.rounds)]
    once, default = map(median, zip(*rounds, strict=True))
    name = f"{MANY_SOURCES:,} sources: server CPU time of `each_once` over the default epoch's"
    yield Figure(name, once / default, "at most", 2, f"{once:.1f} and {default:.1f} s")
