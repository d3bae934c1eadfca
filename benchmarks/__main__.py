"""Measures Riffle beside its peers, and writes results.json, results.md and a chart.

The first run installs the peers, writes the data and converts it for them: about 15 GB in the work folder.
A missed target is a result. The exit status is 1 only if something could not be measured.
"""

import argparse
import pkgutil
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import environment
from benchmarks.comparison import Calibration, compare, rate_figures
from benchmarks.loaders import BY_KEY, LOADERS, Loader
from benchmarks.measuring import Timing
from benchmarks.report import write_report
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


def main() -> int:
    options = parse()
    run = Run(options.work.resolve(), Timing(options.rounds, options.warm_up, options.seconds))
    loaders = chosen_loaders(set(options.only))
    scenarios = {name: one for name, one in SCENARIOS.items() if name in options.only or not options.only}
    needs_peers = any(one.kind != "riffle" for one in loaders) or any(one.needs_peers for one in scenarios.values())
    run.work.mkdir(parents=True, exist_ok=True)
    if needs_peers:
        environment.install_peers(run.work)
    environment.isolate(run.work)
    for number in signal.SIGTERM, signal.SIGHUP:  # unwind, or stopped loaders would stay behind
        signal.signal(number, signal.default_int_handler)

    start, machine = time.monotonic(), environment.machine()
    if needs_peers:  # or the first peer to start would pay for reading the libraries from disk
        subprocess.run([environment.peers_python(run.work), "-c", "import datasets, torch"], check=True)
    calibration = Calibration(run.work, redo=options.calibrate)
    for workload in WORKLOADS:
        compare([loader for loader in loaders if loader.workload == workload], run, calibration)
    if machine["quiet"] and options.seconds >= Timing.seconds:  # a hasty choice would handicap a peer in later runs
        calibration.keep()
    run.figures += rate_figures(run)
    for name, scenario in scenarios.items():
        print(f"scenario {name}", file=sys.stderr)
        with run.attempt(name):
            run.figures += pkgutil.resolve_name(scenario.function)(run)

    about = {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "seconds": time.monotonic() - start,
        "machine": machine,
        "versions": environment.versions(run.work),
    }
    options.out.mkdir(parents=True, exist_ok=True)
    print(write_report(run, about, options.out))
    if run.rows:
        from benchmarks.chart import draw_chart

        draw_chart(run, options.out)
    print(f"The results are in {options.out}", file=sys.stderr)
    return 1 if run.failures else 0


if __name__ == "__main__":
    sys.exit(main())
