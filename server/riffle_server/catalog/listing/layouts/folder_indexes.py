"""Folders that say which of their files are shards: Hugging Face's `save_to_disk`, and Mosaic's MDS."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

from riffle import DataError
from riffle_server.catalog.listing.finder import Finder, Found, join
from riffle_server.recipe.paths import shown
from riffle_server.recipe.splits import canonical_split
from riffle_server.storage.files import FileInfo

INDEX_NAMES = ("dataset_dict.json", "state.json", "index.json")

_MAX_INDEX_BYTES = 512 << 20
_MARKS = {"dataset_dict.json": b'"splits"', "state.json": b'"_data_files"', "index.json": b'"shards"'}


class FolderIndexes:
    """Follows the indexes among `candidates` to `files`. The outermost index speaks for all that lies below it."""

    def __init__(self, finder: Finder, root: str, files: Mapping[str, FileInfo], candidates: Iterable[str]) -> None:
        self._finder, self._root, self._files = finder, root, files
        self.shards: list[Found] = []
        self._folders: set[str] = set()  # each empty, or ending in a slash
        indexes = [name for name in candidates if name.rpartition("/")[2] in INDEX_NAMES]
        for name in sorted(indexes, key=lambda name: (name.count("/"), name)):
            if not self.covers(name):
                self._follow(name)

    @property
    def any_found(self) -> bool:
        return bool(self._folders)

    def covers(self, relative: str) -> bool:
        if not self._folders:
            return False
        return "" in self._folders or any(
            relative[: index + 1] in self._folders for index, character in enumerate(relative) if character == "/"
        )

    def _follow(self, name: str, split: str | None = None) -> None:
        kind = name.rpartition("/")[2]
        folder = name.removesuffix(kind)
        file = self._files[name]
        head = self._finder.head(file, 1 << 16)
        if _MARKS[kind] not in head or not head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{"):
            if split is None:
                return
            raise self._damaged(name)
        try:
            index = json.loads(head if len(head) == file.size else self._finder.head(file, _MAX_INDEX_BYTES))
            if kind == "dataset_dict.json":
                for listed in index["splits"]:
                    self._follow(self._member(name, f"{listed}/state.json"), canonical_split(listed))
            elif kind == "state.json":
                for entry in index["_data_files"]:
                    self._add(self._member(name, entry["filename"]), "arrow", split)
            elif b'"raw_data"' in head or index["shards"] == []:
                for entry in index["shards"]:
                    self._add(self._mds_shard(name, entry), "mds", None)
            else:
                return
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise self._damaged(name) from None
        self._folders.add(folder)

    def _mds_shard(self, index: str, entry: Mapping[str, Any]) -> str:
        """A cache holds a shard raw as well as compressed. The raw one counts if it is whole."""
        if entry["format"] != "mds":
            raise DataError(
                f"{self._shown(index)} lists shards in Mosaic's {str(entry['format'])[:20]!r} format, which Riffle "
                "does not read. Write them as MDS."
            )
        raw = entry["raw_data"]
        raw_file = self._files.get(_beside(index, raw["basename"]))
        use_raw = not entry.get("zip_data") or (raw_file is not None and raw_file.size == raw["bytes"])
        return self._member(index, entry["raw_data" if use_raw else "zip_data"]["basename"])

    def _member(self, index: str, listed: str) -> str:
        if (name := _beside(index, listed)) not in self._files:
            raise DataError(
                f"{self._shown(name)} is missing, but {self._shown(index)} lists it. Copy or download the folder again."
            )
        return name

    def _add(self, name: str, format_name: str, split: str | None) -> None:
        self.shards.append(Found(self._root, name, self._files[name], format_name, split=split))

    def _damaged(self, name: str) -> DataError:
        return DataError(f"{self._shown(name)} is damaged: it does not list its folder's shards. Copy it again.")

    def _shown(self, name: str) -> str:
        return shown(join(self._root, name))


def _beside(index: str, listed: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(index), listed.replace("\\", "/")))
