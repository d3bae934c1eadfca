"""Lets a stage look over a whole source before it prepares. What it learns of each shard is kept in the cache."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from riffle import DataError
from riffle_server.catalog.index import records
from riffle_server.catalog.index.parts import ShardParts
from riffle_server.catalog.index.pieces import PieceReader
from riffle_server.catalog.index.shards import is_damage, sample_file
from riffle_server.catalog.runners.tasks import JsonTask, Task
from riffle_server.stages.rows import Rows


@dataclass(frozen=True, slots=True)
class ShardSurvey:
    """The Survey of stages/survey.py."""

    reader: PieceReader  # through the stages before the one that asks
    shards: Callable[[PieceReader], Sequence[ShardParts]]
    run: Callable[[Sequence[Task[Any]]], list[Any]]

    def unfiltered(self) -> ShardSurvey:
        return replace(self, reader=PieceReader(self.reader.source, self.reader.pipeline.unfiltered))

    def summaries(
        self, summarize: Callable[..., Any], columns: tuple[str, ...], *arguments: Iterable[Any]
    ) -> list[Any]:
        asked = summarize.__module__, summarize.__qualname__, self.reader.digest(columns)
        tasks = []
        for shard, *own in zip(self.shards(self.reader), *arguments, strict=False):
            key = records.cache_key(shard.key, shard.skip_damaged, asked, own)
            tasks.append(JsonTask(partial(_summary, summarize, columns, own, shard), key, shard.is_local))
        return self.run(tasks)

    def contents(self) -> list[str]:
        shards = self.shards(self.reader)
        return self.run([JsonTask(partial(_content, each), each.shard.cache_key, each.is_local) for each in shards])


def _content(shard: ShardParts) -> str:
    digest = hashlib.sha256()
    if shard.shard.rows:  # a damaged one may not be readable
        sample_file(shard.reader.open(shard.shard).file, digest)
    return digest.hexdigest()[:32]


def _summary(summarize: Callable[..., Any], columns: tuple[str, ...], arguments: Any, shard: ShardParts) -> Any:
    try:
        return summarize(_rows(shard, columns), *arguments)
    except DataError as error:
        if shard.skip_damaged and is_damage(error):
            return summarize(iter(()), *arguments)
        if (path := shard.reader.open(shard.shard).file.path) not in str(error):
            error.args = (f"{path}: {error}",)
        raise


def _rows(shard: ShardParts, columns: tuple[str, ...]) -> Iterator[Rows]:
    last = -1
    for piece in range(0 if shard.is_left_out else len(shard.shard.scan.pieces)):
        for rows in shard.reader.read(shard.shard, shard.info, piece, columns):
            yield rows.filter(rows.numbers > last)  # a long document of a token file lies in several pieces
            last = rows.numbers[-1]
