"""Runs a source's block stages in turn. It reads and makes only the columns that are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from riffle_server.order.keys import Ints
from riffle_server.recipe.values import Source
from riffle_server.stages.base import BlockStage, Context, Filter
from riffle_server.stages.buckets import LENGTH, BucketsStage
from riffle_server.stages.clips import ClipsStage
from riffle_server.stages.pack import PackStage
from riffle_server.stages.partition import VALUE, PartitionStage
from riffle_server.stages.registry import STAGES
from riffle_server.stages.rows import Rows, ShardInfo
from riffle_server.workers.pool import POOL


class _Work(NamedTuple):
    """What one stage has to do."""

    stage: BlockStage[Any]
    nested: list[str]  # the fields within columns that it reads
    made: list[str]
    outputs: dict[str, str]  # the columns that later stages get: their names here, by their names there


class Pipeline:
    """Threads may share it. It can be pickled."""

    def __init__(self, stored: pa.Schema, stages: Sequence[BlockStage[Any]]) -> None:
        self.stored, self.stages = stored, tuple(stages)
        self.schema = stages[-1].schema if stages else stored
        self.tokenized = stages[-1].tokenized if stages else ()
        self.clips = next((stage for stage in stages if isinstance(stage, ClipsStage)), None)
        if self.clips:  # its rows are tokenized as they are read, and their tokens are not counted
            self.schema, self.tokenized = pa.schema(map(self.clips.field, self.schema)), ()
        self.filters = [stage for stage in stages if isinstance(stage, Filter)]
        self.packing = next((stage for stage in stages if isinstance(stage, PackStage)), None)
        self.partition = next((stage for stage in stages if isinstance(stage, PartitionStage)), None)
        self.buckets = next((stage for stage in stages if isinstance(stage, BucketsStage)), None)
        self.member_columns = (VALUE,) * bool(self.partition) + (LENGTH,) * bool(self.buckets)  # not in the schema
        self._plans: dict[tuple[str, ...], tuple[pa.Schema, list[_Work]]] = {}

    @classmethod
    def build(cls, source: Source, stored: pa.Schema, context_after: Callable[[Pipeline], Context]) -> Pipeline:
        pipeline = cls(stored, ())
        for kind in STAGES:
            options, context = kind.of(source), context_after(pipeline)
            if pipeline.clips:  # the later stages still see single rows
                context = context._replace(schema=pipeline.stages[-1].schema, tokenized=pipeline.stages[-1].tokenized)
            if options is not None and issubclass(kind, BlockStage) and kind.applies(options, source, context):
                stage = kind(options, source, context)
                stage.prepare(context)
                pipeline = cls(stored, (*pipeline.stages, stage))
        return pipeline

    @cached_property
    def unfiltered(self) -> Pipeline:
        return Pipeline(self.stored, [stage for stage in self.stages if not isinstance(stage, Filter)])

    def inputs(self, columns: tuple[str, ...]) -> pa.Schema:
        """The stored columns that `run` needs to give `columns`."""
        return self._plan(columns)[0]

    def run(self, rows: Rows, columns: tuple[str, ...]) -> Rows:
        """The rows that all stages keep, with `columns` unless there are none."""
        for stage, nested, made, outputs in self._plan(columns)[1]:
            rows = rows._replace(columns={**rows.columns, **{name: stage.nested[name].read(rows) for name in nested}})
            if isinstance(stage, Filter):
                rows = rows.filter(stage.keep(rows))
            if not len(rows.numbers):
                break
            found = {**rows.columns, **_make(stage, rows, made)} if made else rows.columns
            rows = rows._replace(columns={new: found[old] for new, old in outputs.items()})
        return rows

    def clip_starts(self, shard: ShardInfo, first: int, stop: int) -> Ints:
        """The rows from `first` up to `stop` at which a clip begins. That takes no reading."""
        assert self.clips
        rows = Rows(shard, np.arange(first, stop, dtype=np.int64), {})
        for stage in self.filters[self.filters.index(self.clips) :]:
            rows = rows.filter(stage.keep(rows))
        return rows.numbers

    def verdict(self, shard: ShardInfo, first: int, count: int) -> bool | None:
        """As that of a Filter, for all of them."""
        verdicts = {stage.verdict(shard, first, count) for stage in self.filters}
        return False if False in verdicts else None if None in verdicts else True

    def stored_name(self, column: str) -> str | None:
        """The stored column that `column` is, if no stage makes it."""
        for stage in reversed(self.stages):
            column = stage.renamed.get(column, column)
            if column in stage.made_from or column in stage.nested:
                return None
        return None if self.clips else column

    def digest(self, columns: tuple[str, ...]) -> object:
        """All that decides what `run` gives, but for what belongs to one shard."""
        inputs, plan = self._plan(columns)
        working = [(stage, made) for stage, _, made, _ in plan if made or isinstance(stage, Filter)]
        options = [(each.key, made, each.digest(made), each.loaded and each.loaded.digest) for each, made in working]
        renamed = [(new, old) for work in plan for new, old in work.outputs.items() if new != old]
        nested = [work.stage.nested[name] for work in plan for name in work.nested]
        return columns, options, renamed, nested, [(field.name, str(field.type)) for field in inputs]

    def _plan(self, columns: tuple[str, ...]) -> tuple[pa.Schema, list[_Work]]:
        """Works back from the last stage: what one stage reads, the one before it must give."""
        if columns not in self._plans:
            plan, wanted = [], set(columns)
            for stage in reversed(self.stages):
                outputs = {name: stage.renamed.get(name, name) for name in sorted(wanted)}
                reads = {read for name in outputs.values() for read in stage.made_from.get(name, (name,))}
                reads.update(stage.reads if isinstance(stage, Filter) else ())
                nested, made = sorted(reads & stage.nested.keys()), sorted(stage.made_from.keys() & outputs.values())
                plan.append(_Work(stage, nested, made, outputs))
                wanted = {stage.nested[name].column if name in nested else name for name in reads}
            self._plans[columns] = pa.schema(field for field in self.stored if field.name in wanted), plan[::-1]
        return self._plans[columns]


def _make(stage: BlockStage[Any], rows: Rows, names: list[str]) -> Mapping[str, pa.Array]:
    if not stage.needs_worker:
        return stage.make(rows, names)
    # Copied, since the pickle of a slice would hold all that it was cut from.
    read = {read: pa.concat_arrays([rows.columns[read]]) for name in names for read in stage.made_from[name]}
    made = list(POOL.stream(_make_in_slices, (stage, rows._replace(columns=read), names), shard=rows.shard.name))
    return {name: pa.concat_arrays([each[name] for each in made]) for name in names}


def _make_in_slices(stage: BlockStage[Any], rows: Rows, names: list[str]) -> Iterator[Mapping[str, pa.Array]]:
    """Each slice shows the pool that the worker has not hung."""
    return (stage.make(each, names) for each in rows.slices())
