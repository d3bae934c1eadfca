"""Tests many columns of cells in one call. Arrow compiles a pattern anew for each call, which wide files would feel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

Mask = npt.NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Grid:
    """Columns of one length, laid end to end. A mask of its cells has a line for each column."""

    names: list[str]
    rows: int
    cells: pa.Array

    @classmethod
    def of(cls, columns: Mapping[str, pa.Array]) -> Grid:
        cells = pa.concat_arrays([pa.nulls(0, pa.string()), *columns.values()])
        return cls(list(columns), len(cells) // max(len(columns), 1), cells)

    def columns(self) -> Iterator[tuple[str, pa.Array]]:
        return ((name, self.cells.slice(index * self.rows, self.rows)) for index, name in enumerate(self.names))

    def map(self, change: Callable[[pa.Array], pa.Array]) -> Grid:
        return replace(self, cells=change(self.cells)) if self.names else self

    def without(self, cells: Mask) -> Grid:
        return self.map(lambda each: pc.if_else(cells.ravel(), None, each)) if cells.any() else self

    def mask(self, flags: pa.Array, for_null: bool) -> Mask:
        return np.asarray(flags.fill_null(for_null), bool).reshape(len(self.names), self.rows)

    def matches(self, pattern: str, for_null: bool = False) -> Mask:
        return self.mask(matches(self.cells, pattern), for_null) if self.names else np.zeros((0, self.rows), bool)

    def split(self, chosen: npt.ArrayLike) -> tuple[Grid, Grid]:
        """The chosen columns, and the others."""
        mask = np.asarray(chosen, bool)
        return self._only(mask), self._only(~mask)

    def split_by(self, pattern: str) -> tuple[Grid, Grid]:
        """The columns in which every cell matches or is null, and the others."""
        return self.split(self.matches(pattern, for_null=True).all(axis=1))

    def first_rows(self, cells: Mask) -> dict[str, int]:
        """For each column, the first row of the mask."""
        return dict(zip(self.names, cells.argmax(axis=1).tolist(), strict=True)) if self.names else {}

    def _only(self, chosen: Mask) -> Grid:
        cells = self.cells if chosen.all() else self.cells.filter(np.repeat(chosen, self.rows))
        return Grid(list(compress(self.names, chosen)), self.rows, cells)


def matches(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^(?:{pattern})$")
