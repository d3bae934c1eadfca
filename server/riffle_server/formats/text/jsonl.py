"""JSON Lines: an object for each row.

Arrow's parser is only ever given a schema, so it guesses no dates, rounds no integers and follows no deep nesting.
Python's parser takes the first rows of a file, to find that schema, and any run that Arrow refuses.
"""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from riffle import DataError
from riffle_server.formats.base import VALUES_PER_ROW, Ambiguous, Scan, ScanWarning
from riffle_server.formats.limits import MAX_NESTING
from riffle_server.formats.options import list_option, spelled_list
from riffle_server.formats.schema import json_field, unlike_objects
from riffle_server.formats.text.json_outline import values_as_written
from riffle_server.formats.text.json_types import InferredType, Misfit
from riffle_server.formats.text.text_file import Run, TextFile, count_lines, edge_after
from riffle_server.formats.text.text_format import COMMON_OPTIONS, TextFormat, TextScan, piece_of

_FIRST_ROWS = 8
_MAX_CELLS = 1 << 27  # keys times rows in one run: every row takes up room for every key
# Strings hold no line ends and inner objects have commas between them, so this lies between two rows.
_FIND_EDGE = edge_after(re.compile(rb"\}[ \t]*+[\r\n]\s*+(?=\{)"))
_GAP = re.compile("[ \t\r\n\ufeff]*")  # joined files leave byte order marks between rows


class JsonLines(TextFormat):
    name = "jsonl"
    option_names: ClassVar[tuple[str, ...]] = ("as_json", "ignore", *COMMON_OPTIONS)
    may_be_windows_1252 = False

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._ignored = list_option(self, "ignore")
        self._as_json = list_option(self, "as_json")

    def scan_text(self, text: TextFile) -> TextScan:
        if re.match(rb"\s*\[\s*\{", text.peek(4096)):
            raise Ambiguous(f"{text.path} holds a JSON array, not an object on each line. Set `format: json`.")
        return self.scan_runs(text.path, self.runs(text, {}))

    def runs(self, text: TextFile, details: Mapping[str, Any]) -> Iterator[Run]:
        return text.runs(_FIND_EDGE)

    def parse(self, path: str, data: pa.Buffer, scan: Scan, columns: Sequence[str]) -> pa.Table:
        schema = pa.schema([scan.schema.field(name) for name in dict.fromkeys(columns) if name not in self._as_json])
        table = _parse_typed(path, data, schema) if len(schema) else pa.table({})
        if written := [name for name in dict.fromkeys(columns) if name in self._as_json]:
            arrays = values_as_written(data.to_pybytes(), written)
            table = pa.table([*table.columns, *arrays], schema=pa.schema([*schema, *map(json_field, written)]))
        return table

    def scan_runs(self, path: str, runs: Iterator[Run]) -> TextScan:
        root = InferredType()
        pieces = [piece_of(run, self._scan_run(path, run, root)) for run in runs]
        fields = []
        for column, node in root.fields.items():
            values = node.values_per_row(root.count)
            field = pa.field(column, node.type(), metadata={VALUES_PER_ROW: str(values)} if values else None)
            fields.append(json_field(column) if column in self._as_json else field)
        unlike = () if "as_json" in self.options else root.unlike_objects
        return TextScan(pa.schema(fields), pieces, warnings=[ScanWarning(unlike_objects(it), it) for it in unlike])

    def _scan_run(self, path: str, run: Run, root: InferredType) -> int:
        before = root.count
        if not before:
            # Arrow parses these rows again, so they must teach the types without being counted.
            self._add_rows(path, run, root, _FIRST_ROWS)
            root.forget_counts()
        if (rows := _parse_if_like(run, root)) is not None:
            root.add_array(rows, run.data)
        else:
            self._add_rows(path, run, root, None)
        if (root.count - before) * root.nodes > _MAX_CELLS:
            widest = max(root.fields, key=lambda column: root.fields[column].size())
            raise Ambiguous(
                f"{path} has {root.nodes:,} different keys by line {run.line_at(len(run.data))}, each in few rows. "
                f"Store keys that are data in a list{self._ways_out(widest if root.fields[widest].size() > 1 else '')}."
            )
        return root.count - before

    def _add_rows(self, path: str, run: Run, root: InferredType, limit: int | None) -> None:
        for index, row in islice(_objects(path, run), limit):
            for column in self._ignored:
                row.pop(column, None)
            row.update((column, "") for column in self._as_json if column in row)  # any value will be text
            try:
                root.add(row)
            except Misfit as misfit:
                error = _error_at(path, run, index, f"{misfit}{self._ways_out(misfit.column)}")
                raise (error if misfit.is_damage else Ambiguous(str(error))) from None

    def _ways_out(self, column: str) -> str:
        if not column:
            return ""
        return (
            f", or set the format's option `as_json: {spelled_list([*self._as_json, column])}` to get the column as "
            f"JSON text, or `ignore: {spelled_list([*self._ignored, column])}` to leave it out"
        )


