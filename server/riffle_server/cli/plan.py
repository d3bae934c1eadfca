"""`riffle plan`"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from decimal import Decimal, InvalidOperation
from pathlib import Path

import click

from riffle import RecipeError
from riffle_server.blocks.budget import Budget, window_bytes
from riffle_server.catalog.lazy.estimates import estimate
from riffle_server.cli.options import with_resources
from riffle_server.cli.output import json_line, print_lines, print_notes, printable, table
from riffle_server.cli.reading import scan, seed_option, split_option, with_bar
from riffle_server.inspect.columns import Column, LeftOut, banned_by_source, columns_by_source
from riffle_server.inspect.forecast import Forecast, SourceForecast, Window
from riffle_server.inspect.partitions import Bucket, Reading, buckets_of, reading_by_source
from riffle_server.inspect.tokens import Loss, loss_by_source
from riffle_server.order.constants import MIN_DEFAULT_WINDOW
from riffle_server.recipe.sizes import format_size
from riffle_server.service.access.recipes import recipe_at
from riffle_server.service.state import Resources
from riffle_server.storage.secrets import redact

_MANY_PASSES = 4  # beyond about this many, a repeated sample teaches a model much less than a new one
_BATCHES_IN_WINDOW = 10  # with fewer, consecutive batches are largely the same few blocks
_SAMPLES_FROM_BLOCK = 8  # in one step. In the experiment of docs/scaling.md, this many raise the loss by 1.7%
_MANY_READS = 2  # times what is delivered
_NAMES_SHOWN = 5
_COLUMNS_SHOWN = 40
_MOST_SAMPLES = 10**18


@dataclass(frozen=True, slots=True)
class Plan:
    """Its fields are the keys of `--json`."""

    sources: list[SourceForecast]
    samples: int  # the budget
    steps: int | None  # None without a batch size. With buckets, those of a run on one rank
    epoch_samples: int | None  # in the first epoch; None if it is endless
    by: str
    window_bytes: int
    warnings: list[str]
    columns: dict[str, list[Column]]  # by source
    left_out: dict[str, LeftOut]  # by source
    notes: list[str]  # from the listing and the scan, such as which files were passed over
    loss: dict[str, Loss]  # by source, where it has a mask or documents that are too long
    shards: int  # the members of a partition share theirs
    buckets: list[Bucket]
    reading: dict[str, Reading]  # by source, where it has a partition or buckets
    banned: dict[str, int]  # rows by source, where it has any


def _count(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    try:
        if text is None:
            return None
        if 1 <= (number := Decimal(text)) <= _MOST_SAMPLES and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise click.BadParameter("give a whole number from 1 to 1e18, such as 50000 or 2.5e9.")


@click.command()
@click.argument("recipe")
@click.option("--samples", callback=_count, metavar="N", help="The run's budget.  [default: one epoch]")
@click.option("--batch-size", callback=_count, metavar="N", help="The samples in one step, over all ranks.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw shares and passes: PNG, SVG, PDF.")
@split_option
@seed_option
@with_resources
def plan(
    recipe: str,
    samples: int | None,
    batch_size: int | None,
    as_json: bool,
    plot: Path | None,
    split: str,
    seed: int | None,
    resources: Resources,
) -> None:
    """Show sizes, shares, passes, columns, shuffle quality and memory, before training.

    RECIPE is a recipe file or a path to data.
    """
    if plot:
        from riffle_server.cli.plot import Picture

        picture = Picture(plot)  # before the scan, which may be long
    catalog = resources.catalog()
    scanned = scan(catalog, recipe_at(recipe), split)
    estimates = with_bar(lambda progress: {at: estimate(each, progress) for at, each in scanned.lazy.items()})
    forecast = Forecast(scanned, seed, estimates)
    result = _plan(forecast, resources, samples, batch_size)
    print_lines(
        [json_line(asdict(result))] if as_json else _report(result, forecast.scanned_recipe.recipe.name, resources)
    )
    print_notes(f"Warning: {warning}" for warning in result.warnings)
    if plot:
        picture.draw(forecast, result.samples)


def _plan(forecast: Forecast, resources: Resources, samples: int | None, batch_size: int | None) -> Plan:
    scanned_recipe = forecast.scanned_recipe
    budget = samples or forecast.epoch_samples or sum(leaf.samples for leaf in forecast.leaves) or 1
    sources = forecast.sources(budget)
    buckets, reading = buckets_of(forecast, budget, batch_size), reading_by_source(forecast, budget)
    steps = sum(each.steps for each in buckets) if buckets else batch_size and -(-budget // batch_size)
    return Plan(
        sources,
        budget,
        steps,
        forecast.epoch_samples,
        scanned_recipe.weigher.by,
        window_bytes(forecast.run_order),
        [
            *_about_sources(sources, budget, batch_size or 0),
            *_about_serving(forecast, resources),
            *_about_reading(reading, resources),
        ],
        columns_by_source(scanned_recipe),
        {source.name: _left_out_of(forecast, at) for at, source in enumerate(scanned_recipe.sources)},
        list(map(redact, scanned_recipe.notes)),
        loss_by_source(scanned_recipe, forecast.estimates),
        sum(snapshot.shard_count for snapshot in scanned_recipe.snapshots),
        buckets,
        reading,
        banned_by_source(scanned_recipe),
    )


def _left_out_of(forecast: Forecast, source: int) -> LeftOut:
    found, sampled = LeftOut.of(forecast.scanned_recipe.snapshots[source]), forecast.estimates.get(source)
    return replace(found, rows=sampled.stored_rows - sampled.rows) if sampled else found


def _about_sources(sources: Sequence[SourceForecast], budget: int, batch_size: int) -> Iterator[str]:
    if empty := [each.name for each in sources if each.estimated_from is not None and not each.samples]:
        yield f"the sampled blocks of {_some(empty)} keep no row. Check `where` and `splits`, or set `scan: full`."
    sources = [each for each in sources if each.samples]
    if repeated := sorted((each for each in sources if each.passes > _MANY_PASSES), key=lambda each: -each.passes):
        names = _some([f"{each.name} ({_passes(each.passes)} passes)" for each in repeated])
        yield f"heavy repetition of {names}. Lower the weight or the budget, or limit passes with `unimax`."
    if unreached := [each.name for each in sources if not each.drawn]:
        yield f"{_some(unreached)}: never reached in {budget:,} samples. Raise the weight or the budget."
    weak = [
        f"{each.name} ({each.window.samples:,} samples from {_counted(each.window.blocks, 'block')} at once)"
        for each in sources
        if each.window and each.drawn and _is_weak(each.window, batch_size * each.drawn / budget)
    ]
    if weak:
        yield f"weak shuffle of {_some(weak)}. Raise `shuffle: {{window: ...}}`."
    crowded = [
        f"{each.name} ({in_step:,.0f} samples from {_counted(each.window.blocks, 'block')})"
        for each in sources
        if each.window and not each.window.is_whole
        if (in_step := batch_size * each.drawn / budget) >= _SAMPLES_FROM_BLOCK * each.window.blocks
    ]
    if crowded:
        yield (
            f"few blocks in a step of {_some(crowded)}. If neighbouring rows are alike, that raises the loss. "
            "Raise `shuffle: {window: ...}`, or store the rows shuffled."
        )


def _is_weak(window: Window, samples_in_step: float) -> bool:
    narrow = window.blocks < MIN_DEFAULT_WINDOW or window.samples < _BATCHES_IN_WINDOW * samples_in_step
    return narrow and not window.is_whole


def _about_serving(forecast: Forecast, resources: Resources) -> Iterator[str]:
    budget = Budget(resources.memory)
    try:
        budget.check_fit(forecast.run_order, resources.disk)
    except RecipeError as error:
        yield f"this recipe will not fit. {error}"
    else:
        if window_bytes(forecast.run_order) > budget.blocks:
            yield "the shuffle windows do not fit in memory, so blocks go to disk, which is slower. Raise --memory."
    try:
        forecast.scanned_recipe.columns(single_source=False)
    except RecipeError as error:
        yield str(error)


def _about_reading(by_source: Mapping[str, Reading], resources: Resources) -> Iterator[str]:
    wasteful = {name: each for name, each in by_source.items() if each.uncached > _MANY_READS}
    if (size := sum(each.bytes for each in wasteful.values())) > Budget(resources.memory).blocks + resources.disk:
        names = _some(
            [f"{name} (up to {each.uncached:,.1f} times what it delivers)" for name, each in wasteful.items()]
        )
        yield (
            f"heavy reading of {names}, since members need a block at different times. Raise --memory or --disk to "
            f"hold {format_size(size)}, or store the rows sorted by the partition's column."
        )


def _report(result: Plan, name: str, resources: Resources) -> list[str]:
    sources = result.sources
    rows = [
        [
            each.name,
            *_numbers(each.shards, each.rows, each.tokens, each.samples),
            _percent(each.share),
            f"{each.drawn:,}",
            _passes(each.passes),
            _shuffle(each.window),
        ]
        for each in sources
    ]
    counts = ([each.rows, each.tokens or 0, each.samples] for each in sources)
    all_rows, tokens, samples = map(sum, zip(*counts, strict=True))
    total = ["total", *_numbers(result.shards, all_rows, tokens or None, samples), _percent(1), f"{result.samples:,}"]
    heading = ["source", "shards", "rows", "tokens", "samples", "share", "drawn", "passes", "shuffle"]
    lines = table([heading, *rows, [*total, _passes(result.samples / max(samples, 1)), ""]], "<>>>>>>><")
    rule = "-" * len(lines[0])

    length = f"{result.samples / result.epoch_samples:,.2f} epochs" if result.epoch_samples else "an endless epoch"
    length = "one epoch" if result.samples == result.epoch_samples else length
    steps = f" in {_counted(result.steps, 'step')}{' on one rank' * bool(result.buckets)}" if result.steps else ""
    return [
        f"{printable(name)}: {_counted(result.samples, 'sample')}{steps}, {length}. Shares count {result.by}.",
        "",
        *[lines[0], rule, *lines[1:-1], rule, lines[-1]],
        "",
        "The drawn counts are estimates from the shares.",
        *_estimated(sources),
        f"The shuffle holds {format_size(result.window_bytes)} at once. --memory is {format_size(resources.memory)}.",
        *(_loss(name, each) for name, each in result.loss.items()),
        *(_reading(name, each) for name, each in result.reading.items()),
        *_buckets(result.buckets),
        *_columns(result.columns),
        *_left_out(result.left_out, result.banned),
    ]


def _estimated(sources: Sequence[SourceForecast]) -> Iterator[str]:
    if lazy := {each.name: each.estimated_from for each in sources if each.estimated_from is not None}:
        sample = _counted(sum(lazy.values()), "block")
        yield f"With `scan: lazy`, the sizes of {printable(_some(list(lazy)))} are estimates from a sample of {sample}."


def _loss(name: str, loss: Loss) -> str:
    facts = [] if loss.too_long is None else [f"{_counted(loss.too_long, 'document')} too long for a sequence"]
    if loss.share is not None:
        facts.append(f"{'about ' * loss.is_estimate}{_percent(loss.share)} of the tokens carry loss")
    return f"{printable(name)}: {'; '.join(facts)}."


def _reading(name: str, reading: Reading) -> str:
    line = f"{printable(name)}: reads about {reading.uncached:,.2f} times what it delivers"
    if reading.cached > 0.99 * reading.uncached:
        return f"{line}."
    return f"{line}, or {reading.cached:,.2f} times if its {format_size(reading.bytes)} fit the cache."


def _buckets(buckets: Sequence[Bucket]) -> list[str]:
    if not buckets:
        return []
    rows = [
        [
            f"{each.edge:,g}",
            *_numbers(each.samples, each.drawn, each.batch),
            _percent(each.padding),
            _percent(each.filled),
        ]
        for each in buckets
    ]
    padded = sum(each.drawn * each.edge for each in buckets)
    padding = sum(each.drawn * each.edge * each.padding for each in buckets) / (padded or 1)
    steps = [each.drawn / each.batch for each in buckets]
    filled = sum(count * each.filled for count, each in zip(steps, buckets, strict=True)) / (sum(steps) or 1)
    return [
        "",
        *table([["bucket up to", "samples", "drawn", "batch", "padding", "budget filled"], *rows], ">>>>>>"),
        f"At most {_percent(padding)} is padding, and whole batches fill {_percent(filled)} of the budget.",
    ]


def _columns(by_source: Mapping[str, Sequence[Column]]) -> Iterator[str]:
    """Sources with the same columns share a table."""
    alike: dict[tuple[Column, ...], list[str]] = {}
    for name, columns in by_source.items():
        alike.setdefault(tuple(columns), []).append(name)
    for columns, names in alike.items():
        rows = [["", each.name, each.type, _shape(each.shape)] for each in columns[:_COLUMNS_SHOWN]]
        yield from ("", f"Columns of {printable(_some(names))}:", *(table(rows, "<<<<") if rows else ()))
        if len(columns) > len(rows):
            yield f"  and {len(columns) - len(rows):,} more, which --json lists"


def _left_out(by_source: Mapping[str, LeftOut], banned: Mapping[str, int]) -> list[str]:
    rows = []
    for name, each in by_source.items():
        if each.rows:
            rows.append(["", name, _counted(each.rows, "row"), ", ".join(each.rows_by)])
        if each.columns:
            rows.append(["", name, f"columns: {_some(each.columns)}", ", ".join(each.columns_by)])
    rows += [["", name, _counted(count, "row"), "ban"] for name, count in banned.items()]
    return ["", "Left out, and by which keys:", *table(rows, "<<<<")] if rows else []


def _shape(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]" if shape else ""


def _shuffle(window: Window | None) -> str:
    if window is None:
        return "off"
    return "perfect" if window.is_whole else f"{window.blocks:,} of {window.of_blocks:,} blocks"


def _numbers(*numbers: int | None) -> list[str]:
    return ["-" if number is None else f"{number:,}" for number in numbers]


def _percent(share: float) -> str:
    return "<0.01%" if 0 < share < 0.0001 else f"{share:.2%}"


def _passes(passes: float) -> str:
    return "<0.01" if 0 < passes < 0.01 else f"{passes:,.2f}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _some(names: Sequence[str]) -> str:
    others = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {others:,} more" * (others > 0)
