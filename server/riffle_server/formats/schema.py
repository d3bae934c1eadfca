"""The rules for joining the types of shards and sources, and for bringing rows to the joined schema.

A join only widens, and its types do not depend on the order of its sides. No value is ever changed to fit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
from pyarrow import types

from riffle import DataError
from riffle_server.formats.base import VALUES_PER_ROW, VARIES
from riffle_server.formats.casting import convert, is_list, tensor_shape
from riffle_server.formats.options import spelled_list

# Field metadata: the type was inferred from text, so the format can read the column as text if its Scan says so.
WRITTEN_AS_TEXT = b"riffle.written_as_text"
JSON_TEXT = b"riffle.json"  # field metadata: the column's text is JSON
# Field metadata: some of its timestamps lie outside the years that nanoseconds reach.
FAR_TIMES = b"riffle.far_times"
# Field metadata: its values are stored as lists that all have one item, so they are lists where another side's are.
MAY_BE_LIST = b"riffle.may_be_list"

Side = tuple[str, pa.Field]  # a column, and the name of the shard or source that has it


class TypeConflict(DataError):
    """Two shards or sources give one column types that no single type can hold."""

    def __init__(self, column: str, sides: Sequence[tuple[str, pa.DataType]]) -> None:
        self.column = column
        self.sides = tuple(sides)
        (first, first_type), (second, second_type) = sides
        super().__init__(
            f"column {column!r} is {first_type} in {first}, but {second_type} in {second}. "
            "Write it with one type in both, leave it out with `columns`, or get it as JSON text with the format's "
            f"option `as_json: {spelled_list([column])}`."
        )

    def __reduce__(self) -> tuple[type[TypeConflict], tuple[object, ...]]:
        return TypeConflict, (self.column, self.sides)


class _NoCommonType(Exception):
    pass


def plain_type(type: pa.DataType) -> pa.DataType:
    """The type in which Riffle carries values of `type`: no encodings, views or extensions, and all nullable."""
    if isinstance(type, pa.FixedShapeTensorType):
        return reduce(pa.list_, reversed(tensor_shape(type)), plain_type(type.value_type))
    if isinstance(type, pa.BaseExtensionType):
        return plain_type(type.storage_type)
    if types.is_dictionary(type) or types.is_run_end_encoded(type):
        return plain_type(type.value_type)
    if types.is_string_view(type):
        return pa.large_string()
    if types.is_binary_view(type):
        return pa.large_binary()
    if types.is_struct(type):
        return pa.struct([(field.name, plain_type(field.type)) for field in type])
    if types.is_map(type):
        return pa.map_(plain_type(type.key_type), plain_type(type.item_type))
    if types.is_fixed_size_list(type):
        return pa.list_(plain_type(type.value_type), type.list_size)
    if is_list(type):
        large = types.is_large_list(type) or types.is_large_list_view(type)
        return (pa.large_list if large else pa.list_)(plain_type(type.value_type))
    if types.is_union(type):
        raise DataError(f"the union type {type} cannot be read. Write each of its members as a column.")
    return type


def join_schemas(named: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """The union of all columns in first-seen order, each in a plain type that holds the values of every side."""
    columns: dict[str, list[Side]] = {}
    seen: set[bytes] = set()
    previous = None
    for name, schema in named:
        if previous is not None and schema.equals(previous, check_metadata=True):
            continue
        previous = schema
        if (key := schema.remove_metadata().serialize().to_pybytes()) in seen:
            continue
        seen.add(key)
        for field in _plain_fields(name, schema):
            columns.setdefault(field.name, []).append((name, field))
    return pa.schema([_join_column(column, sides) for column, sides in columns.items()])


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The rows of `batch` with exactly `schema`: widened, with nulls for what is missing and without the rest."""
    own = batch.schema
    if own.equals(schema, check_metadata=True):
        return batch
    if not len(schema):
        return batch.select([]).replace_schema_metadata(schema.metadata)
    columns = []
    for field in schema:
        index = own.get_field_index(field.name)
        try:
            column = batch.column(index) if index >= 0 else pa.nulls(len(batch))
            if index >= 0 and _lacks_a_level(own.field(index), field.type):
                column = _in_lists(pa.concat_arrays([column]))  # Arrow cannot mask a slice
            columns.append(convert(column, field.type))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"column {field.name!r} is {own.field(index).type} here and cannot become {field.type}, its type "
                f"among all shards, unchanged: {error}. Write it with one type everywhere, or leave it out with "
                "`columns`."
            ) from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def json_field(name: str) -> pa.Field:
    return pa.field(name, pa.string(), metadata={JSON_TEXT: b"1"})


