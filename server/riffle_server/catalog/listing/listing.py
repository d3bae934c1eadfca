"""Lists the shards of a source, by split. It reads what files say about each other, and never a shard's rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from riffle import DataError, RecipeError
from riffle_server.catalog.listing.finder import Finder, Found
from riffle_server.catalog.listing.resolver import ManifestLineError, Resolver
from riffle_server.catalog.listing.shard_names import Partition, partitions, shard_names
from riffle_server.catalog.listing.shard_sets import set_notes
from riffle_server.formats.registry import find_format
from riffle_server.order.constants import shard_sort_key
from riffle_server.recipe.node import some
from riffle_server.recipe.values import FormatChoice, Source
from riffle_server.stages.tokenize import with_turns_as_json
from riffle_server.storage.access import Storage
from riffle_server.storage.files import FileInfo

_REVISION_BYTES = 6


@dataclass(frozen=True, slots=True)
class ListedShard:
    name: str  # relative, with "/": the same for a copy of the data elsewhere, and unique in the source
    format: FormatChoice  # its name is always set
    file: FileInfo
    companions: Mapping[str, FileInfo]
    partition: Partition
    revision: bytes = b""  # ends the snapshot's fingerprint, so that a resume can list the data as it was then


@dataclass(frozen=True, slots=True)
class Listing:
    source: Source
    found: Mapping[str, Sequence[Found]]  # by split, in the order of the source's paths
    splits: Mapping[str, tuple[ListedShard, ...]]  # by canonical name; "train" holds the files that name no split
    notes: tuple[str, ...]  # for the user, such as which files were passed over

    def with_only(self, split: str, shards: Sequence[Found]) -> tuple[ListedShard, ...]:
        """These shards of a split, with the names and hive columns that they would have without its others."""
        if len(shards) == len(self.found[split]):
            return self.splits[split]
        return _named(self.source, {**self.found, split: shards}, [])[split]


def list_shards(source: Source, storage: Storage, split: str = "train", revision: bytes = b"") -> Listing:
    """With a `revision`, the data that holds `split` is listed as it was then."""
    try:
        resolver = Resolver(Finder(storage), source, (split, int.from_bytes(revision)) if revision else None)
        with showing_notes(resolver.notes):
            listing = _list(source, resolver)
    except RecipeError as error:
        place = f"{source.place}: " if source.place and not isinstance(error, ManifestLineError) else ""
        raise RecipeError(f"{place}{error}") from None
    if source.as_released and (fault := _released_fault(listing, storage, resolver.skipped_corrections)):
        note = f'Source "{source.name}" keeps the files that its run began with under Riffle 1.0. {fault}'
        return replace(listing, notes=(*listing.notes, note))
    return listing


@contextmanager
def showing_notes(notes: Iterable[str]) -> Iterator[None]:
    """Adds a listing's first notes to an error. Files that were passed over may be its cause."""
    try:
        yield
    except (RecipeError, DataError) as error:
        first = list(dict.fromkeys(notes))[:3]
        error.args = (" Note: ".join([str(error), *(note for note in first if note not in str(error))]),)
        raise


def in_order(shards: Iterable[ListedShard]) -> tuple[ListedShard, ...]:
    return tuple(sorted(shards, key=lambda shard: shard_sort_key(shard.name)))


def _list(source: Source, resolver: Resolver) -> Listing:
    by_split: dict[str, list[Found]] = defaultdict(list)
    shards = resolver.resolve()
    for shard in shards:
        by_split[shard.split or "train"].append(shard)
    states_size = source.expect_rows is not None or source.expect_tokens is not None
    notes = [*resolver.notes, *(() if states_size else (*resolver.doubts, *set_notes(shards)))]
    splits = _named(source, by_split, notes)
    return Listing(source, dict(by_split), splits, tuple(dict.fromkeys(notes)))


def _named(
    source: Source, by_split: Mapping[str, Sequence[Found]], notes: list[str]
) -> dict[str, tuple[ListedShard, ...]]:
    """Train is named first and alone, so that adding another split never changes its order."""
    splits = sorted(by_split, key=lambda split: (split != "train", split))
    found, twins = partitions([by_split[split] for split in splits], source.as_released)
    columns = iter(found)
    notes += twins
    choices: dict[tuple[str, int], FormatChoice] = {}

    def choice(shard: Found) -> FormatChoice:
        if (key := (shard.format, id(shard.options))) not in choices:
            options = source.format.options if shard.options is None else shard.options
            options = with_turns_as_json(options, shard.format, source)
            choices[key] = FormatChoice(shard.format, options, source.as_released)
            find_format(choices[key])  # checks the options while the recipe's place is at hand
        return choices[key]

    taken: set[str] = set()
    listed = {}
    for split in splits:
        names = shard_names(by_split[split])
        while not taken.isdisjoint(names):
            names = [f"{split}/{name}" for name in names]
        taken.update(names)
        revisions = (shard.revision for shard in by_split[split] if shard.revision is not None)
        revision = next((number.to_bytes(_REVISION_BYTES) for number in revisions), b"")
        listed[split] = in_order(
            ListedShard(name, choice(shard), shard.file, shard.companions, next(columns), revision)
            for name, shard in zip(names, by_split[split], strict=True)
        )
    return listed


def _released_fault(listing: Listing, storage: Storage, skipped_corrections: Sequence[str]) -> str | None:
    """What a new run would read otherwise, in a sentence or two."""
    if not skipped_corrections:
        return None
    cause = f"That did not follow {some(skipped_corrections)}"
    try:
        corrected = list_shards(replace(listing.source, as_released=False), storage)
    except (RecipeError, DataError) as error:
        return f"{cause}. A new run stops with: {error}"
    old, new = (
        {(split, shard.file.path): shard.name for split, shards in each.splits.items() for shard in shards}
        for each in (listing, corrected)
    )
    for own, other, verb in ((old, new, "leaves out"), (new, old, "also reads")):
        if names := [f'{name} in split "{key[0]}"' for key, name in own.items() if key not in other]:
            return f"{cause}. A new run {verb} {some(names, 3)}."
    return None
