"""Chooses the shards among the files of a folder or a glob, and their splits.

What is passed over and might have been data is told in a note. What is ambiguous is an error with the `path:` to paste.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from riffle import RecipeError
from riffle_server.catalog.listing.contents import Contents, is_media
from riffle_server.catalog.listing.finder import Found, join, quoted, relative_to
from riffle_server.catalog.listing.layouts.folder_indexes import FolderIndexes
from riffle_server.catalog.listing.manifests import is_manifest, is_named_manifest
from riffle_server.catalog.listing.patterns import glob_for
from riffle_server.catalog.listing.recognition import (
    Recognizer,
    missing_index,
    missing_tokens,
    other_half,
    unknown_format,
)
from riffle_server.catalog.listing.split_names import hub_prefix, splits_in, splits_named
from riffle_server.formats.registry import ADDED_FORMATS, format_by_name, is_built_in
from riffle_server.recipe.node import some
from riffle_server.recipe.paths import last_part, shown
from riffle_server.storage.files import FileInfo

_CLUTTER = re.compile(
    r"""readme(([._-][\w-]+)?\.(md|txt|rst))? | licen[cs]e-(mit|apache|bsd|cc|data|code)[\w.-]*
    | (licen[cs]e|copying|notice|changelog|citation)(\.(md|txt|rst|cff))?
    | thumbs\.db | desktop\.ini | icon\r | .*:zone\.identifier | .*_\$folder\$
    | cache-[0-9a-f]{16}.*\.arrow  # Hugging Face's results of `map`
    | .*_indexmap_.*\.npy | .*dataset-.*(_index\.npy|-description\.txt)  # Megatron's cached shuffles""",
    re.VERBOSE | re.IGNORECASE,
)
_METADATA = re.compile(
    r"""(dataset_infos?|dataset_dict|state|index|manifest|meta|metadata|stats|config|vocab|special_tokens_map
    |tokenizer|tokenizer_config)\.json | (merges|requirements|checksums|(md5|sha\d+)sums?)\.txt""",
    re.VERBOSE | re.IGNORECASE,
)
_LIST_NAME = re.compile(r"(?<![a-z])(files|list|paths|shards|index)(?![a-z])", re.IGNORECASE)
_TEXT_FORMATS = ("json", "jsonl", "csv", "tsv", "text")
_SIDECAR_BYTES = 1 << 20
_MAX_SIDECARS = 4
_MAX_MANIFESTS_CHECKED = 16

Kinds = dict[str, list[str]]  # relative names, by format or by an unknown suffix


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$"))


def is_clutter(name: str) -> bool:
    return bool(_CLUTTER.fullmatch(last_part(name)))


def is_never_data(name: str) -> bool:
    return is_clutter(name) or _is_expected(name)


def may_be_sidecar(name: str, file: FileInfo) -> bool:
    return is_never_data(name) or (format_by_name(name) in ("json", "text") and file.size < _SIDECAR_BYTES)


