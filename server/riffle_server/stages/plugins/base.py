"""The classes that a stage plug-in derives from. docs/stage-plugins.md states their contract."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa


class Plugin(ABC):
    option_names: ClassVar[tuple[str, ...]] = ()
    version: ClassVar[int] = 1  # raise it when the same rows and options give another result

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        """A subclass may check the options here, and raise ValueError. Each process makes its own instance."""
        self.options = dict(options or {})

    @abstractmethod
    def reads(self) -> Sequence[str]:
        """The columns that it gets."""


class RowFilter(Plugin):
    """Drops rows before the shuffle."""

    @abstractmethod
    def keep(self, rows: pa.RecordBatch) -> Any:
        """A boolean for each row, in a list or an array."""


class ColumnMaker(Plugin):
    @abstractmethod
    def makes(self, schema: pa.Schema) -> pa.Schema:
        """The columns that it adds or replaces, given those that it reads. It may raise ValueError."""


class RowMap(ColumnMaker):
    """Makes columns before the shuffle, and before tokenizing."""

    @abstractmethod
    def apply(self, rows: pa.RecordBatch) -> Mapping[str, Any]:
        """Each column of `makes`, as a list or an array."""


class SampleTransform(ColumnMaker):
    """Makes columns after the shuffle, and after decoding."""

    @abstractmethod
    def apply(self, rows: pa.RecordBatch, seeds: npt.NDArray[np.int64], evaluation: bool) -> Mapping[str, Any]:
        """Each column of `makes`. A row's random draws come from its seed. A DataError says that a row is bad."""
