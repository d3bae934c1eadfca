"""Follows the paths of a source to its shards. A path that exists as it is written is never read as a pattern.

Whatever says what a folder's data is, such as a card or a log, is followed from `_add_folder`.
"""

from __future__ import annotations

import json
import os
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from riffle import AccessDenied, RecipeError
from riffle_server.catalog.listing.contents import Contents
from riffle_server.catalog.listing.finder import Finder, Found, quoted, relative_to, some
from riffle_server.catalog.listing.folders import Folder, is_clutter, is_hidden, is_never_data
from riffle_server.catalog.listing.layouts import tables
from riffle_server.catalog.listing.layouts.cards import CARD, Card, Config, files_by_split
from riffle_server.catalog.listing.layouts.delta import delta_shards
from riffle_server.catalog.listing.layouts.folder_indexes import INDEX_NAMES
from riffle_server.catalog.listing.layouts.loose_files import LooseFiles
from riffle_server.catalog.listing.manifests import is_manifest, is_named_manifest, manifest_entries
from riffle_server.catalog.listing.patterns import Glob, expand_braces, has_braces, has_wildcard, split_pattern
from riffle_server.catalog.listing.recognition import Recognizer, UnknownFormat, missing_index, other_half
from riffle_server.catalog.listing.split_names import splits_in
from riffle_server.formats.registry import built_in_suffix, format_by_name, format_class
from riffle_server.recipe.node import suggestion
from riffle_server.recipe.paths import absolute, absolute_paths, folder_of, is_url, is_web, last_part, shown
from riffle_server.recipe.splits import canonical_split
from riffle_server.recipe.values import Source
from riffle_server.storage.files import FileInfo

_MAX_CARDS_CHECKED = 8


class ManifestLineError(RecipeError):
    """Its message starts with a manifest's line, which says more than the recipe's."""


