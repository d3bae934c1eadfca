"""Finds the snapshots for a stream: those of the files as they are now, or those that a checkpoint names."""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial

from riffle import CheckpointError, DataError, RecipeError
from riffle_server.catalog.index import records
from riffle_server.catalog.index.scanner import Scanner, Selection
from riffle_server.catalog.index.shards import ScanTask
from riffle_server.catalog.index.snapshot import DIGEST_BYTES, Snapshot
from riffle_server.catalog.lazy.extents import is_plain
from riffle_server.catalog.lazy.row_bytes import rows_at
from riffle_server.catalog.lazy.snapshot import LazySnapshot, lazy_snapshot
from riffle_server.catalog.lazy.waiting import Threads
from riffle_server.catalog.listing.earlier import ShardFacts, guessed_shards, recorded_shards
from riffle_server.catalog.listing.listing import ListedShard, Listing, list_shards, showing_notes
from riffle_server.catalog.outlook import check_likely_room, check_room, foresee
from riffle_server.catalog.runners.tasks import Progress, Runner, ThreadRunner
from riffle_server.machine import CORES
from riffle_server.recipe.node import some
from riffle_server.recipe.splits import canonical_split
from riffle_server.recipe.values import Recipe, Source
from riffle_server.stages.base import Loaded
from riffle_server.stages.pack import PackStage
from riffle_server.stages.registry import STAGES
from riffle_server.stages.rows import MOST_ROWS, SourceShards
from riffle_server.stages.scan import ScanStage
from riffle_server.stages.splits import SplitsStage
from riffle_server.storage.access import Storage, remote_protocol
from riffle_server.storage.cache.cache import Cache
from riffle_server.storage.file_list import FileListInfo
from riffle_server.storage.state.store import DamagedRecord, Store

SNAPSHOTS = "snapshots"  # in the state store, by fingerprint in hex
_SNAPSHOT_VERSION = 1
_SOURCES_AT_ONCE = 4
_WAITING_THREADS = 8  # that count blocks of remote files, besides one for each core


@dataclass(frozen=True, slots=True)
class Pin:
    """What a checkpoint knows of a source's snapshot."""

    fingerprint: bytes
    shards: int

    @property
    def revision(self) -> bytes:
        """The version of a table, for one, which follows the digest."""
        return self.fingerprint[DIGEST_BYTES:]


class DataChanged(CheckpointError):
    """A source is not what a checkpoint pins. `undo` is a sentence's start, such as "Restore the shard"."""

    def __init__(self, source: Source, difference: str, undo: str) -> None:
        accept = f'set `accept_changes: [data]` in the recipe to start a new pass of "{source.name}"'
        super().__init__(f"{difference}. {undo}, or {accept}.")
        self.difference = difference


@dataclass(frozen=True, slots=True)
class Found:
    sources: tuple[Source, ...]  # those of the recipe that have the split
    snapshots: tuple[Snapshot, ...]
    notes: tuple[str, ...]
    shards: tuple[SourceShards, ...] = ()  # of all the recipe's sources
    loaded: Mapping[str, Mapping[str, Loaded]] = field(default_factory=dict)  # by the keys of stage and source
    listing_notes: tuple[str, ...] = ()  # those of `notes` that may explain a later error