class Folder:
    """The files below `root` that one path of a source covers, by relative name."""

    def __init__(
        self, recognizer: Recognizer, contents: Contents, around: Iterable[FileInfo], notes: list[str]
    ) -> None:
        self._recognizer, self._root, self._notes = recognizer, contents.root, notes
        self._files = contents.by_name([*contents.others.values(), *contents.examples.values()])
        self._around = {file.path: file for file in around}  # where companions are looked for
        self.has_index = False

    def shards(self) -> list[Found]:
        recognizer = self._recognizer
        around = {relative_to(self._root, path): file for path, file in self._around.items()}
        candidates = self._files if recognizer.stated in (None, "arrow", "mds") else ()
        indexes = FolderIndexes(recognizer.finder, self._root, around, candidates)
        self.has_index = indexes.any_found
        listed = {shard.relative for shard in indexes.shards}
        names = [name for name in self._files if name not in listed and not is_clutter(name)]
        names = [name for name in names if _raw_copy(name) == name or _raw_copy(name) not in self._files]
        if self.has_index:
            unlisted = [name for name in names if indexes.covers(name) and not _is_expected(name)]
            self._pass_over(unlisted, "no index lists", "To read them, name them in `path`.")
            names = [name for name in names if not indexes.covers(name)]

        found = {shard.relative: shard for shard in indexes.shards}
        kinds = self._recognize(names, found)
        for shard in indexes.shards:
            kinds.setdefault(shard.format, []).append(shard.relative)
        chosen = self._choose(kinds)
        rest = [name for group in kinds.values() for name in group if name not in chosen]
        is_corpus = not chosen.isdisjoint(kinds.get("text", []))  # where any text might be data
        rest = [name for name in rest if (is_corpus or not _is_expected(name)) and not is_media(name)]
        if rest and chosen:
            fix = f"To end this warning, name the data alone: `path: {self._pattern(sorted(chosen))}`."
            self._pass_over(rest, "do not seem to be data", fix)
        return [shard for name, shard in found.items() if name in chosen]

    def in_splits(
        self, shards: Sequence[Found], path: str, stated: str | None, spelled: set[str] | None = None
    ) -> list[Found]:
        """The shards with their splits. Where the recipe has `stated` one for `path`, only those that belong to it."""
        shards = self._with_splits(shards, allow_unnamed=stated is not None)
        splits = {shard.split for shard in shards}
        if len(splits) == 1 and (stated is not None or splits == spelled):
            return [replace(shard, split=stated) for shard in shards]  # these files were asked for as they are
        if stated is None:
            if None in splits and (held_out := [shard for shard in shards if shard.split]):
                self._notes.append(
                    f"{len(held_out):,} of the files in {shown(path)}, such as {held_out[0].relative}, are named for "
                    "other splits and left out of training. A list or manifest takes files whatever their names."
                )
            return shards
        own = [replace(shard, split=stated) for shard in shards if (shard.split or "train") == stated]
        if shards and not own:
            raise RecipeError(
                f"{shown(path)} holds files of several splits, none of them {stated!r}. Name the files to use, "
                f"as in `path: {{{stated}: {quoted(shards[0].file.path)}}}`."
            )
        if left_out := len(shards) - len(own):
            self._notes.append(f"Split {stated!r} leaves out {left_out:,} files of {shown(path)} not named for it.")
        return own

    def _with_splits(self, shards: Sequence[Found], allow_unnamed: bool) -> list[Found]:
        """The shards with the splits that their names give. `allow_unnamed` lets other files stand beside train's."""
        named = splits_named([shard.relative for shard in shards if shard.split is None])
        for name, splits in named.items():
            if len(splits) > 1:
                raise RecipeError(
                    f"{shown(join(self._root, name))} is named for more than one split ({', '.join(sorted(splits))}). "
                    f"Rename it, or say which files make each split, as in `path: {{train: {self._quoted(name)}}}`."
                )
        shards = [
            shard if shard.split else replace(shard, split=min(named[shard.relative], default=None)) for shard in shards
        ]
        train = [shard.relative for shard in shards if shard.split == "train"]
        unnamed = [shard.relative for shard in shards if shard.split is None]
        if train and unnamed and not allow_unnamed:
            raise RecipeError(
                f"in {shown(self._root)}, {some(train)} is named for training but {some(unnamed)} for no split, so "
                f"it may hold held-out rows. For the first alone, write `path: {self._pattern(train)}`. "
                f"To train on both, write `path: {{train: {self._pattern([shard.relative for shard in shards])}}}`."
            )
        return shards

    def refuse_several_configs(self, shards: Sequence[Found]) -> None:
        """The configs of a hub dataset often hold the same rows in other forms, so they are never joined unasked."""
        declared = 0
        if readme := self._files.get("README.md"):
            head = self._recognizer.finder.head(readme, 1 << 18)
            declared = len(set(re.findall(rb"config_name: *(\S+)", head))) if head.startswith(b"---") else 0
        configs: Kinds = defaultdict(list)
        for shard in shards:
            if declared > 1 or (shard.split and splits_in(hub_prefix(shard.relative) or "")):
                parts = [part for part in shard.relative.split("/")[:-1] if "=" not in part and not splits_in(part)]
                configs[re.sub(r"[0-9]+", "" if declared <= 1 else r"\g<0>", "/".join(parts))].append(shard.relative)
        if len(configs) > 1:
            folders = sorted({names[0].rpartition("/")[0] or "." for names in configs.values()})
            raise RecipeError(
                f"{shown(self._root)} holds several configs of a dataset: {some(folders, 8)}. Choose one, as in "
                f"`path: {self._quoted(folders[-1])}`, or take all with `path: {self._quoted('**')}`."
            )

    def _recognize(self, names: Sequence[str], found: dict[str, Found]) -> Kinds:
        """Adds to `found` what can be a shard. Companions are left out of the result."""
        recognizer, lookup = self._recognizer, self._around.get
        kind_of: dict[str, str] = {}
        for name in sorted(names, key=lambda name: self._files[name].size == 0):  # an empty file reveals no format
            file = self._files[name]
            kind = recognizer.guess(file)
            if kind == "megatron" and not (recognizer.pairs and self._is_megatron_index(file)):
                continue
            kind_of[name] = kind or _unknown_kind(name)
            if format_name := recognizer.stated or kind:
                paired = format_name != "megatron" or kind == "megatron"
                companions = recognizer.companions(file, format_name, lookup) if paired else {}
                found[name] = Found(self._root, name, file, format_name, companions)
        taken = {companion.path for shard in found.values() for companion in shard.companions.values()}
        kinds: Kinds = defaultdict(list)
        for name, kind in kind_of.items():
            if self._files[name].path not in taken:
                kinds[kind].append(name)
        lone = [name for name in kinds.get("tokens", []) if name.lower().endswith(".bin")]
        if lone and ("megatron" in kinds or recognizer.stated == "megatron"):
            raise missing_index(self._files[lone[0]])
        if not recognizer.stated and all(kind.startswith(".") or all(map(_is_expected, kinds[kind])) for kind in kinds):
            self._recognize_by_content(kinds, found)
        return dict(kinds)

    def _is_megatron_index(self, file: FileInfo) -> bool:
        if other_half(file, self._around.get):
            return True
        if any(file.path[:-4] + suffix in self._around for suffix in ("", ".tar", ".jsonl")):
            return False  # another program's index of a shard
        raise missing_tokens(file)

    def _recognize_by_content(self, kinds: Kinds, found: dict[str, Found]) -> None:
        """For shards with no telling suffix, such as Hive's 000000_0."""
        for kind in [kind for kind in kinds if kind.startswith(".") and not is_media(f"file{kind}")][:8]:
            if format_name := self._recognizer.by_content(self._files[kinds[kind][0]]):
                for name in kinds.pop(kind):
                    found[name] = Found(self._root, name, self._files[name], format_name)
                    kinds[format_name].append(name)

    def _choose(self, kinds: Kinds) -> set[str]:
        stated = self._recognizer.stated
        names = [name for group in kinds.values() for name in group]
        kinds = _without(kinds, (name for name in names if _METADATA.fullmatch(last_part(name)))) or kinds
        kinds = _without(kinds, filter(is_named_manifest, names))
        lists = [name for name in kinds.get("text", []) if _LIST_NAME.search(last_part(name))]
        kinds = _without(kinds, filter(self._is_manifest, lists[:_MAX_MANIFESTS_CHECKED]))
        if stated:
            related = {"tokens": ("tokens", "npy"), "json": ("json", "jsonl")}.get(stated, (stated,))
            if matching := {name for kind in related for name in kinds.get(kind, [])}:
                return matching
            if stated == "megatron":
                return set()
        else:
            unknown = [name for kind, names in kinds.items() if kind.startswith(".") for name in names]
            if unknown and not (kinds := _without(kinds, unknown)):
                subject = f"the files in {shown(self._root)}, such as {unknown[0]}, cannot be told from their names"
                raise unknown_format(join(self._root, unknown[0]), subject)
        kinds = self._without_sidecars(kinds)
        # Release 1.0 read the other files of such a folder, and a recipe that did so goes on working.
        kinds = {kind: it for kind, it in kinds.items() if not (kind in ADDED_FORMATS and is_built_in(kind))} or kinds
        if len(kinds) > 1:
            options = " or ".join(f"`path: {self._pattern(names)}`" for names in list(kinds.values())[:6])
            listed = ", ".join(f"{kind} ({some(names)})" for kind, names in list(kinds.items())[:6])
            raise RecipeError(f"{shown(self._root)} holds files of several formats: {listed}. Choose with {options}.")
        return {name for names in kinds.values() for name in names}

    def _without_sidecars(self, kinds: Kinds) -> Kinds:
        """Drops files that describe the data, such as labels, statistics and lists of shards."""
        texts = kinds.get("text", [])
        if len(kinds) > 1 and len(texts) <= _MAX_MANIFESTS_CHECKED:
            kinds = _without(kinds, [name for name in texts if name.lower().endswith(".md") or self._is_manifest(name)])
        if any(kind not in _TEXT_FORMATS and not kind.startswith(".") for kind in kinds):
            small = (name for kind in ("json", "text") for name in kinds.get(kind, []))
            kinds = _without(kinds, [name for name in small if self._files[name].size < _SIDECAR_BYTES])
        if len(kinds) > 1:
            named = {kind: set().union(*splits_named(names).values()) for kind, names in kinds.items()}
            if any("train" in splits for splits in named.values()):
                kinds = {kind: names for kind, names in kinds.items() if named[kind] or not _may_describe(kind, names)}
        return kinds

    def _is_manifest(self, name: str) -> bool:
        return is_manifest(self._recognizer.finder, self._files[name])

    def _pass_over(self, names: Sequence[str], reason: str, fix: str) -> None:
        if names:
            self._notes.append(
                f"Passed over files in {shown(self._root)} that {reason}: {some(sorted(names), 3)}. {fix}"
            )

    def _pattern(self, names: Sequence[str]) -> str:
        """A `path` that gives these files and keeps their splits."""
        few = len(names) <= 3 and len({frozenset(splits) for splits in splits_named(names).values()}) == 1
        if not few and (glob := glob_for(names, [name for name in self._files if not _is_expected(name)])):
            return self._quoted(glob)
        paths = [self._quoted(name) for name in names[:20]] + ["..."] * (len(names) > 20)
        return paths[0] if len(paths) == 1 else f"[{', '.join(paths)}]"

    def _quoted(self, name: str) -> str:
        return quoted(join(self._root, name))


def _unknown_kind(name: str) -> str:
    """A dot and the suffix, unless that is a number."""
    suffix = re.search(r"\.[A-Za-z]\w*$", last_part(name))
    return suffix[0] if suffix else "."


def _may_describe(kind: str, names: Sequence[str]) -> bool:
    """Whether these could be a few tables about the data, as against the data."""
    return (kind in _TEXT_FORMATS or kind.startswith(".")) and len(names) <= _MAX_SIDECARS


def _is_expected(name: str) -> bool:
    """Whether a file that is not data is too common to need a note."""
    return bool(_METADATA.fullmatch(last_part(name))) or is_named_manifest(name)


def _raw_copy(name: str) -> str:
    """What a compressed MDS shard is called once it is unpacked beside itself."""
    return re.sub(r"\.mds\.\w+$", ".mds", name)


def _without(kinds: Kinds, names: Iterable[str]) -> Kinds:
    dropped = set(names)
    kept = {kind: [name for name in group if name not in dropped] for kind, group in kinds.items()}
    return {kind: group for kind, group in kept.items() if group}
