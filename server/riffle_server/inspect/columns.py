"""The columns of a source as its samples hold them, and what the recipe leaves out of its shards."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

import pyarrow as pa

from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.formats.base import VALUES_PER_ROW, VARIES
from riffle_server.formats.casting import is_list
from riffle_server.order.runs import Runs
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.stages.editing.ban import BanStage


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    type: str  # of the values within any lists
    shape: tuple[int | None, ...]  # of one sample; None for a length that may vary

    @classmethod
    def of(cls, field: pa.Field) -> Column:
        kind, shape = field.type, []
        while is_list(kind):
            shape.append(kind.list_size if pa.types.is_fixed_size_list(kind) else None)
            kind = kind.value_type
        count = (field.metadata or {}).get(VALUES_PER_ROW)
        if shape == [None] and count not in (None, VARIES):
            shape = [int(count)]
        name = f"float{kind.bit_width}" if pa.types.is_floating(kind) else str(kind).replace("large_", "")
        return cls(field.name, name, tuple(shape))


@dataclass(frozen=True, slots=True)
class LeftOut:
    rows: int
    rows_by: list[str]  # the keys that choose rows
    columns: list[str]  # stored ones that no delivered column is made from
    columns_by: list[str]

    @classmethod
    def of(cls, snapshot: Snapshot) -> LeftOut:
        pipeline = snapshot.reader.pieces.pipeline
        delivered = (pipeline.packing.tokens, *snapshot.companions) if pipeline.packing else snapshot.schema.names
        used = set(pipeline.unfiltered.inputs(tuple(delivered)).names)
        return cls(
            sum(rows for _, _, rows, _ in snapshot.shard_facts) - _rows_used(snapshot),
            [stage.key for stage in pipeline.filters],
            [name for name in pipeline.stored.names if name not in used],
            [stage.key for stage in pipeline.stages if stage not in pipeline.filters],
        )


def _rows_used(snapshot: Snapshot) -> int:
    """A snapshot counts only the first row of each clip."""
    pipeline, count = snapshot.reader.pieces.pipeline, 0
    if not pipeline.clips:
        return snapshot.rows
    for shard in snapshot.reader.shards:
        starts = (pipeline.clip_starts(shard.info, *piece) for piece in pairwise(shard.shard.first_rows.tolist()))
        count += len(Runs.union(Runs.of(each, pipeline.clips.options.length) for each in starts))
    return count


def columns_by_source(scanned_recipe: ScannedRecipe) -> dict[str, list[Column]]:
    pack, found = scanned_recipe.recipe.pack, {}
    for source, schema in zip(scanned_recipe.sources, scanned_recipe.columns(single_source=True), strict=True):
        columns = list(map(Column.of, scanned_recipe.after_stages(schema)))
        if pack:  # what is sent also has the documents' lengths, and with `shift` one more token
            columns = [replace(each, shape=(pack.length,)) for each in columns if None not in each.shape]
        found[source.name] = columns
    return found


def banned_by_source(scanned_recipe: ScannedRecipe) -> dict[str, int]:
    return {
        source.name: count
        for stage in scanned_recipe.sample_stages
        if isinstance(stage, BanStage)
        for number, source in enumerate(scanned_recipe.sources)
        if (count := len(stage.withheld(number)))
    }
