"""Follows one path of a source to its shards. A path that exists as it is written is never read as a pattern."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from riffle import AccessDenied, RecipeError
from riffle_server.catalog.listing.finder import Finder, Found, relative_to
from riffle_server.catalog.listing.folder_indexes import INDEX_NAMES
from riffle_server.catalog.listing.folders import Folder, is_hidden
from riffle_server.catalog.listing.manifests import is_manifest, is_named_manifest, manifest_entries
from riffle_server.catalog.listing.patterns import Glob, expand_braces, has_braces, has_wildcard, split_pattern
from riffle_server.catalog.listing.recognition import Recognizer, missing_index, other_half
from riffle_server.catalog.listing.split_names import splits_in
from riffle_server.formats.registry import built_in_suffix
from riffle_server.recipe.node import suggestion
from riffle_server.recipe.paths import absolute, absolute_paths, folder_of, is_url, is_web, last_part, shown
from riffle_server.recipe.values import FormatChoice
from riffle_server.storage.files import FileInfo


class ManifestLineError(RecipeError):
    """Its message starts with a manifest's line, which says more than the recipe's."""


class Resolver:
    """`split` is the one that the recipe gives these paths, or None where names decide."""

    def __init__(self, finder: Finder, choice: FormatChoice, split: str | None, seen: dict[str, str]) -> None:
        self._finder = finder
        self._forced_manifest = choice.name == "manifest"
        self._recognizer = Recognizer(finder, replace(choice, name=None) if self._forced_manifest else choice)
        self._split = split
        self._seen = seen  # by each shard's path, the manifest line that named it, if one did
        self._line = ""  # the manifest line being followed
        self.shards: list[Found] = []
        self.notes: list[str] = []

    def add(self, path: str) -> None:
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
            raise RecipeError(f"{shown(file.path)} is a manifest too. List both under `path` instead.")
        if self._line:
            listed = False
        elif self._forced_manifest:
            listed = True
        else:
            listed = is_manifest(self._finder, file) if sniff else is_named_manifest(file.path)
        if listed and stated == "text" and not last_part(file.path).lower().endswith((".yaml", ".yml")):
            self.notes.append(f"{shown(file.path)} looks like a manifest, but `format: text` makes it the text itself.")
            listed = False
        if listed:
            self._add_manifest(file)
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
                        self.add(path)
            except RecipeError as error:
                raise ManifestLineError(f"{line}: {error}{hint}") from None
        self._line = ""

    def _add_folder(self, root: str) -> None:
        if self._forced_manifest and not self._line:
            raise RecipeError(f"{shown(root)} is a folder, not a manifest. Name the manifest, or remove `format`.")
        files = self._finder.storage.walk(root, skip=is_hidden)
        folder = Folder(self._recognizer, root, {relative_to(root, file.path): file for file in files}, files)
        shards = self._sorted_into_splits(folder, root, files)
        folder.refuse_several_configs(shards)
        self._keep(shards)

    def _add_glob(self, path: str, origin: str = "") -> None:
        root, pattern = split_pattern(path, self._finder.is_folder)
        if is_web(path) or not has_wildcard(pattern):
            raise self._missing(path, origin)
        matched, around = self._match(root, Glob(pattern))
        if not matched:
            raise RecipeError(
                f"{shown(path)}{origin} matches no file. Check the pattern, and that it starts at the right folder."
            )
        if self._forced_manifest and not self._line:
            for file in matched.values():
                self._add_manifest(file)
            return
        folder = Folder(self._recognizer, root, matched, around)
        self._keep(self._sorted_into_splits(folder, path, list(matched.values()), splits_in(pattern)))

    def _match(self, root: str, glob: Glob) -> tuple[dict[str, FileInfo], list[FileInfo]]:
        """The files that a glob names, or that lie in folders that it names, and all files that were looked at."""
        # A pattern for files need not walk a large tree, unless it turns out to name folders, as in Spark's x.parquet/.
        shallow = "**" not in glob.parts and built_in_suffix(glob.parts[-1])
        for depth in (len(glob.parts) + 1, None) if shallow else (None,):
            files = self._finder.storage.walk(
                root, depth=depth, skip=lambda name: is_hidden(name) and not glob.spells_out(name)
            )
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

    def _sorted_into_splits(
        self, folder: Folder, path: str, files: Sequence[FileInfo], spelled: set[str] | None = None
    ) -> list[Found]:
        shards = folder.shards()
        self.notes += folder.notes
        if not shards and not folder.has_index:
            raise _no_shards(path, files)
        shards = folder.with_splits(shards, allow_unnamed=self._split is not None)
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
            self.shards.append(shard if shard.split else replace(shard, split=self._split))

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


def _no_shards(path: str, files: Sequence[FileInfo]) -> RecipeError:
    if manifest := next((file for file in files if is_named_manifest(file.path)), None):
        fix = f'If it is a manifest, name {last_part(manifest.path)} itself: `path: "{shown(manifest.path)}"`.'
    else:
        fix = "Names that start with . or _ and files such as README are passed over. Name the data, or check `format`."
    return RecipeError(f"{shown(path)} holds no data files. {fix}")