class Catalog:
    """Threads may share it. Every call blocks until its scans are done."""

    def __init__(self, store: Store, cache: Cache, runner: Runner | None = None) -> None:
        self.store, self.cache = store, cache
        self._scanner = Scanner(cache, runner)
        self._in_use: weakref.WeakValueDictionary[str, Snapshot] = weakref.WeakValueDictionary()
        self._scanning: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def splits(self, recipe: Recipe) -> list[str]:
        """Every split that any source has, "train" first."""
        each = (_splits_of(list_shards(source, Storage(source.storage))) for source in recipe.sources)
        return sorted(dict.fromkeys(name for names in each for name in names), key=lambda name: name != "train")

    def find(
        self,
        recipe: Recipe,
        split: str,
        pins: Mapping[str, Pin] | None = None,
        *,
        evaluation: bool = False,
        progress: Progress | None = None,
    ) -> Found:
        """A source in `pins`, by key, gets that snapshot or a CheckpointError. An evaluation may lack sources.

        It also gives every sample once, and so scans lazy sources in full.
        """
        pinned, counter = pins or {}, progress or Progress()

        def listing_of(source: Source) -> Listing:
            pin = pinned.get(source.key)
            return list_shards(source, Storage(source.storage), split, pin.revision if pin else b"")

        def snapshot_of(key: str) -> Snapshot:
            with showing_notes(listings[key].notes):
                return checked_snapshot(key)

        def checked_snapshot(key: str) -> Snapshot:
            selection, pin = selections[key], pinned.get(key)
            if pin:
                snapshot = self._pinned(recipe, listings[key], selection, pin, counter)
            else:
                snapshot = self._scan(recipe, selection, counter)
            # `expect` describes the files as they are now. A run that began on others has its fingerprint instead.
            is_current = snapshot.shard_count == len(selection.shards) and not (pin and pin.revision)
            if selection.is_train_files and is_current and not selection.lazy_threads:
                self._scanner.check_expected(snapshot, counter)
            self.remember(snapshot)
            return snapshot

        with ThreadPoolExecutor(_SOURCES_AT_ONCE, "catalog") as pool:
            listings = {each.source.key: each for each in pool.map(listing_of, recipe.sources)}
            of_listings = tuple(note for each in listings.values() for note in each.notes)
            loaded = {stage.key: stage.load(recipe) for stage in STAGES}
            selections = {key: chosen for key, each in listings.items() if (chosen := _select(each, split, loaded))}
            lacking = [source.name for source in recipe.sources if source.key not in selections]
            if lacking and not (evaluation and selections):
                with showing_notes(of_listings):
                    raise RecipeError(_lacking_split(recipe, split, lacking, listings.values()))
            selections |= {} if evaluation else _as_lazy(selections)
            # A pinned source may have had fewer files, and a lazy scan would not resume it.
            full = [each for each in selections.values() if not each.lazy_threads]
            with showing_notes(of_listings):
                check_likely_room(
                    recipe, [each for each in full if each.source.key not in pinned], self._scanner, counter
                )
            foresee(full, not (evaluation or pinned), counter)
            snapshots = dict(zip(selections, pool.map(snapshot_of, selections), strict=True))
        check_room(sum(snapshot.tokenized_bytes for snapshot in snapshots.values()), self.cache)
        notes = [*recipe.notes, *(note for each in listings.values() for note in (*each.notes, *_split_notes(each)))]
        notes += [note for snapshot in snapshots.values() for note in snapshot.notes]
        if lacking:
            notes.append(f'Left out of the evaluation, for lack of a split "{split}": {", ".join(lacking)}.')
        sources = tuple(each.source for each in selections.values())
        shards = tuple(_all_shards(each, snapshots.get(key)) for key, each in listings.items())
        return Found(sources, tuple(snapshots.values()), tuple(dict.fromkeys(notes)), shards, loaded, of_listings)

    def _pinned(self, recipe: Recipe, listing: Listing, selection: Selection, pin: Pin, progress: Progress) -> Snapshot:
        source, stored = selection.source, self._stored(pin.fingerprint)
        split = next(name for name, shards in listing.splits.items() if shards is selection.shards)
        if selection.shards[0].format.name == "files":  # its shards' names would tell the user nothing
            candidates, stored = [selection.shards], None
        elif stored is None:
            candidates = list(guessed_shards(listing, split, pin.shards))
        else:
            candidates = [recorded_shards(listing, split, stored, partial(self._digest, source))]
            names = {shard.name for shard in candidates[0]}
            if name := next((name for name, *_ in stored if name not in names), None):
                gone = f'shard {name} of source "{source.name}" was there when this checkpoint was made, but is gone'
                raise DataChanged(source, gone, "Restore the shard")
        failure: DataError | None = None
        for shards in candidates:
            try:
                snapshot = self._scan(recipe, replace(selection, shards=shards), progress)
            except DataError as error:  # the fault may lie in a shard that the checkpoint never had
                failure = failure or error
                continue
            if snapshot.fingerprint == pin.fingerprint:
                return snapshot
            if stored and (difference := _difference(snapshot, stored)):
                raise DataChanged(source, difference, "Restore the shard")
        raise failure or DataChanged(
            source,
            f'source "{source.name}" ({len(selection.shards):,} shards, from {selection.shards[0].name}) does not hold '
            f"the data that this checkpoint was made on ({pin.shards:,} shards), or has another tokenizer",
            "Point `path` at the original files",
        )

    def _digest(self, source: Source, shard: ListedShard) -> str:
        for_packing = (pack := PackStage.of(source)) is not None and pack.too_long == "split"
        task = ScanTask(shard, source.storage, for_packing, skip_damaged=True)
        return ThreadRunner().run([task], self.cache, f"scanning {source.name}", Progress())[0].digest

    def _scan(self, recipe: Recipe, selection: Selection, progress: Progress) -> Snapshot:
        settings = recipe.pack, recipe.by, recipe.skip_damaged, selection.dealt, bool(selection.lazy_threads)
        files = records.digest_of_bytes(repr(selection.shards).encode("utf-8", "backslashreplace"))
        loaded = {stage: each.digest for stage, each in selection.loaded.items()}
        stated = repr(selection.source.stages)  # warnings depend on what the recipe states, which digests leave out
        key = records.digest_of(replace(selection.source, weight=None), files, settings, loaded, stated)
        with self._lock:
            lock = self._scanning.setdefault(key, threading.Lock())
        with lock:  # jobs that open at once wait for one scan
            snapshot = self._in_use.get(key)
            if snapshot is None and (threads := selection.lazy_threads):
                snapshot = self._in_use[key] = lazy_snapshot(selection, recipe.skip_damaged, self.cache, threads)
            elif snapshot is None:
                snapshot = self._in_use[key] = self._scanner.snapshot(recipe, selection, progress)
        return snapshot

    def remember(self, snapshot: Snapshot) -> None:
        """Keeps the list of its shards in the state store, or marks that as still in use."""
        key = (SNAPSHOTS, snapshot.fingerprint.hex())
        if self._stored(snapshot.fingerprint) is None:
            # Not synced: a commit does that for the snapshots it needs, and without one a resume tries by count.
            record = {"version": _SNAPSHOT_VERSION, "shards": snapshot.shard_facts}
            self.store.put(key, json.dumps(record).encode(), durable=False)
        else:
            self.store.touch(key)

    def _stored(self, fingerprint: bytes) -> ShardFacts | None:
        try:
            record = self.store.get((SNAPSHOTS, fingerprint.hex()))
        except DamagedRecord:
            return None
        return None if record is None else [tuple(facts) for facts in json.loads(record)["shards"]]


