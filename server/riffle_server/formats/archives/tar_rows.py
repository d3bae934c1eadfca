"""Groups the members of a tar into rows, and notices where the grouping leaves members out or apart."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from riffle_server.formats.archives import tar
from riffle_server.formats.compression import Content
from riffle_server.formats.limits import MAX_ROW_BYTES
from riffle_server.order.constants import MIN_ROW_BYTES

KEY = "__key__"
GROUPINGS = ("adjacent", "key", "name")
_REMEMBERED_ROWS = 100_000  # in a tar whose members lie apart, one of these soon comes again
_METADATA = re.compile(r"__[^/]*__(/|$)|(.*/)?\.(_[^/]*|DS_Store)$")  # WebDataset's own, and what macOS adds


@dataclass(slots=True)
class Row:
    key: str
    start: int
    stop: int = 0
    size: int = 0
    values: dict[str, bytes | None] = field(default_factory=dict)  # None for members that were not wanted


class RowWalk:
    """One walk through a tar. Damage is a ValueError that gives the cause."""

    def __init__(self, grouping: str, is_wanted: Callable[[str], bool], gunzip: bool) -> None:
        self._grouping, self._is_wanted, self._gunzip = grouping, is_wanted, gunzip
        self.saw_links = self.saw_unnamed = False  # members that are left out

    def rows(self, content: Content, stop: int | None) -> Iterator[Row]:
        rows: dict[str, Row] = {}  # those that may yet gain members
        for member in tar.members(content, stop):
            if (parts := self._split_name(member)) is None:
                continue
            key, column = parts
            if key not in rows:
                if rows and self._grouping == "adjacent":
                    yield rows.popitem()[1]
                rows[key] = Row(key, member.start, size=max(len(key), MIN_ROW_BYTES))
            row = rows[key]
            if column in row.values or column == KEY:
                raise ValueError(f"sample {key!r} has two values for {column!r}")
            row.stop, row.size = member.stop, row.size + member.size
            if row.size > MAX_ROW_BYTES:
                raise ValueError(f"sample {key!r} is over the limit of {MAX_ROW_BYTES:,} bytes")
            value = content.take(member.size) if self._is_wanted(column) else None
            is_gzipped = self._gunzip and f".{column}".endswith(".gz")
            row.values[column] = _gunzip(member.name, value) if value and is_gzipped else value
        for key in list(rows):
            yield rows.pop(key)

    def _split_name(self, member: tar.Member) -> tuple[str, str] | None:
        """The key and column of a member, or None if it belongs to no sample."""
        if _METADATA.match(member.name):
            return None
        folder, slash, name = member.name.rpartition("/")
        stem, dot, column = name.partition(".")
        if member.is_link:
            self.saw_links = True
        elif not (stem and dot):
            self.saw_unnamed = True
        else:
            return stem if self._grouping == "name" else folder + slash + stem, column.lower()
        return None


class SplitSamples:
    """Finds rows that have one name and no column in common, and so may be parts of one sample."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[str, ...]] = {}  # columns, by key and by a slash and the key's last part
        self.same_key: str | None = None
        self.same_name = False  # in different folders

    def add(self, key: str, columns: Iterable[str]) -> None:
        name, own = "/" + key.rpartition("/")[2], tuple(columns)
        if key in self._seen and set(own).isdisjoint(self._seen[key]):
            self.same_key = self.same_key or key
        elif name in self._seen and set(own).isdisjoint(self._seen[name]):
            self.same_name = True
        if len(self._seen) < 2 * _REMEMBERED_ROWS:
            self._seen[key] = self._seen[name] = own


def _gunzip(name: str, stored: bytes) -> bytes:
    parts, size = [], 0
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(stored)) as content:
            while part := content.read(64 << 10):
                parts.append(part)
                if (size := size + len(part)) > MAX_ROW_BYTES:
                    raise ValueError(f"{name!r} expands past the limit of {MAX_ROW_BYTES:,} bytes")
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{name!r} does not decompress ({error})") from None
    return b"".join(parts)
