"""Tells the folders of tables that keep a log. Their data files include deleted and replaced rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from riffle import RecipeError
from riffle_server.catalog.listing.finder import Finder, join, quoted, relative_to
from riffle_server.recipe.paths import folder_of, last_part, shown

DELTA = "a Delta table"
DELTA_LOG = "_delta_log"
HIDDEN_MARKS = (".zgroup", ".zarray", "_versions")  # of folders that are one shard

_HIDDEN_LOGS = {
    DELTA_LOG: DELTA,
    ".hoodie": "an Apache Hudi table",
    "_spark_metadata": "the output of a Spark stream",
}
_VISIBLE_LOGS = (
    ("an Apache Iceberg table", re.compile(r"(^|/)metadata/(v[0-9]+|[0-9]+-[^/]+)\.metadata\.json(\.gz)?$")),
    ("an Apache Paimon table", re.compile(r"(^|/)snapshot/snapshot-[0-9]+$")),
    ("a transactional Hive table", re.compile(r"(^|/)(delete_)?delta_[0-9]{7,}_[0-9]{7,}[^/]*/bucket_[^/]+$")),
    ("a DuckLake table", re.compile(r"(^|/)ducklake-[0-9a-f-]{36}-delete\.parquet$")),
)


class LoggedTable(NamedTuple):
    folder: str
    kind: str

    def refusal(self) -> RecipeError:
        if self.kind == DELTA:
            fix = f"Name it alone, as in `path: {quoted(self.folder)}`, and choose rows with `where`."
        else:
            fix = "Riffle does not read its log. Export it to Parquet with its own tools."
        return RecipeError(
            f"{shown(self.folder)} is {self.kind}, whose log says which of its files hold its rows. {fix} To take "
            f"every file, deleted rows included, write `path: {quoted(join(self.folder, '**/*.parquet'))}`."
        )

    def note(self, path: str) -> str:
        fix = f"write `path: {quoted(self.folder)}`" if self.kind == DELTA else "export it to Parquet"
        return (
            f"{shown(path)} takes files of {self.kind} without its log, so deleted and replaced rows may be among "
            f"them. For the table's rows, {fix}. If these are the files that you mean, state their size with "
            "`expect: {rows: N}`."
        )


class LogWatch:
    """A `skip` for a walk, which remembers the hidden logs that it passes, so that finding none costs no request."""

    def __init__(self, skip: Callable[[str], bool]) -> None:
        self._skip = skip
        self.seen: set[str] = set()

    def __call__(self, name: str) -> bool:
        if name in _HIDDEN_LOGS or name in HIDDEN_MARKS:
            self.seen.add(name)
        return self._skip(name)


def table_within(finder: Finder, root: str, names: Collection[str], watch: LogWatch) -> LoggedTable | None:
    """A table at or below `root`, given the relative names of its visible files."""
    for log in sorted(watch.seen & _HIDDEN_LOGS.keys()):
        if finder.is_folder(join(root, log)):
            return LoggedTable(root, _HIDDEN_LOGS[log])
        for file in finder.storage.each_file(root, skip=lambda name: name[0] in "._" and name not in _HIDDEN_LOGS):
            above, found, _ = f"/{relative_to(root, file.path)}".partition(f"/{log}/")
            if found:
                return LoggedTable(root + above, _HIDDEN_LOGS[log])
    return _by_visible_log(root, names)


def table_around(finder: Finder, folder: str) -> LoggedTable | None:
    """The table whose partition this folder is, or whose data/."""
    top = folder
    while "=" in last_part(top):
        top = folder_of(top)
        for log, kind in _HIDDEN_LOGS.items():
            if _can_list(top) and finder.is_visible_folder(join(top, log)):
                return LoggedTable(top, kind)
    if last_part(top) == "data" and _can_list(top := folder_of(top)):
        return _by_visible_log(top, [f"metadata/{name}" for name in finder.files_in(join(top, "metadata"))])
    return None


def no_delta_table(path: str) -> RecipeError:
    return RecipeError(f"{shown(path)} is not a Delta table. Name the folder that holds {DELTA_LOG}.")


def _can_list(folder: str) -> bool:
    return not folder.endswith(":/")  # as is left of s3://data


def _by_visible_log(root: str, names: Iterable[str]) -> LoggedTable | None:
    for name in names:
        for kind, pattern in _VISIBLE_LOGS:
            if match := pattern.search(name):
                return LoggedTable(join(root, name[: match.start()]).rstrip("/"), kind)
    return None