def _shares(listing: Listing) -> dict[str, Fraction]:
    """The splits to which the source's training rows are dealt."""
    splits = SplitsStage.of(listing.source)
    return dict(splits.shares) if splits and "train" in listing.splits else {}


def _as_lazy(selections: Mapping[str, Selection]) -> dict[str, Selection]:
    lazy = {key: each for key, each in selections.items() if ScanStage.of(each.source)}
    is_remote = any(remote_protocol(each.shards[0].file.path) for each in lazy.values())
    threads = Threads(CORES + (_WAITING_THREADS if is_remote else 1))
    return {key: replace(each, lazy_threads=threads) for key, each in lazy.items()}


def _all_shards(listing: Listing, snapshot: Snapshot | None) -> SourceShards:
    scanned = snapshot.listed if snapshot else ()
    paths = {shard.file.path for shard in scanned}
    others = (shard for shards in listing.splits.values() for shard in shards if shard.file.path not in paths)
    listed = [*scanned, *others]
    names, rows = (
        [shard.name for shard in listed],
        [each.shard.rows for each in snapshot.reader.shards] if snapshot else [],
    )
    lists = {at: shard.file for at, shard in enumerate(listed) if isinstance(shard.file, FileListInfo)}
    source = listing.source
    shards = SourceShards(source.key, source.name, names, [shard.file.path for shard in listed], rows, lists)
    if isinstance(snapshot, LazySnapshot):
        rows = [shard.file.size if is_plain(shard) else MOST_ROWS for shard in scanned]
        return shards._replace(rows=rows, by_byte=frozenset(at for at, shard in enumerate(scanned) if is_plain(shard)))
    return shards._replace(rows_at=partial(rows_at, snapshot)) if snapshot else shards


