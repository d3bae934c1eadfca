"""A folder that is one shard, such as a Zarr store. Its format asks for the files in it by name."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from riffle_server.storage.files import File, FileInfo


@dataclass(frozen=True, slots=True)
class ShardFolderInfo(FileInfo):
    members: Mapping[str, FileInfo] = field(repr=False, compare=False, kw_only=True)  # by relative name, with "/"
    content: bytes = field(repr=False, kw_only=True)

    @classmethod
    def of(cls, path: str, members: Mapping[str, FileInfo], defining: Iterable[str] | None = None) -> ShardFolderInfo:
        """Its own bytes are a digest of the names and sizes of the `defining` members, by default of all."""
        content, version = hashlib.sha256(), hashlib.sha256()
        for name in sorted(members if defining is None else defining):
            content.update(ascii((name, members[name].size)).encode())
        for name, info in sorted(members.items()):
            version.update(ascii((name, info.size, info.version, info.inode)).encode())
        modified = max((info.modified for info in members.values()), default=0.0)
        return cls(path, content.digest_size, version.hexdigest(), modified, members=members, content=content.digest())


class ShardFolder(File):
    def __init__(self, info: ShardFolderInfo, open_file: Callable[[FileInfo], File]) -> None:
        super().__init__(info)
        self.members, self._content, self._open_file = info.members, info.content, open_file

    def member(self, name: str) -> File:
        return self._open_file(self.members[name])

    def check(self) -> None:
        """Each member is checked when it is read."""

    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        return pa.py_buffer(self._content[start:stop])
