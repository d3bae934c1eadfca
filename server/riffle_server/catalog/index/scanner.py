"""Makes the snapshot of a source from its listed shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from riffle import DataError
from riffle_server.catalog.index.blocks import join_parts
from riffle_server.catalog.index.disagreements import side_by_side_advice
from riffle_server.catalog.index.member_counts import CountTask, join_counts, most_values
from riffle_server.catalog.index.parts import Measure, ShardParts
from riffle_server.catalog.index.pieces import PieceReader, stored_schema
from riffle_server.catalog.index.sequences import count_sequences
from riffle_server.catalog.index.shards import ScannedShard, ScanTask
from riffle_server.catalog.index.snapshot import BlockReader, Snapshot
from riffle_server.catalog.index.source_scans import scan_all
from riffle_server.catalog.index.survey import ShardSurvey
from riffle_server.catalog.lazy.waiting import Threads
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.catalog.runners.tasks import Progress, Runner, ThreadRunner
from riffle_server.formats.base import TokenFormat
from riffle_server.recipe.values import Pack, Recipe, Source
from riffle_server.stages.base import Context, Loaded
from riffle_server.stages.pack import PackStage, token_column
from riffle_server.stages.pipeline import Pipeline
from riffle_server.stages.rows import TOKENS, ShardInfo
from riffle_server.storage.cache.cache import Cache


@dataclass(frozen=True, slots=True)
class Selection:
    """The files of a source that hold a split."""

    source: Source
    shards: tuple[ListedShard, ...]
    dealt: str | None  # the split's name in `splits`, if it is only a part of these files
    is_train_files: bool
    loaded: Mapping[str, Loaded]  # by the key of each stage that reads files of its own
    lazy_threads: Threads | None = None  # if it is scanned lazily: those that count its blocks


class Scanner:
    def __init__(self, cache: Cache, runner: Runner | None = None) -> None:
        self.cache = cache
        self._threads = ThreadRunner()
        self._runner = runner or self._threads

    def prepare(self, recipe: Recipe, selection: Selection, progress: Progress) -> list[ShardParts]:
        """Scans the shards and builds their stages, but counts nothing that those give."""
        source, pack = selection.source, PackStage.of(selection.source)
        for_packing = pack is not None and pack.too_long == "split"
        scans = [ScanTask(listed, source.storage, for_packing, recipe.skip_damaged) for listed in selection.shards]
        scan = partial(self._runner.run, cache=self.cache, activity=f"scanning {source.name}", progress=progress)
        scanned = scan_all(scans, self.cache, scan)
        _check_has_rows(source, scanned)
        (stored, conflicts), infos = stored_schema(scanned), _shard_infos(scanned)
        run = partial(self._runner.run, cache=self.cache, activity=f"surveying {source.name}", progress=progress)

        def shards_of(pieces: PieceReader, tokens: str | None = None) -> list[ShardParts]:
            return [ShardParts(pieces, *each, tokens, recipe.skip_damaged) for each in zip(scanned, infos, strict=True)]

        def context_after(earlier: Pipeline) -> Context:
            survey = ShardSurvey(PieceReader(source, earlier), shards_of, run)
            return Context(earlier.schema, earlier.tokenized, infos, selection.loaded, selection.dealt, survey)

        pipeline = Pipeline.build(source, stored, context_after)
        for name in pipeline.inputs((*pipeline.schema.names, *pipeline.member_columns)).names:
            if name in conflicts:
                advice = side_by_side_advice(scanned)
                raise DataError(f"{conflicts[name]} {advice}") if advice else conflicts[name]
        pieces = PieceReader(source, pipeline)
        tokens = _counted_column(recipe, pieces, scanned)
        shards = shards_of(pieces, tokens)
        if tokens and (pack or pipeline.tokenized):
            _check_has_column(shards, tokens)
        return shards

    def snapshot(self, recipe: Recipe, selection: Selection, progress: Progress) -> Snapshot:
        shards, pack = self.prepare(recipe, selection, progress), PackStage.of(selection.source)
        pipeline, measures = shards[0].reader.pipeline, self._measure(shards, progress)
        reader = self._block_reader(shards, measures, pack, progress)
        samples, real_tokens, too_long = reader.blocks.rows, reader.blocks.tokens, None
        if pack:
            samples, real_tokens, too_long = count_sequences(reader, pack, self._threads, progress)
            if (members := reader.members) is not None:
                reader = replace(
                    reader, members=replace(members, samples=samples, real_tokens=members.total(real_tokens))
                )
                samples = np.bincount(members.entries.blocks, samples, len(reader.blocks)).astype(np.int64)
        numbers = np.flatnonzero(samples)
        bounds = min(each.low for each in measures), max(each.high for each in measures)
        unequal = {name: reader.path(at) for at, each in reversed([*enumerate(measures)]) for name in each.unequal}
        companions = (
            pipeline.packing.companions(unequal, any(each.is_padded for each in measures)) if pipeline.packing else ()
        )
        stored_bytes = sum(each.stored_bytes for each in measures)
        causes = (each.shard.damage or measure.damage for each, measure in zip(shards, measures, strict=True))
        damage = tuple(filter(None, causes))
        real = int(real_tokens.sum())
        return Snapshot(reader, samples[numbers], numbers, real, bounds, companions, stored_bytes, damage, too_long)

    def check_expected(self, snapshot: Snapshot, progress: Progress) -> None:
        """`expect` is about the files: it counts before any stage drops rows."""
        shards, pieces = snapshot.reader.shards, snapshot.reader.pieces
        source = pieces.source
        found = {"rows": sum(each.shard.rows for each in shards), "tokens": snapshot.tokens or 0}
        if source.expect_tokens is not None and pieces.pipeline.filters:
            unfiltered = PieceReader(source, pieces.pipeline.unfiltered)
            measures = self._measure([replace(each, reader=unfiltered) for each in shards], progress)
            found["tokens"] = sum(int(each.parts[:, 3].sum()) for each in measures)
        for unit, expected in (("rows", source.expect_rows), ("tokens", source.expect_tokens)):
            if expected is not None and found[unit] != expected:
                raise DataError(
                    f'{source.place}: source "{source.name}" has {found[unit]:,} {unit} in {len(shards):,} shards, but '
                    f"`expect` says {expected:,}. Check for missing or extra files, or correct `expect`."
                )

    def _block_reader(
        self, shards: Sequence[ShardParts], measures: Sequence[Measure], pack: Pack | None, progress: Progress
    ) -> BlockReader:
        pieces = shards[0].reader
        if not pieces.pipeline.member_columns:
            return BlockReader(pieces, shards, join_parts(shards, measures, pack), self.cache)
        tasks = [CountTask(shard, measure.parts) for shard, measure in zip(shards, measures, strict=True)]
        counts = self._runner.run(tasks, self.cache, f"dividing {pieces.source.name}", progress)
        blocks = join_parts(shards, measures, pack, most_values(counts))
        return BlockReader(pieces, shards, blocks, self.cache, join_counts(counts, blocks, pieces.pipeline.partition))

    def _measure(self, shards: Sequence[ShardParts], progress: Progress) -> list[Measure]:
        pieces = shards[0].reader
        activity = f"{'tokenizing' if pieces.pipeline.tokenized else 'counting'} {pieces.source.name}"
        return self._runner.run(shards, self.cache, activity, progress)


def _shard_infos(scanned: Sequence[ScannedShard]) -> list[ShardInfo]:
    infos, before = [], 0
    for number, shard in enumerate(scanned):
        folders = {name: value for name, value in shard.listed.partition.items() if name not in shard.scan.schema.names}
        infos.append(ShardInfo(shard.listed.name, number, shard.rows, before, folders))
        before += shard.rows
    return infos


def _check_has_rows(source: Source, scanned: Sequence[ScannedShard]) -> None:
    if not any(shard.rows for shard in scanned):
        first = scanned[0]
        others = f" and {len(scanned) - 1:,} more" if len(scanned) > 1 else ""
        cause = next((f" {shard.damage}" for shard in scanned if shard.damage), "")
        raise DataError(
            f'{source.place}: source "{source.name}" is empty: there are no rows in {first.listed.name}{others}.'
            f"{cause} Check its `path`, or remove the source."
        )


def _check_has_column(shards: Sequence[ShardParts], tokens: str) -> None:
    """A shard that calls the column something else would give no tokens, and nothing would show it."""
    pieces = shards[0].reader
    wanted = pieces.pipeline.unfiltered.inputs((tokens,)).names
    for each in shards:
        names = each.shard.scan.schema.names
        if wanted and not each.is_left_out and {*names, *each.shard.listed.partition}.isdisjoint(wanted):
            raise DataError(
                f"{pieces.open(each.shard).file.path} has no column {wanted[0]!r}, so none of its rows would give "
                f"tokens. It has: {', '.join(names[:40])}. Give it a source of its own, or leave it out of `path`."
            )


def _counted_column(recipe: Recipe, pieces: PieceReader, scanned: Sequence[ScannedShard]) -> str | None:
    """The column of tokens, where anything needs them counted or they cost nothing to count."""
    source, pipeline = pieces.source, pieces.pipeline
    if pipeline.packing:
        return pipeline.packing.tokens
    if pipeline.tokenized:
        return pipeline.tokenized[0]
    if recipe.by == "tokens" or source.expect_tokens is not None:
        why = "`by: tokens`" if recipe.by == "tokens" else "`expect: {tokens: ...}`"
        return token_column(source, pipeline.schema, TOKENS, why)
    if all(isinstance(shard.format, TokenFormat) for shard in scanned):
        return next((name for name in pipeline.schema.names if pipeline.stored_name(name) == TOKENS), None)
    return None