def _splits_of(listing: Listing) -> list[str]:
    dealt = _shares(listing)
    named = [name for name in listing.splits if not (name == "train" and dealt)]
    return list(dict.fromkeys([*named, *dealt]))


def _split_notes(listing: Listing) -> Iterator[str]:
    source, splits = listing.source, SplitsStage.of(listing.source)
    may_move = splits and splits.by != "column" and len(_shares(listing)) > 1 and source.expect_rows is None
    if may_move and (first := listing.splits["train"][0]).revision:
        example = "file" if first.format.name == "files" else "NAME"
        yield (
            f'`splits` deals the rows of source "{source.name}" by their place in its shards, which a new file or '
            "version of the table changes. Held-out rows would then be some that a run has trained on. Set "
            f"`split_by: {{column: {example}}}`, or if the data will not change, state `expect: {{rows: N}}`."
        )
    for name, share in _shares(listing).items():
        if name != "train" and listing.splits.get(name):
            yield (
                f'Source "{source.name}" has files of its own for split "{name}", so the {float(share):.1%} of its '
                f'training rows that `splits` deals to "{name}" are in no split. Give that share another name, or '
                "set `splits: null` in the source."
            )


def _select(listing: Listing, split: str, loaded: Mapping[str, Mapping[str, Loaded]]) -> Selection | None:
    source, names = listing.source, _splits_of(listing)
    name = split if split in names else next((n for n in names if canonical_split(n) == canonical_split(split)), None)
    if name is None:
        return None
    own = {stage: by_source[source.key] for stage, by_source in loaded.items() if source.key in by_source}
    if name != "train" and listing.splits.get(name):
        return Selection(source, listing.splits[name], None, False, own)
    return Selection(source, listing.splits["train"], name if SplitsStage.of(source) else None, True, own)


def _lacking_split(recipe: Recipe, split: str, lacking: list[str], listings: Collection[Listing]) -> str:
    each = list(map(_splits_of, listings))
    common = [name for name in each[0] if all(name in names for names in each)]
    listing = next(listing for listing in listings if listing.source.name in lacking)
    # Any other file would be held-out rows offered for training, or training rows offered as held out.
    spare = listing.splits.get("development") if canonical_split(split) == "train" else None
    example = f".../{spare[0].name}" if spare else "FILES"
    train = "train: FILES, " if "train" in listing.splits else ""
    fixes = ["ask for one of those"] * bool(common) + ["divide the training rows with `splits`"] * bool(train)
    fixes.append(f'name the files, as in `path: {{{train}{split}: {example}}}` for "{lacking[0]}"')
    fix = ", or ".join(fixes)
    return (
        f'{recipe.name}: there is no split "{split}" in {some(lacking, 20)}. '
        f"Splits that all sources have: {', '.join(common) or 'none'}. {fix[0].upper()}{fix[1:]}."
    )


def _difference(snapshot: Snapshot, stored: ShardFacts) -> str | None:
    for number, (now, then) in enumerate(zip(snapshot.shard_facts, stored, strict=True)):
        if now != then:
            shard = f'shard {snapshot.reader.path(number)} of source "{snapshot.reader.pieces.source.name}"'
            if now[2] != then[2]:
                return f"{shard} has {now[2]:,} rows, but had {then[2]:,} when this checkpoint was made"
            return f"{shard} has changed since this checkpoint was made"
    return None
