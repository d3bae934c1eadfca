"""Measures Riffle beside its peers, and writes results.json, results.md and a chart.

The first run installs the peers, writes the data and converts it for them: about 25 GB in the work folder.
Runs into one output folder are merged, and the latest of each measurement counts.
A missed target is a result. The exit status is 1 only if something could not be measured.
"""

import argparse
import os
import pkgutil
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import environment
from benchmarks.comparison import Calibration, compare, rate_figures
from benchmarks.corpora import CORPORA, corpus
from benchmarks.loaders import BY_KEY, LOADERS, Loader, input_of
from benchmarks.measuring import Timing
from benchmarks.report import merge_runs, write_report
from benchmarks.results import Run
from benchmarks.scenarios import SCENARIOS
from benchmarks.workloads import WORKLOADS

LOADER_NAMES = sorted({loader.name for loader in LOADERS})


def parse() -> argparse.Namespace:
    names = {"workloads": WORKLOADS, "loaders": LOADER_NAMES, "scenarios": SCENARIOS}
    epilog = " ".join(f"The {kind} are {', '.join(members)}." for kind, members in names.items())
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    add = parser.add_argument
    only = "workloads, loaders or scenarios to run; `text riffle grain` and `text/riffle text/grain` are the same"
    add("--only", nargs="+", default=[], metavar="NAME", help=only)
    add("--rounds", type=int, default=Timing.rounds, help="rounds to take the median of (%(default)s)")
    add("--warm-up", type=float, default=Timing.warm_up, help="seconds before the first round (%(default)s)")
    add("--seconds", type=float, default=Timing.seconds, help="length of a round (%(default)s)")
    add("--calibrate", action="store_true", help="find each peer's best workers and threads again")
    add("--prepare", action="store_true", help="install the peers, write and convert all data, and measure nothing")
    add("--work", type=Path, default=environment.default_work(), help="keeps data and peers (%(default)s)")
    add("--out", type=Path, default=Path("build/bench"), help="gets the results (%(default)s)")
    options = parser.parse_args()
    if unknown := set(options.only).difference(BY_KEY, *names.values()):
        parser.error(f"unknown name {', '.join(sorted(unknown))}. {epilog}")
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    if options.only and not chosen_loaders(set(options.only)) and not set(options.only) & SCENARIOS.keys():
        parser.error("none of those loaders runs on those workloads")
    return options


def chosen_loaders(only: set[str]) -> list[Loader]:
    workloads, names = only & WORKLOADS.keys(), only & set(LOADER_NAMES)
    if only and not workloads and not names:
        return [loader for loader in LOADERS if loader.key in only]
    workloads, names = workloads or WORKLOADS, names or LOADER_NAMES
    return [one for one in LOADERS if one.key in only or (one.workload in workloads and one.name in names)]


def prepare(work: Path) -> None:
    for loader in LOADERS:
        input_of(loader, work)
    for name in CORPORA:
        corpus(name, work)


def new_run(options: argparse.Namespace, work: Path) -> Run:
    about = {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "began": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "machine": environment.machine(),
        "versions": environment.versions(work),
    }
    file = options.out / "runs" / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.getpid()}.json"
    return Run(work, Timing(options.rounds, options.warm_up, options.seconds), file, about)


def compare_rates(loaders: list[Loader], run: Run, calibration: Calibration) -> None:
    for workload in WORKLOADS:
        compare([loader for loader in loaders if loader.workload == workload], run, calibration)
        for figure in rate_figures(workload, run):
            run.add(figure.name, figure)
        # A hasty choice would handicap a peer in later runs.
        if run.about["machine"]["quiet"] and run.timing.seconds >= Timing.seconds:
            calibration.keep()


def run_scenario(name: str, run: Run) -> None:
    began = time.monotonic()
    print(f"scenario {name}", file=sys.stderr)
    with run.attempt(name):
        for figure in pkgutil.resolve_name(SCENARIOS[name].function)(run):
            run.add(name, figure)
    print(f"scenario {name} took {time.monotonic() - began:.0f} s", file=sys.stderr)


def report(out: Path) -> None:
    write_report(results := merge_runs(out), out)
    if results["rows"]:
        from benchmarks.chart import draw_chart

        draw_chart(results, out)
    print(f"The results are in {out / 'results.md'}", file=sys.stderr)


def main() -> int:
    options = parse()
    work, loaders = options.work.resolve(), chosen_loaders(set(options.only))
    names = options.only or [name for name, scenario in SCENARIOS.items() if scenario.by_default]
    scenarios = [name for name in dict.fromkeys(names) if name in SCENARIOS]
    needs_peers = any(one.kind != "riffle" for one in loaders) or any(SCENARIOS[one].needs_peers for one in scenarios)
    work.mkdir(parents=True, exist_ok=True)
    if needs_peers or options.prepare:
        environment.install_peers(work)
    environment.isolate(work)
    for number in signal.SIGTERM, signal.SIGHUP:  # unwind, or stopped loaders would stay behind
        signal.signal(number, signal.default_int_handler)
    if options.prepare:
        prepare(work)
        return 0

    run = new_run(options, work)
    if needs_peers:  # or the first peer to start would pay for reading the libraries from disk
        subprocess.run([environment.peers_python(work), "-c", "import datasets, torch"], check=True)
    try:
        compare_rates(loaders, run, Calibration(work, redo=options.calibrate))
        for name in scenarios:
            run_scenario(name, run)
    finally:
        run.save()
        report(options.out)
    return 1 if run.failures else 0


if __name__ == "__main__":
    sys.exit(main())
