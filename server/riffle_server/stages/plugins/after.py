"""`transform` runs plug-ins on samples after the shuffle."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from riffle import DataError, RecipeError
from riffle._wire.columns import VALUES_PER_ROW, VARIES, as_array
from riffle_server.order.keys import Ints, hash_many, key
from riffle_server.recipe.node import Node, suggestion
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Source
from riffle_server.stages.media.decode import Decode, DecodeStage
from riffle_server.stages.media.lists import varies
from riffle_server.stages.plugins.calls import PluginFailed, call_apply, made_by, reads_of, with_columns
from riffle_server.stages.plugins.choices import Choices, StageChoice, parse_choices
from riffle_server.stages.rows import Mask
from riffle_server.stages.samples import SampleBatch, SampleContext, SampleStage
from riffle_server.workers.pool import POOL

Made = tuple[Ints, pa.RecordBatch]  # the places of some samples, and the columns that were made for them


class TransformStage(SampleStage[Choices]):
    key = "transform"
    level = "any"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Choices | None:
        return parse_choices(node, "transform")

    def __init__(self, context: SampleContext) -> None:
        super().__init__(context)
        self._evaluation = context.evaluation
        self._sources: dict[Choices, list[int]] = {}  # those that have the same transforms
        for number, (source, schema) in enumerate(zip(context.sources, context.schemas, strict=True)):
            if choices := self.of(source):
                self._sources.setdefault(choices, []).append(number)
                _check_first(source, schema, choices[0])

    def apply(self, samples: SampleBatch) -> SampleBatch:
        """Each source's transforms get its own columns, whatever those of another source make of them."""
        results: list[Made] = []
        for choices, sources in self._sources.items():
            is_own = np.isin(samples.sources, sources)
            if (plan := _plan(choices, samples.rows.schema, bool(is_own.any()))) is None:
                continue
            (reads, made), places = plan, np.flatnonzero(samples.valid & is_own)
            results.append((places[:0], pa.RecordBatch.from_pylist([], made)))
            if len(places):
                rows = samples.rows.select(reads).take(as_array(places))
                call = choices, rows, samples.seeds[places], self._evaluation, made.names
                parts, causes = POOL.run(_transform, call, shard=f"the stage {choices[0].name!r}", is_one_of_many=True)
                results += [(places[own], batch) for own, batch in parts]
                samples = samples.with_bad({int(places[row]): cause for row, cause in causes.items()})
        for name in {name: None for _, batch in results for name in batch.schema.names}:
            own = [(places, batch[name]) for places, batch in results if name in batch.schema.names]
            column = _merged(samples.rows, name, own, samples.valid)
            marks = {VALUES_PER_ROW: VARIES} if varies(column.type) else None
            samples = samples.with_column(pa.field(name, column.type, metadata=marks), column)
        return samples


def _check_first(source: Source, schema: pa.Schema, choice: StageChoice) -> None:
    """Types are known only once samples are decoded, so the rest is checked then."""
    if "pack" in source.stages:
        raise RecipeError(f"{choice.place}: `transform` works on rows, not on what `pack` gives. Use `map`.")
    decoded = [name for name, _ in (DecodeStage.of(source) or Decode(())).columns]
    for name in set(reads_of(choice)) - {*schema.names, *decoded}:
        raise _lacks(choice, name, schema.names)


def _lacks(choice: StageChoice, name: str, known: list[str]) -> RecipeError:
    return RecipeError(
        f"{choice.place}: the stage {choice.name!r} reads column {name!r}, which a source lacks. "
        f"{suggestion(name, known)}It has: {', '.join(known[:40])}."
    )


def _plan(choices: Choices, schema: pa.Schema, is_needed: bool) -> tuple[list[str], pa.Schema] | None:
    """The columns to send, and those that come back. None for the batch of another source, which lacks some."""
    reads: dict[str, None] = {}
    made: dict[str, pa.Field] = {}
    for choice in choices:
        fields = {field.name: field for field in schema} | made
        for name in reads_of(choice):
            if name not in fields and is_needed:
                raise _lacks(choice, name, list(fields))
            if name not in fields:
                return None
            reads |= {} if name in made else {name: None}
        made |= {field.name: field for field in made_by(choice, pa.schema(fields.values()))}
    return list(reads), pa.schema(made.values())


def _transform(
    choices: Choices, rows: pa.RecordBatch, seeds: Ints, evaluation: bool, names: list[str]
) -> tuple[list[Made], dict[int, str]]:
    """Also why some rows are bad. To find which, it tries each alone."""

    def run(part: slice) -> pa.RecordBatch:
        batch = rows[part]
        for number, choice in enumerate(choices):
            # Its own seeds, or two stages would make the same draws.
            own = key("transform", choice.name, [each.name for each in choices[:number]].count(choice.name))
            own_seeds = (hash_many(own, seeds[part]) >> np.uint64(1)).view(np.int64)
            batch = with_columns(batch, call_apply(choice, batch, own_seeds, evaluation))
        return batch.select(names)

    waiting, parts, causes = [slice(0, len(seeds))], list[Made](), {}
    for part in waiting:
        try:
            parts.append((np.arange(part.start, part.stop), run(part)))
        except PluginFailed:
            raise
        except DataError as error:
            if part.stop - part.start == 1:
                causes[part.start] = str(error)
            else:
                waiting += [slice(row, row + 1) for row in range(len(seeds))]
    return parts, causes


def _merged(rows: pa.RecordBatch, name: str, parts: list[tuple[Ints, pa.Array]], valid: Mask) -> pa.Array:
    """Samples that no transform made it for keep their own values, or else get nulls."""
    others = valid.copy()
    others[np.concatenate([places for places, _ in parts])] = False
    if name in rows.schema.names and len(places := np.flatnonzero(others & np.asarray(rows[name].is_valid()))):
        parts = [*parts, (places, rows[name].take(as_array(places)))]
    for other in (values.type for _, values in parts if values.type != parts[0][1].type):
        raise RecipeError(
            f"after `transform`, column {name!r} is {parts[0][1].type} in one source and {other} in another, and one "
            "column cannot hold both. Give them the same `transform`, or rename the column in one with `columns`."
        )
    places = np.concatenate([places for places, _ in parts])
    column = pa.concat_arrays([values for _, values in parts])
    if np.array_equal(places, np.arange(len(rows))):
        return column
    taken = np.full(len(rows), -1)
    taken[places] = np.arange(len(places))
    return column.take(pa.array(taken, mask=taken < 0))
