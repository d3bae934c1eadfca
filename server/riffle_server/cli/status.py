"""`riffle status`"""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence

import click

import riffle
from riffle._wire import DEFAULT_PORT
from riffle_server.cli.output import table
from riffle_server.service.monitoring.logs import printable
from riffle_server.service.monitoring.report import (
    Report,
    duration,
    loads_of,
    report_of,
    verdict_on,
    warnings_of,
    worst_ranks,
)

_WATCH_SECONDS = 2.0
_MOST_ROWS = 16


@click.command()
@click.option(
    "--server",
    "address",
    metavar="ADDRESS",
    envvar="RIFFLE_SERVER",
    default=f"127.0.0.1:{DEFAULT_PORT}",
    help=f"Of several replicas, the first that answers.  [default: RIFFLE_SERVER, or 127.0.0.1:{DEFAULT_PORT}]",
)
@click.option("--json", "as_json", is_flag=True, help="Print everything, with each consumer's place, as one line.")
@click.option("--watch", is_flag=True, help="Ask again every two seconds.")
@click.option(
    "--stored",
    type=click.IntRange(0, 1000),
    metavar="N",
    help="How many of the latest job records to read.  [default: 10, or 100 with --json]",
)
@click.option("--secret", envvar="RIFFLE_SECRET", help="Better set RIFFLE_SECRET, which other users cannot see.")
@click.option("--ca", envvar="RIFFLE_CA", metavar="FILE", help="The authority that signed the server's certificate.")
@click.option("--cert", envvar="RIFFLE_CERT", metavar="FILE", help="This client's certificate, for mutual TLS.")
@click.option("--key", envvar="RIFFLE_KEY", metavar="FILE", help="The key of that certificate.")
def status(address: str, as_json: bool, watch: bool, stored: int | None, **identity: str | None) -> None:
    """Show a server's jobs, consumers, rates and cache."""
    server = riffle.Server(address, patience=None, **identity)
    stored_jobs = (100 if as_json else 10) if stored is None else stored

    def describe() -> str:
        report = report_of(riffle.status(server, stored_jobs=stored_jobs))
        return json.dumps(report) if as_json else "\n".join(map(printable, _lines(report)))

    if not watch:
        return click.echo(describe())
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                text, failed = describe(), False
            except riffle.Unavailable as error:  # a restart is worth watching
                text, failed = printable(str(error)), True
            if sys.stdout.isatty() and not as_json:
                click.clear()
            click.echo(text, err=failed)
            time.sleep(_WATCH_SECONDS)


def _lines(report: Report) -> Iterator[str]:
    server = report["server"]
    yield f"Riffle {server['version']}, up for {duration(server['uptime_seconds'])}"
    yield from (f"  {what:<17}{amount:>11}  {detail}" for what, amount, detail in loads_of(server))
    yield from (f"Warning: {warning}" for warning in warnings_of(report))
    if not report["jobs"]:
        yield from ("", "No jobs.")
    for job in report["jobs"]:
        yield ""
        yield f"{job['job']} ({job['recipe']}, {job['split']}): {verdict_on(job)}, at step {job['step']:,}"
        ranks = [_rank(rank) for rank in worst_ranks(job, _MOST_ROWS)]
        yield from _table(("rank", "workers", "step", "lag", "steps/s", "waiting", "heard"), ranks, job["world_size"])
        sources = [_source(each) for each in sorted(job["sources"], key=lambda each: -each["share_asked"])]
        yield from _table(("source", "delivered", "asked", "passes"), sources[:_MOST_ROWS], len(sources))


def _rank(rank: Report) -> Sequence[str]:
    pace = (f"{rank['steps_per_second']:,.2f}", f"{rank['waiting']:.0%}") if rank["connected"] else ("-", "-")
    counts = (f"{rank[name]:,}" for name in ("rank", "workers", "step", "lag"))
    return *counts, *pace, f"{duration(time.time() - rank['heard_at'])} ago"


def _source(source: Report) -> Sequence[str]:
    shares = (f"{source[name]:.1%}" for name in ("share_delivered", "share_asked"))
    return source["name"], *shares, "-" if source["passes"] is None else f"{source['passes']:,.2f}"


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]], total: int) -> Iterator[str]:
    yield from (f"  {line}" for line in table([titles, *rows], "<".ljust(len(titles), ">")))
    if total > len(rows):
        yield f"  and {total - len(rows):,} more"
