"""Makes shards of loose files, each of which is a row.

Files are sorted by a hash of their names, so that every block holds all classes, and are cut into shards wherever that
hash says. A shard is named by a digest of its files' names: a new file changes one shard, and no name is ever used for
other rows.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from riffle import DataError, RecipeError
from riffle_server.catalog.listing.contents import MEDIA_SUFFIXES, FileTable
from riffle_server.catalog.listing.finder import Finder, Found, join
from riffle_server.catalog.listing.folders import is_never_data
from riffle_server.catalog.listing.layouts.class_folders import Classes, folder_splits
from riffle_server.catalog.listing.layouts.metadata_files import METADATA_NAME, read_metadata
from riffle_server.catalog.listing.patterns import shared_start
from riffle_server.formats.columnar import as_stream
from riffle_server.formats.registry import format_class
from riffle_server.recipe.paths import is_url, shown
from riffle_server.recipe.splits import SPLIT_WORDS, canonical_split
from riffle_server.storage.file_list import FileListInfo
from riffle_server.storage.files import FileInfo

_MEAN_SHARD_FILES = 1024  # it shapes the order
_MODIFIED = 4  # a table of files starts with size, version, file, pinned_url, modified. Metadata may repeat those names
_BATCH_FILES = 1 << 16
_NO_OPTIONS: Mapping[str, Any] = {}


@dataclass(slots=True)
class _Split:
    root: str
    rows: pa.Table
    class_paths: Mapping[str, str]  # the names of folders without their split's, where they have one
    has_metadata: bool


class LooseFiles:
    """Gathers the files of all paths of a source, since its splits must number their classes alike."""

    def __init__(self, finder: Finder, notes: list[str]) -> None:
        self._finder, self._notes = finder, notes
        self._tables: dict[str | None, FileTable] = defaultdict(FileTable)  # by the split that was stated for them
        self._parts: dict[str | None, list[pa.Table]] = defaultdict(list)
        self._roots: dict[str | None, set[str]] = defaultdict(set)

    def __bool__(self) -> bool:
        return bool(self._roots)

    def add(self, split: str | None, root: str, files: Sequence[FileInfo], table: FileTable | None = None) -> None:
        self._roots[split].add(root)
        for file in files:
            self._tables[split].add(file)
        if table is not None:
            self._parts[split].append(table.take())

    def shards(self, options: Mapping[str, Any], in_order: bool, pinned: tuple[str, int] | None) -> list[Found]:
        """`pinned` is a split and the rows that it had when a run began. Files that came later are left out."""
        _check(options)
        splits: dict[str, _Split] = {}
        for stated in self._roots:
            splits |= self._splits(stated, options)
        if pinned:
            name = next((each for each in (pinned[0], canonical_split(pinned[0])) if each in splits), "train")
            if name in splits and len(rows := splits[name].rows) > pinned[1]:
                oldest = pc.sort_indices(rows.column(_MODIFIED)).to_numpy()[: pinned[1]]
                splits[name].rows = rows.take(np.sort(oldest))
        stated_classes = options.get("classes", True)
        classes = Classes(None if stated_classes is True else list(map(str, stated_classes or ())))
        shards: list[Found] = []
        for name in sorted(splits, key=lambda name: (name != "train", name)):
            split = splits[name]
            split.rows = split.rows.remove_column(_MODIFIED)
            if not split.has_metadata or isinstance(stated_classes, list):
                _add_classes(split, name, classes)
            shards += _cut(splits.pop(name), name, in_order)
        self._notes += classes.notes
        return shards

    def _splits(self, stated: str | None, options: Mapping[str, Any]) -> dict[str, _Split]:
        root = "/".join(shared_start(each.split("/") for each in self._roots[stated]))
        if root.count("/") < 2 and any(map(is_url, self._roots[stated])):
            raise RecipeError("the loose files of a split lie in different stores. Give each store a source.")
        rows = _relative(root, pa.concat_tables([*self._parts.pop(stated, ()), self._tables[stated].take()]))
        rows, has_metadata = self._data(root, rows, options)
        if not len(rows):
            raise RecipeError(f"{shown(root)} holds no files to read. Check `path`, and the option `suffixes`.")
        folders = _folders(rows)
        named = folder_splits(root, folders.dictionary.to_pylist(), stated is not None)
        if named:
            by_folder = [named[folder][0] if folder in named else None for folder in folders.dictionary.to_pylist()]
            of_rows = pa.array(by_folder, pa.string()).take(folders.indices)
        else:
            of_rows = self._splits_by_name(root, rows["file"], stated)
        names = pc.unique(of_rows).to_pylist()
        class_paths = {folder: rest for folder, (_, rest) in named.items()}
        if len(names) == 1:
            return {stated or names[0]: _Split(root, rows, class_paths, has_metadata)}
        if stated is not None and stated not in names:
            raise RecipeError(f"{shown(root)} holds several splits, none of them {stated!r}. Name that split's folder.")
        kept = [stated] if stated else [name for name in names if name]
        self._leave_out(
            root,
            rows["file"].filter(pc.invert(pc.is_in(of_rows, pa.array(kept)))),
            f'are not named for split "{stated}"' if stated else "lie in no split's folder",
            "To choose each split's files, write `path: {train: FOLDER, test: FOLDER}`.",
        )
        return {name: _Split(root, rows.filter(pc.equal(of_rows, name)), class_paths, has_metadata) for name in kept}

    def _data(self, root: str, files: pa.Table, options: Mapping[str, Any]) -> tuple[pa.Table, bool]:
        """The files that are rows, and whether metadata chose them."""
        names, suffixes, metadata = files["file"], options.get("suffixes"), options.get("metadata", True)
        is_metadata = pc.match_substring_regex(names, METADATA_NAME)
        pattern = "|".join(map(re.escape, [suffixes] if isinstance(suffixes, str) else suffixes or MEDIA_SUFFIXES))
        is_data = pc.and_not(pc.match_substring_regex(names, f"({pattern})$", ignore_case=True), is_metadata)
        is_other = _may_be_data(names, pc.invert(pc.or_(is_data, is_metadata)))
        if not suffixes and not pc.any(is_data).as_py():
            is_data = is_other
        elif not suffixes and not (metadata is not False and pc.any(is_metadata).as_py()):
            fix = "To choose, list the endings to read, as in `format: {name: files, suffixes: [.jpg, .txt]}`."
            self._leave_out(root, names.filter(is_other), "are not images, sounds or videos", fix)
        if metadata is False or not pc.any(is_metadata).as_py():
            return (files if pc.all(is_data).as_py() else files.filter(is_data)), False

        infos = (FileInfo(join(root, row.pop("file")), **row) for row in files.filter(is_metadata).to_pylist())
        tables = [self._finder.storage.file(info) for info in infos]
        places, columns = read_metadata(root, tables, names, {} if metadata is True else metadata, self._notes)
        if "metadata" not in options:
            unnamed = is_data.to_numpy().copy()
            unnamed[places.to_numpy()] = False
            fix = "To take all files, set `format: {name: files, metadata: false}`; `metadata: true` ends this warning."
            self._leave_out(root, names.filter(unnamed), "no metadata file names", fix)
        rows = files.take(places)
        return pa.table([*rows.columns, *columns.columns], pa.schema([*rows.schema, *columns.schema])), True

    def _splits_by_name(self, root: str, names: pa.ChunkedArray, stated: str | None) -> pa.Array:
        """As in test_001.jpg. It counts only if every file has such a name."""
        splits = sorted(set(SPLIT_WORDS.values()))
        words = ("|".join(word for word in SPLIT_WORDS if SPLIT_WORDS[word] == split) for split in splits)
        patterns = (f"(^|[-/._ 0-9])({each})[-._ 0-9][^/]*$" for each in words)
        masks = np.array([pc.match_substring_regex(names, each, ignore_case=True).to_numpy() for each in patterns])
        if (masks.sum(axis=0) == 1).all():
            return pa.array(splits).take(masks.argmax(axis=0))
        held_out = names.filter(np.delete(masks, splits.index("train"), axis=0).any(axis=0))
        if len(held_out) and stated is None:
            self._notes.append(
                f"All files in {shown(root)} are for training, though {len(held_out):,}, such as {held_out[0]}, seem "
                "to be named for another split. Say which files make each split, with `path: {train: ...}`."
            )
        return pa.repeat("train", len(names))

    def _leave_out(self, root: str, names: pa.ChunkedArray, reason: str, fix: str) -> None:
        if len(names):
            listed = ", ".join(names[:3].to_pylist()) + f" and {len(names) - 3:,} more" * (len(names) > 3)
            self._notes.append(f"Passed over files in {shown(root)} that {reason}: {listed}. {fix}")


def _check(options: Mapping[str, Any]) -> None:
    format_class("files")(options)
    forms = {
        "classes": ((bool, list), "false, or the folders in the order of their labels, such as [cat, dog]"),
        "metadata": ((bool, Mapping), "false, or options of its format, such as {delimiter: tab}"),
        "suffixes": ((str, list), "a list such as [.jpg, .png]"),
    }
    for key, (kinds, form) in forms.items():
        value = options.get(key)
        members = value if isinstance(value, list) else []
        is_sound = all(isinstance(each, str) for each in members) and len(set(members)) == len(members)
        if key in options and not (isinstance(value, kinds) and is_sound):
            raise RecipeError(f"`{key}` of format files is {value!r}. Write {form}, each once, with numbers in quotes.")


def _relative(root: str, files: pa.Table) -> pa.Table:
    """With names below `root` in place of paths, and sorted by them."""
    start = len(root.encode("utf-8", "surrogateescape")) + 1
    relative = pc.binary_slice(files["path"], start, 1 << 30)
    try:
        files = files.set_column(2, "file", relative.cast(pa.large_string()))
    except pa.ArrowInvalid:
        odd = next(name for name in relative.to_pylist() if name.decode(errors="replace").encode() != name)
        raise DataError(f"the name of {odd!r} in {shown(root)} is not UTF-8. Rename it.") from None
    files = files.take(pc.sort_indices(files["file"]))
    names = files["file"]
    if len(twice := names[1:].filter(pc.equal(names[1:], names[:-1]))):
        raise RecipeError(f"{shown(join(root, twice[0].as_py()))} is listed twice. Remove one.")
    return files


def _may_be_data(names: pa.ChunkedArray, among: pa.ChunkedArray) -> pa.ChunkedArray:
    mask = among.to_numpy().copy()
    mask[mask] = [not is_never_data(name) for name in _each(names.filter(among))]
    return pa.chunked_array([mask])


def _each(names: pa.ChunkedArray) -> Iterator[str]:
    for start in range(0, len(names), _BATCH_FILES):
        yield from names.slice(start, _BATCH_FILES).to_pylist()


def _folders(rows: pa.Table) -> pa.DictionaryArray:
    return pc.replace_substring_regex(rows["file"], "/?[^/]+$", "").combine_chunks().dictionary_encode()


def _add_classes(split: _Split, name: str, classes: Classes) -> None:
    folders = _folders(split.rows)
    paths = [split.class_paths.get(folder, folder) for folder in folders.dictionary.to_pylist()]
    if (by_path := classes.labels(split.root, name, paths)) is None:
        return
    if taken := {"class", "label"} & set(split.rows.column_names):
        raise RecipeError(f"the metadata in {shown(split.root)} has a column `{min(taken)}` too. Remove `classes`.")
    labels = pa.array([by_path[path] for path in paths], pa.int64()).take(folders.indices)
    split.rows = split.rows.append_column("class", pa.array(classes.names).take(labels)).append_column("label", labels)


def _cut(split: _Split, name: str, in_order: bool) -> Iterator[Found]:
    digests = (hashlib.blake2b(file.encode(), digest_size=8).digest() for file in _each(split.rows.column(2)))
    hashes = np.fromiter(digests, "S8", len(split.rows)).view("<u8")
    order = np.arange(len(hashes)) if in_order else hashes.argsort(kind="stable")
    hashes, split.rows = hashes[order], split.rows.combine_chunks()
    firsts = np.unique(hashes, return_index=True)[1]  # metadata may name a file in many rows
    edges = sorted({0, *firsts[hashes[firsts] % _MEAN_SHARD_FILES == 0].tolist(), len(hashes)})
    for start, stop in pairwise(edges):
        rows = split.rows.take(order[start:stop])
        table = as_stream(rows.set_column(2, "file", rows.column(2).cast(pa.string()))).to_pybytes()
        number = f"{start:012}-" if in_order else ""  # shards are read in the order of their names
        own = f"files-{number}{hashlib.sha256(hashes[start:stop].tobytes()).hexdigest()[:16]}"
        file = FileListInfo(join(split.root, own), len(own), hashlib.sha256(table).hexdigest(), 0.0, table=table)
        yield Found(split.root, own, file, "files", split=name, options=_NO_OPTIONS, partition={}, revision=len(order))
