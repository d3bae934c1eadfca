"""Dataset cards of the Hugging Face hub. The `configs` atop README.md say which files are data, and of which split."""

from __future__ import annotations

import json
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from riffle import RecipeError
from riffle_server.catalog.listing.finder import Finder, join, quoted, relative_to
from riffle_server.catalog.listing.folders import is_never_data
from riffle_server.catalog.listing.layouts.metadata_files import METADATA_NAME
from riffle_server.catalog.listing.patterns import Glob, has_wildcard
from riffle_server.recipe.document import MAX_BYTES, decode_text, load_text
from riffle_server.recipe.node import Node, some, suggestion
from riffle_server.recipe.paths import is_url, last_part, shown
from riffle_server.recipe.splits import canonical_split
from riffle_server.storage.files import FileInfo

CARD = "README.md"
_CARD_YAML = ".huggingface.yaml"  # a card's keys in a file of their own, which wins
# What no pattern of a card matches, as on the hub.
_NEVER_MATCHED = (CARD, "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")

_FRONT_MATTER = re.compile(
    r"\s*---[ \t]*\n(---[ \t]*\n(?=\w+:))?.*?(?=^(---|\.\.\.)[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)
_DECLARES_CONFIGS = re.compile(r"""(^|[{,])\s*["']?configs["']?\s*:""", re.MULTILINE)
_WHERE = ("data_files", "data_dir")
_LIKE_WHERE = re.compile(r"(?i)data[-_ ]?(file|dir)s?")
# What a config may tell the hub's readers, under the names of the formats' options.
_OPTIONS = {
    "sep": "delimiter",
    "delimiter": "delimiter",
    "quotechar": "quote",
    "names": "column_names",
    "column_names": "column_names",
    "encoding": "encoding",
    "field": "field",
}
_DROPS = {"drop_labels": "classes", "drop_metadata": "metadata"}
_NOT_FOLLOWED = (
    *("columns", "usecols", "index_col", "filters", "nrows", "skiprows", "skipfooter", "comment", "header"),
    *("quoting", "escapechar", "decimal", "thousands", "na_values", "true_values", "false_values"),
    *("sample_by", "keep_linebreaks", "metadata_filenames"),
)


@dataclass(frozen=True, slots=True)
class Config:
    name: str
    folder: str  # where its patterns start
    patterns: Mapping[str, Sequence[Node]]  # by split; empty where the names of the files decide
    options: Mapping[str, Any]


class Card:
    def __init__(self, root: str, path: str, configs: Sequence[Node]) -> None:
        self._root, self.path = root, path
        self._configs: dict[str, dict[str, Node]] = {}
        for node in configs:
            entries = node.entries("a config such as {config_name: default, data_files: data.csv}")
            if "config_name" not in entries:
                raise node.error("it has no `config_name`. Add `config_name: default`.")
            if (name := entries["config_name"].text("a name")) in self._configs:
                raise node.error(f"there are two configs named {name!r}. Rename one.")
            self._configs[name] = {key: entry for key, entry in entries.items() if key == "header" or _is_set(entry)}
        self.names = list(self._configs)

    @staticmethod
    def is_in(finder: Finder, folder: str) -> bool:
        return "data_files" in _card_keys(finder, folder)[1]

    @classmethod
    def read(cls, finder: Finder, root: str) -> Card | None:
        """None unless the folder has a card that declares configs."""
        name, keys = _card_keys(finder, root)
        if not keys:
            return None
        document = Node(load_text(keys, name), name)
        configs = document.entries("the card's keys").get("configs") if document.is_mapping else None
        if configs is None or not configs.value:
            return None
        members = configs.one_or_more("a list of configs")
        # Older cards list only the names of a loading script's configs.
        says_more = (each.is_mapping and set(each.entries("a config")) != {"config_name"} for each in members)
        return cls(root, name, members) if any(says_more) else None

    def config(self, name: str | None) -> Config:
        """The one of that name, or else the card's default."""
        name = name or self._default()
        if name not in self._configs:
            raise RecipeError(
                f"{self.path} has no config {name!r}. {suggestion(name, self.names)}It has: {some(self.names, 20)}."
            )
        entries = self._configs[name]
        folder = join(self._root, _inside(entries["data_dir"])) if "data_dir" in entries else self._root
        patterns = _patterns(entries["data_files"]) if "data_files" in entries else {}
        return Config(name, folder.removesuffix("/."), patterns, self._options(entries))

    def _default(self) -> str:
        defaults = [
            name
            for name, entries in self._configs.items()
            if len(self.names) == 1 or name == "default" or ("default" in entries and entries["default"].flag())
        ]
        if len(defaults) != 1:
            raise RecipeError(
                f"{shown(self._root)} holds several configs of a dataset: {some(self.names, 20)}. Choose one, as in "
                f"`config: {json.dumps(self.names[0], ensure_ascii=False)}`, and give any other a source of its own."
            )
        return defaults[0]

    def _options(self, entries: Mapping[str, Node]) -> dict[str, Any]:
        options: dict[str, Any] = {}
        without = f"To read the files without the card, write `path: {quoted(join(self._root, '**'))}`"
        for key, node in entries.items():
            if key in _OPTIONS:
                options[_OPTIONS[key]] = node.plain() if node.is_list else node.text("text").replace("\\t", "\t")
            elif key in _DROPS and node.flag():
                options[_DROPS[key]] = False
            elif key == "header" and node.item.text in ("0", "infer"):
                options |= {"header": True} if node.item.text == "0" else {}
            elif key == "header" and node.value is None:
                options["header"] = False
            elif key not in _WHERE and _LIKE_WHERE.fullmatch(key):  # or held-out files would be read as train's
                raise node.error(f"a config has no such key. {suggestion(key, _WHERE)}Correct it. {without}.")
            elif key in _NOT_FOLLOWED:
                raise node.error(
                    f"Riffle does not follow this key of a card. {without}, and say the same with `format`, `where` "
                    "or `columns`."
                )
        return options


def files_by_split(finder: Finder, config: Config, doubts: list[str]) -> dict[str, list[FileInfo]]:
    """A split with no files at all only gets a note among `doubts`, since people download just what they need."""
    by_split, absent = {}, []
    owners: dict[str, str] = {}
    for split, patterns in config.patterns.items():
        matches = [_matching_files(finder, config.folder, pattern) for pattern in patterns]
        unmatched = [pattern for pattern, files in zip(patterns, matches, strict=True) if not files]
        if len(unmatched) == len(patterns):
            absent.append((split, unmatched[0]))
            continue
        for pattern in unmatched:
            if not has_wildcard(pattern.item.text):
                raise pattern.error(f"{pattern.item.text} is missing. Copy or download the dataset again.")
        by_split[split] = list({file.path: file for files in matches for file in files}.values())
        for file in by_split[split]:
            other = owners.setdefault(file.path, split)
            if other != split and not is_never_data(file.path) and not re.search(METADATA_NAME, file.path):
                raise patterns[0].error(
                    f'{shown(file.path)} is in both "{other}" and "{split}". Correct the card, or name the files in '
                    f"the recipe, as in `path: {{{other}: {quoted(file.path)}}}`."
                )
    for split, pattern in absent:
        fault = f'no file matches {pattern.item.text}, so there is no split "{split}". Copy or download its files'
        if not by_split:
            raise pattern.error(f"{fault}.")
        doubts.append(f"{pattern.place}: {fault}, or state the size of train's with `expect: {{rows: N}}`.")
    return by_split


def _card_keys(finder: Finder, root: str) -> tuple[str, str]:
    """The path and the YAML of the folder's card, if that may declare configs."""
    for name in (_CARD_YAML, CARD):
        file = finder.stat(join(root, name))
        text = decode_text(finder.head(file, MAX_BYTES)) if file else ""
        if name == CARD:  # the opening line goes, since YAML's own marker may follow it
            text = front[0].replace("---", "", 1) if (front := _FRONT_MATTER.match(text)) else ""
        if _DECLARES_CONFIGS.search(text):
            return shown(join(root, name)), text
    return "", ""


def _matching_files(finder: Finder, folder: str, pattern: Node) -> list[FileInfo]:
    """As on the hub, a pattern names only files, and passes over names that start with a dot or two underscores."""
    relative = _inside(pattern)
    if file := None if "*" in relative else finder.stat(join(folder, relative)):
        return [file]
    parts = relative.split("/")
    fixed = next((index for index, part in enumerate(parts) if has_wildcard(part)), None)
    if fixed is None:
        return []
    root, glob = "/".join([folder, *parts[:fixed]]), Glob("/".join(parts[fixed:]))
    files = finder.storage.walk(
        root,
        depth=None if "**" in glob.parts else len(glob.parts),
        skip=lambda name: name.startswith((".", "__")) and not glob.spells_out(name),
    )
    files = [file for file in files if last_part(file.path) not in _NEVER_MATCHED]
    return [file for file in files if glob.names_used(name := relative_to(root, file.path)) == name.count("/") + 1]


def _patterns(node: Node) -> dict[str, list[Node]]:
    what = "a pattern, a list of them, or a list of {split: NAME, path: PATTERN}"
    by_name: dict[str, list[Node]] = {}
    for member in node.one_or_more(what):
        if not member.is_mapping:
            by_name.setdefault("train", []).append(member)
            continue
        fields = member.fields(("split", "path"), what, ("split", "path"))
        by_name.setdefault(fields["split"].text("a name"), []).extend(fields["path"].one_or_more("a pattern"))
    # A dataset with both `dev` and `validation` means two splits by them.
    uses = Counter(map(canonical_split, by_name))
    return {canonical_split(name) if uses[canonical_split(name)] == 1 else name: each for name, each in by_name.items()}


def _inside(node: Node) -> str:
    """Data never chooses what a server reads outside its own folder."""
    text = node.text("a path or pattern").strip().replace("\\", "/")
    path = posixpath.normpath(text)
    if is_url(text) or path.startswith("/") or path.split("/")[0] == "..":
        raise node.error(
            f"{shown(text)} lies outside the dataset's folder. To read it, name it in the recipe's `path`."
        )
    return path


def _is_set(node: Node) -> bool:
    return node.value is not None and node.value != ""
