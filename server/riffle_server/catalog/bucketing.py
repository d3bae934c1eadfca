"""Settles the buckets of a recipe, once all its sources are scanned."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from riffle import RecipeError
from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.order.bucket_edges import choose_edges
from riffle_server.recipe.values import Recipe
from riffle_server.stages.buckets import Buckets, BucketsStage
from riffle_server.stages.partition import number_text


def bucket_edges(recipe: Recipe, snapshots: Sequence[Snapshot]) -> tuple[float, ...] | None:
    """The upper edge of each bucket, the last of which is the longest sample's. None without `buckets`."""
    if (buckets := BucketsStage.of(recipe.sources[0])) is None:
        return None
    each = [snapshot.members for snapshot in snapshots if snapshot.members is not None]
    longest, snapshot = max(zip((members.longest for members in each), snapshots, strict=True), key=lambda a: a[0])
    if longest.length > float(buckets.budget):
        raise _over_budget(buckets, snapshot)
    if recipe.bucket_edges is not None or buckets.edges:
        return *(buckets.edges if recipe.bucket_edges is None else recipe.bucket_edges), longest.length
    edges = np.concatenate([np.tile(members.edges, len(members.values)) for members in each])
    rows = np.concatenate([members.total(members.samples) for members in each])
    lengths, which = np.unique(edges[rows > 0], return_inverse=True)
    rows = np.bincount(which, rows[rows > 0]).astype(np.int64)
    return *choose_edges(lengths, rows, longest.length, buckets.budget, buckets.count), longest.length


def leaf_numbers(keys: Iterable[str]) -> tuple[int, ...]:
    """Numbers the leaves of subsets by their keys, which end in a bucket's range. A checkpoint has only those."""
    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(key.rpartition("/")[0], len(numbers)) for key in keys)


def _over_budget(buckets: Buckets, snapshot: Snapshot) -> RecipeError:
    assert snapshot.members is not None
    (length, shard, row), source = snapshot.members.longest, snapshot.reader.pieces.source
    stage, budget = snapshot.reader.pieces.pipeline.buckets, number_text(float(buckets.budget))
    assert stage
    conditions = ", ".join(f'[{name}, "<=", {budget}]' for name in buckets.columns)
    other = "shorten such rows" if stage.has_lists else f"add `where: [{conditions}]` to the source"
    named = " or ".join(map(repr, buckets.columns))
    return RecipeError(
        f'{source.place}: row {row:,} of {snapshot.reader.path(shard)}, the longest of source "{source.name}", has a '
        f"length of {number_text(length)} in {named}, but a whole batch has a budget of {budget}. Raise "
        f"`budget` in `buckets`, or {other}."
    )
