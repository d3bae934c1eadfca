"""`riffle explain`"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from riffle import CheckpointError, RecipeError
from riffle._wire import checkpoint as _checkpoint
from riffle_server.cli.options import with_resources
from riffle_server.cli.output import json_line, print_lines, print_notes, table
from riffle_server.cli.reading import scan, seed_option, split_option
from riffle_server.inspect.history import History, Visit
from riffle_server.inspect.origins import Origin, Origins, Row
from riffle_server.run.run_order import within_reach
from riffle_server.run.saved import Saved, as_begun, pins_for, read_checkpoint
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.service.access.recipes import recipe_at
from riffle_server.service.state import Resources
from riffle_server.storage.secrets import redact

Finding = tuple[Visit, Origin]
_LINES_AT_ONCE = 1000
_MOST_CHECKPOINT_BYTES = 32 << 20


def _range(context: click.Context, parameter: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,18})(?::(\d{1,18}))?", re.sub("[_ ]", "", text))
    if not match or not (found := range(int(match[1]), int(match[2] or int(match[1]) + 1))):
        raise click.BadParameter("give one number, or A:B for A up to but not including B, such as 100:110.")
    return found


def _shard_and_row(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(.+):(\d{1,18})", text, re.DOTALL)):
        raise click.BadParameter("give a shard's name or path and a row from 0, such as part-07.jsonl:120.")
    return match[1], int(match[2])


@click.command()
@click.argument("recipe")
@click.option("--checkpoint", metavar="C", help="Any checkpoint of the run, or a file that holds one.")
@click.option("--positions", callback=_range, metavar="A:B", help="What is at positions A up to B.")
@click.option("--steps", callback=_range, metavar="A:B", help="What is in steps A up to B. Needs --checkpoint.")
@click.option("--row", callback=_shard_and_row, metavar="SHARD:N", help="Where a row is seen. Rows count from 0.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
@split_option
@seed_option
@with_resources
def explain(
    recipe: str,
    checkpoint: str | None,
    positions: range | None,
    steps: range | None,
    row: tuple[str, int] | None,
    as_json: bool,
    split: str,
    seed: int | None,
    resources: Resources,
) -> None:
    """Go from positions or steps to shards, rows and token spans, and back.

    RECIPE is a recipe file or a path to data. A packed sequence has one line for each document in it. --row searches
    up to the end of the checkpoint's epoch, or else the first epoch.
    """
    if sum(map(bool, (positions, steps, row))) != 1:
        raise click.UsageError("give one of --positions, --steps and --row.")
    if steps and checkpoint is None:
        raise click.UsageError("--steps needs --checkpoint, which says how large the run's steps are.")
    saved = None if checkpoint is None else _saved(checkpoint)
    try:
        scanned = _scanned_recipe(recipe, split, saved, resources)
        history = History(scanned, saved, seed)
    except CheckpointError as error:
        advice = (
            "\nTo explain a run, give its recipe as it was when the checkpoint was made: no change is accepted here."
        )
        raise CheckpointError(f"{error}{advice * ('accept_changes' in str(error))}") from None
    origins = Origins(scanned, history.seed)
    with within_reach():
        if row:
            findings = _where_seen(scanned, history, origins, *row)
        else:
            wanted = steps or positions or range(0)
            visits = (history.at_steps if steps else history.at_positions)(wanted.start, wanted.stop)
            findings = ((visit, each) for visit in visits for each in origins.of(visit.address, visit.pass_number))
        records = _records(scanned, findings, saved is not None)
        while some := list(islice(records, _LINES_AT_ONCE)):
            print_lines(map(json_line, some) if as_json else _as_table(some))


def _saved(text: str) -> Saved:
    try:
        with Path(text).open("rb") as file:
            raw = file.read(_MOST_CHECKPOINT_BYTES)
    except (OSError, ValueError) as error:
        if not re.fullmatch(r"\W*riffle\d+_[^./]*", text):
            cause = "does not exist" if isinstance(error, FileNotFoundError) else "cannot be read"
            raise CheckpointError(
                f"the file {text[:200]!r} {cause}. Give --checkpoint a checkpoint, or a file that holds one."
            ) from None
    else:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    return read_checkpoint(_checkpoint.decode(text))


def _scanned_recipe(path: str, split: str, saved: Saved | None, resources: Resources) -> ScannedRecipe:
    recipe = recipe_at(path)
    if saved is None:
        return scan(resources.catalog(), recipe, split)
    if click.get_current_context().get_parameter_source("split") is ParameterSource.DEFAULT:
        split = saved.message.split
    # The question is what the run saw, so a change that a resume would accept must not pass here.
    recipe, evaluation = replace(as_begun(recipe, saved), accept_changes=frozenset()), saved.message.evaluation
    return scan(resources.catalog(), recipe, split, evaluation, pins_for(recipe, split, evaluation, saved))


def _where_seen(
    scanned: ScannedRecipe, history: History, origins: Origins, shard: str, number: int
) -> Iterator[Finding]:
    if history.first_position:
        print_notes([f"The checkpoint describes only positions from {history.first_position:,} on."])
    for row in _rows_named(scanned, shard, number):
        why = "`where` or `splits` leaves it out"
        if documents := origins.blocks_of(row):
            why = "it is not drawn in the part of the run that was searched"
            for visit in history.visits(row.source, partial(origins.addresses, row.source, documents)):
                why = ""
                yield from ((visit, each) for each in origins.of(visit.address, visit.pass_number) if each.row == row)
        if why:
            print_notes([f'Row {number:,} of {shard} is not seen in "{scanned.sources[row.source].name}": {why}.'])


def _rows_named(scanned: ScannedRecipe, name: str, number: int) -> list[Row]:
    """In the shard with that path, or else in all whose paths end with `name`."""
    shards = [
        (Row(source, index, number), each.shard.listed.file.path, each.shard.rows)
        for source, snapshot in enumerate(scanned.snapshots)
        for index, each in enumerate(snapshot.reader.shards)
    ]
    spellings = name, f"{name.removesuffix('.bin')}.idx"  # a Megatron pair is listed under its index
    whole = {*spellings, *map(os.path.abspath, spellings)}  # resolving would follow links
    ends = tuple(f"/{spelling}" for spelling in spellings)
    named = [each for each in shards if each[1] in whole] or [each for each in shards if each[1].endswith(ends)]
    if not named:
        raise RecipeError(f'split "{scanned.split}" has no shard {name!r}. Give a name or path such as {shards[0][1]}.')
    if number >= (rows := max(rows for _, _, rows in named)):
        raise RecipeError(f"{name} has {rows:,} rows, counted from 0, so there is no row {number:,}.")
    return [row for row, _, rows in named if number < rows]


def _records(scanned: ScannedRecipe, findings: Iterator[Finding], with_steps: bool) -> Iterator[dict[str, Any]]:
    @cache
    def path(source: int, shard: int) -> str:
        return redact(scanned.snapshots[source].reader.shards[shard].shard.listed.file.path)

    for visit, (row, tokens, offset, eos) in findings:
        record: dict[str, Any] = {"step": visit.step} if with_steps else {}
        record |= {"position": visit.position, "source": scanned.sources[row.source].name, "pass": visit.pass_number}
        record |= {"shard": path(row.source, row.shard), "row": row.number}
        record |= {"tokens": tokens} if tokens else {}
        yield record if offset is None else record | {"offset": offset, "eos": eos}


def _as_table(records: list[dict[str, Any]]) -> list[str]:
    keys = [key for key in max(records, key=len) if key != "eos"]

    def cell(record: dict[str, Any], key: str) -> str:
        if (value := record.get(key)) is None:
            return "-"
        return f"{value[0]}:{value[1]}{' +eos' * record.get('eos', False)}" if key == "tokens" else str(value)

    align = "".join("<" if key in ("source", "shard", "tokens") else ">" for key in keys)
    return table([keys, *([cell(record, key) for key in keys] for record in records)], align)
