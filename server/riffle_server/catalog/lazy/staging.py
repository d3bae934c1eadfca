"""Runs a lazy source's stages on one part at a time.

The source's columns are those of its first rows. Each part is checked against them, as a full scan checks all shards
against each other.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle._wire.columns import as_array
from riffle_server.catalog.index.pieces import stored_schema
from riffle_server.catalog.index.scanner import Selection
from riffle_server.catalog.index.shards import sample_file
from riffle_server.catalog.lazy.parts import StoredPart
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.formats.base import Ambiguous
from riffle_server.formats.schema import conform
from riffle_server.stages.base import Context
from riffle_server.stages.pipeline import Pipeline
from riffle_server.stages.rows import Rows, ShardInfo, row_ids
from riffle_server.stages.tokens.packer import list_lengths

_FIRST_ROWS = "With `scan: lazy` a source has the columns of its first rows."


class Staging:
    """Threads may share it."""

    def __init__(self, selection: Selection, sample: Sequence[StoredPart]) -> None:
        self._selection, self.sample = selection, sample
        self.pipeline = self._prepared(sample[-1])
        self.columns = _wanted(self.pipeline)  # that a block holds. With `pack`, the tokens come first
        self.companions: tuple[str, ...] = ()
        if (packing := self.pipeline.packing) and self.pipeline.tokenized:
            self.companions = packing.companions({})
        elif packing:
            batches = [(part.file.path, each) for part in sample for each in self.rows(part, 0)]
            unequal = {name: path for path, each in batches for name in _unequal(each)}
            masks = (each["attention_mask"] for _, each in batches if "attention_mask" in self.columns)
            is_padded = any(0 in each.flatten().cast(pa.float32()).unique().to_pylist() for each in masks)
            self.companions = packing.companions(unequal, is_padded)
            self.columns = (packing.tokens, *self.companions)

    def rows(self, part: StoredPart, shard: int) -> Iterator[pa.RecordBatch]:
        """The rows that the stages keep. The first column holds their IDs."""
        if not len(part.numbers):
            return
        pipeline, schema = self._prepared(part), pa.schema(map(self.pipeline.schema.field, self.columns))
        self._check_columns(part, pipeline)
        for rows in _through(pipeline, part, self.columns):
            batch = pa.RecordBatch.from_arrays([rows.columns[name] for name in self.columns], self.columns)
            try:
                arrays = conform(batch, schema).columns
            except DataError as error:
                raise Ambiguous(f"{part.file.path}: {error} {_FIRST_ROWS}") from None
            yield pa.RecordBatch.from_arrays([as_array(row_ids(shard, rows.numbers)), *arrays], ["", *self.columns])

    def check_packable(self, path: str, batch: pa.RecordBatch) -> None:
        """Of what `rows` gave."""
        if batch.column(1).flatten().null_count:
            raise DataError(f"{path} has a null among the token IDs of column {self.columns[0]!r}. Mend the file.")
        for name in _unequal(batch):
            raise Ambiguous(
                f"{path} has rows whose {name!r} has nulls or is not as long as {self.columns[0]!r}, so the two "
                "cannot be packed together. Mend the file, or leave it out with `columns`."
            )

    def is_left_out(self, shard: ListedShard) -> bool:
        """Whether its hive folders alone show that it keeps no row."""
        stored = self.sample[0].shard.scan.schema
        return bool(shard.partition) and self.pipeline.verdict(_info(shard, stored), 0, 0) is False

    def _prepared(self, part: StoredPart) -> Pipeline:
        """Each part gets stages of its own. So a column that only a filter reads may widen in later rows."""
        parts, selection = [*self.sample, part], self._selection
        stored, conflicts = stored_schema([each.shard for each in parts])

        def context_after(earlier: Pipeline) -> Context:
            info, survey = _info(part.shard.listed, part.shard.scan.schema), _Survey(earlier, parts)
            return Context(earlier.schema, earlier.tokenized, [info], selection.loaded, selection.dealt, survey)

        pipeline = Pipeline.build(selection.source, stored, context_after)
        for name in pipeline.inputs(tuple(pipeline.schema.names)).names:
            if name in conflicts and (not pipeline.packing or name in pipeline.inputs(_wanted(pipeline)).names):
                raise Ambiguous(str(conflicts[name]))
        return pipeline

    def _check_columns(self, part: StoredPart, pipeline: Pipeline) -> None:
        own = [*part.shard.scan.schema.names, *part.shard.listed.partition]
        path, known = part.file.path, _wanted(self.pipeline)
        main = pipeline.unfiltered.inputs(pipeline.tokenized[:1] or known[: 1 if pipeline.packing else None]).names
        # In JSON a key that a row lacks is null. A table states its columns, so there every one counts.
        is_table = part.shard.listed.format.name == "parquet"
        lacking = [name for name in (pipeline.inputs(self.columns).names if is_table else main) if name not in own]
        if lacking and (is_table or lacking == main):
            raise Ambiguous(
                f"{path} has no column {lacking[0]!r}. It has: {', '.join(own[:40])}. {_FIRST_ROWS} Give the file a "
                "source of its own, or leave it out of `path`."
            )
        if extra := [name for name in _wanted(pipeline) if name not in known]:
            raise Ambiguous(
                f"{path} has a column {extra[0]!r}, which {self.sample[0].file.path} lacks. {_FIRST_ROWS} List the "
                "ones that you need in `columns`, and resume."
            )


@dataclass(frozen=True, slots=True)
class _Survey:
    """The Survey of stages/survey.py, over the source's first rows and then the part at hand."""

    pipeline: Pipeline
    parts: Sequence[StoredPart]

    def unfiltered(self) -> _Survey:
        return replace(self, pipeline=self.pipeline.unfiltered)

    def summaries(
        self, summarize: Callable[..., Any], columns: tuple[str, ...], *arguments: Iterable[Any]
    ) -> list[Any]:
        return list(map(summarize, (_through(self.pipeline, part, columns) for part in self.parts), *arguments))

    def contents(self) -> list[str]:
        file = self.parts[-1].file

        def content() -> str:
            sample_file(file, digest := hashlib.sha256())
            return digest.hexdigest()[:32]

        return [file.memo("content", content, len)]


