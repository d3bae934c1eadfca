"""Follows the paths of a source to its shards. A path that exists as it is written is never read as a pattern."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from riffle import AccessDenied, RecipeError
from riffle_server.catalog.listing.finder import Finder, Found
from riffle_server.catalog.listing.folder_reader import FolderReader, match_files
from riffle_server.catalog.listing.layouts import tables
from riffle_server.catalog.listing.layouts.folder_indexes import INDEX_NAMES
from riffle_server.catalog.listing.manifests import is_manifest, is_named_manifest, manifest_entries
from riffle_server.catalog.listing.patterns import expand_braces, has_braces, has_wildcard, split_pattern
from riffle_server.catalog.listing.recognition import Recognizer, missing_index
from riffle_server.formats.registry import format_class
from riffle_server.recipe.node import suggestion
from riffle_server.recipe.paths import absolute, absolute_paths, folder_of, is_url, is_web, last_part, shown
from riffle_server.recipe.splits import canonical_split
from riffle_server.recipe.values import Source
from riffle_server.storage.files import FileInfo


class ManifestLineError(RecipeError):
    """Its message starts with a manifest's line, which says more than the recipe's."""


class Resolver:
    """`pinned` is a split, and the revision of its data that a run began with."""

    def __init__(self, finder: Finder, source: Source, pinned: tuple[str, int] | None) -> None:
        self._finder, self._source = finder, source
        choice = replace(source.format, as_released=source.as_released)
        self._forced_manifest = choice.name == "manifest"
        if choice.name not in (None, "manifest"):
            format_class(choice.name)
        self._recognizer = Recognizer(finder, replace(choice, name=None) if self._forced_manifest else choice)
        self._split: str | None = None  # the one that the recipe gives the path being followed
        self._line = ""  # the manifest line being followed
        self._seen: dict[str, str] = {}  # by each shard's path, the manifest line that named it, if one did
        self._shards: list[Found] = []
        self._folders = folders = FolderReader(self._recognizer, source, pinned)
        self.notes, self.doubts, self.skipped_corrections = folders.notes, folders.doubts, folders.skipped_corrections

    def resolve(self) -> list[Found]:
        for split, paths in self._source.paths.items():
            self._split, before = split and canonical_split(split), len(self._shards)
            for path in paths:
                self._add(path)
            if len(self._shards) == before and not self._folders.loose:
                raise RecipeError(f"{shown(paths[0])} holds no shards. Point `path` at the data.")
        return self._folders.finish(self._shards)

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
            self._folders.loose.add(self._split, folder_of(file.path), [file])
        elif stated == "delta":
            raise tables.no_delta_table(file.path)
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

    def _add_folder(self, root: str) -> None:
        if self._forced_manifest and not self._line:
            raise RecipeError(f"{shown(root)} is a folder, not a manifest. Name the manifest, or remove `format`.")
        self._keep(self._folders.of_folder(root, self._split))

    def _add_glob(self, path: str, origin: str = "") -> None:
        root, pattern = split_pattern(path, self._finder.is_folder)
        if is_web(path) or not has_wildcard(pattern):
            raise self._missing(path, origin)
        matches = match_files(self._finder.storage, root, pattern, self._recognizer.pairs)
        if not matches.files:
            raise RecipeError(
                f"{shown(path)}{origin} matches no file. Check the pattern, and that it starts at the right folder."
            )
        if self._forced_manifest and not self._line:
            for file in matches.files:
                self._add_manifest(file)
        else:
            self._keep(self._folders.of_glob(path, matches, self._split))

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
