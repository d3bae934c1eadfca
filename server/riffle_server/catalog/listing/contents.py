"""The files of a folder or a glob. Those that may be rows, of which there can be millions, are kept as columns."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from functools import cache

import pyarrow as pa

from riffle_server.catalog.listing.finder import relative_to
from riffle_server.formats.registry import format_by_name
from riffle_server.storage.files import FileInfo

_IMAGES = "jpg jpeg jfif jp2 png apng gif bmp ppm pgm pbm pnm tif tiff webp avif heic heif jxl"
_SOUNDS = "wav flac mp3 ogg oga opus m4a aac aif aiff au sph wma"
_VIDEOS = "mp4 m4v mov mkv avi webm mpg mpeg"
MEDIA_SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_IMAGES} {_SOUNDS} {_VIDEOS}".split())

_BATCH_FILES = 8192
# A path is bytes, since a name that is not UTF-8 is no fault in a file that is passed over.
_SCHEMA = pa.schema(
    {
        "size": pa.int64(),
        "version": pa.large_string(),
        "path": pa.large_binary(),
        "pinned_url": pa.large_string(),
        "modified": pa.float64(),
    }
)


class FileTable:
    def __init__(self) -> None:
        self._batches: list[pa.RecordBatch] = []
        self._pending: list[FileInfo] = []

    def __len__(self) -> int:
        return sum(map(len, self._batches)) + len(self._pending)

    def add(self, file: FileInfo) -> None:
        self._pending.append(file)
        if len(self._pending) == _BATCH_FILES:
            self._flush()

    def take(self) -> pa.Table:
        """Leaves it empty, so that the memory goes once the table does."""
        self._flush()
        batches, self._batches = self._batches, []
        return pa.Table.from_batches(batches, _SCHEMA)

    def _flush(self) -> None:
        rows = [
            (file.size, file.version, file.path.encode("utf-8", "surrogateescape"), file.pinned_url, file.modified)
            for file in self._pending
        ]
        if rows:
            self._batches.append(pa.record_batch(list(zip(*rows, strict=True)), schema=_SCHEMA))
        self._pending = []


class Contents:
    """`loose` has all files under `format: files`, and those of images and sounds where no format is stated."""

    def __init__(self, root: str, files: Iterable[FileInfo], stated_format: str | None) -> None:
        self.root = root
        self.loose = FileTable()
        self.examples: dict[str, FileInfo] = {}  # of `loose`, by suffix
        others = []
        for file in files:
            if stated_format == "files":
                self.loose.add(file)
            elif stated_format is None and _is_media_suffix(suffix := suffix_of(file.path)):
                self.loose.add(file)
                self.examples[suffix] = min(self.examples.get(suffix, file), file, key=lambda each: each.path)
            else:
                others.append(file)
        self.others = self.by_name(others)

    def by_name(self, files: Iterable[FileInfo]) -> dict[str, FileInfo]:
        return {relative_to(self.root, file.path): file for file in sorted(files, key=lambda file: file.path)}


def is_media(path: str) -> bool:
    return _is_media_suffix(suffix_of(path))


def suffix_of(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def _is_media_suffix(suffix: str) -> bool:
    return suffix in MEDIA_SUFFIXES and _is_unclaimed(suffix)


@cache
def _is_unclaimed(suffix: str) -> bool:
    """A plug-in may read such files as shards."""
    return format_by_name(f"file{suffix}") is None
