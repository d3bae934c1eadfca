"""A sample stage runs after the order, and keeps the count of samples. So it needs no scan, and changes no position.

It has two ways to act. It may withhold rows, which then become fillers or padding without ever being copied. And it
may change the samples of each span once they are gathered.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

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


class SampleBatch(NamedTuple):
    """The samples of one span that this server sends, which may be none. The arrays have an entry for each."""

    rows: pa.RecordBatch
    sources: Ints
    row_ids: Ints | None  # None for packed sequences
    seeds: Ints  # as in `batch.seed`. All random draws must come from these
    valid: Mask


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

        It runs in a thread of the server, so work on single samples belongs in the worker pool. It passes over samples
        that are not `valid`, and may make more so. Whatever it leaves in their rows is replaced by zeros.
        """
        return samples