def unlike_objects(column: str) -> str:
    """The warning for a column whose objects change when they are given one type."""
    return (
        f"The objects in column {column!r} do not all have the same keys, or have both integers and fractions under "
        "one key. So each comes with all keys, null where it had none, and 3 may come as 3.0. Set the format's option "
        f"`as_json: {spelled_list([column])}` to get the column as JSON text, or `as_json: []` to keep it this way."
    )


def is_written_as_text(field: pa.Field) -> bool:
    return WRITTEN_AS_TEXT in (field.metadata or {})


def _plain_fields(name: str, schema: pa.Schema) -> Iterable[pa.Field]:
    for field in schema:
        if schema.get_field_index(field.name) < 0:
            raise DataError(f"{name} has more than one column named {field.name!r}. Rename all but one.")
        try:
            yield (json_field(field.name) if isinstance(field.type, pa.JsonType) else field).with_type(
                plain_type(field.type)
            )
        except DataError as error:
            raise DataError(f"column {field.name!r} of {name}: {error}") from None


def _depth(kind: pa.DataType) -> int:
    return 1 + _depth(kind.value_type) if is_list(kind) else 0


def _lacks_a_level(field: pa.Field, other: pa.DataType) -> bool:
    return MAY_BE_LIST in (field.metadata or {}) and _depth(other) == _depth(field.type) + 1


def _in_lists(column: pa.Array) -> pa.Array:
    """Each innermost value as a list of one."""
    if is_list(column.type):
        return pa.ListArray.from_arrays(column.offsets, _in_lists(column.values), mask=column.is_null())
    return pa.ListArray.from_arrays(np.arange(len(column) + 1, dtype=np.int32), column, mask=column.is_null())


def _join_column(column: str, sides: list[Side]) -> pa.Field:
    deepest = max((field.type for _, field in sides), key=_depth)
    sides = [(name, it.with_type(pa.list_(it.type)) if _lacks_a_level(it, deepest) else it) for name, it in sides]
    try:
        joined = _join_sides(column, sides)
    except TypeConflict:
        fixed = [side for side in sides if not is_written_as_text(side[1])]
        joined = _join_sides(column, fixed)
        if not (types.is_null(joined) or _is_text(joined)):
            raise
        joined = _join(joined, pa.string())
    filled = [field for _, field in sides if not types.is_null(field.type)]
    metadata = {}
    if types.is_timestamp(joined) and any(FAR_TIMES in (field.metadata or {}) for field in filled):
        joined, metadata[FAR_TIMES] = pa.timestamp("us", joined.tz), b""
    if is_list(joined) and (values_per_row := _values_per_row(filled, joined)):
        metadata[VALUES_PER_ROW] = values_per_row
    if all(is_written_as_text(field) for _, field in sides):
        metadata[WRITTEN_AS_TEXT] = sides[0][1].metadata[WRITTEN_AS_TEXT]
    if filled and all(JSON_TEXT in (field.metadata or {}) for field in filled):
        metadata[JSON_TEXT] = b"1"
    return pa.field(column, joined, metadata=metadata or None)


def _join_sides(column: str, sides: list[Side]) -> pa.DataType:
    joined = pa.null()
    for index, (name, field) in enumerate(sides):
        try:
            joined = _join(joined, field.type)
        except _NoCommonType:
            earlier = [(other, theirs.type) for other, theirs in sides[:index]]
            rival = next((side for side in earlier if not _can_join(side[1], field.type)), earlier[-1])
            raise TypeConflict(column, (rival, (name, field.type))) from None
    return joined


