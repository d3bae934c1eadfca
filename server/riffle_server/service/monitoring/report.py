"""A StatusReply as plain values, with lags and passes worked out. `riffle status --json` prints just this."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message

from riffle.v1 import riffle_pb2 as pb
from riffle_server.recipe.sizes import format_size

Report = dict[str, Any]
WAITING = 0.05  # a loop that waits for more than this share of its time is held up by its data


def report_of(reply: pb.StatusReply) -> Report:
    jobs = [_job(job) for job in reply.jobs]
    return {"server": _fields(reply.server), "jobs": jobs, "warnings": list(reply.warnings)}


def ranks_of(job: Report) -> list[Report]:
    """Each rank stands where its furthest worker does."""
    workers: dict[int, list[Report]] = {}
    for consumer in job["consumers"]:
        workers.setdefault(consumer["rank"], []).append(consumer)
    return [
        {
            "rank": rank,
            "workers": len(own),
            "step": max(each["step"] for each in own),
            "lag": min(each["lag"] for each in own),
            "connected": any(each["connected"] for each in own),
            "heard_at": max(each["heard_at"] for each in own),
            "steps_per_second": max(each["steps_per_second"] for each in own),
            "waiting": _waiting(own),
        }
        for rank, own in workers.items()
    ]


def worst_ranks(job: Report, most: int) -> list[Report]:
    """Those that most need a look, in order of rank."""
    ranks = sorted(ranks_of(job), key=lambda each: (each["connected"], -each["lag"], -each["waiting"]))
    return sorted(ranks[:most], key=lambda each: each["rank"])


def verdict_on(job: Report) -> str:
    if not job["open"]:
        return "closed"
    return "waiting for data" if job["waiting"] > WAITING else "fed"


def loads_of(server: Report) -> list[tuple[str, str, str]]:
    """The server's figures for people: what, how much, and a detail."""

    def size(name: str) -> str:
        return format_size(int(server[name]))

    requests, retries = server["storage_requests_per_second"], server["storage_retries_per_second"]
    return [
        ("Consumers", f"{server['consumers']:,}", f"of {server['max_consumers']:,}"),
        ("Sent", f"{size('sent_bytes_per_second')}/s", f"{server['samples_per_second']:,.0f} samples/s"),
        ("Storage", f"{size('storage_bytes_per_second')}/s", f"{requests:,.1f} reads/s, {retries:,.1f} retries/s"),
        (
            "Blocks in memory",
            size("block_memory_bytes"),
            f"of {size('block_memory_limit_bytes')}, {server['decoded_blocks_per_second']:,.1f} decoded/s",
        ),
        ("Cache on disk", size("disk_cache_bytes"), f"of {size('disk_cache_limit_bytes')}"),
    ]


def warnings_of(report: Report) -> list[str]:
    full = "Blocks in use fit neither in memory nor on disk, and are read again and again. Raise --memory or --disk."
    return [*report["warnings"], *[full] * report["server"]["cache_is_full"]]


def duration(seconds: float) -> str:
    units = ((86_400, "d"), (3600, "h"), (60, "min"))
    length, unit = next((each for each in units if seconds >= 2 * each[0]), (1, "s"))
    return f"{max(seconds, 0) // length:.0f} {unit}"


def _fields(message: Message, *names: str) -> Report:
    """The named fields, or else all."""
    return {name: getattr(message, name) for name in names or [field.name for field in message.DESCRIPTOR.fields]}


def _job(job: pb.JobStatus) -> Report:
    places = [_place(job, place) for place in job.places]
    connected = [each for each in job.consumers if each.connected]
    lead = max(connected or job.consumers, key=lambda each: each.step)
    consumers = [
        _fields(each, "rank", "worker", "workers", "step")
        | {"lag": max(0, lead.step - each.step)}
        | _fields(each, "connected", "heard_at", "steps_per_second", "waiting")
        | {"place": places[each.place]}
        for each in job.consumers
    ]
    sources = [
        _fields(source) | {"passes": drawn / source.samples if source.samples else None if drawn else 0.0}
        for source, drawn in zip(job.sources, job.places[lead.place].drawn, strict=True)
    ]
    report = _fields(job, "recipe", "job", "split", "evaluation", "world_size") | {
        "open": bool(connected),
        "step": lead.step,
        "epoch": job.places[lead.place].epoch,
        "lag": 0,
        "waiting": 0.0,
        "sources": sources,
        "consumers": consumers,
    }
    ranks = ranks_of(report)
    return report | {name: max(rank[name] for rank in ranks) for name in ("lag", "waiting")}


def _place(job: pb.JobStatus, place: pb.Place) -> Report:
    def within_pass(drawn: int, size: int) -> Report:
        """A lazy source has no size. Its offset counts all that it has given."""
        number, offset = divmod(drawn, size) if size else (None if drawn else 0, drawn)
        return {"pass": number, "offset": offset}

    sources = [
        {"name": source.name} | within_pass(drawn, source.samples)
        for source, drawn in zip(job.sources, place.drawn, strict=True)
    ]
    return _fields(place, "step", "position", "epoch") | {"sources": sources}


def _waiting(workers: Iterable[Report]) -> float:
    shares = [each["waiting"] for each in workers if each["connected"]]
    return float(sum(shares) / max(len(shares), 1))