class Resolver:
    """`pinned` is a split, and the revision of its data that a run began with."""

    def __init__(self, finder: Finder, source: Source, pinned: tuple[str, int] | None) -> None:
        self._finder, self._source, self._pinned = finder, source, pinned
        choice = source.format
        self._forced_manifest = choice.name == "manifest"
        if choice.name not in (None, "manifest"):
            format_class(choice.name)
        self._recognizer = Recognizer(finder, replace(choice, name=None) if self._forced_manifest else choice)
        self._split: str | None = None  # the one that the recipe gives the path being followed
        self._line = ""  # the manifest line being followed
        self._seen: dict[str, str] = {}  # by each shard's path, the manifest line that named it, if one did
        self._shards: list[Found] = []
        self._card_options: Mapping[str, Any] = {}
        self._has_card = False
        self.notes: list[str] = []
        self.doubts: list[str] = []  # notes that the files may not be the data, which `expect` ends
        self.skipped_corrections: list[str] = []  # what a run of release 1.0 does not follow
        self._loose = LooseFiles(finder, self.notes)

    def resolve(self) -> list[Found]:
        source = self._source
        for split, paths in source.paths.items():
            self._split, before = split and canonical_split(split), len(self._shards)
            for path in paths:
                self._add(path)
            if len(self._shards) == before and not self._loose:
                raise RecipeError(f"{shown(paths[0])} holds no shards. Point `path` at the data.")
        if source.config and not (self._has_card or self.skipped_corrections):
            raise RecipeError(
                f"`config` chooses among the `configs` in a dataset's {CARD}, but `path` names no folder with such a "
                "card. Point `path` at the folder that holds it, or remove `config`."
            )
        if not self._loose:
            return self._shards
        if self._shards:
            raise RecipeError(f"{shown(self._shards[0].file.path)} and loose files cannot be one source. Make two.")
        options = self._options("files", self._card_options)
        return self._loose.shards(options, not source.shuffle.enabled, self._pinned)

    def _add(self, path: str) -> None:
        if self._add_literal(path):
            return
        root, pattern = split_pattern(path.replace("\\", "/"), self._finder.is_folder)
        if has_braces(pattern):
            for member in expand_braces(pattern):
                if not self._add_literal(absolute(member, root), sniff=False):
                    self._add_glob(absolute(member, root), f", which is part of {pattern},")
        else:
            self._add_glob(path)

    def _add_literal(self, path: str, sniff: bool = True) -> bool:
        finder = self._finder
        for spelling in _spellings(path):
            if file := finder.stat(spelling):
                self._add_file(file, sniff)
            elif finder.is_folder(spelling):
                self._add_folder(spelling)
            elif not self._add_pair(spelling):
                continue
            return True
        return False

    def _add_pair(self, prefix: str) -> bool:
        """Manifests try this first, since asking a store whether each of their lines is a folder is slow."""
        is_prefix = self._recognizer.pairs and not self._finder.stat(prefix)
        if index := self._finder.stat(f"{prefix}.idx") if is_prefix else None:
            self._keep([self._recognizer.outright(index)])
        return index is not None

    def _add_file(self, file: FileInfo, sniff: bool) -> None:
        stated = self._recognizer.stated
        if self._line and stated != "text" and is_named_manifest(file.path):
            raise RecipeError(f"{shown(file.path)} is a manifest too. Move it from this one to the list under `path`.")
        if self._line:
            listed = False
        elif self._forced_manifest:
            listed = True
        else:
            listed = is_manifest(self._finder, file) if sniff else is_named_manifest(file.path)
        if listed and stated == "text" and not last_part(file.path).lower().endswith((".yaml", ".yml")):
            self.doubts.append(
                f"{shown(file.path)} looks like a manifest, but `format: text` makes it the text itself. If it is, "
                "state its size with `expect: {rows: N}`."
            )
            listed = False
        if listed:
            self._add_manifest(file)
        elif stated == "files":
            self._loose.add(self._split, folder_of(file.path), [file])
        elif stated == "delta":
            raise _no_delta_table(file.path)
        elif not (last_part(file.path) in INDEX_NAMES and not stated and self._add_index(file)):
            self._keep([self._recognizer.outright(file)])

    def _add_index(self, file: FileInfo) -> bool:
        """An MDS folder's index.json, for one, stands for its folder."""
        head = self._finder.head(file, 1 << 16)
        is_index = any(mark in head for mark in (b'"raw_data"', b'"_data_files"', b'{"splits"'))
        if is_index:
            self._add_folder(folder_of(file.path))
        return is_index

    def _add_manifest(self, file: FileInfo) -> None:
        folder = folder_of(file.path)
        known = self._forced_manifest or is_named_manifest(file.path)
        hint = (
            "" if known else f" If {last_part(file.path)} is no manifest but the text to train on, add `format: text`."
        )
        for written, line in manifest_entries(self._finder, file):
            self._line = line
            try:
                for path in absolute_paths(written, folder):
                    if written.endswith("/") or not self._add_pair(path):
                        self._add(path)
            except RecipeError as error:
                raise ManifestLineError(f"{line}: {error}{hint}") from None
        self._line = ""

    def _add_folder(self, root: str, follow_card: bool = True) -> None:
        if self._forced_manifest and not self._line:
            raise RecipeError(f"{shown(root)} is a folder, not a manifest. Name the manifest, or remove `format`.")
        if follow_card and (card := self._card_of(root)):
            self._add_card(root, card)
            return
        watch, stated = tables.LogWatch(is_hidden), self._recognizer.stated
        contents = Contents(root, self._finder.storage.each_file(root, skip=watch), stated)
        table = tables.table_within(self._finder, root, contents.others, watch) if stated != "files" else None
        if table and self._corrects(f"the log of {shown(table.folder)}"):
            if table != (root, tables.DELTA) or stated not in (None, "delta", "parquet"):
                raise table.refusal()
            self._add_delta(root, contents.others)
            return
        self._note_surroundings(root, contents, tables.table_around(self._finder, root))
        folder, shards = self._choose(contents, contents.others.values(), root, self._split)
        if folder:
            shards = self._sorted_into_splits(folder.with_splits(shards, self._split is not None), root)
            folder.refuse_several_configs(shards)
            self._keep(shards)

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

    def _add_card(self, root: str, card: Card) -> None:
        config, before = card.config(self._source.config), len(self._shards)
        self._has_card, self._card_options = True, config.options
        if config.patterns:
            self._add_config(root, card, config)
        else:
            self._add_folder(config.folder, follow_card=False)
        shards = self._shards[before:]
        options = {name: self._options(name, config.options) for name in {shard.format for shard in shards}}
        self._shards[before:] = [
            shard if shard.options is not None else replace(shard, options=options[shard.format]) for shard in shards
        ]
        if self._source.config is None and len(card.names) > 1:
            others = some([name for name in card.names if name != config.name], 8)
            self.notes.append(f"{card.path} has more configs than its default: {others}. {_to_settle(config)}")

    def _add_config(self, root: str, card: Card, config: Config) -> None:
        by_split = files_by_split(self._finder, config, self.doubts)
        if self._split is not None and len(config.patterns) > 1 and self._split not in by_split:
            raise RecipeError(f"{card.path} has no split {self._split!r}. It has: {some(list(by_split), 20)}.")
        for split, files in by_split.items():
            if self._split in (None, split) or len(config.patterns) == 1:
                contents = Contents(root, files, self._recognizer.stated)
                _, shards = self._choose(contents, contents.others.values(), root, self._split or split)
                # The card has named them, so a name such as state.json is no reason to pass one over.
                chosen, formats = {shard.relative for shard in shards}, {shard.format for shard in shards}
                shards += [
                    replace(self._recognizer.outright(file), root=root, relative=name)
                    for name, file in contents.others.items()
                    if name not in chosen and format_by_name(name) in formats and not is_clutter(name)
                ]
                self._keep([replace(shard, split=self._split or split) for shard in shards])
        if self._source.config is None and len(card.names) == 1 and self._shards:
            named = {file.path for files in by_split.values() for file in files}
            paths = (file.path for file in self._finder.storage.walk(root, skip=is_hidden) if file.path not in named)
            rest = [relative_to(root, path) for path in paths if format_by_name(path) and not is_never_data(path)]
            if rest:
                self.notes.append(
                    f"Passed over files that {card.path} does not name: {some(rest, 3)}. To read them, name them in "
                    f"`path`. {_to_settle(config)}"
                )

    def _options(self, format_name: str, of_card: Mapping[str, Any]) -> Mapping[str, Any]:
        known = format_class(format_name).option_names
        return {**{key: value for key, value in of_card.items() if key in known}, **self._source.format.options}

    def _add_delta(self, root: str, files: Mapping[str, FileInfo]) -> None:
        if any(shard.revision is not None and shard.split == self._split for shard in self._shards):
            raise RecipeError(f"{shown(root)} is the second Delta table of a split. Give each table a source.")
        version = None
        if self._pinned:
            asked = canonical_split(self._pinned[0])
            if (self._split or "train") == (asked if asked in self._source.paths else "train"):
                version = self._pinned[1]
        self._keep(delta_shards(self._finder, root, files, self._source.format.options, version))

    def _note_surroundings(self, path: str, contents: Contents, table: tables.LoggedTable | None) -> None:
        """Notes a log above these files, or a card below their folder, which are not followed."""
        if self._recognizer.stated == "delta" and not self.skipped_corrections:
            raise table.refusal() if table else _no_delta_table(path)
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
    ) -> tuple[Folder | None, list[Found]]:
        """The shards among some files. If they are loose files instead, those are set aside for `split`."""
        files = contents.by_name([*contents.others.values(), *contents.examples.values()])
        folder, media = Folder(self._recognizer, contents.root, files, around), len(contents.loose)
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
                    raise _no_shards(path, files.values())
                self.notes += folder.notes
                if media and shards:
                    example = relative_to(contents.root, min(file.path for file in contents.examples.values()))
                    self.notes.append(
                        f"Passed over {media:,} images or sounds in {shown(path)}, such as {example}, and read "
                        f"{shards[0].relative}. {offer} `format: {shards[0].format}` ends this warning."
                    )
                return folder, shards
        self._loose.add(split, contents.root, list(contents.others.values()), contents.loose)
        return None, []

    def _add_glob(self, path: str, origin: str = "") -> None:
        root, pattern = split_pattern(path, self._finder.is_folder)
        if is_web(path) or not has_wildcard(pattern):
            raise self._missing(path, origin)
        glob = Glob(pattern)
        watch = tables.LogWatch(lambda name: is_hidden(name) and not glob.spells_out(name))
        matched, around = self._match(root, glob, watch)
        if not matched:
            raise RecipeError(
                f"{shown(path)}{origin} matches no file. Check the pattern, and that it starts at the right folder."
            )
        if self._forced_manifest and not self._line:
            for file in matched.values():
                self._add_manifest(file)
            return
        contents = Contents(root, matched.values(), self._recognizer.stated)
        table = tables.table_within(self._finder, root, [relative_to(root, file.path) for file in around], watch)
        if table and not any(file.path.startswith(f"{table.folder}/") for file in matched.values()):
            table = None
        self._note_surroundings(path, contents, table or tables.table_around(self._finder, root))
        folder, shards = self._choose(contents, around, path, self._split)
        if folder:
            shards = folder.with_splits(shards, self._split is not None)
            self._keep(self._sorted_into_splits(shards, path, splits_in(pattern)))

    def _match(self, root: str, glob: Glob, skip: tables.LogWatch) -> tuple[dict[str, FileInfo], list[FileInfo]]:
        """The files that a glob names, or that lie in folders that it names, and all files that were looked at."""
        # A pattern for files need not walk a large tree, unless it turns out to name folders, as in Spark's x.parquet/.
        shallow = "**" not in glob.parts and built_in_suffix(glob.parts[-1])
        for depth in (len(glob.parts) + 1, None) if shallow else (None,):
            files = self._finder.storage.walk(root, depth=depth, skip=skip)
            by_path = {file.path: file for file in files}
            matched: dict[str, FileInfo] = {}
            names_folders = False
            for file in files:
                name = relative_to(root, file.path)
                used = glob.names_used(name)
                if self._recognizer.pairs and used is None and name.lower().endswith(".idx"):
                    used = glob.names_used(name[:-4])  # a pair is matched by its prefix, or by its .bin
                    if used is None and (tokens := other_half(file, by_path.get)):
                        used = glob.names_used(relative_to(root, tokens.path))
                if used:
                    matched[name] = file
                    names_folders |= used <= name.count("/")
            if matched and not names_folders:
                break
        return matched, files

    def _sorted_into_splits(self, shards: list[Found], path: str, spelled: set[str] | None = None) -> list[Found]:
        splits = {shard.split for shard in shards}
        if len(splits) == 1 and (self._split is not None or splits == spelled):
            return [replace(shard, split=self._split) for shard in shards]  # these files were asked for as they are
        if self._split is None:
            if None in splits and len(splits) > 1:
                held_out = [shard for shard in shards if shard.split]
                self.notes.append(
                    f"{len(held_out):,} of the files in {shown(path)}, such as {held_out[0].relative}, are named for "
                    "other splits and left out of training. A list or manifest takes files whatever their names."
                )
            return shards
        own = [replace(shard, split=self._split) for shard in shards if (shard.split or "train") == self._split]
        if shards and not own:
            raise RecipeError(
                f"{shown(path)} holds files of several splits, none of them {self._split!r}. Name the files to use, "
                f'as in `path: {{{self._split}: "{shown(shards[0].file.path)}"}}`.'
            )
        if left_out := len(shards) - len(own):
            self.notes.append(f"Split {self._split!r} leaves out {left_out:,} files of {shown(path)} not named for it.")
        return own

    def _keep(self, shards: Sequence[Found]) -> None:
        for shard in shards:
            if (first := self._seen.get(shard.file.path)) is not None:
                where = f" (first at {first})" if first else ""
                pair = " Either file of a pair, or their prefix, names both." if shard.format == "megatron" else ""
                raise RecipeError(f"{shown(shard.file.path)} is listed twice{where}. Remove one.{pair}")
            self._seen[shard.file.path] = self._line
            self._shards.append(shard if shard.split else replace(shard, split=self._split))

    def _missing(self, path: str, origin: str) -> Exception:
        if self._recognizer.pairs and (tokens := self._finder.stat(f"{path}.bin")):
            return missing_index(tokens)
        if denial := self._finder.denials.get(path):
            return AccessDenied(str(denial))
        neighbours = list(self._finder.files_in(folder_of(path)))[:2000]
        start = "the manifest's" if self._line else "the recipe's"
        advice = f"Correct the path; a relative one starts at {start} folder."
        if is_url(path):
            advice = "Check the name of the bucket or host, and the rest of the URL."
        fix = suggestion(last_part(path), neighbours) or advice
        return RecipeError(f"{shown(path)}{origin} does not exist. {fix.strip()}")


