"""Prometheus metrics. They are read off the server's own counts when scraped, so streams pay nothing for them."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from riffle_server.service.monitoring.report import Report
from riffle_server.service.state import ServerState
from riffle_server.storage.counters import COUNTERS

MOST_JOBS = 100  # with series of their own


def exposition(state: ServerState, report: Report) -> bytes:
    """`report` has the jobs that the caller may see."""
    registry = CollectorRegistry()
    registry.register(_Figures(state, report))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Figures(Collector):
    def __init__(self, state: ServerState, report: Report) -> None:
        self._state, self._server = state, report["server"]
        self._jobs = [job for job in report["jobs"] if job["open"]]

    def collect(self) -> Iterator[Metric]:
        yield from (GaugeMetricFamily(f"riffle_{name}", text, value) for name, text, value in self._gauges())
        yield from (CounterMetricFamily(f"riffle_{name}", text, value) for name, text, value in self._counters())
        yield from self._of_jobs()
        build = GaugeMetricFamily("riffle_build_info", "Always 1.", labels=["version"])
        build.add_metric([self._server["version"]], 1)
        yield build
        calls = CounterMetricFamily("riffle_calls", "Calls that have ended.", labels=["method", "code"])
        for labels, count in sorted(self._state.calls_ended.items()):
            calls.add_metric(labels, count)
        yield calls

    def _gauges(self) -> list[tuple[str, str, float]]:
        state, server = self._state, self._server
        return [
            ("jobs", "Open jobs.", len(state.jobs.open)),
            ("consumers", "Open streams.", server["consumers"]),
            ("consumers_limit", "The most open streams allowed.", server["max_consumers"]),
            ("block_memory_bytes", "Decoded blocks in memory.", server["block_memory_bytes"]),
            ("block_memory_limit_bytes", "The memory budget for blocks.", server["block_memory_limit_bytes"]),
            ("block_cache_full", "1 while blocks in use find no room.", server["cache_is_full"]),
            ("disk_cache_bytes", "The size of the cache folder.", server["disk_cache_bytes"]),
            ("disk_cache_limit_bytes", "The budget of the cache folder.", server["disk_cache_limit_bytes"]),
            ("run_ahead_bytes", "Memory set aside for batches on their way.", state.run_ahead.reserved),
        ]

    def _counters(self) -> list[tuple[str, str, float]]:
        state, sent = self._state, self._state.jobs.totals
        return [
            ("sent_samples", "Samples sent to consumers.", sent.samples),
            ("sent_bytes", "Data sent to consumers.", sent.bytes),
            ("bad_samples", "Samples that could not be decoded, and were sent as fillers.", sent.bad_samples),
            ("loop_wait_seconds", "Time for which loops waited for data.", sent.waited_seconds),
            ("blocks_decoded", "Blocks read and decoded.", state.blocks.loads),
            ("storage_read_bytes", "Data read from shards.", COUNTERS.bytes_read),
            ("storage_read_seconds", "Time spent reading shards, over all threads.", COUNTERS.read_seconds),
            ("storage_requests", "Reads of shards that succeeded.", COUNTERS.requests),
            ("storage_retries", "Reads of shards that failed and were tried again.", COUNTERS.retries),
            ("storage_opens", "Local shards opened or mapped.", COUNTERS.opens),
            ("storage_open_seconds", "Time spent opening local shards.", COUNTERS.open_seconds),
            ("state_failures", "Job records that the state store did not take.", state.records.failures),
        ]

    def _of_jobs(self) -> Iterator[Metric]:
        # A split that is read both for training and as an evaluation has one series: the training's.
        jobs: dict[tuple[str, str, str], Report] = {}
        for job in self._jobs:
            if (labels := (job["recipe"], job["job"], job["split"])) not in jobs or not job["evaluation"]:
                jobs[labels] = job | {"connected": sum(each["connected"] for each in job["consumers"])}
        for name, text, field in (
            ("step", "The step of the job's furthest rank.", "step"),
            ("lag_steps", "How far the job's slowest rank is behind its furthest.", "lag"),
            ("consumers", "The job's connected ranks and workers.", "connected"),
            ("wait_ratio", "The share of recent time for which the job's worst-fed rank waited for data.", "waiting"),
        ):
            family = GaugeMetricFamily(f"riffle_job_{name}", text, labels=["recipe", "job_name", "split"])
            for labels in list(jobs)[:MOST_JOBS]:
                family.add_metric(labels, jobs[labels][field])
            yield family
