"""The option `as_json` for formats that store typed values: it gives columns as JSON text.

JSON files have the option too, and cut that text out of the file.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from riffle_server.formats.base import Ambiguous, Format, Piece, Scan, Shard
from riffle_server.formats.casting import convert, is_list
from riffle_server.formats.options import list_option
from riffle_server.formats.schema import is_written_as_text, json_field, plain_type

_ESCAPES = {character: json.dumps(character)[1:-1] for character in '\\"\n'}
_RARE_ESCAPES = {chr(code): json.dumps(chr(code))[1:-1] for code in range(32)}


class WithJsonColumns(Format):
    """Stands in for another format. Its scan keeps that one's details, and the stored types of the columns."""

    def __init__(self, reader: Format, options: Mapping[str, Any]) -> None:
        self.name, self.version = reader.name, reader.version  # type: ignore[misc]
        self.options, self.as_released, self._reader = dict(options), reader.as_released, reader
        self._columns = list_option(self, "as_json")

    def companions(self, path: str) -> Mapping[str, str]:
        return self._reader.companions(path)

    def scan(self, shard: Shard) -> Scan:
        scan = self._reader.scan(shard)
        chosen = [field for field in scan.schema if field.name in self._columns]
        stored = pa.schema(field.with_type(pa.string()) if is_written_as_text(field) else field for field in chosen)
        for field in stored:
            try:
                to_json(pa.nulls(0, field.type))
            except TypeError as error:
                raise Ambiguous(
                    f"column {field.name!r} of {shard.file.path} holds {error}, which JSON does not have. "
                    "Take it out of the format's option `as_json`."
                ) from None
        details = {"own": scan.details, "stored": base64.b64encode(stored.serialize()).decode()}
        schema = pa.schema(json_field(field.name) if field.name in self._columns else field for field in scan.schema)
        return replace(scan, schema=schema, details=details, mappable=False)

    def read(self, shard: Shard, scan: Scan, piece: Piece, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        stored = {it.name: it for it in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(scan.details["stored"])))}
        own = replace(
            scan, schema=pa.schema(stored.get(it.name, it) for it in scan.schema), details=scan.details["own"]
        )
        for batch in self._reader.read(shard, own, piece, columns):
            names = batch.schema.names
            yield pa.record_batch([_as_json(batch[name]) if name in stored else batch[name] for name in names], names)


def _as_json(column: pa.Array) -> pa.Array:
    """A column of text is taken to hold JSON already."""
    is_text = plain_type(column.type) in (pa.string(), pa.large_string())
    return convert(column, pa.string()) if is_text else to_json(column)


def to_json(array: pa.Array) -> pa.Array:
    """Leaves out null fields, since a struct has those in place of absent keys. Raises TypeError for bytes."""
    kind = array.type
    if isinstance(kind, pa.JsonType):
        return convert(array, pa.string())
    if types.is_struct(kind):
        keys = (f", {json.dumps(field.name, ensure_ascii=False)}: " for field in kind)
        members = [_join(key, to_json(child)).fill_null("") for key, child in zip(keys, array.flatten(), strict=True)]
        text = _join("{", pc.utf8_slice_codeunits(_join(pa.repeat("", len(array)), *members), 2), "}")
        return pc.if_else(array.is_valid(), text, None)
    if types.is_map(kind):
        entries = array.view(pa.list_(kind.field(0)))
        keys, values = entries.flatten().flatten()
        members = _join(to_json(keys.cast(pa.string())), ": ", to_json(values).fill_null("null"))
        return _join("{", _join_items(entries, members), "}")
    if is_list(kind):
        return _join("[", _join_items(array, to_json(array.flatten()).fill_null("null")), "]")
    if kind != plain_type(kind):
        return to_json(convert(array, plain_type(kind)))
    if "binary" in str(kind):
        raise TypeError("bytes")
    text = array.cast(pa.string())
    if types.is_floating(kind):
        return pc.replace_substring(pc.replace_substring(text, "nan", "NaN"), "inf", "Infinity")
    if types.is_integer(kind) or types.is_decimal(kind) or types.is_boolean(kind):
        return text
    has_rare = pc.any(pc.match_substring_regex(text, r"[\x00-\x09\x0b-\x1f]")).as_py()
    for character, escape in (_ESCAPES | _RARE_ESCAPES if has_rare else _ESCAPES).items():
        text = pc.replace_substring(text, character, escape)
    return _join('"', text, '"')


def _join(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _join_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    offsets = np.append(0, np.cumsum(lists.value_lengths().fill_null(0).to_numpy())).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, items, mask=lists.is_null()), ", ")