def _spellings(path: str) -> list[str]:
    """The path, then what it means if typed on Windows, with accents composed another way, or in a UTF-8 locale."""
    forward = absolute(path.replace("\\", "/"), "/") if "\\" in path else path
    if forward.isascii():
        return list(dict.fromkeys([path, forward]))
    forms = [forward, unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward)]
    on_disk = [] if is_url(path) else [os.fsdecode(form.encode(errors="replace")) for form in forms]
    return list(dict.fromkeys([path, *forms, *on_disk]))


def _to_settle(config: Config) -> str:
    return f"`config: {json.dumps(config.name, ensure_ascii=False)}` ends this warning."


def _no_delta_table(path: str) -> RecipeError:
    return RecipeError(f"{shown(path)} is not a Delta table. Name the folder that holds {tables.DELTA_LOG}.")


def _no_shards(path: str, files: Collection[FileInfo]) -> RecipeError:
    if manifest := next((file for file in files if is_named_manifest(file.path)), None):
        fix = f'If it is a manifest, name {last_part(manifest.path)} itself: `path: "{shown(manifest.path)}"`.'
    else:
        fix = "Names that start with . or _ and files such as README are passed over. Name the data, or check `format`."
    return RecipeError(f"{shown(path)} holds no data files. {fix}")
