"""Lists the shards of a source, by split. It reads manifests, indexes and a few first bytes, and never any rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from riffle import RecipeError
from riffle_server.catalog.listing.finder import Finder, Found
from riffle_server.catalog.listing.resolver import ManifestLineError, Resolver
from riffle_server.catalog.listing.shard_names import Partition, partitions, shard_names
from riffle_server.formats.registry import find_format, format_class
from riffle_server.order.constants import shard_sort_key
from riffle_server.recipe.paths import shown
from riffle_server.recipe.splits import canonical_split
from riffle_server.recipe.values import FormatChoice, Source
from riffle_server.storage.access import Storage
from riffle_server.storage.files import FileInfo


@dataclass(frozen=True, slots=True)
class ListedShard:
    name: str  # relative, with "/": the same for a copy of the data elsewhere, and unique in the source
    format: FormatChoice  # its name is always set
    file: FileInfo
    companions: Mapping[str, FileInfo]
    partition: Mapping[str, int | str | None]  # from key=value folders; the shards of a source have the same keys
    revision: bytes = b""  # ends the snapshot's fingerprint, so that a resume can list the data as it was then


@dataclass(frozen=True, slots=True)
class Listing:
    splits: Mapping[str, tuple[ListedShard, ...]]  # by canonical name; "train" holds the files that name no split
    notes: tuple[str, ...]  # for the user, such as which files were passed over


def list_shards(source: Source, storage: Storage) -> Listing:
    try:
        return _list(source, storage)
    except RecipeError as error:
        place = f"{source.place}: " if source.place and not isinstance(error, ManifestLineError) else ""
        raise RecipeError(f"{place}{error}") from None


def _list(source: Source, storage: Storage) -> Listing:
    finder = Finder(storage)
    seen: dict[str, str] = {}
    by_split: dict[str, list[Found]] = defaultdict(list)
    notes: list[str] = []
    if source.format.name not in (None, "manifest"):
        format_class(source.format.name)
    for split, paths in source.paths.items():
        resolver = Resolver(finder, source.format, split and canonical_split(split), seen)
        for path in paths:
            resolver.add(path)
        if not resolver.shards:
            raise RecipeError(f"{shown(paths[0])} holds no shards. Point `path` at the data.")
        for shard in resolver.shards:
            by_split[shard.split or "train"].append(shard)
        notes += resolver.notes
    names = {shard.format for shards in by_split.values() for shard in shards}
    choices = {name: FormatChoice(name, source.format.options, source.as_released) for name in sorted(names)}
    for choice in choices.values():
        find_format(choice)  # checks the options while the recipe's place is at hand
    ordered = {split: by_split[split] for split in sorted(by_split, key=lambda split: (split != "train", split))}
    columns, twins = partitions(list(ordered.values()), source.as_released)
    return Listing(_named(ordered, choices, iter(columns)), tuple(dict.fromkeys(notes + twins)))


def _named(
    by_split: Mapping[str, Sequence[Found]], choices: Mapping[str, FormatChoice], columns: Iterator[Partition]
) -> dict[str, tuple[ListedShard, ...]]:
    """Train is named first and alone, so that adding another split never changes its order."""
    taken: set[str] = set()
    listed = {}
    for split in by_split:
        names = shard_names(by_split[split])
        while not taken.isdisjoint(names):
            names = [f"{split}/{name}" for name in names]
        taken.update(names)
        shards = [
            ListedShard(name, choices[found.format], found.file, found.companions, next(columns))
            for name, found in zip(names, by_split[split], strict=True)
        ]
        listed[split] = tuple(sorted(shards, key=lambda shard: shard_sort_key(shard.name)))
    return listed
