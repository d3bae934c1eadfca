"""Manifests, which list a source's paths, and how to tell one from a corpus of plain text.

A doubtful file counts as a manifest: that mistake ends in an error at its first line, and the other in training on
file names.
"""

from __future__ import annotations

import difflib
import re
from contextlib import suppress

from riffle import AccessDenied, DataError, RecipeError
from riffle_server.catalog.listing.finder import Finder
from riffle_server.formats.registry import built_in_suffix, format_by_name
from riffle_server.recipe.document import MAX_BYTES, decode_text, load_text
from riffle_server.recipe.node import Node
from riffle_server.recipe.paths import absolute, folder_of, is_url, is_web, last_part, shown
from riffle_server.storage.files import FileInfo

_HEAD_BYTES = 16 << 10
_SAMPLED_LINES = 8
_YAML = (".yaml", ".yml")
_NAMED = re.compile(r"(?<![a-z])(manifest|file_?list)s?(?![a-z])")
_PATH_LIKE = re.compile(r"[^\s\"<>|]*(/[^\s\"<>|]*[a-zA-Z]|\w\.[a-z]\w{1,8}$|\w/$|_(document|sentence)$)[^\s\"<>|]*")
_YAML_START = re.compile(r"-(\s|$)|---|%YAML|\[\s*([\"']|$)|\[[^\]]*,")
_COMMENT = re.compile(r"\s+#.*")


def is_named_manifest(path: str) -> bool:
    name = last_part(path).lower()
    return name.endswith(_YAML) or (built_in_suffix(name) in ("", ".txt", ".text") and bool(_NAMED.search(name)))


def is_manifest(finder: Finder, file: FileInfo) -> bool:
    if is_named_manifest(file.path):
        return True
    suffix = built_in_suffix(file.path).lower()
    if suffix not in (".txt", ".text", ".json") and format_by_name(file.path) is not None:
        return False
    text = decode_text(finder.head(file, _HEAD_BYTES))
    if suffix == ".json":
        return re.match(r'\s*\[\s*"', text) is not None
    if "\0" in text:
        return False
    lines = [line.removeprefix("- ") for _, line in _lines(text) if line != "---"]
    if lines and lines[0].startswith("["):
        lines = [entry for line in lines for part in line.split(",") if (entry := part.strip("[] "))]
    lines = [_bare(line) for line in lines[:_SAMPLED_LINES]]
    if lines and 2 * sum(map(_looks_like_a_path, lines)) >= len(lines):
        return True
    return any(_names_data(finder, line, file, roughly=len(lines) < _SAMPLED_LINES) for line in lines)


def manifest_entries(finder: Finder, file: FileInfo) -> list[tuple[str, str]]:
    """Each path as it is written, with its place for messages."""
    name = shown(file.path)
    if file.size > MAX_BYTES:
        raise RecipeError(
            f"{name} is too large for a manifest (over {MAX_BYTES >> 20} MiB). Divide it, or if it is the text to "
            "train on, add `format: text`."
        )
    text = decode_text(finder.head(file, MAX_BYTES))
    lines = _lines(text)
    if not lines and name.lower().endswith(_YAML):
        raise RecipeError(f"{name} is empty. Write a recipe such as `sources: [{{path: data/}}]`, or a list of paths.")
    if not lines:
        raise RecipeError(f"manifest {name} lists nothing. Write one path on each line.")
    if "\0" in text:
        raise RecipeError(f"manifest {name} is not text. Save it as UTF-8, with one path on each line.")
    if name.lower().endswith((*_YAML, ".json")) or _YAML_START.match(lines[0][1]):
        document = Node(load_text(text, name), name)
        if document.is_mapping:
            raise document.error(
                "a manifest is a list of paths, but this is a mapping. If it is a recipe, open it as one."
            )
        if document.is_list:
            return [(member.text("a path"), f"{name} line {member.item.line}") for member in document.members("paths")]
    folder = folder_of(file.path)
    return [
        (line if "#" in line and finder.stat(absolute(line, folder)) else _bare(line), f"{name} line {number}")
        for number, line in lines
    ]


def _lines(text: str) -> list[tuple[int, str]]:
    stripped = enumerate((line.strip().lstrip("\ufeff") for line in text.split("\n")), 1)
    return [(number, line) for number, line in stripped if line and not line.startswith("#")]


def _bare(line: str) -> str:
    """The line without a comment or quotes."""
    if quoted := re.fullmatch(r"""(["'])(.+?)\1(\s+#.*)?""", line):
        return quoted[2]
    return _COMMENT.sub("", line)


def _looks_like_a_path(line: str) -> bool:
    if len(line) > 1024:
        return False
    if built_in_suffix(line) and line.count(" ") < 4:
        return True
    return not is_web(line) and _PATH_LIKE.fullmatch(line.replace("\\", "/")) is not None


def _names_data(finder: Finder, line: str, manifest: FileInfo, roughly: bool) -> bool:
    """Whether a line names something beside the manifest, or, `roughly`, all but does."""
    if is_url(line) or is_web(manifest.path) or len(line.encode()) > 250 or not re.search(r"\w", line):
        return False
    folder = folder_of(manifest.path)
    path = absolute(line, folder)
    with suppress(AccessDenied, DataError):
        if finder.stat(path) or finder.stat(f"{path}.idx") or finder.is_folder(path):
            return True
    if not roughly:
        return False
    names = [name.removesuffix(".idx") for name in finder.files_in(folder) if name != last_part(manifest.path)]
    return bool(difflib.get_close_matches(line, names[:2000], n=1, cutoff=0.8))
