"""A sample stage runs after the order, and keeps the count of samples. So it needs no scan, and changes no position.

It has two ways to act. It may withhold rows, which then become fillers or padding without ever being copied. And it
may change the samples of each span once they are gathered.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from riffle_server.order.keys import Ints
from riffle_server.order.runs import NOTHING, Runs
from riffle_server.recipe.values import Source
from riffle_server.stages.base import Loaded, Options, Stage
from riffle_server.stages.rows import Mask, SourceShards


class SampleContext(NamedTuple):
    """What a stage may look at while it prepares."""

    sources: Sequence[Source]  # those that have the split, by their numbers
    schemas: Sequence[pa.Schema]  # of their rows, after the block stages
    shards: Sequence[SourceShards]  # of all the recipe's sources
    loaded: Mapping[str, Loaded]  # what its `load` gave
    evaluation: bool = False  # if so, a stage should leave out its augmentations


class SampleBatch(NamedTuple):
    """Some of the samples that this server sends, which may be none. The arrays have an entry for each."""

    rows: pa.RecordBatch
    sources: Ints
    row_ids: Ints | None  # None for packed sequences
    seeds: Ints  # as in `batch.seed`. All random draws must come from these
    valid: Mask
    bad: Mapping[int, str] = MappingProxyType({})  # why a stage could not use a sample, by its index here
    files: Mapping[str, Mapping[int, str]] = MappingProxyType({})  # the paths that `load` read, by column and item

    def with_column(self, field: pa.Field, column: pa.Array) -> SampleBatch:
        """It takes the place of a column of that name."""
        rows, index = self.rows, self.rows.schema.get_field_index(field.name)
        return self._replace(
            rows=rows.append_column(field, column) if index < 0 else rows.set_column(index, field, column)
        )

    def with_bad(self, reasons: Mapping[int, str]) -> SampleBatch:
        """These samples become errors or fillers, as `on_bad_sample` says. They must be bad on every replay."""
        valid = self.valid & ~np.isin(np.arange(len(self.valid)), list(reasons))
        return self._replace(valid=valid, bad={**reasons, **self.bad})


class SampleStage(Stage[Options]):
    """One instance serves all sources of a scanned recipe, if any has the stage on. Threads share it."""

    changes_samples = True  # without it, `apply` is not called and the samples are copied once less
    makes_fillers = False  # if it does, a client that knows only of fillers at a batch's end is refused

    def __init__(self, context: SampleContext) -> None:
        """A subclass checks its options here, and raises RecipeError."""
        self.notes: list[str] = []  # warnings for the user
        self.digest: object = None  # of JSON values: what replicas must agree on, besides the options

    @classmethod
    def settings(cls, options: Options, source: Source) -> object:
        return None

    def withheld(self, source: int) -> Runs:
        """The IDs of a source's rows that are never delivered."""
        return NOTHING

    def apply(self, samples: SampleBatch) -> SampleBatch:
        """Changes or adds columns, whose types must not depend on which samples are here.

        Several threads of the server run it, each on a slice of a span. It may wait for storage, but work on single
        samples belongs in the worker pool. It passes over samples that are not `valid`, and may make more so. Whatever
        it leaves in their rows is replaced by zeros. It also runs on a few rows as a recipe opens, to measure them.
        """
        return samples
