"""Notes where the names of a source's shards show that they are not one whole set: rows would be missing or repeated.

Every format's shards come through here. Nothing is left out for its name, since only the user knows which copy counts.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from riffle_server.catalog.listing.finder import Found, quoted
from riffle_server.formats.registry import built_in_suffix
from riffle_server.recipe.node import some
from riffle_server.recipe.paths import folder_of, is_url, last_part, shown

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_COUNTED = re.compile(r"(.*?)(?<![0-9])([0-9]{1,9})[-_.]?of[-_.]?([0-9]{1,9})(?![0-9])(.*)")
_NUMBERED = re.compile(r"(.*?)(?<![0-9])([0-9]{3,9})")
_COPY = re.compile(r"( ?\([0-9]+\)|( -|) copy( [0-9]+| \([0-9]+\))?| \(copy\))$", re.IGNORECASE)
_SNAPSHOT = re.compile(r"(.*/snapshots)/([0-9a-f]{40})/")
_SETTLE = "If these are the files that you mean, state their size with `expect: {rows: N}`."


class _Name(NamedTuple):
    folder: str
    stem: str
    suffix: str
    is_named: bool  # outright, so that the user knows what is left out

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.stem}{self.suffix}"


class _Counted(NamedTuple):
    """A name such as train-00001-of-00004-3fa9.parquet."""

    name: _Name
    prefix: str
    number: int
    total: int
    rest: str


def set_notes(shards: Sequence[Found]) -> Iterator[str]:
    shards = [shard for shard in shards if shard.revision is None]  # the others were not chosen by their names
    names = [_name(shard) for shard in shards]
    counted = [
        _Counted(name, match[1], int(match[2]), int(match[3]), match[4])
        for name in names
        if (match := _COUNTED.fullmatch(name.stem)) and int(match[2]) <= int(match[3])
    ]
    checks = _snapshots(names), _copies(names), _links(shards), _mixed(counted, names), _missing(counted), _gaps(names)
    for faults in map(list, checks):
        if faults:
            others = f" There are {len(faults) - 1:,} more such cases." * (len(faults) > 1)
            yield f"{faults[0]}{others} {_SETTLE}"


def _name(shard: Found) -> _Name:
    path = shown(shard.file.path)
    own, suffix = last_part(path), built_in_suffix(path)
    return _Name(folder_of(path), own.removesuffix(suffix), suffix, shard.is_named)


def _snapshots(names: Sequence[_Name]) -> Iterator[str]:
    matches = filter(None, (_SNAPSHOT.match(name.path) for name in names))
    for folder, group in _groups(matches, lambda match: match[1]).items():
        if len(commits := sorted({match[2] for match in group})) > 1:
            yield (
                f"{folder} holds {len(commits)} versions of one dataset, and all are read, so rows come more than "
                f"once. Choose one, as in `path: {quoted(f'{folder}/{commits[0]}')}`. refs/main names the latest."
            )


def _copies(names: Sequence[_Name]) -> Iterator[str]:
    for group in _groups(names, lambda name: (name.folder, _COPY.sub("", name.stem))).values():
        first, *others = sorted(group, key=lambda name: (len(name.stem), len(name.suffix)))
        # Without an original, "part (1)" and "part (2)" are only numbered.
        if others and (not _COPY.search(first.stem) or others[0].stem == first.stem):
            yield (
                f"{others[0].path} looks like a copy of {first.stem}{first.suffix}, and both are read, so rows may "
                "come twice. Remove one, or leave it out of `path`."
            )


def _links(shards: Sequence[Found]) -> Iterator[str]:
    files = (shard.file for shard in shards if shard.file.size and not is_url(shard.file.path))
    for alike in _groups(files, lambda file: (file.size, file.modified)).values():
        if len(alike) > 1 and not _SNAPSHOT.match(alike[0].path):
            for first, *others in _groups(alike, lambda file: os.path.realpath(file.path)).values():
                if others:
                    yield (
                        f"{first.path} and {others[0].path} are one file, through a link, so its rows come twice. "
                        "Leave one out of `path`."
                    )


def _mixed(counted: Sequence[_Counted], names: Sequence[_Name]) -> Iterator[str]:
    """A dataset that was written again with another number of shards, or divided, leaves its old files behind."""
    wholes = {(name.folder, name.stem): name for name in names}
    for (folder, prefix), group in _groups(counted, lambda each: (each.name.folder, each.prefix)).items():
        first = group[0]
        choose = f"Keep one set, as with `path: {quoted(_pattern(first))}`."
        if len(totals := sorted({each.total for each in group})) > 1:
            sets = " and ".join(f"of {total:,}" for total in totals[:4])
            yield f"{folder} holds {prefix}* in sets {sets}, and all are read, so rows may come twice. {choose}"
        elif whole := wholes.get((folder, prefix.rstrip("-_."))):
            yield f"{whole.path} is read as well as its parts, so rows may come twice. {choose}"
        else:
            hashed = (each for each in group if re.fullmatch(r"(-[0-9a-f]{8,})?", each.rest))
            for one, *others in _groups(hashed, lambda each: each.number).values():
                if others and others[0].rest != one.rest:
                    yield (
                        f"{one.name.path} and {last_part(others[0].name.path)} are the same shard of two uploads, and "
                        "both are read. Remove the older files, or leave them out of `path`."
                    )


def _missing(counted: Sequence[_Counted]) -> Iterator[str]:
    for everywhere in _groups(counted, lambda each: (each.prefix, each.total)).values():
        total = everywhere[0].total
        if len({each.number for each in everywhere}) == len(everywhere) == total:
            continue  # one set, even if it is spread over folders
        for group in _groups(everywhere, lambda each: each.name.folder).values():
            numbers = {each.number for each in group}
            if len(numbers) < total and not all(each.name.is_named for each in group):
                start = int(total in numbers)
                absent = next(number for number in range(start, total + 1) if number not in numbers)
                yield (
                    f"Only {len(numbers):,} of the {total:,} shards {_pattern(group[0])} are read: number {absent} is "
                    "the first that is missing. Copy or download the rest."
                )


def _gaps(names: Sequence[_Name]) -> Iterator[str]:
    """In names such as shard-000017.tar, which do not tell how many there are."""
    matches = (
        (name, match) for name in names if not _COUNTED.match(name.stem) and (match := _NUMBERED.fullmatch(name.stem))
    )
    for everywhere in _groups(matches, lambda pair: (pair[1][1], len(pair[1][2]))).values():
        # Folders often share one numbering, as train/ and test/ or hive's partitions do.
        numbers = {int(match[2]) for _, match in everywhere}
        first, last = min(numbers), max(numbers)
        if first <= 1 and last - first < 2 * len(numbers) and not all(name.is_named for name, _ in everywhere):
            name, match = everywhere[0]
            absent = [number for number in range(first, last) if number not in numbers]
            if listed := [f"{match[1]}{number:0{len(match[2])}}{name.suffix}" for number in absent]:
                yield f"The numbered shards in {name.folder} lack {some(listed, 3)}. Copy or download the rest."


def _pattern(counted: _Counted) -> str:
    """A glob for the set of this shard."""
    name = counted.name
    count = name.stem[len(counted.prefix) : len(name.stem) - len(counted.rest)].lstrip("0123456789")
    return f"{name.folder}/{counted.prefix}*{count}{'*' * bool(counted.rest)}{name.suffix}"


def _groups(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
