"""Writes a run's results as JSON and as Markdown."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.results import Figure, Row, Run
from benchmarks.workloads import WORKLOADS

LEGEND = """\
`riffle` is on a unix socket and `riffle-tcp` on loopback. Both keep no decoded block from one pass to the next, while
`riffle-all-cached` keeps them all. Loaders in italics are plain loops: they show the limit, and set no target.
CPU time and memory are those of all processes, servers included. Memory is the peak of proportional private and shared
memory, without mapped files. The first batch is timed once, from the start of the first process, imports included."""


def write_report(run: Run, about: Mapping[str, Any], out: Path) -> str:
    """`about` has the command, the machine, the versions and the run's length. Returns the Markdown."""
    rows = {key: _record(row) for key, row in run.rows.items()}
    figures = [{**asdict(figure), "met": figure.met} for figure in run.figures]
    results = {**about, "timing": asdict(run.timing), "rows": rows, "figures": figures, "failures": run.failures}
    (out / "results.json").write_text(json.dumps(results, indent=2) + "\n")

    parts = ["# Benchmarks", _setting(run, about)]
    if run.figures:
        parts += ["## Targets", _table(["Measure", "Result:", "Target", "Met", "From"], map(_target, run.figures))]
    if run.rows:
        parts += ["## Rates", "![Samples a second for each loader](rates.svg)", LEGEND]
    for name, workload in WORKLOADS.items():
        if ranked := ranked_rows(run, name):
            head = ["Loader", f"{workload.unit.capitalize()} a second:", "Slowest and fastest round:", "Workers:"]
            head += ["CPU s a million:", "MiB:", "First batch, s:", "Conversion, s (CPU s):"]
            parts += [f"### {name}", _table(head, map(_rate, ranked))]
    for name, error in run.failures.items():
        parts += [f"## Failed: {name}", f"```text\n{error.strip()}\n```"]
    markdown = "\n\n".join(parts) + "\n"
    (out / "results.md").write_text(markdown)
    return markdown


def ranked_rows(run: Run, workload: str) -> list[Row]:
    rows = [row for row in run.rows.values() if row.loader.workload == workload]
    return sorted(rows, key=lambda row: -row.measurement.rate)


def _record(row: Row) -> dict[str, Any]:
    return {
        "kind": row.loader.kind,
        "rate": row.measurement.rate,
        "cpu_seconds_per_million": row.measurement.cpu_cost,
        **row.tuning._asdict(),
        **asdict(row.measurement),
        "conversion": row.conversion and asdict(row.conversion),
    }


def _setting(run: Run, about: Mapping[str, Any]) -> str:
    machine, timing = about["machine"], run.timing
    lines = [
        f"Command: `{about['command']}`, which took {about['seconds'] / 60:.1f} minutes",
        "Machine: {cores} cores of {processor}, {memory}, {system}, Python {python}".format_map(machine),
        f"Rates: medians of {timing.rounds} interleaved rounds of {timing.seconds:g} s, after {timing.warm_up:g} s",
    ]
    for side, versions in about["versions"].items():
        lines.append(f"{side}: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    if not machine["quiet"]:
        lines.append("**Other programs were using the machine, so these timings are not to be trusted.**")
    return "\n".join(f"- {line}" for line in lines)


def _target(figure: Figure) -> list[str]:
    target = f"{figure.test} {figure.bound:g}" if figure.test else ""
    met = {True: "met", False: "**missed**", None: ""}[figure.met]
    value = f"{figure.value:,}" if isinstance(figure.value, int) else f"{figure.value:,.2f}"
    return [figure.name, value, target, met, figure.detail]


def _rate(row: Row) -> list[str]:
    seen, conversion = row.measurement, row.conversion
    return [
        {"riffle": "**{}**", "peer": "{}", "floor": "*{}*"}[row.loader.kind].format(row.loader.name),
        f"{seen.rate:,.0f}",
        f"{min(seen.rates):,.0f} to {max(seen.rates):,.0f}",
        f"{row.tuning.workers}, one thread" if row.tuning.threads == 1 else str(row.tuning.workers),
        f"{seen.cpu_cost:,.1f}",
        f"{seen.peak_bytes / 2**20:,.0f}",
        f"{seen.first_batch_seconds:.1f}",
        f"{conversion.wall_seconds:.0f} ({conversion.cpu_seconds:.0f})" if conversion else "none",
    ]


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A heading that ends in a colon marks a column of numbers."""
    rule = ["--:" if heading.endswith(":") else "---" for heading in head]
    lines = [[heading.removesuffix(":") for heading in head], rule, *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
