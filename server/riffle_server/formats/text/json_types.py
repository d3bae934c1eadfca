"""Works out the type of JSON values, from Python's values one by one or from Arrow's a column at a time."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from riffle_server.formats.limits import MAX_COLUMNS, MAX_NESTING

_EXACT_IN_FLOAT = 1 << 53
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}
_SCALARS: dict[type | None, pa.DataType] = {None: pa.null(), bool: pa.bool_(), float: pa.float64(), str: pa.string()}


class Misfit(ValueError):
    """A value cannot be kept as it is written. The message gives the cause and the fix."""


class InferredType:
    """The type that fits all values seen so far at one node of the rows: a column, a field, or the items of a list."""

    def __init__(self, path: str = "", depth: int = 0, root: InferredType | None = None) -> None:
        self._root = root or self
        self.nodes = 0  # below the root; counted there only
        self._root.nodes += 1
        if depth > MAX_NESTING:
            raise Misfit(f"values are nested more than {MAX_NESTING} deep. Flatten them")
        if self._root.nodes > MAX_COLUMNS:
            raise Misfit(f"there are more than {MAX_COLUMNS:,} different keys. Store keys that are data in a list")
        self._path = path
        self._depth = depth
        self._kind: type | None = None
        self._low = self._high = 0  # of integers
        self._lengths: set[int] = set()  # of lists; two are enough to tell that they vary
        self._item: InferredType | None = None
        self.count = 0  # of values that are not null
        self.fields: dict[str, InferredType] = {}

    def add(self, value: Any) -> None:
        if value is None:
            return
        self.count += 1
        kind = type(value)
        if kind is not self._kind:
            self._widen(kind)
        if kind is int:
            self._add_integers(value, value)
        elif kind is str:
            self._check_text(value)
        elif kind is list:
            self._add_list(value)
        elif kind is dict:
            for key, child in value.items():
                if key not in self.fields:
                    self._check_text(key)
                    self.fields[key] = InferredType(
                        f"{self._path}.{key}" if self._depth else key, self._depth + 1, self._root
                    )
                self.fields[key].add(child)

    def add_array(self, array: pa.Array) -> None:
        """As `add`, for values that Arrow has parsed as `self.type()` and that are not `in_doubt`."""
        if array.null_count == len(array):
            return
        self.count += len(array) - array.null_count
        if self._kind is int:
            self._add_integers(*map(int, pc.min_max(array).as_py().values()))
        elif self._item:
            self._add_lengths(*pc.min_max(array.value_lengths()).as_py().values())
            self._item.add_array(array.flatten())
        elif self._kind is dict:
            for node, child in zip(self.fields.values(), array.flatten(), strict=True):
                node.add_array(child)

    def forget_counts(self) -> None:
        self.count = 0
        for node in [self._item] if self._item else self.fields.values():
            node.forget_counts()

    def in_doubt(self, array: pa.Array) -> bool:
        """Whether Arrow may have rounded an integer, or taken text for a number, in parsing `array`."""
        if self._kind is float:
            return bool((pc.max(pc.abs(array)).as_py() or 0) >= _EXACT_IN_FLOAT)
        if self._item:
            return self._item.in_doubt(array.flatten())
        if self._kind is dict:
            return any(map(InferredType.in_doubt, self.fields.values(), array.flatten()))
        return bool(pa.types.is_decimal(array.type))

    def type(self) -> pa.DataType:
        if self._item:
            return pa.list_(self._item.type())
        if self._kind is dict:
            return pa.struct([(key, node.type()) for key, node in self.fields.items()])
        if self._kind is not int:
            return _SCALARS[self._kind]
        if self._low >= -(1 << 63) and self._high < 1 << 63:
            return pa.int64()
        return pa.uint64() if self._low >= 0 and self._high < 1 << 64 else pa.decimal128(38)

    def values_per_row(self, rows: int) -> int | None:
        """The numbers in each row, if all `rows` are lists of numbers with one shape and no nulls."""
        node, values = self, 1
        while node._item and len(node._lengths) == 1 and node.count == rows * values:
            node, values = node._item, values * min(node._lengths)
        return values if node is not self and node._kind in (int, float) and node.count == rows * values else None

    def _widen(self, kind: Any) -> None:
        if self._kind and _KINDS[self._kind] != _KINDS[kind]:
            raise self._misfit(f"is {_KINDS[kind]} here, but {_KINDS[self._kind]} earlier", "Give it one type")
        if self._kind is not float:
            self._kind = kind
        if kind is float:
            self._add_integers(0, 0)  # checks those seen so far

    def _add_integers(self, low: int, high: int) -> None:
        self._low, self._high = min(low, self._low), max(high, self._high)
        largest = max(-self._low, self._high)
        if largest >= 10**38:
            raise self._misfit("has an integer of more than 38 digits", "Write it in quotes")
        if largest > _EXACT_IN_FLOAT and self._kind is float:
            raise self._misfit(f"has both fractions and {largest}, which a float would round", "Give it one type")

    def _add_lengths(self, *lengths: int) -> None:
        if len(self._lengths) < 2:
            self._lengths.update(lengths)

    def _add_list(self, values: list[Any]) -> None:
        self._add_lengths(len(values))
        self._item = self._item or InferredType(self._path + "[]", self._depth + 1, self._root)
        if len(values) > 8 and set(map(type, values)) in ({int}, {float}):
            self._item.count += len(values) - 2
            values = [min(values), max(values)]
        for value in values:
            self._item.add(value)

    def _check_text(self, text: str) -> None:
        try:
            text.isascii() or text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise self._misfit(f"has {half}, a lone surrogate, which is half of a character", "Remove it") from None

    def _misfit(self, cause: str, fix: str) -> Misfit:
        return Misfit(f"column {self._path!r} {cause}. {fix}, or list the column in the format's option `ignore`")