def _values_per_row(fields: list[pa.Field], joined: pa.DataType) -> bytes | None:
    if _fixed_shape(joined):
        return None
    stated = [(field.metadata or {}).get(VALUES_PER_ROW) for field in fields]
    shapes = [_fixed_shape(field.type) for field in fields]
    if len(set(filter(None, shapes))) > 1:
        return VARIES
    marks = {b"%d" % math.prod(shape) if shape else mark for shape, mark in zip(shapes, stated, strict=True)}
    if VARIES in marks and all(shape or mark == VARIES for shape, mark in zip(shapes, stated, strict=True)):
        return VARIES
    return marks.pop() if len(marks) == 1 else None


def _fixed_shape(type: pa.DataType) -> tuple[int, ...]:
    """The sizes of nested lists if all of them are fixed, or else nothing."""
    shape = []
    while types.is_fixed_size_list(type):
        shape.append(type.list_size)
        type = type.value_type
    return () if is_list(type) else tuple(shape)


def _can_join(left: pa.DataType, right: pa.DataType) -> bool:
    try:
        _join(left, right)
    except _NoCommonType:
        return False
    return True


def _join(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    if left == right or types.is_null(right):
        return left
    if types.is_null(left):
        return right
    both = (left, right)
    if all(map(types.is_struct, both)):
        fields = {field.name: field.type for field in left}
        for field in right:
            fields[field.name] = _join(fields.get(field.name, pa.null()), field.type)
        return pa.struct(fields)
    if all(map(types.is_map, both)):
        return pa.map_(_join(left.key_type, right.key_type), _join(left.item_type, right.item_type))
    if all(map(is_list, both)):
        item = _join(left.value_type, right.value_type)
        if all(map(types.is_fixed_size_list, both)) and left.list_size == right.list_size:
            return pa.list_(item, left.list_size)
        return pa.large_list(item) if any(map(types.is_large_list, both)) else pa.list_(item)
    return _join_scalars(left, right)


def _join_scalars(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    both = (left, right)
    if all(map(types.is_integer, both)):
        return _join_integers(left, right)
    if all(map(types.is_floating, both)):
        return max(both, key=lambda type: type.bit_width)
    if all(types.is_integer(type) or types.is_floating(type) for type in both):
        return pa.float64()
    if all(types.is_integer(type) or types.is_decimal(type) for type in both):
        return _join_decimals(*(pa.decimal128(20) if types.is_integer(type) else type for type in both))
    if all(map(_is_text, both)):
        return pa.large_string()
    if all(types.is_binary(type) or types.is_large_binary(type) or types.is_fixed_size_binary(type) for type in both):
        return pa.large_binary() if any(map(types.is_large_binary, both)) else pa.binary()
    if all(map(types.is_date, both)):
        return pa.date64()
    if all(map(types.is_time, both)) or all(map(types.is_duration, both)):
        return max(both, key=_fineness)
    if all(map(types.is_timestamp, both)) and (left.tz is None) == (right.tz is None):
        return pa.timestamp(max(both, key=_fineness).unit, left.tz if left.tz == right.tz else "UTC")
    raise _NoCommonType


def _join_integers(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    if types.is_signed_integer(left) == types.is_signed_integer(right):
        return max(left, right, key=lambda type: type.bit_width)
    signed, unsigned = (left, right) if types.is_signed_integer(left) else (right, left)
    if unsigned.bit_width == 64:
        return unsigned  # such columns are hashes and IDs; `conform` refuses a negative value
    return pa.type_for_alias(f"int{max(signed.bit_width, 2 * unsigned.bit_width)}")


def _join_decimals(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    scale = max(left.scale, right.scale)
    precision = max(left.precision - left.scale, right.precision - right.scale) + scale
    if precision > 76:
        raise _NoCommonType
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def _is_text(type: pa.DataType) -> bool:
    return bool(types.is_string(type) or types.is_large_string(type))


def _fineness(type: pa.DataType) -> int:
    return ("s", "ms", "us", "ns").index(type.unit)
