"""Brings an array to a wider plain type. Unlike Arrow's cast, it raises ArrowInvalid rather than change a value."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from pyarrow import types

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def is_list(type: pa.DataType) -> bool:
    return isinstance(type, _LISTS) and not types.is_map(type)


def tensor_shape(type: pa.FixedShapeTensorType) -> list[int]:
    """The shape that users see, which is not the stored one if the type has a permutation."""
    return [type.shape[axis] for axis in type.permutation or range(len(type.shape))]


def convert(array: pa.Array, target: pa.DataType) -> pa.Array:
    source = array.type
    if source == target:
        return array
    if types.is_null(source):
        return pa.nulls(len(array), target)
    if isinstance(source, pa.FixedShapeTensorType):
        return convert(_nest_tensors(array), target)
    if isinstance(source, pa.BaseExtensionType):
        return convert(array.storage, target)
    if types.is_dictionary(source):
        return convert(array.dictionary, target).take(array.indices)
    if types.is_run_end_encoded(source):
        rows = np.arange(array.offset, array.offset + len(array))
        return convert(array.values, target).take(np.searchsorted(array.run_ends.to_numpy(), rows, side="right"))
    if types.is_struct(source) and types.is_struct(target):
        return _convert_structs(array, target)
    if types.is_map(source) and types.is_map(target):
        entries = array.view(pa.list_(source.field(0)))
        return _convert_lists(entries, pa.list_(target.field(0))).view(target)
    if is_list(source) and is_list(target):
        return _convert_lists(array, target)
    return _convert_scalars(array, target)


def _nulls_of(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def _fixed_items(array: pa.Array) -> pa.Array:
    """The items of fixed-size lists, including those under null lists."""
    size = array.type.list_size
    return array.values.slice(array.offset * size, len(array) * size)


def _nest_tensors(array: pa.Array) -> pa.Array:
    items = _fixed_items(array.storage)
    if array.type.permutation:
        stored = np.arange(len(items)).reshape(len(array), *array.type.shape)
        items = items.take(stored.transpose(0, *(axis + 1 for axis in array.type.permutation)).ravel())
    shape = tensor_shape(array.type)
    for axis in reversed(range(len(shape))):
        items = pa.FixedSizeListArray.from_arrays(items, shape[axis], mask=None if axis else _nulls_of(array))
    return items


def _convert_structs(array: pa.Array, target: pa.DataType) -> pa.Array:
    children = dict(zip(array.type.names, array.flatten(), strict=True))
    if lost := children.keys() - set(target.names):
        raise pa.ArrowInvalid(f"its field {min(lost)!r} would be lost")
    columns = [convert(children.get(field.name, pa.nulls(len(array))), field.type) for field in target]
    return pa.StructArray.from_arrays(columns, fields=list(target), mask=_nulls_of(array))


def _convert_lists(array: pa.Array, target: pa.DataType) -> pa.Array:
    if types.is_fixed_size_list(target):
        if types.is_list_view(array.type):  # Arrow cannot cast these
            array = _convert_lists(array, pa.large_list(array.type.value_field))
        if not types.is_fixed_size_list(array.type):
            array = array.cast(pa.list_(array.type.value_field, target.list_size))
        if array.type.list_size != target.list_size:
            raise pa.ArrowInvalid("its lists have another length")
        items = convert(_fixed_items(array), target.value_type)
        if not target.list_size:
            return array.cast(target)
        return pa.FixedSizeListArray.from_arrays(items, type=target, mask=_nulls_of(array))
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(array.value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    lists, width = (pa.LargeListArray, pa.int64()) if types.is_large_list(target) else (pa.ListArray, pa.int32())
    items = convert(array.flatten(), target.value_type)
    return lists.from_arrays(pa.array(offsets).cast(width), items, type=target, mask=_nulls_of(array))


def _family(type: pa.DataType) -> str:
    if types.is_integer(type) or types.is_floating(type) or types.is_decimal(type):
        return "number"
    if types.is_timestamp(type):
        return "instant" if type.tz else "local time"
    return next((word for word in ("string", "binary", "date", "time", "duration") if word in str(type)), str(type))


def _convert_scalars(array: pa.Array, target: pa.DataType) -> pa.Array:
    source = array.type
    if types.is_nested(source) or types.is_nested(target) or _family(source) != _family(target):
        raise pa.ArrowInvalid("the two hold different kinds of value")
    converted = array.cast(target)
    # Arrow checks the ranges of integers and times, but rounds floats and decimals silently.
    widened = types.is_floating(source) and types.is_floating(target) and source.bit_width < target.bit_width
    may_round = not widened and (types.is_floating(source) or (types.is_decimal(source) and types.is_floating(target)))
    if may_round and not converted.cast(source).equals(array):
        raise pa.ArrowInvalid("a value would be rounded")
    return converted
