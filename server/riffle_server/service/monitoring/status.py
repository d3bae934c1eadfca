"""Answers Status, for the call, the page and the metrics alike."""

from __future__ import annotations

import asyncio
import functools
import time

from riffle import RiffleError
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.access.grants import Grant
from riffle_server.service.jobs.jobs import JobKey
from riffle_server.service.jobs.places import describe_job
from riffle_server.service.jobs.pruning import MOST_JOBS
from riffle_server.service.jobs.records import read_jobs
from riffle_server.service.requests import sendable
from riffle_server.service.state import ServerState

_STORE_SECONDS = 5.0


async def server_status(state: ServerState, grant: Grant, stored_jobs: int) -> pb.StatusReply:
    """A failing store only adds a warning: that is when an operator needs the rest most."""
    loop, reply = asyncio.get_running_loop(), pb.StatusReply()
    consumers = {key: seen for key, seen in state.jobs.recent_consumers().items() if grant.allows(key[0])}
    stored: dict[JobKey, list[pb.JobStatus]] = {}
    if most := min(stored_jobs, MOST_JOBS):
        reading = loop.run_in_executor(state.record_readers, read_jobs, state.catalog.store, grant.allows, most)
        try:
            stored = await asyncio.wait_for(reading, _STORE_SECONDS)
        except (RiffleError, TimeoutError) as error:
            cause = str(error) or f"The state store gave no answer in {_STORE_SECONDS:g} seconds."
            reply.warnings.append(sendable(f"Stored jobs are left out. {cause}"))

    def describe() -> list[pb.JobStatus]:
        keys = stored.keys() | consumers.keys()
        jobs = (describe_job(key, consumers.get(key, ()), stored.get(key, ()), live=True) for key in keys)
        return sorted((split for splits in jobs for split in splits), key=_open_first)

    reply.jobs.extend(await loop.run_in_executor(state.describers, describe))
    reply.server.CopyFrom(_load(state))
    return reply


def _open_first(job: pb.JobStatus) -> tuple[float, str, str, str]:
    heard_at = max(float("inf") if each.connected else each.heard_at for each in job.consumers)
    return -heard_at, job.recipe, job.job, job.split


def _load(state: ServerState) -> pb.ServerStatus:
    blocks, disk = state.blocks, state.catalog.cache
    samples, sent, read, requests, retries, decoded = state.rates.per_second(state.totals())
    return pb.ServerStatus(
        version=_version(),
        uptime_seconds=time.monotonic() - state.started_at,
        consumers=len(state.reads),
        max_consumers=state.max_consumers,
        samples_per_second=samples,
        sent_bytes_per_second=sent,
        storage_bytes_per_second=read,
        storage_requests_per_second=requests,
        storage_retries_per_second=retries,
        decoded_blocks_per_second=decoded,
        block_memory_bytes=blocks.used,
        block_memory_limit_bytes=blocks.limit,
        disk_cache_bytes=disk.used,
        disk_cache_limit_bytes=disk.limit,
        cache_is_full=blocks.is_full,
    )


@functools.cache
def _version() -> str:
    from importlib.metadata import version

    return version("riffle-data")
