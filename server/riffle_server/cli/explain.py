"""`riffle explain`"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

import click
import numpy as np
from click.core import ParameterSource

from riffle import RecipeError
from riffle_server.catalog.lazy.extents import is_plain
from riffle_server.cli.checkpoints import HELP, accepting_no_change, read_given, scan_as_it_was
from riffle_server.cli.options import with_resources
from riffle_server.cli.output import json_line, print_lines, print_notes, table
from riffle_server.cli.reading import scan, seed_option, split_option
from riffle_server.inspect.history import History, Visit
from riffle_server.inspect.optimizer_steps import OptimizerSteps
from riffle_server.inspect.origins import Origin, Origins, Row
from riffle_server.inspect.texts import Texts
from riffle_server.recipe.paths import is_on_disk
from riffle_server.run.run_order import within_reach
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.service.access.recipes import recipe_at
from riffle_server.service.state import Resources
from riffle_server.stages.clips import ClipsStage
from riffle_server.stages.rows import row_ids, shards_and_rows
from riffle_server.stages.tokens.tokenizer import Tokenizer
from riffle_server.stages.tokens.tokenizer_files import read_tokenizer
from riffle_server.storage.secrets import redact

Finding = tuple[Visit, Origin]
_LINES_AT_ONCE = 1000
_TEXT_SHOWN = 200  # characters, in a table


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
@click.option("--checkpoint", metavar="C", help=HELP)
@click.option("--positions", callback=_range, metavar="A:B", help="What is at positions A up to B.")
@click.option("--steps", callback=_range, metavar="A:B", help="What is in steps A up to B. Needs --checkpoint.")
@click.option("--row", callback=_shard_and_row, metavar="SHARD:N", help="Where a row is seen. Rows count from 0.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
@click.option("--text", "with_text", is_flag=True, help="Print the text of each row or span of tokens.")
@click.option("--tokenizer", metavar="FILE|NAME", help="For --text, where sources hold tokens already.")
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
    with_text: bool,
    tokenizer: str | None,
    split: str,
    seed: int | None,
    resources: Resources,
) -> None:
    """Go from positions or steps to shards, rows and token spans, and back.

    RECIPE is a recipe file or a path to data. A packed sequence has one line for each document in it. --row searches
    up to the end of the checkpoint's epoch, or else the first epoch. With a Trainer's checkpoint, --steps counts
    optimizer steps, as its log does.
    """
    if sum(map(bool, (positions, steps, row))) != 1:
        raise click.UsageError("give one of --positions, --steps and --row.")
    if steps and checkpoint is None:
        raise click.UsageError("--steps needs --checkpoint, which says how large the run's steps are.")
    saved, trainer_state = (None, None) if checkpoint is None else read_given(checkpoint)
    is_split_given = click.get_current_context().get_parameter_source("split") is not ParameterSource.DEFAULT
    with accepting_no_change():
        if saved is None:
            scanned = scan(resources.catalog(), recipe_at(recipe), split)
        else:
            scanned = scan_as_it_was(recipe, saved, split if is_split_given else None, resources)
        history = History(scanned, saved, seed)
    origins = Origins(scanned, history.seed)
    texts = Texts(scanned, _tokenizer(tokenizer) if tokenizer else None) if with_text or tokenizer else None
    optimizer = OptimizerSteps.of(trainer_state, saved.mark.step) if saved and trainer_state else None
    if steps and optimizer:
        steps, asked = optimizer.batches_of(steps), steps
        print_notes([f"Optimizer {_in_words(asked)} took the stream's {_in_words(steps)}."])
    with within_reach():
        if row:
            findings = _where_seen(scanned, history, origins, *row)
        else:
            wanted = steps or positions or range(0)
            visits = (history.at_steps if steps else history.at_positions)(wanted.start, wanted.stop)
            findings = ((visit, each) for visit in visits for each in origins.of(visit.address, visit.pass_number))
        records = _records(scanned, findings, saved is not None, optimizer, texts)
        while some := list(islice(records, _LINES_AT_ONCE)):
            print_lines(map(json_line, some) if as_json else _as_table(some))


def _in_words(steps: range) -> str:
    last = steps.stop - 1
    return f"step {last}" if last == steps.start else f"steps {steps.start} to {last}"


def _tokenizer(name: str) -> Tokenizer:
    return Tokenizer(read_tokenizer(os.path.abspath(name) if is_on_disk(name) else name, {}))  # noqa: PTH100


def _where_seen(
    scanned: ScannedRecipe, history: History, origins: Origins, shard: str, number: int
) -> Iterator[Finding]:
    if history.first_position:
        print_notes([f"The checkpoint describes only positions from {history.first_position:,} on."])
    for row in _rows_named(scanned, shard, number):
        clips = ClipsStage.of(scanned.sources[row.source])
        why = "it is in no clip" if clips else "`where` or `splits` leaves it out"
        # A clip is named by its first row, which may be an earlier one.
        earliest = max(0, row.number - clips.length + 1) if clips else row.number
        firsts = {row._replace(number=first) for first in range(earliest, row.number + 1)}
        if documents := [each for first in sorted(firsts) for each in origins.blocks_of(first)]:
            why = "it is not drawn in the part of the run that was searched"
            for visit in history.visits(row.source, partial(origins.addresses, row.source, documents)):
                why = ""
                yield from (
                    (visit, each) for each in origins.of(visit.address, visit.pass_number) if each.row in firsts
                )
        if why:
            print_notes([f'Row {number:,} of {shard} is not seen in "{scanned.sources[row.source].name}": {why}.'])


def _rows_named(scanned: ScannedRecipe, name: str, number: int) -> list[Row]:
    """In the shard with that path, or else in all whose paths end with `name`."""
    for source, snapshot in scanned.lazy.items():
        if any(each.file.path.endswith(f"/{name}") or each.file.path in _whole(name) for each in snapshot.listed):
            raise RecipeError(
                f'{name} is a shard of "{scanned.sources[source].name}", which has `scan: lazy`, so no index says '
                "where its rows are drawn. Print --positions or --steps with --json, and search that."
            )
    if in_files := [
        Row(source, *map(int, shards_and_rows(each)))
        for source, loose in scanned.loose_files.items()
        for each in loose.ids_named(name, number)
    ]:
        return in_files
    shards = [
        (Row(source, index, number), each.shard.listed.file.path, each.shard.rows)
        for source, snapshot in enumerate(scanned.snapshots)
        for index, each in enumerate(snapshot.reader.shards)
    ]
    spellings = name, f"{name.removesuffix('.bin')}.idx"  # a Megatron pair is listed under its index
    whole = _whole(*spellings)
    ends = tuple(f"/{spelling}" for spelling in spellings)
    named = [each for each in shards if each[1] in whole] or [each for each in shards if each[1].endswith(ends)]
    if not named:
        example = scanned.snapshots[0].listed[0].file.path
        raise RecipeError(f'split "{scanned.split}" has no shard {name!r}. Give a name or path such as {example}.')
    if number >= (rows := max(rows for _, _, rows in named)):
        raise RecipeError(f"{name} has {rows:,} rows, counted from 0, so there is no row {number:,}.")
    return [row for row, _, rows in named if number < rows]


def _whole(*paths: str) -> set[str]:
    return {*paths, *map(os.path.abspath, paths)}  # resolving would follow links


def _records(
    scanned: ScannedRecipe,
    findings: Iterator[Finding],
    with_steps: bool,
    optimizer: OptimizerSteps | None,
    texts: Texts | None,
) -> Iterator[dict[str, Any]]:
    @cache
    def path(source: int, shard: int) -> str:
        return redact(scanned.snapshots[source].listed[shard].file.path)

    optimizer_step = cache(lambda step: None if optimizer is None or step is None else optimizer.step_of(step))
    for visit, origin in findings:
        row, tokens, offset, eos = origin
        record: dict[str, Any] = {"optimizer_step": optimizer_step(visit.step)} if optimizer else {}
        record |= {"step": visit.step} if with_steps else {}
        record |= {"position": visit.position, "source": scanned.sources[row.source].name, "pass": visit.pass_number}
        by_byte = row.source in scanned.lazy and is_plain(scanned.lazy[row.source].listed[row.shard])
        record |= {"shard": path(row.source, row.shard), "byte" if by_byte else "row": row.number}
        if loose := scanned.loose_files.get(row.source):
            (file,), (number,) = loose.of_ids(row_ids(row.shard, np.array([row.number])))
            record |= {"shard": loose.paths[file].as_py(), "row": int(number)}
        record |= {"tokens": tokens} if tokens else {}
        record |= {} if offset is None else {"offset": offset, "eos": eos}
        yield record | {"text": texts.of(visit.address, origin)} if texts else record


def _as_table(records: list[dict[str, Any]]) -> list[str]:
    keys = [key for key in max(records, key=len) if key not in ("eos", "row", "byte")]
    after = keys.index("shard") + 1
    keys[after:after] = [key for key in ("row", "byte") if any(key in record for record in records)]

    def cell(record: dict[str, Any], key: str) -> str:
        if (value := record.get(key)) is None:
            return "-"
        if key == "text":
            return repr(value[:_TEXT_SHOWN]) + "..." * (len(value) > _TEXT_SHOWN)
        return f"{value[0]}:{value[1]}{' +eos' * record.get('eos', False)}" if key == "tokens" else str(value)

    align = "".join("<" if key in ("source", "shard", "tokens", "text") else ">" for key in keys)
    return table([keys, *([cell(record, key) for key in keys] for record in records)], align)
