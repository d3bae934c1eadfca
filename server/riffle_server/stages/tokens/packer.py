"""Packs a block's documents into sequences: tokens, the columns that are as long, and the lengths of the segments."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from riffle import DataError
from riffle._wire.columns import as_array, dtype_of, numbers_of
from riffle._wire.packed import IGNORED_LABEL, PACKING, SEGMENT_LENGTHS
from riffle_server.formats.limits import READ_BATCH_BYTES
from riffle_server.native import address_of, copy_ranges
from riffle_server.order.keys import Ints
from riffle_server.recipe.values import Pack
from riffle_server.stages.rows import TOKENS, Mask
from riffle_server.stages.tokens.pack_layout import Layout, lay_out, packed_lengths, width

Numbers = npt.NDArray[Any]
_MASKS = ("loss_mask", "attention_mask")  # where one is absent, every token counts


def is_number_list(kind: pa.DataType) -> bool:
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)):
        return False
    item = kind.value_type
    return bool(pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item))


def list_lengths(column: pa.Array) -> Ints:
    """The length of each list; 0 for a null."""
    if column.null_count or pa.types.is_fixed_size_list(column.type):
        return np.asarray(column.value_lengths().fill_null(0), np.int64)
    return np.diff(numbers_of(column.offsets)).astype(np.int64)


def narrowest_type(low: int, high: int) -> pa.DataType:
    kinds = (np.uint8, np.uint16, np.int16, np.uint32, np.int32, np.int64)
    return pa.from_numpy_dtype(next(kind for kind in kinds if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max))


def as_companion(column: pa.Field) -> pa.Field:
    """A column that is as long as the tokens, typed so that masks of booleans join masks of integers."""
    kind = column.type.value_type
    is_flags = column.name in _MASKS and pa.types.is_boolean(kind)
    is_flags = is_flags or (column.name == "loss_mask" and pa.types.is_integer(kind))
    return pa.field(column.name, pa.list_(pa.uint8() if is_flags else kind))


def packed_schema(pack: Pack, token_type: pa.DataType, companions: Iterable[pa.Field]) -> pa.Schema:
    """`companions` come from `as_companion`."""
    kinds = {TOKENS: token_type} | {each.name: each.type.value_type for each in companions}
    if "labels" in kinds and pa.types.is_floating(kinds["labels"]):
        kinds["labels"] = max(kinds["labels"], pa.float32(), key=lambda kind: kind.bit_width)
    elif "labels" in kinds:
        narrow = token_type.bit_width < 32 and (kinds["labels"].bit_width < 32 or kinds["labels"] == pa.int32())
        kinds["labels"] = pa.int32() if narrow else pa.int64()  # signed, for IGNORED_LABEL
    fields = [pa.field(name, pa.list_(kind, width(pack))) for name, kind in kinds.items()]
    settings = {PACKING: f"{pack.length} {int(pack.shift)} {pack.pad}"}
    return pa.schema([*fields, pa.field(SEGMENT_LENGTHS, pa.list_(pa.int32()))], settings)


@dataclass(slots=True)
class _Column:
    """Where the values of each document lie in memory. It keeps them alive."""

    dtype: np.dtype[Any]
    values: list[Numbers] = field(default_factory=list)
    addresses: list[Ints] = field(default_factory=list)

    def add(self, values: Numbers, lengths: Ints) -> None:
        self.values.append(np.ascontiguousarray(values, self.dtype))
        self.addresses.append(address_of(self.values[-1]) + (np.cumsum(lengths) - lengths) * self.dtype.itemsize)

    def last_values(self, documents: Ints, lengths: Ints, otherwise: int) -> Numbers:
        """The value at the end of the first `lengths` of each document, or `otherwise` where there is none."""
        found, filled = np.full(len(documents), otherwise, self.dtype), lengths > 0
        addresses = np.concatenate(self.addresses)[documents] + (lengths - 1) * self.dtype.itemsize
        found[filled] = np.frombuffer(copy_ranges(addresses[filled], self.dtype.itemsize), self.dtype)
        return found


class Packer:
    """Packs the blocks of one source into `schema`, which comes from `packed_schema`. Threads may share it."""

    def __init__(self, pack: Pack, eos: int | None, schema: pa.Schema) -> None:
        self._pack, self._eos, self._schema = pack, eos, schema
        self._dtypes = {each.name: dtype_of(each.type.value_type) for each in schema if each.name != SEGMENT_LENGTHS}
        self._at_once = max(1, READ_BATCH_BYTES // (width(pack) * sum(each.itemsize for each in self._dtypes.values())))

    def pack(
        self,
        batches: Iterable[pa.RecordBatch],
        unfinished: Ints,
        key: int | None,
        withheld: Mask | None = None,
        members: Ints | None = None,
        absent: Mask | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """The first column of each batch holds the tokens. The documents numbered in `unfinished` get no `eos`.

        Those that are `withheld` keep their places, which are filled with padding. The rest is for `lay_out`.
        """
        columns = {name: _Column(dtype) for name, dtype in self._dtypes.items()}
        all_lengths = []
        for batch in batches:
            all_lengths.append(list_lengths(batch.column(0)))
            tokens = _values(batch.column(0))
            for name, column in columns.items():
                column.add(
                    tokens if name == TOKENS else _companion(batch, name, tokens, all_lengths[-1]), all_lengths[-1]
                )
        stored = np.concatenate(all_lengths)
        ends_with_eos = np.full(len(stored), self._eos is not None, np.int64)
        ends_with_eos[unfinished] = 0
        lengths = packed_lengths(self._pack, stored, ends_with_eos)
        layout = lay_out(self._pack, lengths, key, members, absent)
        edges = np.append(0, np.cumsum(layout.counts))
        for first in range(0, len(layout.counts), self._at_once):
            counts = layout.counts[first : first + self._at_once]
            segments = slice(edges[first], edges[first + len(counts)])
            part = Layout(layout.documents[segments], layout.starts[segments], layout.lengths[segments], counts)
            yield self._copy(columns, part, lengths - ends_with_eos, withheld)

    def _copy(self, columns: dict[str, _Column], layout: Layout, stored: Ints, withheld: Mask | None) -> pa.RecordBatch:
        # Each segment is three ranges, any of which may be empty: its stored values, its eos, the padding after it.
        documents, starts, lengths, counts = layout
        offsets = np.append(0, np.cumsum(counts))
        sizes = np.zeros((len(lengths), 3), np.int64)
        sizes[:, 0] = np.minimum(lengths, stored[documents] - starts)
        sizes[:, 1] = lengths - sizes[:, 0]
        sizes[offsets[1:] - 1, 2] = width(self._pack) - np.add.reduceat(lengths, offsets[:-1])
        if withheld is not None:
            holes = withheld[documents]
            sizes[holes, 2] += lengths[holes]
            sizes[holes, :2], lengths = 0, np.where(holes, -lengths, lengths)
        arrays = []
        for name, column in columns.items():
            size = column.dtype.itemsize
            pad = {TOKENS: self._pack.pad, "labels": IGNORED_LABEL}.get(name, 0)
            padding = np.full(width(self._pack), pad, column.dtype)
            eos = self._under_eos(name, column, documents, stored[documents])
            addresses = np.empty_like(sizes)
            addresses[:, 0] = np.concatenate(column.addresses)[documents] + starts * size
            addresses[:, 1] = address_of(eos) + np.arange(len(eos)) * size
            addresses[:, 2] = address_of(padding)
            values = np.frombuffer(copy_ranges(addresses.ravel(), sizes.ravel() * size), column.dtype)
            arrays.append(pa.FixedSizeListArray.from_arrays(as_array(values), width(self._pack)))
        segment_lengths = pa.ListArray.from_arrays(
            as_array(offsets.astype(np.int32)), as_array(lengths.astype(np.int32))
        )
        return pa.RecordBatch.from_arrays([*arrays, segment_lengths], schema=self._schema)

    def _under_eos(self, name: str, column: _Column, documents: Ints, stored: Ints) -> Numbers:
        """A column's value at the eos of each document, or one for all. An eos counts if the token before it does."""
        if name == TOKENS or self._eos is None:
            return np.array([self._eos or 0], column.dtype)
        last = column.last_values(documents, stored, name in _MASKS)
        if name == "labels":
            return np.where(last == IGNORED_LABEL, last, np.array(self._eos, column.dtype))
        return last


