"""`riffle demo`"""

from __future__ import annotations

import json
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import click

from riffle_server.cli.options import with_resources
from riffle_server.cli.output import print_lines, printable, table
from riffle_server.cli.reading import scan, seed_option, split_option
from riffle_server.cli.rehearsal.corpus import RECIPE, write_corpus
from riffle_server.cli.rehearsal.processes import Processes, Sample
from riffle_server.recipe.parse import recipe_for_data
from riffle_server.run.run_order import Geometry, StreamState, shares_at
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seeker import Seeker
from riffle_server.service.access.recipes import local_path, recipe_at
from riffle_server.service.state import Resources

_LEAST_SAMPLES, _MOST_SAMPLES = 60, 20_000
_MOST_BYTES = 16 << 20
_PACKED_GROWTH = 8  # a client makes several wide columns of each packed token
_SOURCES_SHOWN = 12


class Differences(NamedTuple):
    """How many samples of an interrupted run differ from those of an unbroken run."""

    lost: int
    repeated: int
    misplaced: int

    @classmethod
    def between(cls, unbroken: Sequence[Sample], interrupted: Sequence[Sample]) -> Differences:
        wanted, got = Counter(unbroken), Counter(interrupted)
        misplaced = sum(one != other for one, other in zip_longest(unbroken, interrupted))
        return cls((wanted - got).total(), (got - wanted).total(), misplaced)


@click.command()
@click.argument("recipe", required=False)
@split_option
@seed_option
@with_resources
def demo(recipe: str | None, split: str, seed: int | None, resources: Resources) -> None:
    """Kill a job in mid-epoch, resume it on fewer ranks, and check every sample.

    The demo writes a small corpus of its own, or takes the start of RECIPE. It exits with 1 if any sample differs
    from those of an unbroken run.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that these clean up too, as Ctrl-C does
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="riffle-demo-") as name, closing(Processes(Path(name))) as processes:
        folder = Path(name)
        _say("", _bold("Can a job be killed, and go on exactly where it was with fewer ranks?"), "")
        # Scans of a user's data are worth keeping. Nothing else is.
        cache = resources.cache.absolute() if recipe else folder / "cache"
        resources = replace(resources, state=_absolute(resources.state or str(folder / "state")), cache=cache)
        if recipe is None:
            recipe = str(write_corpus(folder / "corpus"))
            _say("We write a small corpus, and mix it with this recipe:", "", *_indented(RECIPE.splitlines()), "")
        parsed = recipe_at(recipe)
        stream = Seeker(scan(resources.catalog(), parsed, split)).start(Geometry(), seed)
        served = local_path(recipe)
        if parsed == recipe_for_data(recipe):  # a server takes only recipe files
            served = folder / "data.yaml"
            served.write_text(json.dumps({"sources": [_absolute(recipe)]}, ensure_ascii=False), encoding="utf-8")
        unbroken, interrupted = _rehearse(processes, served, resources, stream)
    differences = Differences.between(unbroken, interrupted)
    shares = _shares(stream.run_order.scanned_recipe, interrupted)
    _say("", *_indented(shares), "", *_verdict(len(unbroken), differences), "")
    sys.exit(int(any(differences)))


def _rehearse(
    processes: Processes, recipe: Path, resources: Resources, stream: StreamState
) -> tuple[list[Sample], list[Sample]]:
    """The samples of an unbroken run, and those of a run that is killed and resumed."""
    run_order, total = stream.run_order, _samples_to_take(stream)
    first_size, second_size = min(32, total // 40), min(50, total // 30)
    train = partial(
        processes.train, recipe=recipe.name, split=run_order.scanned_recipe.split, seed=run_order.rules.seed
    )

    server = processes.serve(recipe, resources)
    _step(1, "Serve", f"a server listens on {server}")
    before = train(4, total * 2 // 5, server=server, batch_size=first_size)
    _step(2, "Train", f"4 rank processes take {len(before.samples):,} samples in batches of {first_size}")
    processes.close()
    _step(3, "Crash", f"SIGKILL for all 4 ranks and the server, after step {before.steps:,}")
    _say(f"{'':14}what is left is one checkpoint of {len(before.checkpoint):,} characters: {before.checkpoint[:16]}...")

    server, left = processes.serve(recipe, resources), total - len(before.samples)
    after = train(3, left, server=server, batch_size=second_size, resume=before.checkpoint)
    _step(4, "Resume", f"a new server and 3 ranks take the other {left:,} in batches of {second_size}")
    unbroken = train(1, total, server=server, batch_size=4 * first_size)
    _step(5, "Compare", f"1 rank takes all {total:,} without a break")
    return unbroken.samples[:total], (before.samples + after.samples)[:total]


def _samples_to_take(stream: StreamState) -> int:
    """One epoch, within limits that keep the demo short and leave steps on both sides of the crash."""
    run_order, mark = stream.run_order, stream.mark
    size = run_order.mean_sample_bytes(mark) * (_PACKED_GROWTH if run_order.scanned_recipe.recipe.pack else 1)
    return max(_LEAST_SAMPLES, min(run_order.steps.left(mark), _MOST_SAMPLES, _MOST_BYTES // size))


def _shares(scanned: ScannedRecipe, samples: Sequence[Sample]) -> list[str]:
    counts = Counter(source for source, _ in samples)
    names = [leaf.name for leaf in scanned.leaves]
    sizes = [counts[name] * scanned.sample_size(number) for number, name in enumerate(names)]
    total = sum(sizes)
    rows = [
        (name, f"{float(asked):.1%}", f"{size / total:.1%}", f"{counts[name]:,}", "#" * round(40 * size / total))
        for name, asked, size in zip(names, shares_at(scanned, 0)[-1][1].asked, sizes, strict=True)
    ]
    asked_heading = "asked at first" if scanned.schedule or scanned.recipe.epoch == "each_once" else "asked"
    lines = table([("source", asked_heading, "delivered", "samples", ""), *rows[:_SOURCES_SHOWN]], "<>>><")
    return lines + [f"and {len(rows) - _SOURCES_SHOWN:,} more"] * (len(rows) > _SOURCES_SHOWN)


def _verdict(total: int, differences: Differences) -> list[str]:
    labels = ("samples lost", "samples repeated", "samples out of place")
    counts = _indented(table([(label, f"{count:,}") for label, count in zip(labels, differences, strict=True)], "<>"))
    if any(differences):
        return [*counts, "", _bold("No. The resumed run differs from the unbroken one. Please report this.", "red")]
    return [*counts, "", _bold(f"Yes. All {total:,} samples are those of the unbroken run, in its order.", "green")]


def _absolute(path: str) -> str:
    return path if "://" in path else str(local_path(path))


def _step(number: int, title: str, text: str) -> None:
    _say(f"  {number}. {_bold(title.ljust(9))}{printable(text)}")


def _bold(text: str, colour: str | None = None) -> str:
    return click.style(text, colour, bold=True) if sys.stdout.isatty() else text


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"     {line}" for line in lines]


def _say(*lines: str) -> None:
    print_lines(lines)
