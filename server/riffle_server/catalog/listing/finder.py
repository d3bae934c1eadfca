"""Looks up the files of one source, with few requests however many are named one by one."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from riffle import AccessDenied
from riffle_server.recipe.paths import folder_of, is_url, is_web, last_part, shown
from riffle_server.storage.access import Storage
from riffle_server.storage.files import FileInfo, MaybeMissing

T = TypeVar("T")

_LOOKUPS_BEFORE_LISTING = 16  # one request lists a thousand objects


@dataclass(frozen=True, slots=True)
class Found:
    """A shard, before it has its name in the source."""

    root: str  # the folder that its path named, or else the one that holds it
    relative: str
    file: FileInfo
    format: str
    companions: Mapping[str, FileInfo] = field(default_factory=dict)
    split: str | None = None  # the one that its name or folder gives
    is_named: bool = False  # a path named this file, not a folder or a pattern
    options: Mapping[str, Any] | None = None  # of its format, where they are not the source's
    partition: Mapping[str, Any] | None = None  # the columns that a table's log gives it, in place of its folders'
    revision: int | None = None  # a table's version, or the number of rows among loose files


class Finder:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._lookups: Counter[str] = Counter()
        self._folders: dict[str, dict[str, FileInfo]] = {}
        self.denials: dict[str, MaybeMissing] = {}  # by path: what was taken for missing, and may be forbidden

    def stat(self, path: str) -> FileInfo | None:
        if not is_url(path) or is_web(path):
            return self.storage.stat(path)
        folder = folder_of(path)
        self._lookups[folder] += 1
        listed = self.files_in(folder) if self._lookups[folder] > _LOOKUPS_BEFORE_LISTING else None
        return listed.get(last_part(path)) if listed else self._look(self.storage.stat, path)

    def is_folder(self, path: str) -> bool:
        return not is_web(path) and bool(self._look(self.storage.is_folder, path))

    def _look(self, look: Callable[[str], T], path: str) -> T | None:
        try:
            return look(path)
        except MaybeMissing as denial:
            self.denials.setdefault(path, denial)
            return None

    def is_visible_folder(self, path: str) -> bool:
        """For a look outside the source's own paths, which its credentials need not allow."""
        with suppress(AccessDenied):
            return self.is_folder(path)
        return False

    def files_in(self, folder: str) -> Mapping[str, FileInfo]:
        """The folder's own files by name. Empty where it cannot be listed, since reading may still be allowed."""
        if folder not in self._folders:
            try:
                files = [] if is_web(folder) else self.storage.walk(folder, depth=1)
            except AccessDenied:
                files = []
            self._folders[folder] = {last_part(file.path): file for file in files}
        return self._folders[folder]

    def head(self, file: FileInfo, size: int) -> bytes:
        return bytes(self.storage.file(file).read(0, min(size, file.size))) if file.size else b""


def join(folder: str, relative: str) -> str:
    return f"{folder.rstrip('/')}/{relative}"


def relative_to(folder: str, path: str) -> str:
    return path[len(folder.rstrip("/")) + 1 :]


def quoted(path: str) -> str:
    """As it can be pasted into a recipe."""
    return json.dumps(shown(path), ensure_ascii=False)
