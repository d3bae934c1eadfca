"""The hub's metadata.csv, .jsonl and .parquet. Each row names a file by `file_name`, and gives it more columns."""

from __future__ import annotations

import posixpath
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from riffle import DataError, RecipeError
from riffle_server.catalog.listing.finder import relative_to
from riffle_server.formats.base import Shard
from riffle_server.formats.registry import find_format, format_by_name
from riffle_server.formats.schema import conform, is_written_as_text, join_schemas
from riffle_server.recipe.node import some
from riffle_server.recipe.paths import shown
from riffle_server.recipe.values import FormatChoice
from riffle_server.storage.files import File

METADATA_NAME = r"(?i)(^|/)metadata\.(csv|jsonl|parquet)$"

_OPTIONS_GO = "Options for a metadata file go in `format: {name: files, metadata: {...}}`."
_WITHOUT = "For the files alone, set `format: {name: files, metadata: false}`."


def read_metadata(
    root: str, tables: Sequence[File], names: pa.ChunkedArray, options: Mapping[str, Any], notes: list[str]
) -> tuple[pa.Array, pa.Table]:
    """For each row of the `tables`: the place of its file among the relative `names`, and its other columns."""
    for first, second in pairwise(tables):
        if posixpath.dirname(first.path) == posixpath.dirname(second.path):
            raise RecipeError(f"{first.path} and {second.path} describe the same files. Remove one. {_WITHOUT}")
    try:
        contents = _read(tables, options, notes)
    except (DataError, RecipeError) as error:
        raise type(error)(f"{error} {_OPTIONS_GO} {_WITHOUT}") from None
    if not any(map(len, contents)):
        raise DataError(f"{tables[0].path} has no rows, so it names no file. Write it again. {_WITHOUT}")
    column = _name_column(tables[0], contents[0].column_names)
    written = []
    for file, content in zip(tables, contents, strict=True):
        folder = _folder(root, file)
        own = content[column].cast(pa.large_string())
        written += pc.replace_substring_regex(own, "^", folder.replace("\\", "\\\\"), max_replacements=1).chunks
    paths = pa.chunked_array(written, pa.large_string())
    places = pc.index_in(paths, names.combine_chunks()).combine_chunks()
    if places.null_count:
        places = _find_respelled(root, tables, contents, column, names)
    return places, pa.concat_tables(contents).drop_columns(column)


def _read(tables: Sequence[File], options: Mapping[str, Any], notes: list[str]) -> list[pa.Table]:
    """All in one schema."""
    readers = [find_format(FormatChoice(_format_of(file), options)) for file in tables]
    scans = [reader.scan(Shard(file)) for reader, file in zip(readers, tables, strict=True)]
    schema = join_schemas((file.path, scan.schema) for file, scan in zip(tables, scans, strict=True))
    schema = pa.schema(
        pa.field(each.name, pa.string()) if _names_files(each.name) and pa.types.is_primitive(each.type) else each
        for each in schema
    )
    texts = {each.name: each for each in schema if each.type == pa.string()}
    contents = []
    for reader, file, scan in zip(readers, tables, scans, strict=True):
        notes += [f"{file.path}: {warning.text} {_OPTIONS_GO}" for warning in scan.warnings]
        # A cell such as 1.50 stays as it was written where it is a file's name, or where another table has text.
        fields = (texts.get(each.name, each) if is_written_as_text(each) else each for each in scan.schema)
        scan = replace(scan, schema=pa.schema(fields))
        pieces = (scan.piece(index) for index in range(len(scan.pieces)))
        batches = (batch for piece in pieces for batch in reader.read(Shard(file), scan, piece, scan.schema.names))
        contents.append(pa.Table.from_batches([conform(batch, schema) for batch in batches], schema))
    return contents


def _format_of(table: File) -> str | None:
    """The hub also takes a JSON array under the name metadata.jsonl."""
    name = format_by_name(table.path)
    return "json" if name == "jsonl" and b"[" in bytes(table.read(0, min(table.size, 64))).partition(b"{")[0] else name


def _folder(root: str, table: File) -> str:
    """Empty, or ending in a slash."""
    return "".join(relative_to(root, table.info.path).rpartition("/")[:2])


def _names_files(column: str) -> bool:
    return f"_{column.strip().lower()}".endswith(("_file_name", "_file_names"))


def _name_column(table: File, columns: Sequence[str]) -> str:
    found = list(filter(_names_files, columns))
    if not found:
        raise RecipeError(
            f"{table.path} has no column `file_name` to say which file each row describes. It has: "
            f"{some(columns, 20)}. Rename the one that does. {_WITHOUT}"
        )
    if len(found) > 1 or found[0].strip().lower().endswith("s"):
        raise RecipeError(
            f"{table.path} names several files in a row ({some(found, 4)}), but each row can hold only one. "
            f"To read it as a table of names, set `format: {_format_of(table)}`. {_WITHOUT}"
        )
    if taken := [name for name in columns if name in ("file", "bytes")]:
        raise RecipeError(f"{table.path} has a column `{taken[0]}`, as the files have. Rename it. {_WITHOUT}")
    return found[0]


def _find_respelled(
    root: str, tables: Sequence[File], contents: Sequence[pa.Table], column: str, names: pa.ChunkedArray
) -> pa.Array:
    """The slow way, for names with `./`, backslashes, spaces around them or accents composed another way."""
    exact = {name: place for place, name in enumerate(names.to_pylist())}
    composed = {unicodedata.normalize("NFC", name): place for name, place in exact.items() if not name.isascii()}
    places = []
    for file, content in zip(tables, contents, strict=True):
        folder = _folder(root, file)
        for row, written in enumerate(content[column].to_pylist(), 1):
            text = "" if written is None else str(written)
            tidy = unicodedata.normalize(
                "NFC", posixpath.normpath(posixpath.join(folder, text.strip().replace("\\", "/")))
            )
            place = exact.get(folder + text, exact.get(tidy, composed.get(tidy)))
            if place is None:
                raise DataError(
                    f"row {row:,} of {file.path} names {text[:200]!r}, which is not among the files in {shown(root)}. "
                    f"Restore that file, or correct the row: names start at the metadata's folder. {_WITHOUT}"
                )
            places.append(place)
    return pa.array(places, pa.int32())
