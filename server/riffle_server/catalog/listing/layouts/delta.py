"""Delta tables. `deltalake` tells which Parquet files a version has, and those are read like any others.

The library gets a copy of the log, so that every request goes through Riffle's storage, with its credentials.
"""

from __future__ import annotations

import posixpath
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from riffle import DataError, RecipeError
from riffle_server.catalog.listing.finder import Finder, Found, join, relative_to
from riffle_server.catalog.listing.layouts.tables import DELTA_LOG
from riffle_server.recipe.paths import shown
from riffle_server.storage.files import FileInfo

_LOG_FILE = re.compile(r"([0-9]{20})\.(json|checkpoint.*\.(parquet|json))")
# Features that leave the rows of a data file as they are, unless they are in use, which is checked.
_HARMLESS_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "deletionVectors", "columnMapping"}
_COPY = "Export it, as with `pyarrow.parquet.write_table(pyarrow.table(DeltaTable(folder).scan()), file)`."


def delta_shards(
    finder: Finder, root: str, files: Mapping[str, FileInfo], options: Mapping[str, Any], pinned: int | None
) -> list[Found]:
    """The files of the version that `options` state, or else of the `pinned` one, or else of the latest."""
    stated = options.get("version")
    if stated is not None and (type(stated) is not int or stated < 0):
        raise RecipeError(f"`version` of format delta is {stated!r}. Write a whole number, such as 3.")
    version, actions = _read_log(finder, root, pinned if stated is None else stated)
    of_parquet = {key: value for key, value in options.items() if key != "version"}
    shards = []
    for index, path in enumerate(actions["path"].to_pylist()):
        name = posixpath.normpath(unquote(path))
        if ":" in path.split("/")[0].partition("=")[0] or name.split("/")[0] in ("", ".."):
            raise RecipeError(f"Delta table {shown(root)} has files outside its folder, as a clone does. {_COPY}")
        file = files.get(name) or finder.stat(join(root, name))
        if file is None or file.size != actions["size_bytes"][index].as_py():
            raise DataError(
                f"{shown(join(root, name))} is {'of another size' if file else 'missing'}, but version {version} of "
                "its Delta table lists it. Restore it. If a vacuum has removed it, a run can go on with the latest "
                "version by `accept_changes: [data]`."
            )
        partition = dict(actions["partition"][index]) if "partition" in actions.column_names else {}
        shards.append(Found(root, name, file, "parquet", options=of_parquet, partition=partition, revision=version))
    if not shards:
        raise DataError(
            f"version {version} of Delta table {shown(root)} has no rows. Write some, or remove the source."
        )
    return shards


def _read_log(finder: Finder, root: str, version: int | None) -> tuple[int, pa.Table]:
    """The version, and a row for each of its files."""
    try:
        import deltalake
    except ImportError:
        raise RecipeError(f'{shown(root)} is a Delta table. To read it: pip install "riffle-data[delta]"') from None
    with tempfile.TemporaryDirectory(prefix="riffle-delta-") as copy:
        _copy_log(finder, root, version, Path(copy, DELTA_LOG))
        try:
            table = deltalake.DeltaTable(copy, version=version)
            actions = pa.table(table.get_add_actions())
            features = set(table.protocol().reader_features or ()) - _HARMLESS_FEATURES
            mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
            found = table.version()
        except Exception as error:  # the library's errors have no common class
            cause = str(error).replace(copy, shown(root)).strip().partition("\n")[0]
            raise DataError(f"the log of Delta table {shown(root)} cannot be read ({cause}). Restore it.") from None
    if mapping != "none":
        features.add("column mapping")
    if "deletion_vector" in actions.column_names and actions["deletion_vector"].null_count < len(actions):
        features.add("deletion vectors")
    if features:
        used = " and ".join(sorted(features))
        raise RecipeError(f"Delta table {shown(root)} uses {used}, which Riffle does not read. {_COPY}")
    return found, actions


def _copy_log(finder: Finder, root: str, version: int | None, target: Path) -> None:
    """Copies what `version` needs. That is from the last checkpoint but one, since the last may be half written."""
    log = join(root, DELTA_LOG)
    files = {relative_to(log, file.path): file for file in finder.storage.walk(log, depth=2)}
    versions = {name: int(match[1]) for name in files if (match := _LOG_FILE.fullmatch(name))}
    if version is not None and version not in versions.values():
        has = f"versions {min(versions.values())} to {max(versions.values())}" if versions else "none"
        raise DataError(
            f"the log of Delta table {shown(root)} has no version {version}, but {has}. Correct `version`, or if a "
            "run began with it, go on with the latest by `accept_changes: [data]`."
        )
    versions = {name: number for name, number in versions.items() if version is None or number <= version}
    checkpoints = sorted({number for name, number in versions.items() if "checkpoint" in name})
    first = checkpoints[-2] if len(checkpoints) > 1 else 0
    (target / "_sidecars").mkdir(parents=True)
    for name, file in files.items():
        if versions.get(name, -1) >= first or name.startswith("_sidecars/"):
            (target / name).write_bytes(finder.head(file, file.size))