def _parse_typed(path: str, data: pa.Buffer, schema: pa.Schema) -> pa.Table:
    try:
        return _parse_with_arrow(data, schema, "ignore")
    except pa.ArrowInvalid:
        rows = [row for _, row in _objects(path, Run(data.to_pybytes()))]
        return pa.Table.from_struct_array(pa.array(rows, pa.struct(schema))).cast(schema)


def _parse_if_like(run: Run, root: InferredType) -> pa.Array | None:
    """The run's rows, if they are sure to fit the types seen so far."""
    if not root.fields or (root.nodes > 100 and run.data.count(b"{") * root.nodes > _MAX_CELLS):
        return None
    # Older versions of Arrow stop at a NUL, take a bare null for a row, and let a lone surrogate through.
    if b"\0" in run.data or not re.match(rb"\s*\{", run.data):
        return None
    schema = pa.schema(root.type())
    try:
        rows = _parse_with_arrow(pa.py_buffer(run.data), schema, "error").to_struct_array().combine_chunks()
        rows.validate(full=True)
    except pa.ArrowInvalid:
        return None
    only_nulls = reduce(pc.and_, (column.is_null() for column in rows.flatten()))
    return None if only_nulls.true_count or root.in_doubt(rows) else rows


def _parse_with_arrow(data: pa.Buffer, schema: pa.Schema, other_keys: str) -> pa.Table:
    table = pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=data.size + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=other_keys),
    )
    table.validate()  # some versions of Arrow miscount lists of nothing but nulls
    return table if table.schema.equals(schema, check_metadata=True) else table.cast(schema)


def _objects(path: str, run: Run) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row, with the index of its first character."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_finite_float)
    text, end = run.data.decode(), 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        if text[start] != "{":
            found = text[start : start + 30].splitlines()[0]
            raise _error_at(path, run, start, f"a row must be a JSON object, but this is {found!r}. Fix or remove it")
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            ended = not text[error.pos :].strip()
            cause = "it is cut short" if ended else f"{error.msg.removesuffix(' at')} near {text[error.pos :][:30]!r}"
            raise _error_at(path, run, start, f"the row is not valid JSON: {cause}. Fix or remove it") from None
        except RecursionError:
            raise _error_at(path, run, start, f"values are nested more than {MAX_NESTING} deep. Flatten them") from None
        except ValueError as error:
            cause = (
                str(error) if isinstance(error, Misfit) else "an integer has thousands of digits. Write it in quotes"
            )
            raise _error_at(path, run, start, cause) from None
        yield start, row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise Misfit(f"an object has the key {key!r} twice. Remove one")
    return row


def _finite_float(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise Misfit(f"{digits[:30]} is too large for a float. Write it in quotes")
    return number


def _error_at(path: str, run: Run, index: int, message: str) -> DataError:
    return DataError(f"{path}, line {run.line + count_lines(run.data.decode()[:index].encode())}: {message}.")
