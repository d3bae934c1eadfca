"""Records as rows. Each feature of a tf.train.Example or SequenceExample is a column.

Such records have no schema, so the scan looks at all of them. That is Python for each row, and runs in a worker.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from riffle import DataError
from riffle_server.formats.base import VALUES_PER_ROW, Ambiguous, Format
from riffle_server.formats.limits import MAX_COLUMNS, READ_BATCH_BYTES
from riffle_server.formats.options import choice_option, list_option
from riffle_server.formats.records.messages import Example
from riffle_server.formats.schema import MAY_BE_LIST
from riffle_server.formats.tensors import offsets_of

RECORD = "record"  # the only column under `records: bytes`
_TYPES = {"bytes": pa.binary(), "floats": pa.float32(), "integers": pa.int64(), None: pa.null()}
_BATCH_ROWS = 16384


@dataclass(slots=True)
class _Seen:
    """What the records hold under one name."""

    is_sequence: bool
    kinds: set[str] = field(default_factory=set)
    lengths: set[int] = field(default_factory=set)  # of a feature, or of each step of a feature list

    def add(self, feature: Any) -> None:
        if kind := feature.WhichOneof("kind"):
            self.kinds.add(kind)
            self.lengths.add(len(getattr(feature, kind).value))
        elif self.is_sequence:
            self.lengths.add(0)


class RecordFormat(Format):
    option_names = ("records", "text", "lists")

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self.is_raw = choice_option(self, "records", "examples", "bytes") == "bytes"
        self._text, self._lists = list_option(self, "text"), list_option(self, "lists")

    def schema_of(self, records: Iterable[bytes], path: str) -> pa.Schema:
        """It takes none of the `records` if they stay bytes."""
        if self.is_raw:
            return pa.schema({RECORD: pa.string() if RECORD in self._text else pa.binary()})
        seen: dict[str, _Seen] = {}
        for number, record in enumerate(records):
            if (example := _parse(record)) is None:
                raise (DataError if number else Ambiguous)(
                    f"record {number:,} of {path} is not a tf.train.Example. To get each record as it is stored, set "
                    "the format's option `records: bytes`."
                )
            for is_sequence, entries in enumerate((example.features.named, example.feature_lists.named)):
                for entry in entries:
                    facts = seen.get(entry.key) or seen.setdefault(entry.key, _Seen(bool(is_sequence)))
                    for feature in entry.value.steps if is_sequence else (entry.value,):
                        facts.add(feature)
                    if facts.is_sequence != is_sequence or len(facts.kinds) > 1:
                        raise Ambiguous(
                            f"feature {entry.key!r} of {path} has another type in record {number:,} than before. Write "
                            "it with one type, or set the format's option `records: bytes`."
                        )
            if len(seen) > MAX_COLUMNS:
                raise DataError(f"{path} has over {MAX_COLUMNS:,} features. Write it with fewer.")
        return pa.schema(self._field(name, seen[name]) for name in sorted(seen))  # a map's order is not fixed

    def batches(self, records: Iterable[bytes], schema: pa.Schema, path: str) -> Iterator[pa.RecordBatch]:
        for some in _in_batches(records):
            try:
                if self.is_raw:
                    columns = [pa.array(some, pa.binary()).cast(schema.field(RECORD).type)]
                else:
                    features = {name: [None] * len(some) for name in schema.names}
                    for row, example in enumerate(map(Example.FromString, some)):
                        for entry in (*example.features.named, *example.feature_lists.named):
                            if (column := features.get(entry.key)) is not None:
                                column[row] = entry.value
                    columns = [_column(features[each.name], each.type) for each in schema]
            except pa.ArrowInvalid as error:
                raise DataError(f"{path} has bytes that are no text ({error}). Correct the option `text`.") from None
            yield pa.RecordBatch.from_arrays(columns, schema=schema)

    def _field(self, name: str, seen: _Seen) -> pa.Field:
        kind = _TYPES[min(seen.kinds, default=None)]
        if kind == pa.binary() and name in self._text:
            kind = pa.string()
        is_single = seen.lengths <= {1} and name not in self._lists
        if seen.is_sequence:
            return pa.field(name, pa.list_(kind if is_single else pa.list_(kind)), metadata=_marks(is_single, None))
        count = b"%d" % min(seen.lengths) if len(seen.lengths) == 1 else None
        return pa.field(name, kind if is_single else pa.list_(kind), metadata=_marks(is_single, count))


def _marks(is_single: bool, values_per_row: bytes | None) -> dict[bytes, bytes] | None:
    if is_single:
        return {MAY_BE_LIST: b""}
    return {VALUES_PER_ROW: values_per_row} if values_per_row else None


def _parse(record: bytes) -> Any:
    """None unless it is an Example and nothing else. Much that is not one parses, as fields that it does not have."""
    try:
        example = Example.FromString(record)
    except DecodeError:
        return None
    size = example.ByteSize()
    example.DiscardUnknownFields()
    return example if example.ByteSize() == size else None


def _in_batches(records: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        if (size := size + len(record)) >= READ_BATCH_BYTES or len(batch) == _BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _column(features: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Of features, or of lists of them. One that is absent, or has no kind, is null."""
    if any(hasattr(each, "steps") for each in features):
        lists = [None if each is None else each.steps for each in features]
        return _lists(lists, _column([step for steps in lists for step in steps or ()], kind.value_type))
    names = (each and each.WhichOneof("kind") for each in features)
    lists = [getattr(each, name).value if name else None for each, name in zip(features, names, strict=True)]
    if not pa.types.is_list(kind):
        return _values([values[0] if values else None for values in lists], kind)
    flat: list[Any] = []
    for values in filter(None, lists):
        flat += values[:]
    return _lists(lists, _values(flat, kind.value_type))


def _values(values: list[Any], kind: pa.DataType) -> pa.Array:
    return pa.array(values, pa.binary()).cast(kind) if kind == pa.string() else pa.array(values, kind)


def _lists(lists: Sequence[Any], values: pa.Array) -> pa.Array:
    absent = np.array([each is None for each in lists], bool)
    offsets = offsets_of([len(each or ()) for each in lists])
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(absent) if absent.any() else None)
