"""Names the rows of `format: files` by their own files.

A new file renames the shard that it is dealt to, and renumbers its rows. So to a row set each file is a shard, with one
row, or with as many as its metadata has.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from riffle_server.order.keys import Ints
from riffle_server.order.ranges import spread
from riffle_server.stages.editing.names import written_name, written_path
from riffle_server.stages.rows import SourceShards, row_ids


class LooseFiles:
    """Those of one source, in all its splits, numbered by path."""

    def __init__(self, source: SourceShards) -> None:
        tables = []
        for number, listed in source.file_lists.items():
            files = listed.rows()["file"].cast(pa.large_string())
            is_read = number < len(source.rows)
            columns = {
                "name": _beside(written_name(source.names[number]), files),
                "path": _beside(written_path(listed.path), files),
                "id": row_ids(number, np.arange(len(files))) if is_read else np.full(len(files), -1),
            }
            tables.append(pa.table(columns))
        table = pa.concat_tables(tables).sort_by("path").combine_chunks()  # stable, so a file's rows keep their order
        paths = table["path"]
        self._firsts = np.append(0, 1 + np.flatnonzero(pc.not_equal(paths[1:], paths[:-1]).to_numpy()))
        self._ids = table["id"].to_numpy()
        self._by_id = np.argsort(self._ids)
        self.names, self.paths = (table[name].take(self._firsts).combine_chunks() for name in ("name", "path"))
        self.rows = np.diff(self._firsts, append=len(table))

    def find(self, entries: pa.Table, folders: Sequence[str]) -> Ints:
        """The file that each entry of a row set names, or -1."""
        shards, paths = (entries[name].cast(pa.large_string()) for name in ("shard", "path"))
        below = (_beside(f"{written_path(folder).rstrip('/')}/", shards) for folder in folders)
        tries = [(paths, self.paths), (shards, self.names), (shards, self.paths), *((at, self.paths) for at in below)]
        found = pc.coalesce(*(pc.index_in(written, known) for written, known in tries))
        return np.asarray(found.fill_null(-1), np.int64)

    def ids(self, files: Ints, starts: Ints, counts: Ints) -> Ints:
        """Of these runs of their rows. A row of another split has -1."""
        ids: Ints = self._ids[spread(self._firsts[files] + starts, counts)]
        return ids

    def ids_named(self, name: str, row: int) -> Ints:
        """Of that row in each file of this split whose path is `name`, or ends with it."""
        is_named = pc.or_(pc.equal(self.paths, name), pc.ends_with(self.paths, f"/{name}"))
        files = np.flatnonzero(np.asarray(is_named) & (row < self.rows))
        ids: Ints = self._ids[self._firsts[files] + row]
        return ids[ids >= 0]

    def of_ids(self, ids: Ints) -> tuple[Ints, Ints]:
        """The file of each row, and its number among that file's."""
        places = self._by_id[self._ids.searchsorted(ids, sorter=self._by_id)]
        files = self._firsts.searchsorted(places, "right") - 1
        return files, places - self._firsts[files]


def _beside(neighbour: str, names: pa.ChunkedArray) -> pa.ChunkedArray:
    """The names, in the folder of `neighbour`."""
    folder, nothing = (pa.scalar(each, pa.large_string()) for each in ("".join(neighbour.rpartition("/")[:2]), ""))
    return pc.binary_join_element_wise(folder, names, nothing)
