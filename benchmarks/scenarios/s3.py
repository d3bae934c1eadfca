"""Text from an S3 store that is slow to answer."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median
from urllib.parse import urlsplit

from benchmarks.loaders import BY_KEY, contender, riffle_contender
from benchmarks.measuring import Contender, measure
from benchmarks.processes import Program
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup
from benchmarks.workloads import data_of, recipe_for
from tests.support.s3 import S3Server

DELAY_SECONDS = 0.05


def slow_store(run: Run) -> Iterator[Figure]:
    """Every round starts new processes with empty caches. The link with no delay passes through the proxy too."""

    def riffle(storage: dict[str, str]) -> Contender:
        return riffle_contender("text", Setup(recipe_for("text", url, storage=storage)))

    def datasets(storage: dict[str, str], workers: int) -> Contender:
        peer = contender(BY_KEY["text/datasets-streaming-batches"], run.work)
        options = {name: storage[name] for name in ("endpoint_url", "key", "secret")}
        environment = store.env | {"AWS_ENDPOINT_URL": storage["endpoint_url"]}  # for any call that drops the options
        return replace(peer, arguments={"data": url, "workers": workers, "storage": options}, environment=environment)

    def link(delay: float) -> dict[str, str]:
        command = [sys.executable, "-m", "benchmarks.delay_proxy", urlsplit(store.endpoint).port, delay]
        proxy = stack.enter_context(closing(Program(command)))
        return store.options | {"endpoint_url": f"http://127.0.0.1:{proxy.listen(30)}"}

    def rate(one: Contender) -> float:
        return measure([one], replace(run.timing, rounds=1))[0].rate

    with S3Server() as store, ExitStack() as stack:
        url, near, far = store.upload(data_of("text", run.work)), link(0), link(DELAY_SECONDS)
        # Workers wait side by side, so the better count on this link need not be the better count on a disk.
        tried = {workers: rate(datasets(far, workers)) for workers in (0, 2)}
        workers = max(tried, key=tried.__getitem__)
        near_rates, far_rates, peer_rates = [], [], [tried[workers]]
        for number in range(run.timing.rounds):
            near_rates.append(rate(riffle(near)))
            far_rates.append(rate(riffle(far)))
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
