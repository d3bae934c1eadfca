"""Finds the rows of a recipe's sources that a row set names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from riffle import RecipeError
from riffle_server.order.keys import Ints
from riffle_server.order.runs import NOTHING, Runs
from riffle_server.recipe.node import normal_name, suggestion
from riffle_server.recipe.paths import absolute
from riffle_server.stages.editing.row_set import RowSet
from riffle_server.stages.rows import Mask, SourceShards, row_ids
from riffle_server.storage.secrets import redact, redact_path


class Miss(NamedTuple):
    """Entries that name what the recipe does not have."""

    entry: int  # the first of them
    problem: str
    fix: str


class Matched(NamedTuple):
    runs: dict[str, list[Ints]]  # the first row ID, the length and the entry of each run, by the key of a source
    misses: list[Miss]  # in the order of the file

    def entries(self, source: str) -> Ints:
        return self.runs[source][2] if source in self.runs else NOTHING.starts

    def rows(self, source: str, chosen: Mask | None = None) -> Runs:
        """The IDs that all entries name, or only the `chosen` ones."""
        if source not in self.runs:
            return NOTHING
        starts, lengths, entries = self.runs[source]
        return Runs.of(starts, lengths if chosen is None else lengths * chosen[entries])


def match(row_set: RowSet, sources: Sequence[SourceShards], folders: Sequence[str]) -> Matched:
    """A relative path starts at one of `folders`. Shards of other splits are no misses, and give no rows."""
    table, finder = row_set.table, _Finder(sources, folders)
    finder.refuse_as_shard(row_set.file.path)
    firsts, counts = table["row"].to_numpy(), table["rows"].to_numpy()
    runs: dict[str, list[tuple[Ints, Ints, Ints]]] = defaultdict(list)
    misses = []
    for names, entries in _by_shard(table):
        try:
            source, number = finder.find(*names)
        except _NotFound as error:
            misses.append(Miss(int(entries[0]), *error.args))
            continue
        if number < len(source.rows):
            size, starts = source.rows[number], firsts[entries]
            stops = starts + counts[entries]
            if len(past := np.flatnonzero(stops > size)):
                problem = f"{names[1]} has {size:,} rows, counted from 0, so there is no row {stops[past[0]] - 1:,}"
                misses.append(Miss(int(entries[past[0]]), problem, "Correct `row` or `rows`."))
            runs[source.key].append((row_ids(number, starts), np.minimum(stops, size) - starts, entries))
    joined = {key: [np.concatenate(each) for each in zip(*parts, strict=True)] for key, parts in runs.items()}
    return Matched(joined, sorted(misses))


def _by_shard(table: pa.Table) -> Iterator[tuple[tuple[str, str, str], Ints]]:
    """Each source, shard and path that is written, with its entries."""
    names = ["source", "shard", "path"]
    numbered = table.select(names).append_column("entry", pa.array(np.arange(len(table))))
    groups = numbered.group_by(names, use_threads=False).aggregate([("entry", "list")])
    entries = pc.list_flatten(groups["entry_list"]).to_numpy()
    ends = np.cumsum(pc.list_value_length(groups["entry_list"]).to_numpy())
    written = zip(*(groups[name].to_pylist() for name in names), strict=True)
    return zip(written, np.split(entries, ends[:-1]), strict=False)


class _NotFound(LookupError):
    """Its arguments are the problem and its fix."""


class _Finder:
    def __init__(self, sources: Sequence[SourceShards], folders: Sequence[str]) -> None:
        self._sources, self._folders = sources, folders
        self._by_name = {source.key: source for source in sources} | {source.name: source for source in sources}
        self._numbers: dict[str, tuple[dict[str, int], dict[str, int]]] = {}

    def find(self, source_name: str, shard: str, path: str) -> tuple[SourceShards, int]:
        """The source, and the shard's number in it."""
        parts = normal_name(source_name[:1000]).split("/")  # `batch.source` also names the member of a partition
        prefixes = ("/".join(parts[:count]) for count in range(len(parts), 0, -1))
        source = next((self._by_name[each] for each in prefixes if each in self._by_name), None)
        if source is None:
            names = [each.name for each in self._sources]
            fix = f"{suggestion(source_name, names)}The sources are: {', '.join(names[:20])}."
            raise _NotFound(f"the recipe has no source {source_name[:200]!r}", fix)
        if source.key not in self._numbers:
            paths = _numbered(map(written_path, source.paths))
            self._numbers[source.key] = _numbered(map(written_name, source.names)), paths
        by_name, by_path = self._numbers[source.key]
        for number in self._candidates(shard, path, by_name, by_path):
            if number is not None:
                return source, number
        fix = f"Give a shard's name or path, such as {written_name(source.names[0])}."
        raise _NotFound(f'source "{source.name}" has no shard {shard[:500]!r}', fix)

    def refuse_as_shard(self, path: str) -> None:
        for source in self._sources:
            if path in source.paths:
                raise RecipeError(
                    f'the row set {redact_path(path)} lies among the shards of source "{source.name}", so it would be '
                    "read as data. Move it elsewhere."
                )

    def _candidates(
        self, shard: str, path: str, by_name: dict[str, int], by_path: dict[str, int]
    ) -> Iterator[int | None]:
        yield by_path.get(path)
        for spelling in (shard, f"{shard.removesuffix('.bin')}.idx"):  # a Megatron pair is listed under its index
            yield by_name.get(spelling)
            yield by_path.get(spelling)
            if "\0" not in spelling:
                yield from (by_path.get(written_path(absolute(spelling, folder))) for folder in self._folders)


def written_name(name: str) -> str:
    """As a file or a message can hold it, even if it is not UTF-8."""
    return name.encode("utf-8", "backslashreplace").decode()


def written_path(path: str) -> str:
    return written_name(redact(path) if "://" in path else path)


def _numbered(names: Iterator[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}