def _values(column: pa.Array) -> Numbers:
    return numbers_of(
        column.flatten() if column.null_count or pa.types.is_fixed_size_list(column.type) else _items(column)
    )


def _items(column: pa.Array) -> pa.Array:
    first, last = numbers_of(column.offsets)[[0, -1]].tolist()
    return column.values[first:last]


def _companion(batch: pa.RecordBatch, name: str, tokens: Numbers, lengths: Ints) -> Numbers:
    """A column's values for all tokens. Where it is absent, every token counts in the loss and is its own label."""
    column = batch.column(name) if name in batch.schema.names[1:] else None
    if column is None:
        return _default(name, tokens)
    valid = column.is_valid().to_numpy(zero_copy_only=False) if column.null_count else np.ones(len(column), bool)
    if not np.array_equal(list_lengths(column), lengths * valid):  # the values are copied by the tokens' lengths
        raise DataError(f"column {name!r} is no longer as long as the tokens. Restore the shards that have changed.")
    stored = _values(column)
    if name == "loss_mask" and stored.dtype.kind in "iu":
        stored = stored != 0
    if not column.null_count:
        return stored
    default = _default(name, tokens)
    values = default.astype(np.result_type(default, stored))
    values[np.repeat(valid, lengths)] = stored
    return values


def _default(name: str, tokens: Numbers) -> Numbers:
    return tokens if name == "labels" else np.full(len(tokens), name in _MASKS)
