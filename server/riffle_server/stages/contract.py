"""The contract that a stage plug-in keeps. It needs no test framework."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from riffle import RiffleError
from riffle._wire.columns import as_array
from riffle_server.formats.contract import BrokenContract, Row, require, same_values
from riffle_server.formats.schema import conform, join_schemas
from riffle_server.order.keys import Ints
from riffle_server.stages.plugins.base import Plugin, RowFilter, RowMap, SampleTransform
from riffle_server.stages.plugins.calls import call_apply, call_keep, reads_of
from riffle_server.stages.plugins.choices import StageChoice
from riffle_server.workers.pool import POOL

_SINGLE_ROWS = 100  # that are tried alone


def check_stage(stage: Plugin, rows: pa.Table | pa.RecordBatch | Iterable[Row], expected: Iterable[Row | bool]) -> None:
    """Raises BrokenContract unless `stage` gives `expected` for these few rows, and by the rules.

    `expected` has an item for each row: whether a filter keeps it, or a dict of the columns that are made. For a
    transform it holds those of an evaluation.
    """
    require(isinstance(stage, RowFilter | RowMap | SampleTransform), "derive from RowFilter, RowMap or SampleTransform")
    require(stage.options.keys() <= set(stage.option_names), "every option must be in `option_names`")
    try:
        options = json.dumps(stage.options, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BrokenContract(f"options must be JSON values: {error}") from None
    kind, batch = type(stage), _as_batch(rows)
    require(kind.__module__ != "__main__" and "<" not in kind.__qualname__, "workers must be able to import the class")
    choice = StageChoice(kind.__name__, options, stage.version, kind, "check_stage")
    for column in reads_of(choice):
        require(column in batch.schema.names, f"`reads` names column {column!r}, which the rows lack")
    try:
        for evaluation in {True, not isinstance(stage, SampleTransform)}:
            _check_repeats(choice, batch, evaluation)
        found, wanted = _results(choice, batch, np.arange(len(batch)), True), list(expected)
    except RiffleError as error:
        raise BrokenContract(str(error)) from error
    require(len(found) == len(wanted), f"there are {len(found)} rows, but {len(wanted)} are expected")
    for number, (each, other) in enumerate(zip(found, wanted, strict=True)):
        require(same_values(each, other), f"row {number} gives {str(each)[:300]} instead of {str(other)[:300]}")


def _as_batch(rows: pa.Table | pa.RecordBatch | Iterable[Row]) -> pa.RecordBatch:
    """In the types that a stage would get."""
    table = pa.table(rows) if isinstance(rows, pa.Table | pa.RecordBatch) else pa.Table.from_pylist(list(rows))
    require(len(table) > 1, "give at least two rows")
    return conform(table.combine_chunks().to_batches()[0], join_schemas([("the rows", table.schema)]))


def _results(choice: StageChoice, rows: pa.RecordBatch, seeds: Ints, evaluation: bool) -> list[Any]:
    if issubclass(choice.kind, RowFilter):
        return list(call_keep(choice, rows).tolist())
    arguments = (seeds.copy(), evaluation) if issubclass(choice.kind, SampleTransform) else ()
    return list(call_apply(choice, rows, *arguments).to_pylist())


def _check_repeats(choice: StageChoice, rows: pa.RecordBatch, evaluation: bool) -> None:
    """Riffle cuts rows into batches as it likes, and gives them to any of its workers."""
    seeds = np.random.default_rng(0).integers(1 << 63, size=len(rows))
    whole = _results(choice, rows, seeds, evaluation)
    again = _results(choice, rows, seeds, evaluation)
    require(same_values(again, whole), "a second call must give the same, so keep no state, and draw only from `seeds`")

    rule = "a row must give the same whichever rows come with it, and in whichever order"
    backwards = np.arange(len(rows))[::-1]
    require(same_values(_results(choice, rows.take(as_array(backwards)), seeds[::-1], evaluation), whole[::-1]), rule)
    for part in (slice(1, None), *(slice(row, row + 1) for row in range(min(len(rows), _SINGLE_ROWS)))):
        require(same_values(_results(choice, rows[part], seeds[part], evaluation), whole[part]), rule)

    elsewhere = POOL.run(_results, (choice, rows, seeds, evaluation), shard="the rows")
    require(same_values(elsewhere, whole), "another process must give the same, so do not use `hash` or a set's order")
