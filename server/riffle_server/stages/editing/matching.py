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
from riffle_server.stages.editing.loose_files import LooseFiles
from riffle_server.stages.editing.names import written_name, written_path
from riffle_server.stages.editing.row_set import RowSet
from riffle_server.stages.rows import Mask, SourceShards, row_ids
from riffle_server.storage.secrets import redact_path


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
    misses, is_left = [], np.ones(len(table), bool)
    for source in (each for each in sources if each.file_lists):
        entries, loose = finder.entries_of(table, source), finder.loose_files(source)
        entries = entries[~row_set.by_byte[entries]]
        files = loose.find(table.take(entries), folders)
        entries, files = entries[files >= 0], files[files >= 0]
        is_left[entries], sizes, starts = False, loose.rows[files], firsts[entries]
        for at in np.flatnonzero(starts + counts[entries] > sizes)[:1]:
            misses.append(_past_the_end(table, int(entries[at]), int(sizes[at])))
        lengths = np.clip(sizes - starts, 0, counts[entries])
        ids, entries = loose.ids(files, starts, lengths), entries.repeat(lengths)
        runs[source.key].append((ids[ids >= 0], np.ones_like(ids[ids >= 0]), entries[ids >= 0]))
    for names, entries in _by_shard(table, is_left):
        try:
            source, number = finder.find(*names)
        except _NotFound as error:
            misses.append(Miss(int(entries[0]), *error.args))
            continue
        if number < len(source.rows):
            size, starts = source.rows[number], _numbers(row_set, source, number, entries)
            misses += [_misnamed(row_set, source, entry) for entry in entries[starts < 0][:1].tolist()]
            entries, starts = entries[starts >= 0], starts[starts >= 0]
            stops = starts + counts[entries]
            misses += [_past_the_end(table, entry, size) for entry in entries[stops > size][:1].tolist()]
            runs[source.key].append((row_ids(number, starts), np.minimum(stops, size) - starts, entries))
    joined = {key: [np.concatenate(each) for each in zip(*parts, strict=True)] for key, parts in runs.items()}
    return Matched(joined, sorted(misses))


def _numbers(row_set: RowSet, source: SourceShards, shard: int, entries: Ints) -> Ints:
    """As the scan numbers the shard's rows, be that by their bytes. -1 where an entry names none."""
    written: Ints = row_set.table["row"].take(entries).to_numpy().copy()
    by_byte = row_set.by_byte[entries]
    if shard in source.by_byte:
        return np.where(by_byte & (written < source.rows[shard]), written, -1)
    if by_byte.any():
        written[by_byte] = source.rows_at(shard, written[by_byte]) if source.rows_at else -1
    return written


def _misnamed(row_set: RowSet, source: SourceShards, entry: int) -> Miss:
    name, number = (row_set.table[column][entry].as_py() for column in ("shard", "row"))
    if row_set.by_byte[entry]:
        fix = "Give the offset of a row's first byte in a plain text file, and `row` in any other."
        return Miss(entry, f"no row of {name} is named by byte {number:,}", fix)
    fix = f'Give its `byte`, as `riffle explain --json` prints it, or set `scan: full` in source "{source.name}".'
    return Miss(entry, f"with `scan: lazy`, the rows of the plain text file {name} have no numbers", fix)


def _past_the_end(table: pa.Table, entry: int, size: int) -> Miss:
    shard, first, count = (table[name][entry].as_py() for name in ("shard", "row", "rows"))
    problem = f"{shard} has {size:,} rows, counted from 0, so there is no row {first + count - 1:,}"
    return Miss(entry, problem, "Correct `row` or `rows`.")


def _by_shard(table: pa.Table, chosen: Mask) -> Iterator[tuple[tuple[str, str, str], Ints]]:
    """Each source, shard and path that is written, with its entries."""
    names = ["source", "shard", "path"]
    numbered = table.select(names).append_column("entry", pa.array(np.arange(len(table)))).filter(chosen)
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
        self._loose: dict[str, LooseFiles] = {}

    def entries_of(self, table: pa.Table, source: SourceShards) -> Ints:
        names = [each for each in table["source"].unique().to_pylist() if self._source(each) is source]
        return np.flatnonzero(pc.is_in(table["source"], pa.array(names, pa.string())).to_numpy())

    def loose_files(self, source: SourceShards) -> LooseFiles:
        if source.key not in self._loose:
            self._loose[source.key] = LooseFiles(source)
        return self._loose[source.key]

    def _source(self, name: str) -> SourceShards | None:
        parts = normal_name(name[:1000]).split("/")  # `batch.source` also names the member of a partition
        prefixes = ("/".join(parts[:count]) for count in range(len(parts), 0, -1))
        return next((self._by_name[each] for each in prefixes if each in self._by_name), None)

    def find(self, source_name: str, shard: str, path: str) -> tuple[SourceShards, int]:
        """The source, and the shard's number in it."""
        if (source := self._source(source_name)) is None:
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
        example = self.loose_files(source).names[0] if source.file_lists else written_name(source.names[0])
        fix = f"Give a shard's name or path, such as {example}."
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


def _numbered(names: Iterator[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}
