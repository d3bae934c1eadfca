"""Works out the type of JSON values, from Python's values one by one or from Arrow's a column at a time."""

from __future__ import annotations

import json
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from riffle_server.formats.limits import MAX_COLUMNS, MAX_NESTING

_EXACT_IN_FLOAT = 1 << 53
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}
_SCALARS: dict[type | None, pa.DataType] = {None: pa.null(), bool: pa.bool_(), float: pa.float64(), str: pa.string()}


class Misfit(ValueError):
    """A value cannot be kept as it is written. The message gives the cause and a fix."""

    def __init__(self, message: str, column: str = "", is_damage: bool = False) -> None:
        super().__init__(message)
        self.column, self.is_damage = column, is_damage


class InferredType:
    """The type that fits all values seen so far at one node of the rows: a column, a field, or the items of a list."""

    def __init__(self, parent: InferredType | None = None, key: str | None = None) -> None:
        """`key` is None for the items of a list."""
        self._root: InferredType = parent._root if parent else self
        self._keys: tuple[str | None, ...] = (*parent._keys, key) if parent else ()
        self.nodes = 0  # this and the next are kept at the root only
        self.unlike_objects: dict[str, None] = {}  # columns whose objects gain keys or decimals from one another
        self._root.nodes += 1
        if len(self._keys) > MAX_NESTING:
            raise Misfit(f"values are nested more than {MAX_NESTING} deep. Flatten them", self._column)
        if self._root.nodes > MAX_COLUMNS:
            message = f"there are more than {MAX_COLUMNS:,} different keys. Store keys that are data in a list"
            raise Misfit(message, self._column if len(self._keys) > 1 else "")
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
            known = len(self.fields)
            for key, child in value.items():
                if key not in self.fields:
                    self._check_text(key)
                    self.fields[key] = InferredType(self, key)
                self.fields[key].add(child)
            if self._keys and self.count > 1 and not known == len(value) == len(self.fields):
                self._root.unlike_objects[self._column] = None

    def add_array(self, array: pa.Array, text: bytes) -> None:
        """As `add`, for values that Arrow has parsed from `text` as `self.type()` and that are not `in_doubt`."""
        if array.null_count == len(array):
            return
        self.count += len(array) - array.null_count
        if self._kind is int:
            self._add_integers(*map(int, pc.min_max(array).as_py().values()))
        elif self._item:
            self._add_lengths(*pc.min_max(array.value_lengths()).as_py().values())
            self._item.add_array(array.flatten(), text)
        elif self._kind is dict:
            for node, child in zip(self.fields.values(), array.flatten(), strict=True):
                node.add_array(child, text)
                is_settled = not self._keys or self._column in self._root.unlike_objects
                if not is_settled and node._was_changed(child, child.null_count - array.null_count, text):
                    self._root.unlike_objects[self._column] = None

    def size(self) -> int:
        """This node and those below it."""
        return 1 + sum(node.size() for node in ([self._item] if self._item else self.fields.values()))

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

    @property
    def _column(self) -> str:
        return (self._keys[0] or "") if self._keys else ""

    def _was_changed(self, values: pa.Array, nulls: int, text: bytes) -> bool:
        """Whether a field was absent or an integer somewhere. Only the text shows that, not Arrow's values."""
        spellings = {re.escape(json.dumps(self._keys[-1], ensure_ascii=escaped).encode()) for escaped in (False, True)}
        key = rb"(?:%b)\s*:\s*" % b"|".join(spellings)
        if nulls and len(re.findall(key + b"null", text)) < nulls:
            return True
        has_whole = self._kind is float and pc.any(pc.equal(pc.floor(values), values)).as_py()
        return bool(has_whole and re.search(key + rb"-?\d+\s*[,}]", text))

    def _widen(self, kind: Any) -> None:
        if self._kind and _KINDS[self._kind] != _KINDS[kind]:
            raise self._misfit(f"is {_KINDS[kind]} here, but {_KINDS[self._kind]} earlier", "Give it one type")
        if self._kind and len(self._keys) > 1 and self._keys[-1] is not None:  # integers meet fractions in a field
            self._root.unlike_objects[self._column] = None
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
        self._item = self._item or InferredType(self)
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
            cause = f"has {half}, a lone surrogate, which is half of a character"
            raise self._misfit(cause, "Remove it", is_damage=True) from None

    def _misfit(self, cause: str, fix: str, is_damage: bool = False) -> Misfit:
        path = "".join("[]" if key is None else f".{key}" for key in self._keys)[1:]
        return Misfit(f"column {path!r} {cause}. {fix}", self._column, is_damage)
