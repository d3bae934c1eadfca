"""Data in an S3 store, behind a link that is slow to answer or narrow."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median
from urllib.parse import urlsplit

import numpy as np

import riffle
from benchmarks.corpora import EQUAL_BLOCK_ROWS, EQUAL_BLOCKS, corpus
from benchmarks.loaders import BY_KEY, contender, riffle_contender
from benchmarks.measuring import Contender, measure
from benchmarks.processes import Failed, Program
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME, data_of, recipe_for
from tests.support.s3 import S3Server

DELAY_SECONDS = 0.05
LINK_BYTES_PER_SECOND = 20e6
REPLICAS = 4


def link_to(store: S3Server, stack: ExitStack, delay: float = 0, bytes_per_second: float = 0) -> str:
    """The URL of a new proxy to the store."""
    command = [sys.executable, "-m", "benchmarks.link", urlsplit(store.endpoint).port, delay, bytes_per_second]
    return f"http://127.0.0.1:{stack.enter_context(closing(Program(command))).listen(30)}"


def slow_store(run: Run) -> Iterator[Figure]:
    """Every round starts new processes with empty caches. The link with no delay passes through the proxy too."""

    def served(storage: dict[str, str]) -> Contender:
        return riffle_contender("text", Setup(recipe_for("text", url, storage=storage)))

    def datasets(storage: dict[str, str], workers: int) -> Contender:
        peer = contender(BY_KEY["text/datasets-streaming-batches"], run.work)
        options = {name: storage[name] for name in ("endpoint_url", "key", "secret")}
        environment = store.env | {"AWS_ENDPOINT_URL": storage["endpoint_url"]}  # for any call that drops the options
        return replace(peer, arguments={"data": url, "workers": workers, "storage": options}, environment=environment)

    def link(delay: float) -> dict[str, str]:
        return store.options | {"endpoint_url": link_to(store, stack, delay)}

    def rate(one: Contender) -> float:
        return measure([one], replace(run.timing, rounds=1))[0].rate

    with S3Server() as store, ExitStack() as stack:
        url, near, far = store.upload(data_of("text", run.work)), link(0), link(DELAY_SECONDS)
        # Workers wait side by side, so the better count on this link need not be the better count on a disk.
        tried = {workers: rate(datasets(far, workers)) for workers in (0, 2)}
        workers = max(tried, key=tried.__getitem__)
        near_rates, far_rates, peer_rates = [], [], [tried[workers]]
        for number in range(run.timing.rounds):
            near_rates.append(rate(served(near)))
            far_rates.append(rate(served(far)))
            if number:
                peer_rates.append(rate(datasets(far, workers)))
        peer_near = rate(datasets(near, workers))

    ours_near, ours, theirs = map(median, (near_rates, far_rates, peer_rates))
    name = f"text from S3, {DELAY_SECONDS * 1000:.0f} ms added"
    detail = f"{ours:,.0f} and {ours_near:,.0f} a second"
    yield Figure(f"{name}: rate over that with none added", ours / ours_near, "at least", 0.7, detail)
    detail = (
        f"{ours:,.0f} and {theirs:,.0f} a second ({workers} workers; {peer_near:,.0f} in one round with none added)"
    )
    yield Figure(f"{name}: rate over datasets streaming", ours / theirs, "at least", 3, detail)


def replicas(run: Run) -> Iterator[Figure]:
    """One whole pass from empty caches, so nothing that was read before the clock started is counted."""

    def one_pass(count: int) -> tuple[np.ndarray, float, list[float]]:
        """The ids in order, the bytes a second, and the share of the data that each replica read."""
        with ExitStack() as stack:
            links = [link_to(store, stack, bytes_per_second=LINK_BYTES_PER_SECOND) for _ in range(count)]
            setups = [replace(setup, environment=store.env | {"AWS_ENDPOINT_URL": link}) for link in links]
            servers = [stack.enter_context(serve(one)) for one in setups]
            addresses = ",".join(server.address for server in servers)
            stream = stack.enter_context(riffle.Stream(RECIPE_NAME, 256, server=addresses))  # this waits for the scans
            start = time.monotonic()
            ids = np.concatenate([batch["id"] for batch in stream])
            return ids, size / (time.monotonic() - start), [server.reads().bytes / size for server in servers]

    folder = corpus("equal-blocks", run.work)
    size = sum(shard.stat().st_size for shard in folder.iterdir())
    with S3Server() as store:
        setup = Setup({"sources": [{"path": f"{store.upload(folder)}/"}]}, flags=(), tcp=True, metrics=True)
        (alone_ids, alone, _), (together_ids, together, shares) = one_pass(1), one_pass(REPLICAS)
    if not np.array_equal(np.sort(alone_ids), np.arange(EQUAL_BLOCKS * EQUAL_BLOCK_ROWS)):
        raise Failed("one epoch did not hold each row once")
    if not np.array_equal(alone_ids, together_ids):
        raise Failed("the replicas gave another order than one server")
    if not 0.8 < alone / LINK_BYTES_PER_SECOND < 1.02:
        raise Failed(f"one server read {alone / 1e6:.1f} MB a second, so its link was not what limited it")
    detail = f"{together / 1e6:.1f} and {alone / 1e6:.1f} MB a second, on links of {LINK_BYTES_PER_SECOND / 1e6:g}"
    detail += "; the replicas read " + ", ".join(f"{share:.0%}" for share in shares) + " of the data"
    yield Figure(f"{REPLICAS} replicas with capped links: rate over one's", together / alone, "at least", 3.6, detail)