def _wanted(pipeline: Pipeline) -> tuple[str, ...]:
    packing = pipeline.packing
    return (packing.tokens, *packing.number_lists) if packing else tuple(pipeline.schema.names)


def _info(shard: ListedShard, stored: pa.Schema) -> ShardInfo:
    return ShardInfo(
        shard.name, 0, 0, 0, {name: it for name, it in shard.partition.items() if name not in stored.names}
    )


def _through(pipeline: Pipeline, part: StoredPart, columns: tuple[str, ...]) -> Iterator[Rows]:
    schema, inputs, done = part.shard.scan.schema, pipeline.inputs(columns), 0
    info, present = _info(part.shard.listed, schema), [name for name in inputs.names if name in schema.names]
    batches = part.read(present) if present else [pa.record_batch([pa.nulls(len(part.numbers))], [""]).select([])]
    if present and pipeline.tokenized:  # each call of a worker sends it the tokenizer
        batches = pa.Table.from_batches(batches).combine_chunks().to_batches()
    for batch in batches:
        numbers, done = part.numbers[done : done + len(batch)], done + len(batch)
        for name in info.folders.keys() & inputs.names:
            batch = batch.append_column(name, pa.repeat(pa.scalar(info.folders[name]), len(batch)))
        try:
            stored = dict(zip(inputs.names, conform(batch, inputs).columns, strict=True))
            rows = pipeline.run(Rows(info, numbers, stored), columns)
        except DataError as error:
            error.args = (f"{part.file.path}: {error}",)
            raise
        if len(rows.numbers):
            yield rows


def _unequal(batch: pa.RecordBatch) -> Iterator[str]:
    """The columns after the IDs and the tokens that are not as long as those."""
    lengths = list_lengths(batch.column(1))
    for name, column in zip(batch.schema.names[2:], batch.columns[2:], strict=True):
        differs = (list_lengths(column) != lengths) & np.asarray(column.is_valid())
        if differs.any() or column.flatten().null_count:
            yield name
