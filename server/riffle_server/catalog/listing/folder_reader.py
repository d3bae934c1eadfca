"""Turns a folder, or the files that a glob matches, into shards of any format.

This is where Riffle follows what files say about each other: a card or a log decides, and otherwise the names do.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from riffle import RecipeError
from riffle_server.catalog.listing.contents import Contents
from riffle_server.catalog.listing.finder import Found, quoted, relative_to
from riffle_server.catalog.listing.folders import Folder, is_clutter, is_hidden, is_never_data, may_be_sidecar
from riffle_server.catalog.listing.layouts import tables
from riffle_server.catalog.listing.layouts.cards import CARD, Card, Config, files_by_split
from riffle_server.catalog.listing.layouts.delta import delta_shards
from riffle_server.catalog.listing.layouts.loose_files import LooseFiles
from riffle_server.catalog.listing.layouts.shard_folders import (
    FOLDER_FORMATS,
    at_version,
    find_shard_folders,
    outermost,
)
from riffle_server.catalog.listing.manifests import is_named_manifest
from riffle_server.catalog.listing.patterns import Glob
from riffle_server.catalog.listing.recognition import Recognizer, UnknownFormat, other_half
from riffle_server.catalog.listing.split_names import splits_in
from riffle_server.formats.registry import built_in_suffix, format_by_name, format_class, is_built_in
from riffle_server.recipe.node import some
from riffle_server.recipe.paths import folder_of, last_part, shown
from riffle_server.recipe.splits import canonical_split
from riffle_server.recipe.values import Source
from riffle_server.storage.access import Storage
from riffle_server.storage.files import FileInfo

_MAX_CARDS_CHECKED = 8


class Matches(NamedTuple):
    root: str
    pattern: str
    files: list[FileInfo]  # that the pattern names, or that lie in folders that it names
    around: list[FileInfo]  # all that were looked at
    watch: tables.LogWatch


def match_files(storage: Storage, root: str, pattern: str, pairs: bool) -> Matches:
    glob = Glob(pattern)
    watch = tables.LogWatch(lambda name: is_hidden(name) and not glob.spells_out(name))

    def names_used(file: FileInfo, name: str) -> int | None:
        used = glob.names_used(name)
        if used is None and pairs and name.lower().endswith(".idx"):  # a pair is matched by its prefix, or its .bin
            tokens = other_half(file, around.get)
            return glob.names_used(name[:-4]) or (glob.names_used(relative_to(root, tokens.path)) if tokens else None)
        return used

    # A pattern for files need not walk a large tree, unless it turns out to name folders, as in Spark's x.parquet/.
    shallow = "**" not in glob.parts and built_in_suffix(glob.parts[-1])
    for depth in (len(glob.parts) + 1, None) if shallow else (None,):
        around = {file.path: file for file in storage.walk(root, depth=depth, skip=watch)}
        files, names_folders = [], False
        for path, file in around.items():
            if used := names_used(file, name := relative_to(root, path)):
                files.append(file)
                names_folders |= used <= name.count("/")
        if files and not names_folders:
            break
    return Matches(root, pattern, files, list(around.values()), watch)


class FolderReader:
    """For one source. `pinned` is a split, and the revision of its data that a run began with.

    A `split` argument is the one that the recipe gives the path, if any. Loose files are set aside until `finish`.
    """

    def __init__(self, recognizer: Recognizer, source: Source, pinned: tuple[str, int] | None) -> None:
        self._recognizer, self._finder, self._source, self._pinned = recognizer, recognizer.finder, source, pinned
        self._card_options: Mapping[str, Any] | None = None  # None until a card is followed
        self._delta_splits: set[str | None] = set()
        self.notes: list[str] = []
        self.doubts: list[str] = []  # notes that the files may not be the data, which `expect` ends
        self.skipped_corrections: list[str] = []  # what a run of release 1.0 does not follow
        self.loose = LooseFiles(self._finder, self.notes)

    def of_folder(self, root: str, split: str | None, follow_card: bool = True) -> list[Found]:
        if follow_card and (card := self._card_of(root)):
            return self._of_card(root, card, split)
        watch, stated = tables.LogWatch(is_hidden), self._recognizer.stated
        contents = Contents(root, self._finder.storage.each_file(root, skip=watch), stated)
        table = tables.table_within(self._finder, root, contents.others, watch) if stated != "files" else None
        if table and self._corrects(f"the log of {shown(table.folder)}"):
            if table != (root, tables.DELTA) or stated not in (None, "delta", "parquet"):
                raise table.refusal()
            return self._of_delta(root, contents.others, split)
        if shards := self._shard_folders(contents, watch, root, lambda folder: True):
            return shards if shards[0].is_named else self._in_splits(shards, root, split)
        self._note_surroundings(root, contents, tables.table_around(self._finder, root))
        folder, shards = self._choose(contents, contents.others.values(), root, split)
        shards = folder.in_splits(shards, root, split)
        folder.refuse_several_configs(shards)
        return shards

    def of_glob(self, path: str, matches: Matches, split: str | None) -> list[Found]:
        root, pattern, files, around, watch = matches
        contents = Contents(root, files, self._recognizer.stated)
        table = tables.table_within(self._finder, root, [relative_to(root, file.path) for file in around], watch)
        if not (table and any(file.path.startswith(f"{table.folder}/") for file in files)):
            table = tables.table_around(self._finder, root)
        names_used = Glob(pattern).names_used
        if shards := self._shard_folders(
            contents, watch, path, lambda folder: bool(folder and names_used(folder[:-1]))
        ):
            return self._in_splits(shards, path, split, splits_in(pattern))
        self._note_surroundings(path, contents, table)
        folder, shards = self._choose(contents, around, path, split)
        return folder.in_splits(shards, path, split, splits_in(pattern))

    def finish(self, shards: list[Found]) -> list[Found]:
        """The source's shards, given those that all its paths gave."""
        if self._source.config and self._card_options is None and not self.skipped_corrections:
            raise RecipeError(
                f"`config` chooses among the `configs` in a dataset's {CARD}, but `path` names no folder with such a "
                "card. Point `path` at the folder that holds it, or remove `config`."
            )
        if self.loose and shards:
            raise RecipeError(f"{shown(shards[0].file.path)} and loose files cannot be one source. Make two.")
        if self.loose:
            shards = self.loose.shards(self._options("files"), not self._source.shuffle.enabled, self._pinned)
        splits, options = Counter(shard.split or "train" for shard in shards), dict(self._source.format.options)
        return [
            at_version(shard, options, self._pinned_version(shard.split, splits), splits[shard.split or "train"] == 1)
            if shard.format == "lance" and is_built_in("lance")
            else shard
            for shard in shards
        ]

    def _shard_folders(
        self, contents: Contents, watch: tables.LogWatch, path: str, is_named: Callable[[str], bool]
    ) -> list[Found]:
        """Zarr stores or Lance datasets, if they are the data here. Otherwise `contents` loses their files."""
        stated, root = self._recognizer.stated, contents.root
        if stated not in (None, *FOLDER_FORMATS):
            return []
        found = find_shard_folders(self._finder, root, contents.others, watch.seen, is_named)
        if not (shards := [shard for shard in found if stated in (None, shard.format)]):
            if stated and is_built_in(stated):
                raise RecipeError(f"{shown(path)} holds no folder of format {stated}. Correct `path` or `format`.")
            return []
        if not self._corrects(f"the metadata of {shown(shards[0].file.path)}"):
            return []
        if len({shard.format for shard in shards}) > 1:
            raise RecipeError(f"{shown(path)} holds Zarr and Lance. Choose with `format: zarr` or `format: lance`.")
        folders = {"" if shard.is_named else f"{shard.relative}/" for shard in shards}
        others = {name: file for name, file in contents.others.items() if outermost(name, folders) is None}
        data = [name for name, file in others.items() if format_by_name(name) and not may_be_sidecar(name, file)]
        if stated or not data:
            return shards
        contents.others = others
        self.notes.append(
            f"Passed over {some([shard.relative for shard in shards], 3)} in {shown(path)}, beside {data[0]}. "
            f"`format: {shards[0].format}` reads the first, and `format: {format_by_name(data[0])}` the second."
        )
        return []

    def _in_splits(
        self, shards: list[Found], path: str, split: str | None, spelled: set[str] | None = None
    ) -> list[Found]:
        contents = Contents(shards[0].root, [shard.file for shard in shards], shards[0].format)
        return Folder(self._recognizer, contents, (), self.notes).in_splits(shards, path, split, spelled)

    def _pinned_version(self, split: str | None, splits: Collection[str | None]) -> int | None:
        """The version that a run began with, if it read this one of the source's `splits`."""
        if not self._pinned:
            return None
        asked = canonical_split(self._pinned[0])
        return self._pinned[1] if (split or "train") == (asked if asked in splits else "train") else None

    def _corrects(self, what: str) -> bool:
        """Whether to follow something that release 1.0 did not."""
        if self._source.as_released:
            self.skipped_corrections.append(what)
        return not self._source.as_released

    def _card_of(self, root: str) -> Card | None:
        try:
            card = Card.read(self._finder, root)
        except RecipeError:
            if self._corrects(f"the card of {shown(root)}"):
                raise
            return None
        return card if card and self._corrects(f"the card of {shown(root)}") else None

    def _of_card(self, root: str, card: Card, split: str | None) -> list[Found]:
        config = card.config(self._source.config)
        self._card_options = config.options
        if config.patterns:
            shards = self._of_config(root, card, config, split)
        else:
            shards = self.of_folder(config.folder, split, follow_card=False)
        if self._source.config is None and len(card.names) > 1:
            others = some([name for name in card.names if name != config.name], 8)
            self.notes.append(f"{card.path} has more configs than its default: {others}. {_to_settle(config)}")
        options = {name: self._options(name) for name in {shard.format for shard in shards}}
        return [replace(each, options=options[each.format]) if each.options is None else each for each in shards]

    def _of_config(self, root: str, card: Card, config: Config, stated: str | None) -> list[Found]:
        by_split, found = files_by_split(self._finder, config, self.doubts), []
        if stated is not None and len(config.patterns) > 1 and stated not in by_split:
            raise RecipeError(f"{card.path} has no split {stated!r}. It has: {some(list(by_split), 20)}.")
        for split, files in by_split.items():
            if stated in (None, split) or len(config.patterns) == 1:
                contents = Contents(root, files, self._recognizer.stated)
                _, shards = self._choose(contents, contents.others.values(), root, stated or split)
                # The card has named them, so a name such as state.json is no reason to pass one over.
                chosen, formats = {shard.relative for shard in shards}, {shard.format for shard in shards}
                shards += [
                    replace(self._recognizer.outright(file), root=root, relative=name)
                    for name, file in contents.others.items()
                    if name not in chosen and format_by_name(name) in formats and not is_clutter(name)
                ]
                found += [replace(shard, split=stated or split) for shard in shards]
        if self._source.config is None and len(card.names) == 1 and found:
            named = {file.path for files in by_split.values() for file in files}
            paths = (file.path for file in self._finder.storage.walk(root, skip=is_hidden) if file.path not in named)
            if rest := [relative_to(root, path) for path in paths if format_by_name(path) and not is_never_data(path)]:
                self.notes.append(
                    f"Passed over files that {card.path} does not name: {some(rest, 3)}. To read them, name them in "
                    f"`path`. {_to_settle(config)}"
                )
        return found

    def _options(self, format_name: str) -> Mapping[str, Any]:
        known, of_card = format_class(format_name).option_names, self._card_options or {}
        return {**{key: value for key, value in of_card.items() if key in known}, **self._source.format.options}

    def _of_delta(self, root: str, files: Mapping[str, FileInfo], split: str | None) -> list[Found]:
        if split in self._delta_splits:
            raise RecipeError(f"{shown(root)} is the second Delta table of a split. Give each table a source.")
        self._delta_splits.add(split)
        version = self._pinned_version(split, self._source.paths)
        return delta_shards(self._finder, root, files, self._source.format.options, version)

    def _note_surroundings(self, path: str, contents: Contents, table: tables.LoggedTable | None) -> None:
        """Notes a log above these files, or a card below their folder, which are not followed."""
        if self._recognizer.stated == "delta" and not self.skipped_corrections:
            raise table.refusal() if table else tables.no_delta_table(path)
        if table:
            self.doubts.append(table.note(path))
        readmes = [file.path for name, file in contents.others.items() if name.endswith(f"/{CARD}")]
        for folder in map(folder_of, readmes[:_MAX_CARDS_CHECKED] if path == contents.root else ()):
            if Card.is_in(self._finder, folder):
                self.doubts.append(
                    f"{shown(folder)} has a card that says which files are data, but `path` names a folder above it, "
                    f"so the card is not followed. Write `path: {quoted(folder)}`, or if these are the files that you "
                    "mean, state their size with `expect: {rows: N}`."
                )
                break

    def _choose(
        self, contents: Contents, around: Collection[FileInfo], path: str, split: str | None
    ) -> tuple[Folder, list[Found]]:
        """The shards among some files, which are none if they are loose files."""
        folder, media = Folder(self._recognizer, contents, around, self.notes), len(contents.loose)
        if self._recognizer.stated != "files":
            offer = "For a row for each, add `format: files`."
            try:
                shards = folder.shards()
            except RecipeError as error:
                # One picture among other files is a logo, but images often have a few other files each.
                if not (isinstance(error, UnknownFormat) and media and 4 * media >= len(contents.others) - 4):
                    hint = f" It also holds images or sounds. {offer}" if media else ""
                    raise RecipeError(f"{error}{hint}") from None
            else:
                if not shards and not folder.has_index:
                    raise _no_shards(path, contents.others.values())
                if media and shards:
                    example = relative_to(contents.root, min(file.path for file in contents.examples.values()))
                    self.notes.append(
                        f"Passed over {media:,} images or sounds in {shown(path)}, such as {example}, and read "
                        f"{shards[0].relative}. {offer} `format: {shards[0].format}` ends this warning."
                    )
                return folder, shards
        self.loose.add(split, contents.root, list(contents.others.values()), contents.loose)
        return folder, []


def _to_settle(config: Config) -> str:
    return f"`config: {json.dumps(config.name, ensure_ascii=False)}` ends this warning."


def _no_shards(path: str, files: Collection[FileInfo]) -> RecipeError:
    if manifest := next((file for file in files if is_named_manifest(file.path)), None):
        fix = f'If it is a manifest, name {last_part(manifest.path)} itself: `path: "{shown(manifest.path)}"`.'
    else:
        fix = "Names that start with . or _ and files such as README are passed over. Name the data, or check `format`."
    return RecipeError(f"{shown(path)} holds no data files. {fix}")
