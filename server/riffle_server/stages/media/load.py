"""`load` fetches the files that a column names.

It has two parts. Before the shuffle, the new column holds the paths, so that `columns` and `clips` treat it as any
other, and the shuffle moves only a small table. After the shuffle, each path gives way to its file's bytes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle_server.formats.limits import MAX_ROW_BYTES
from riffle_server.formats.pointers import MAX_POINTER_BYTES, refuse_pointer
from riffle_server.recipe.node import Node
from riffle_server.recipe.paths import absolute
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Source
from riffle_server.stages.base import BlockStage, Context
from riffle_server.stages.columns import ColumnsStage
from riffle_server.stages.media.lists import TEXT, is_file_struct, item_type, items_of, struct_field, with_items
from riffle_server.stages.media.roots import Outside, Root, source_folders
from riffle_server.stages.rows import Rows, shards_and_rows
from riffle_server.stages.samples import SampleBatch, SampleContext, SampleStage
from riffle_server.storage.access import Storage
from riffle_server.storage.secrets import redact_path

_REQUESTS_AT_ONCE = 64  # to stores, for one recipe: a small file costs a whole round trip

Names = tuple[tuple[str, str], ...]  # (the new column, the one with the paths)


class PathsStage(BlockStage[Names]):
    key = "load"
    level = "any"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Names | None:
        if node.is_off:
            return None
        entries = node.entries("new columns and those with their paths, such as {audio: audio_filepath}")
        return tuple((new, old.text("the name of a column of paths")) for new, old in entries.items())

    @classmethod
    def settings(cls, options: Names, source: Source) -> None:
        """It changes no order."""

    def prepare(self, context: Context) -> None:
        if "pack" in self.source.stages:
            raise self.error("`pack` keeps only tokens, so `load` has nothing to do. Remove one of them.")
        for new, old in self.options:
            kind = self.find_column(old, context).type
            if not (item_type(kind) in TEXT or is_file_struct(item_type(kind))):
                raise self.error(
                    f"`load` needs paths, but column {old!r} holds {kind}. Name a column of text, or make one, as in "
                    '`template: {file: "images/{id}.jpg"}`.'
                )
            self.add_column(pa.field(new, _paths(pa.nulls(0, kind)).type), (old,))

    def make(self, rows: Rows, names: Sequence[str]) -> Mapping[str, pa.Array]:
        return {name: _paths(rows.columns[self.made_from[name][0]]) for name in names}


def _paths(column: pa.Array) -> pa.Array:
    """As bytes, so that the column can share batches with one that another source stores."""
    items = items_of(column)[0]
    return column if is_file_struct(items.type) else with_items(column, items.cast(pa.binary()))


@dataclass(frozen=True, slots=True)
class LoadRoot:
    folder: str = ""  # by default that of the source


class _Request(NamedTuple):
    item: int
    path: str
    storage: Storage
    named_by: str  # the row, for messages


class LoadStage(SampleStage[LoadRoot]):
    key = "load_root"
    level = "any"

    @staticmethod
    def parse(node: Node, scope: Scope) -> LoadRoot | None:
        return None if node.is_off else LoadRoot(absolute(node.text("a folder"), scope.base))

    @classmethod
    def options_in(cls, settings: Mapping[str, Any]) -> LoadRoot | None:
        return (settings.get(cls.key) or LoadRoot()) if settings.get(PathsStage.key) else None

    @staticmethod
    def without_paths(options: LoadRoot) -> LoadRoot:
        return LoadRoot()

    def __init__(self, context: SampleContext) -> None:
        super().__init__(context)
        self._loading: dict[str, list[int]] = {}  # the sources that load each column
        self._storages = [Storage(source.storage) for source in context.sources]
        self._shards = [next(each for each in context.shards if each.key == source.key) for source in context.sources]
        self._folders: dict[int, list[str]] = {}  # by source, for each shard
        self._root = lru_cache(1024)(Root)
        self._requests = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "load")
        for number, source in enumerate(context.sources):
            if options := self.of(source):
                made, paths = dict(PathsStage.of(source) or ()), list(self._shards[number].paths)
                self._folders[number] = (
                    [options.folder] * len(paths) if options.folder else source_folders(source, paths)
                )
                for new, old in ColumnsStage.of(source) or zip(made, made, strict=True):
                    if old in made:
                        self._loading.setdefault(new, []).append(number)

    def apply(self, samples: SampleBatch) -> SampleBatch:
        for name, sources in self._loading.items():
            if name in samples.rows.schema.names:
                samples = self._load(samples, name, sources)
        return samples

    def _load(self, samples: SampleBatch, name: str, sources: list[int]) -> SampleBatch:
        column = samples.rows[name]
        items, rows = items_of(column)
        is_struct = is_file_struct(items.type)
        stored = (struct_field(items, "bytes") if is_struct else items.cast(pa.large_binary())).to_pylist()
        names = struct_field(items, "path").to_pylist() if is_struct else stored
        contents, requests = list(stored), []
        for item in np.flatnonzero((samples.valid & np.isin(samples.sources, sources))[rows]).tolist():
            if not (is_struct and stored[item]):
                contents[item] = None
                if names[item]:
                    requests.append(self._request(samples, int(rows[item]), item, names[item]))
        is_remote = any("://" in request.path for request in requests)
        for request, content in zip(requests, (self._requests.map if is_remote else map)(_read, requests), strict=True):
            contents[request.item] = content
        loaded = with_items(column, pa.array(contents, pa.large_binary()))
        files = {request.item: redact_path(request.path) for request in requests}
        return samples.with_column(pa.field(name, loaded.type), loaded)._replace(files={**samples.files, name: files})

    def _request(self, samples: SampleBatch, row: int, item: int, stored_name: bytes) -> _Request:
        assert samples.row_ids is not None
        source, (shard, number) = int(samples.sources[row]), map(int, shards_and_rows(samples.row_ids[row]))
        named_by = self._shards[source].place(shard, number)
        root, name = self._root(self._folders[source][shard]), stored_name.decode(errors="replace")
        try:
            return _Request(item, root.resolve(name), self._storages[source], named_by)
        except Outside as outside:
            target = "" if str(outside) == name else f" to {redact_path(str(outside))[:500]!r},"
            raise DataError(
                f"{named_by} names {redact_path(name)[:500]!r}, which leads{target} outside {root.shown}. "
                "Correct the row, or set `load_root` to a folder that holds all the files. Relative paths start there, "
                'and a template such as `{path: "tables/{file}"}` can put folders in front of them.'
            ) from None


def _read(request: _Request) -> memoryview:
    """No failure here makes a filler: the file may be back for a replay, which would then differ."""
    content, path = request.storage.read_whole(request.path, MAX_ROW_BYTES), redact_path(request.path)
    if content is None:
        raise DataError(
            f"{request.named_by} names the file {path}, which is not there. Restore it, `ban` the row, or set "
            "`load_root` to the folder at which the paths start."
        )
    if len(content) <= MAX_POINTER_BYTES:
        refuse_pointer(path, bytes(content))
    return content
