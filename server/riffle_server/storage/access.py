"""The way in to data files, wherever they lie."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Protocol

from riffle import RecipeError
from riffle_server.storage.backends.local import Disk
from riffle_server.storage.backends.remote import connect, origin
from riffle_server.storage.file_list import FileList, FileListInfo
from riffle_server.storage.files import File, FileInfo
from riffle_server.storage.secrets import redact_path, remember_options, remember_url

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://")
_CHAIN = re.compile(r"(\w+::)+(?=[\w+.-]+://)")


class Backend(Protocol):
    """One kind of place. Threads may share it. Its methods are those of Storage, except that `walk` is unsorted."""

    def stat(self, path: str) -> FileInfo | None: ...
    def is_folder(self, path: str) -> bool: ...
    def walk(self, folder: str, depth: int | None, skip: Callable[[str], bool]) -> Iterable[FileInfo]: ...
    def file(self, info: FileInfo) -> File: ...
    def read_whole(self, path: str, most: int) -> memoryview | None: ...


def remote_protocol(path: str) -> str | None:
    """A URL's protocol, or None for a path on this machine."""
    if chain := _CHAIN.match(path):
        raise RecipeError(f"{redact_path(path)} is a chain of URLs, which Riffle does not read. Remove `{chain[0]}`.")
    match = _URL.match(path)
    return match[1].lower() if match and match[1] != "file" else None


class Storage:
    """Lists and opens files with one source's fsspec options. Paths are absolute or URLs, and never patterns.

    With `mapped`, reads of local files are views of a memory map instead of copies.
    """

    def __init__(self, options: Mapping[str, Any] = MappingProxyType({}), *, mapped: bool = False) -> None:
        self._options = options
        self._disk = Disk(mapped=mapped)
        self._remotes: dict[str, Backend] = {}
        remember_options(options)

    def stat(self, path: str) -> FileInfo | None:
        """The file as it is now, or None if it is missing or a folder."""
        return self._backend(path).stat(path)

    def is_folder(self, path: str) -> bool:
        return self._backend(path).is_folder(path)

    def walk(
        self, folder: str, *, depth: int | None = None, skip: Callable[[str], bool] = lambda name: False
    ) -> list[FileInfo]:
        """The files now below `folder`, sorted by path; none if it is missing.

        A `depth` of 1 gives only the folder's own files. `skip` gets each file's or folder's own name, and prunes it.
        """
        return sorted(self._backend(folder).walk(folder, depth, skip), key=lambda info: info.path)

    def each_file(self, folder: str, *, skip: Callable[[str], bool]) -> Iterable[FileInfo]:
        """As `walk`, but in no order, so that they need not all be held at once."""
        return self._backend(folder).walk(folder, None, skip)

    def file(self, info: FileInfo) -> File:
        if isinstance(info, FileListInfo):
            return FileList(info, self.file)
        return self._backend(info.path).file(info)

    def read_whole(self, path: str, most: int) -> memoryview | None:
        """A file that was not listed, or None if it is missing. One of over `most` bytes is a DataError, unread."""
        return self._backend(path).read_whole(path, most)

    def _backend(self, path: str) -> Backend:
        protocol = remote_protocol(path)
        if protocol is None:
            return self._disk
        remember_url(path)
        place = origin(path)
        if place not in self._remotes:
            if protocol == "hf" and place != "hf://buckets":
                from riffle_server.storage.backends.hub import Hub

                self._remotes[place] = Hub(self._options)  # not shared: each listing pins its own commits
            else:
                self._remotes[place] = connect(protocol, path, self._options)
        return self._remotes[place]
