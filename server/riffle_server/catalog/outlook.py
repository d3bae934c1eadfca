"""What a full scan is in for, before it starts: how much there is to do, and whether its tokens will fit --disk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from riffle import DataError, RecipeError
from riffle_server.catalog.index import records
from riffle_server.catalog.index.parts import ShardParts
from riffle_server.catalog.index.scanner import Scanner, Selection
from riffle_server.catalog.lazy.extents import obstacle
from riffle_server.catalog.runners.tasks import JsonTask, Progress, ThreadRunner
from riffle_server.catalog.sampling import spread_over
from riffle_server.recipe.sizes import format_size
from riffle_server.recipe.values import Recipe
from riffle_server.stages.scan import stage_with_totals
from riffle_server.stages.splits import SplitsStage
from riffle_server.stages.tokenize import TokenizeStage
from riffle_server.storage.cache.cache import Cache

_MOST_EXPANSION = 32  # of stored bytes into tokens. Where even that fits, no sample is taken
_MARGIN = 1.1


def foresee(selections: Sequence[Selection], may_be_lazy: bool, progress: Progress) -> None:
    """So that the time left includes the sources that wait their turn."""
    for each in selections:
        for work in ("scanning", "tokenizing") if TokenizeStage.of(each.source) else ("scanning",):
            progress.pace(work).foresee(f"{work} {each.source.name}", _size(each))
    if may_be_lazy and (fitting := [each for each in selections if _could_be_lazy(each)]):
        largest = max(fitting, key=_size)
        if 2 * sum(map(_size, fitting)) >= sum(map(_size, selections)):
            where = "the recipe" if len(fitting) == len(selections) else f'sources such as "{largest.source.name}"'
            progress.advice = f"To start after one shuffle window instead, set `scan: lazy` in {where}."


def check_likely_room(recipe: Recipe, selections: Sequence[Selection], scanner: Scanner, progress: Progress) -> None:
    """Refuses only what a sample leaves no doubt about. `check_room` decides the rest once it is counted."""
    cache, tokenized = scanner.cache, [each for each in selections if TokenizeStage.of(each.source)]
    if cache.is_shared or (total := sum(map(_size, tokenized))) * _MOST_EXPANSION <= cache.limit:
        return
    try:
        tasks = list(_sample(recipe, tokenized, scanner, progress))
        ratios = np.ravel(ThreadRunner().run(tasks, cache, "sampling the tokens", progress))
    except (DataError, RecipeError):  # the scan meets it too, unless only the lack of other shards caused it
        return
    if (ratios.mean() - 2 * ratios.std(ddof=1) / len(ratios) ** 0.5) * total > _MARGIN * cache.limit:
        raise _no_room(f"will take about {format_size(int(ratios.mean() * total))}, judging by a sample", cache)


def check_room(tokenized_bytes: int, cache: Cache) -> None:
    if tokenized_bytes > cache.limit and not cache.is_shared:
        raise _no_room(f"take {format_size(tokenized_bytes)}", cache)


def _no_room(need: str, cache: Cache) -> RecipeError:
    return RecipeError(
        f"the tokenized shards {need}, but the cache in {cache.folder} may hold only {format_size(cache.limit)}. "
        "Raise --disk (RIFFLE_DISK), give --state a place to keep them, or train with `scan: lazy`, which keeps only "
        "what fits."
    )


def _sample(
    recipe: Recipe, selections: Sequence[Selection], scanner: Scanner, progress: Progress
) -> Iterator[JsonTask]:
    shards = [(at, shard) for at, each in enumerate(selections) for shard in each.shards]
    points = [(*shards[number], share) for number, share in spread_over([shard.file.size for _, shard in shards])]
    for at, selection in enumerate(selections):
        if own := [(shard, share) for source, shard, share in points if source == at]:
            chosen = tuple({shard.file.path: shard for shard, _ in own}.values())
            part = selection if _needs_all_shards(selection) else replace(selection, shards=chosen)
            found = {each.shard.listed.file.path: each for each in scanner.prepare(recipe, part, progress)}
            for parts, share in ((found[shard.file.path], share) for shard, share in own):
                yield JsonTask(partial(_expansion, parts, share), records.cache_key("room", parts.key, share), True)


def _expansion(parts: ShardParts, share: float) -> list[float]:
    """The bytes in the cache for each stored one, by the piece so far into the shard. Only its start is tokenized."""
    shard = parts.shard
    if parts.is_left_out or not parts.reader.pipeline.tokenized:
        return [0]
    piece = int(shard.first_rows.searchsorted(share * shard.rows, "right")) - 1
    if (first := next(parts.reader.read(shard, parts.info, piece, parts.columns), None)) is None:
        return [0]
    row_bytes = sum(each.nbytes for each in (first.numbers, *first.columns.values())) / len(first.numbers)
    kept = sum(len(rows.numbers) for rows in parts.reader.read(shard, parts.info, piece, ()))
    return [row_bytes * kept / shard.scan.piece(piece).rows * shard.rows / parts.stored_bytes]


def _size(selection: Selection) -> int:
    return sum(shard.file.size for shard in selection.shards)


def _needs_all_shards(selection: Selection) -> bool:
    splits = SplitsStage.of(selection.source)
    return bool(stage_with_totals(selection.source) or (splits and splits.by == "range"))


def _could_be_lazy(selection: Selection) -> bool:
    return not (_needs_all_shards(selection) or any(map(obstacle, selection.shards)))
