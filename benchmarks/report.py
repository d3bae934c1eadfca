"""Merges the runs in an output folder, and writes the results as JSON and as Markdown."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import Figure
from benchmarks.workloads import WORKLOADS

Record = dict[str, Any]

LEGEND = """\
`riffle` is on a unix socket and `riffle-tcp` on loopback. Both keep no decoded block from one pass to the next, while
`riffle-all-cached` keeps them all. Loaders in italics are plain loops: they show the limit, and set no target.
CPU time and memory are those of all processes, servers included. Memory is the peak of proportional private and shared
memory, without mapped files. The first batch is timed once, from the start of the first process, imports included.
Compare only rates of the same run."""


def merge_runs(out: Path) -> Record:
    """For each loader, target and scenario: what the latest run that tried it found, with that run's number."""
    runs, rows, figures, failures = [], {}, {}, {}
    for number, file in enumerate(sorted((out / "runs").glob("*.json")), 1):
        run = json.loads(file.read_text())
        for name in (*run["rows"], *run["figures"], *run["failures"]):
            for earlier in rows, figures, failures:
                earlier.pop(name, None)
        rows |= {key: {**row, "run": number} for key, row in run.pop("rows").items()}
        failures |= {name: {"error": error, "run": number} for name, error in run.pop("failures").items()}
        for group, found in run.pop("figures").items():
            figures[group] = [{**figure, "met": Figure(**figure).met, "run": number} for figure in found]
        runs.append({"run": number, **run})
    return {"runs": runs, "rows": rows, "figures": figures, "failures": failures}


def write_report(results: Record, out: Path) -> None:
    (out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    figures = [figure for group in results["figures"].values() for figure in group]
    parts = ["# Benchmarks"]
    if figures:
        parts += ["## Targets", _table(["Measure", "Result:", "Target", "Met", "From", "Run:"], map(_target, figures))]
    if results["rows"]:
        parts += ["## Rates", "![Samples a second for each loader](rates.svg)", LEGEND]
    for name, workload in WORKLOADS.items():
        if ranked := ranked_rows(results, name):
            head = ["Loader", f"{workload.unit.capitalize()} a second:", "Slowest and fastest round:", "Workers:"]
            head += ["CPU s a million:", "MiB:", "First batch, s:", "Conversion, s (CPU s):", "Run:"]
            parts += [f"### {name}", _table(head, map(_rate, ranked))]
    for name, failure in results["failures"].items():
        parts += [f"## Failed in run {failure['run']}: {name}", f"```text\n{failure['error'].strip()}\n```"]
    cited = {one["run"] for one in (*figures, *results["rows"].values(), *results["failures"].values())}
    for run in (run for run in results["runs"] if run["run"] in cited):
        parts += [f"## Run {run['run']}", _setting(run)]
    (out / "results.md").write_text("\n\n".join(parts) + "\n")


def ranked_rows(results: Record, workload: str) -> list[Record]:
    rows = [row for row in results["rows"].values() if row["workload"] == workload]
    return sorted(rows, key=lambda row: -row["rate"])


def _setting(run: Record) -> str:
    lines = [
        f"Command: `{run['command']}`, which began at {run['began']} and took {run['seconds'] / 60:.1f} minutes",
        "Machine: {cores} cores of {processor}, {memory}, {system}, Python {python}".format_map(run["machine"]),
        "Rates: medians of {rounds} interleaved rounds of {seconds:g} s, after {warm_up:g} s".format_map(run["timing"]),
    ]
    for side, versions in run["versions"].items():
        lines.append(f"{side}: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    if run["stolen"] > 0.01:
        lines.append(f"The machine's host took {run['stolen']:.0%} of the cores' working time for others")
    if not run["machine"]["quiet"]:
        lines.append("**Other programs were using the machine, so this run's timings are not to be trusted.**")
    return "\n".join(f"- {line}" for line in lines)


def _target(record: Record) -> list[str]:
    figure = Figure(**{key: value for key, value in record.items() if key not in ("met", "run")})
    return [*figure.cells(), str(record["run"])]


def _rate(row: Record) -> list[str]:
    return [
        {"riffle": "**{}**", "peer": "{}", "floor": "*{}*"}[row["kind"]].format(row["name"]),
        f"{row['rate']:,.0f}",
        f"{min(row['rates']):,.0f} to {max(row['rates']):,.0f}",
        f"{row['workers']}, one thread" if row["threads"] == 1 else str(row["workers"]),
        f"{row['cpu_seconds_per_million']:,.1f}",
        f"{row['peak_bytes'] / 2**20:,.0f}",
        f"{row['first_batch_seconds']:.1f}",
        "{wall_seconds:.0f} ({cpu_seconds:.0f})".format_map(row["conversion"]) if row["conversion"] else "none",
        str(row["run"]),
    ]


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A heading that ends in a colon marks a column of numbers."""
    rule = ["--:" if heading.endswith(":") else "---" for heading in head]
    lines = [[heading.removesuffix(":") for heading in head], rule, *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
