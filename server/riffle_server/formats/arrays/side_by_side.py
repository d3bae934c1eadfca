"""Files that are the columns of one table, such as X.npy beside y.npy, or images/7.npy beside masks/7.npy."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from riffle import DataError, RecipeError
from riffle_server.formats.arrays.named_arrays import SPLIT_WORD
from riffle_server.formats.base import Ambiguous, Shard
from riffle_server.storage.files import File

_MOST_STARS = 4
_MOST_COLUMNS = 8  # more kinds of name than this are more likely classes or subjects than columns


class SideBySide:
    """The option `files`: for each column, how the paths of its files end. A `*` stands for the same text in all."""

    def __init__(self, patterns: Any) -> None:
        is_valid = isinstance(patterns, Mapping) and all(isinstance(each, str) and each for each in patterns.values())
        stars = {each.count("*") for each in patterns.values()} if is_valid else set()
        if len(stars) != 1 or max(stars) > _MOST_STARS or len(set(patterns.values())) < len(patterns):
            raise RecipeError(
                f"option files of format npy is {patterns!r}. Give each column a file name of its own, with the same "
                f'number of * in each and at most {_MOST_STARS}, as in `files: {{x: "X_*.npy", y: "y_*.npy"}}`.'
            )
        # By name, since the order of a mapping's keys is no part of a recipe.
        (self._column, self._pattern), *self._others = sorted(patterns.items())
        self._ending = re.compile("(?<![^/])" + "([^/]*)".join(map(re.escape, self._pattern.split("*"))) + "$")

    def companions(self, path: str) -> dict[str, str]:
        """By column, the files that belong with `path`, if that is one of the first column."""
        if not (match := self._ending.search(path)):
            return {}
        start, texts = path[: match.start()], (*match.groups(), "")
        return {
            column: start + "".join(part + text for part, text in zip(pattern.split("*"), texts, strict=True))
            for column, pattern in self._others
        }

    def columns(self, shard: Shard) -> dict[str, File]:
        path = shard.file.path
        if not self._ending.search(path):
            raise Ambiguous(
                f"{path} is not named {self._pattern} and belongs to no file that is, as the format's option `files` "
                f"requires. Restore the file that it belongs to, or let `path` match only the files {self._pattern}."
            )
        for column, companion in self.companions(path).items():
            if column not in shard.companions:
                raise DataError(
                    f"{path} lacks {companion}, which holds its column {column!r}. Restore that file, or let `path` "
                    "name a folder that holds both."
                )
        return {self._column: shard.file, **shard.companions}


def suggest_files(rows: Mapping[str, int]) -> str:
    """From the rows of each .npy file, by name: how to read them as columns, if they look like that."""
    kinds = defaultdict(list)
    for name, count in rows.items():
        kinds[SPLIT_WORD.sub("*", re.sub(r"[0-9]+", "*", name))].append(count)
    alike = {(pattern.count("*"), *sorted(counts)) for pattern, counts in kinds.items()}
    if not 1 < len(kinds) <= _MOST_COLUMNS or len(alike) > 1:
        return ""
    words = {pattern: re.findall(r"[^\W_]+", pattern) for pattern in sorted(kinds)}
    shared = set.intersection(*map(set, words.values()))
    files = {"_".join(word for word in own if word not in shared) or "array": pattern for pattern, own in words.items()}
    return (
        f"The files {' and '.join(words)} have equal numbers of rows, like columns of one table. To read them so, set "
        f"the format's option `files: {json.dumps(files, ensure_ascii=False)}`."
    )
