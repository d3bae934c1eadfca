"""Pads a column whose rows differ in length."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from riffle._wire.columns import dtype_of, is_list, is_number, numbers_of, shaped
from riffle._wire.errors import DataError, RecipeError


def pad(name: str, column: pa.Array, fill: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows, padded at the end of their first axis, and a mask that is True where they have values."""
    kind, inner = column.type, []
    while is_list(kind):
        inner.append(kind.list_size if pa.types.is_fixed_size_list(kind) else 0)
        kind = kind.value_type
    if not (inner and is_number(kind)):
        raise RecipeError(f"`padded` needs lists or arrays of numbers, but column {name!r} holds {column.type}.")
    dtype, items = _holding(dtype_of(kind), fill), column.flatten()
    values = shaped(items) if len(items) else np.empty((0, *inner[1:]), dtype)
    if values is None:
        raise DataError(
            f"`padded` pads the first axis of each row, but the rows of column {name!r} differ along a later one. "
            "Store the axis that varies first, or pad the rows yourself."
        )
    if np.ma.is_masked(values):
        raise DataError(f"a row of column {name!r} has a null among its numbers, which an array cannot hold. Fill it.")
    is_fixed = pa.types.is_fixed_size_list(column.type)
    lengths = np.full(len(column), inner[0]) if is_fixed else np.diff(numbers_of(column.offsets))
    lengths = lengths * numbers_of(column.is_valid())
    mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
    padded = np.full((*mask.shape, *values.shape[1:]), fill, dtype)
    padded[mask] = values
    return padded, mask


def _holding(dtype: np.dtype, fill: float) -> np.dtype:
    """The stored type if it can hold `fill`. Otherwise -100 would become a token of a uint16 column."""
    given = np.asarray(fill)
    if given.ndim or given.dtype.kind not in "biuf":
        raise RecipeError(f"fill is {fill!r}. Give a number.")
    with np.errstate(all="ignore"):
        stored = given.astype(dtype)
    if np.isfinite(stored) == np.isfinite(given) if dtype.kind == "f" else stored.item() == given.item():
        return dtype
    if dtype == np.uint64:
        raise RecipeError(
            f"no type holds both uint64 and a fill of {fill!r}. Give a whole number that is not negative."
        )
    return np.result_type(dtype, np.int64 if float(given).is_integer() and dtype.kind != "f" else np.float64)
