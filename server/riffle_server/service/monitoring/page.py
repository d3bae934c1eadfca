"""The status page. It has no script, and all text enters it through `_tag`, which escapes."""

from __future__ import annotations

import base64
import hashlib
import html
import time
from collections.abc import Sequence
from pathlib import Path

from riffle_server.service.monitoring.logs import printable
from riffle_server.service.monitoring.report import (
    WAITING,
    Report,
    duration,
    loads_of,
    verdict_on,
    warnings_of,
    worst_ranks,
)

_STYLE = Path(__file__).with_suffix(".css").read_text()
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_REFRESH_SECONDS = 5
_MOST_JOBS, _MOST_ROWS = 50, 32


class _Markup(str):
    """Needs no more escaping."""

    __slots__ = ()


def _tag(name: str, /, *children: object, kind: str = "", **attributes: object) -> _Markup:
    named = {"class": kind, **attributes} if kind else attributes
    start = " ".join([name, *(f'{key}="{html.escape(str(value))}"' for key, value in named.items())])
    inner = "".join(each if isinstance(each, _Markup) else html.escape(printable(str(each))) for each in children)
    return _Markup(f"<{start}>{inner}</{name}>")


def render(report: Report) -> str:
    server, jobs = report["server"], report["jobs"]
    about = f"version {server['version']}, up for {duration(server['uptime_seconds'])}"
    loads = (
        _tag("div", _tag("dt", what), _tag("dd", amount, _tag("small", detail)))
        for what, amount, detail in loads_of(server)
    )
    body = _tag(
        "body",
        _tag("header", _tag("h1", "Riffle"), _tag("p", about)),
        _tag("dl", *loads),
        *(_tag("p", warning, kind="warning", role="alert") for warning in warnings_of(report)),
        *([_job(job) for job in jobs[:_MOST_JOBS]] or [_tag("section", "No job has read from this server yet.")]),
        _more(len(jobs) - _MOST_JOBS, "jobs"),
    )
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><title>Riffle</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="refresh" content="{_REFRESH_SECONDS}"><style>{_STYLE}</style></head>{body}</html>'
    )


def _job(job: Report) -> _Markup:
    verdict = verdict_on(job)
    about = f"{job['recipe']} · {job['split']} · step {job['step']:,} · epoch {job['epoch']:,}"
    badge = _tag("span", verdict, kind=f"verdict {verdict.split()[0]}")
    header = _tag("header", _tag("h2", job["job"]), badge, _tag("p", about))
    return _tag("section", header, _tag("div", _ranks(job), _sources(job), kind="tables"))


def _ranks(job: Report) -> _Markup:
    def row(rank: Report) -> list[object]:
        lag, waiting = f"{rank['lag']:,}", f"{rank['waiting']:.0%}"
        return [
            rank["rank"] if rank["connected"] or not job["open"] else _tag("strong", rank["rank"], " (gone)"),
            rank["workers"],
            f"{rank['step']:,}",
            _tag("strong", lag) if job["open"] and rank["lag"] == job["lag"] > rank["workers"] else lag,
            f"{rank['steps_per_second']:,.2f}" if rank["connected"] else "",
            _tag("strong", waiting) if rank["waiting"] > WAITING else waiting if rank["connected"] else "",
            f"{duration(time.time() - rank['heard_at'])} ago",
        ]

    rows = [row(rank) for rank in worst_ranks(job, _MOST_ROWS)]
    table = _table(("Rank", "Workers", "Step", "Lag", "Steps/s", "Waiting", "Heard"), rows)
    return _tag("div", table, _more(job["world_size"] - len(rows), "ranks, with less lag or not seen"))


def _sources(job: Report) -> _Markup:
    largest = sorted(job["sources"], key=lambda each: -each["share_asked"])[:_MOST_ROWS]
    scale = max(max(each["share_asked"], each["share_delivered"]) for each in largest) or 1
    rows = [
        [
            each["name"],
            _bar(each["share_delivered"] / scale, each["share_asked"] / scale),
            f"{each['share_delivered']:.1%}",
            f"{each['share_asked']:.1%}",
            "-" if each["passes"] is None else f"{each['passes']:,.2f}",
        ]
        for each in largest
    ]
    table = _table(("Source", "", "Delivered", "Asked", "Passes"), rows)
    return _tag("div", table, _more(len(job["sources"]) - len(rows), "sources, with smaller shares"))


def _bar(delivered: float, asked: float) -> _Markup:
    return _tag(
        "svg",
        _tag("rect", kind="track", y=2, height=8, rx=2, width="100%"),
        _tag("rect", kind="delivered", y=2, height=8, rx=2, width=f"{delivered:.1%}"),
        _tag("line", kind="asked", y1=0, y2=12, x1=f"{asked:.1%}", x2=f"{asked:.1%}"),
        role="presentation",
    )


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> _Markup:
    head = _tag("tr", *(_tag("th", title, scope="col") for title in titles))
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("table", _tag("thead", head), _tag("tbody", *body))


def _more(count: int, what: str) -> _Markup:
    return _tag("p", f"{count:,} more {what}.", kind="note") if count > 0 else _Markup()
