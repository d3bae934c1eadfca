"""Many small files that together are one shard. An object for each would not do for a million of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow as pa

from riffle_server.storage.files import File, FileInfo


@dataclass(frozen=True, slots=True)
class FileListInfo(FileInfo):
    """No file has its path, whose last part is its name in the folder that holds the members."""

    # An Arrow stream with the members' size, version, file and pinned_url, and then any other columns.
    table: bytes = field(repr=False, compare=False, kw_only=True)

    def rows(self) -> pa.Table:
        return pa.ipc.open_stream(self.table).read_all()


class FileList(File):
    """Its own bytes are just its name, which is a digest of its members' names."""

    def __init__(self, info: FileListInfo, open_file: Callable[[FileInfo], File]) -> None:
        super().__init__(info)
        self.table: pa.Table = info.rows()
        self._folder, _, self._name = info.path.rpartition("/")
        self._open_file = open_file

    def members(self, start: int, stop: int) -> list[File]:
        columns = (column.to_pylist() for column in self.table.slice(start, stop - start).columns[:4])
        return [
            self._open_file(FileInfo(f"{self._folder}/{name}", size, version, 0.0, pinned_url=url))
            for size, version, name, url in zip(*columns, strict=True)
        ]

    @property
    def is_local(self) -> bool:
        return self.members(0, 1)[0].is_local

    def check(self) -> None:
        """Each member is checked when it is read."""

    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        return pa.py_buffer(self._name.encode()[start:stop])
