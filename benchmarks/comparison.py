"""Runs one workload's loaders side by side, and holds Riffle's rate against the peers'."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.loaders import LOADERS, Loader, Tuning, contender, convert, input_of
from benchmarks.measuring import Trial, warm_page_cache
from benchmarks.results import Figure, Row, Run


class Calibration:
    """Each loader's fastest tuning, by its key."""

    def __init__(self, work: Path, *, redo: bool) -> None:
        self._file = work / "calibration.json"
        self._kept = json.loads(self._file.read_text()) if self._file.exists() else {}
        self.best = {} if redo else {key: Tuning(*tuning) for key, tuning in self._kept.items()}

    def keep(self) -> None:
        self._file.write_text(json.dumps(self._kept | self.best))


def compare(loaders: Sequence[Loader], run: Run, calibration: Calibration) -> None:
    """Adds a row to `run` for each loader that lasts through all rounds."""
    for loader in loaders:
        with run.attempt(loader.key):
            input_of(loader, run.work)
    loaders = [loader for loader in loaders if loader.key not in run.failures]
    warm_page_cache(*{input_of(loader, run.work) for loader in loaders})
    with ExitStack() as stack:
        trials: dict[Loader, tuple[Tuning, Trial]] = {}
        for number in range(run.timing.rounds):
            for loader in (loader for loader in loaders if loader.key not in run.failures):
                with run.attempt(loader.key):
                    if number == 0:
                        trials[loader] = _first_round(loader, run, calibration, stack)
                    else:
                        trials[loader][1].run_round(run.timing)
                    rate = trials[loader][1].measurement.rates[-1]
                    print(f"round {number + 1}  {loader.key:36}{rate:12,.0f} a second", file=sys.stderr)
    for loader, (tuning, trial) in trials.items():
        if loader.key not in run.failures:
            conversion = convert(loader, run.work) if loader.converts else None
            run.rows[loader.key] = Row(loader, tuning, trial.measurement, conversion)
            run.save()


def _first_round(loader: Loader, run: Run, calibration: Calibration, stack: ExitStack) -> tuple[Tuning, Trial]:
    """Starts the loader. If its best tuning is not known, tries each and keeps the fastest running."""
    known = calibration.best.get(loader.key)
    trials = {}
    for tuning in [known] if known in loader.tunings else loader.tunings:
        trials[tuning] = stack.enter_context(Trial(contender(loader, run.work, *tuning)))
        trials[tuning].run_round(run.timing)
    best = max(trials, key=lambda tuning: trials[tuning].measurement.rate)
    for tuning in trials.keys() - {best}:
        trials[tuning].close()
    calibration.best[loader.key] = best
    return best, trials[best]


@dataclass(frozen=True)
class Target:
    riffle: str  # a loader's key
    times: float
    rivals: str
    is_rival: Callable[[Loader], bool] = lambda peer: True


TARGETS = (
    Target("text/riffle", 3, "the fastest peer that mixes sources within a batch", lambda peer: peer.mixes),
    Target("text/riffle", 2, "the fastest peer"),
    Target("text/riffle-tcp", 2, "the fastest peer that mixes sources within a batch", lambda peer: peer.mixes),
    Target("tokens/riffle", 2.5, "the fastest library peer"),
    Target("tokens/riffle", 10, "Megatron's loader", lambda peer: peer.name == "megatron"),
    Target("arrays/riffle", 0.8, "the fastest in-process peer", lambda peer: peer.workers == (0,)),
    Target("arrays/riffle-tcp", 1.3, "the best peer that loads in other processes", lambda peer: 0 not in peer.workers),
)


def rate_figures(workload: str, run: Run) -> Iterator[Figure]:
    """A target is judged only if all of its rivals were measured, since the missing one might be the fastest."""
    for target in TARGETS:
        if not (riffle := run.rows.get(target.riffle)) or riffle.loader.workload != workload:
            continue
        peers = [loader for loader in LOADERS if loader.workload == workload and loader.kind == "peer"]
        rivals = [run.rows.get(peer.key) for peer in peers if target.is_rival(peer)]
        if all(rivals):
            best = max(rivals, key=lambda row: row.measurement.rate)
            ours, theirs = riffle.measurement.rate, best.measurement.rate
            detail = f"{ours:,.0f} and {theirs:,.0f} a second ({best.loader.name})"
            yield Figure(f"{target.riffle}: rate over {target.rivals}", ours / theirs, "at least", target.times, detail)
