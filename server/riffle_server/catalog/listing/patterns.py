"""Globs and brace ranges in paths."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from riffle import RecipeError
from riffle_server.formats.registry import built_in_suffix

T = TypeVar("T")

MAX_EXPANSION = 2_000_000

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*,[^{}]*)\}")


def has_wildcard(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def has_braces(text: str) -> bool:
    return _BRACES.search(text) is not None


def split_pattern(path: str, is_folder: Callable[[str], bool]) -> tuple[str, str]:
    """The folder above the first part that is a pattern, and the rest. A folder that exists is never a pattern."""
    parts = path.split("/")
    first = 3 if "://" in path else 1
    for index in range(first, len(parts) - 1):
        if ("{" in parts[index] or has_wildcard(parts[index])) and not is_folder("/".join(parts[: index + 1])):
            return "/".join(parts[:index]) or "/", "/".join(parts[index:])
    return "/".join(parts[:-1]) or "/", parts[-1]


def expand_braces(text: str) -> list[str]:
    """Every text that {000..015} and {a,b} stand for."""
    pieces = _BRACES.split(text)
    choices = [_choices(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    if (count := math.prod(map(len, choices))) > MAX_EXPANSION:
        raise RecipeError(f"{text} stands for {count:,} files. Check the range, or name their folder.")
    return ["".join(choice) for choice in itertools.product(*choices)]


def _choices(inside: str) -> Sequence[str]:
    if "," in inside:
        return [choice.strip() for choice in inside.split(",")]
    first, last = inside.split("..")
    if abs(int(last) - int(first)) >= MAX_EXPANSION:
        raise RecipeError(f"{{{inside}}} stands for over {MAX_EXPANSION:,} files. Check it, or name their folder.")
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if padded else 0
    step = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]


class Glob:
    """Matches relative paths. `*`, `?` and `[]` stay within a name, and `**` stands for any number of folders."""

    def __init__(self, pattern: str) -> None:
        self.parts = re.sub(r"(^|/)\*\*(?=[^/*][^/]*$)", r"\1**/*", pattern).split("/")  # **.jsonl
        self._matchers = [re.compile(fnmatch.translate(part)).match for part in self.parts]

    def spells_out(self, name: str) -> bool:
        """Whether a part of the pattern asks for this name by its first character, as `_part*` does."""
        return any(part[:1] == name[:1] and match(name) for part, match in zip(self.parts, self._matchers, strict=True))

    def names_used(self, relative: str) -> int | None:
        """How many names of the path it takes to match: fewer than all where the pattern names a folder above it."""
        names = relative.split("/")
        used = {0}
        for part, match in zip(self.parts, self._matchers, strict=True):
            if part == "**":
                used = set(range(min(used), len(names) + 1))
            else:
                used = {count + 1 for count in used if count < len(names) and match(names[count])}
            if not used:
                return None
        return max(used)


def glob_for(names: Sequence[str], among: Collection[str]) -> str | None:
    """A short glob that matches these relative names and, of `among`, no others."""
    own = [name.rpartition("/")[2] for name in names]
    end = "".join(shared_start((built_in_suffix(name) or name)[::-1] for name in own))[::-1]
    start = re.sub(r"[0-9*?\[{].*", "", "".join(shared_start(name.removesuffix(end) for name in own)))
    folders = [name.split("/")[:-1] for name in names]
    top = shared_start(folders)
    above = [*top, "**"] if any(folder != top for folder in folders) else top
    wanted = set(names)
    for last in (f"*{end}", f"{start}*{end}", f"*train*{end}", f"*train*/**/*{end}"):
        glob = Glob(pattern := "/".join([*above, last]))
        if {name for name in itertools.chain(among, names) if glob.names_used(name)} == wanted:
            return pattern
    return None


def shared_start(sequences: Iterable[Sequence[T]]) -> list[T]:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
