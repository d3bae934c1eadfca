"""Expands packed sequences. Only tokens and the lengths of their segments cross the wire."""

from __future__ import annotations

from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa

from riffle._wire.columns import as_array, numbers_of

PACKING = b"riffle.packing"  # schema metadata: the length, 1 with shift or else 0, and the pad token
SEGMENT_LENGTHS = "riffle.segment_lengths"  # a negative one is padding in a banned document's place
IGNORED_LABEL = -100
_TOKENS_AT_ONCE = 1 << 17


class PackedColumns:
    """With `shift`, the wire has one more token in each sequence: the last label."""

    def __init__(self, table: pa.RecordBatch) -> None:
        self._table = table
        self._length, self._shift, _ = map(int, table.schema.metadata[PACKING].split())
        self._stored = [name for name in table.schema.names if name != SEGMENT_LENGTHS]
        made = ["input_ids", "position_ids", "segment_ids", "loss_mask", *["labels"] * self._shift]
        self.names = tuple(dict.fromkeys([*made, *self._stored]))
        self._values: dict[str, np.ndarray] = {}
        self._ahead: dict[str, tuple[int, np.ndarray]] = {}  # expanded rows that nobody has had yet, and the first

    def convert(self, name: str, start: int, stop: int) -> np.ndarray:
        """Small batches are expanded several at once: after a training step, NumPy starts from cold caches."""
        count, ahead = stop - start, self._ahead.pop(name, None)
        if ahead and ahead[0] == start and len(ahead[1]) >= count:
            rows = ahead[1]
        else:
            batches = max(1, _TOKENS_AT_ONCE // max(1, count * self._length))
            rows = self._expand(name, start, min(start + batches * count, len(self._table)))
        if len(rows) == count:
            return rows
        self._ahead[name] = stop, rows[count:]
        return rows[:count]

    def _expand(self, name: str, start: int, stop: int) -> np.ndarray:
        length, shift = self._length, self._shift
        if name == "input_ids":
            return self._rows(name)[start:stop, :length].astype(np.int64)
        if name in ("position_ids", "segment_ids"):
            edges, runs, numbers, starts = self._segments
            own = slice(edges[start], edges[stop])
            if name == "segment_ids":
                return numbers[own].repeat(runs[own]).reshape(-1, length)
            positions = starts[own].repeat(runs[own]).reshape(-1, length)
            np.subtract(_counting(length), positions, out=positions)
            if self._has_padding(start, stop):
                np.maximum(positions, 0, out=positions)
            return positions
        if name == "loss_mask":
            mask = np.ones((stop - start, length), bool)
            if self._has_padding(start, stop):
                mask = self._has_target(start, stop)
            if name not in self._stored:
                return mask
            stored = self._rows(name)[start:stop, shift:]
            combined: np.ndarray = stored * mask if stored.dtype.kind == "f" else mask & (stored != 0)
            return combined
        if name == "labels":
            stored = self._rows(name if name in self._stored else "input_ids")[start:stop, shift:]
            labels = stored.astype(stored.dtype if stored.dtype.kind == "f" else np.int64)
            if self._has_padding(start, stop):
                labels[~self._has_target(start, stop)] = IGNORED_LABEL
            return labels
        return self._rows(name)[start:stop, :length].copy()

    def arrow(self, start: int, stop: int) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays(
            [as_array(self._expand(name, start, stop)) for name in self.names], self.names
        )

    def last_label_continues(self, start: int, stop: int) -> np.ndarray | None:
        """With shift, whether each sequence's last label is a real token of its last document. No column shows that."""
        if not self._shift:
            return None
        lengths, offsets = self._lengths
        continues: np.ndarray = lengths[offsets[start + 1 : stop + 1] - 1] > 1
        if "attention_mask" in self._stored:
            continues &= self._rows("attention_mask")[start:stop, -1] != 0
        return continues

    def valid(self) -> np.ndarray | None:
        """False for sequences of padding alone. None if there can be none."""
        lengths, offsets = self._lengths
        return np.logical_or.reduceat(lengths > 0, offsets[:-1]) if self._has_holes else None

    def _has_target(self, start: int, stop: int) -> np.ndarray:
        """Where neither a token nor its label is padding."""
        if not self._has_holes:
            before_padding: np.ndarray = _counting(self._length) < self._filled[start:stop, None] - self._shift
            return before_padding
        edges, runs, numbers, _ = self._runs
        own = slice(edges[start], edges[stop])
        real: np.ndarray = (numbers[own] > 0).repeat(runs[own]).reshape(-1, self._length + self._shift)
        return real[:, :-1] & real[:, 1:] if self._shift else real

    def _rows(self, name: str) -> np.ndarray:
        if name not in self._values:
            self._values[name] = numbers_of(self._table.column(name).flatten()).reshape(len(self._table), -1)
        return self._values[name]

    def _has_padding(self, start: int, stop: int) -> bool:
        return self._padded_before[start] < self._padded_before[stop]

    @cached_property
    def _padded_before(self) -> list[int]:
        lengths, offsets = self._lengths
        real = np.add.reduceat(np.maximum(lengths, 0), offsets[:-1])
        return [0, *np.cumsum(real < self._length + self._shift).tolist()]

    @cached_property
    def _has_holes(self) -> bool:
        return bool((self._lengths[0] < 0).any())

    @cached_property
    def _lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """The lengths of all segments, and where those of each sequence begin."""
        column = self._table.column(SEGMENT_LENGTHS)
        offsets = numbers_of(column.offsets).astype(np.int64)
        return numbers_of(column.flatten()).astype(np.int64), offsets - offsets[0]

    @cached_property
    def _filled(self) -> np.ndarray:
        """Where the last segment of each sequence ends."""
        lengths, offsets = self._lengths
        return np.add.reduceat(np.abs(lengths), offsets[:-1])

    @cached_property
    def _runs(self) -> tuple[list[int], np.ndarray, np.ndarray, np.ndarray]:
        """Each sequence as runs, the last of which is its padding: their edges, lengths, numbers and starts."""
        lengths, offsets = self._lengths
        width, edges = self._length + self._shift, offsets + np.arange(len(offsets))
        signed = np.insert(lengths, offsets[1:], self._filled - width)
        runs = np.abs(signed)
        starts = np.cumsum(runs) - runs - np.repeat(np.arange(len(self._table)) * width, np.diff(edges))
        numbers = np.arange(len(runs)) - np.repeat(edges[:-1], np.diff(edges)) + 1
        return edges.tolist(), runs, numbers * (signed > 0), starts

    @cached_property
    def _segments(self) -> tuple[list[int], np.ndarray, np.ndarray, np.ndarray]:
        """The same without the last label. Padding starts past the end, so that its positions are 0."""
        edges, runs, numbers, starts = self._runs
        runs = np.minimum(starts + runs, self._length) - np.minimum(starts, self._length)
        return edges, runs, numbers, np.where(numbers, starts, self._length)


@lru_cache(4)
def _counting(length: int) -> np.ndarray:
    return np.arange(length, dtype=np.int64)
