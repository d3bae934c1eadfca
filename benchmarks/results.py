"""What a run is given, and what it finds."""

import operator
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from benchmarks.loaders import Conversion, Loader, Tuning
from benchmarks.measuring import Measurement, Timing
from benchmarks.processes import Failed

_TESTS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Figure:
    """One number, with its target if it has one."""

    name: str
    value: float
    test: Literal["at least", "at most", "under"] | None = None
    bound: float = 0.0
    detail: str = ""  # the measurements that the value comes from

    @property
    def met(self) -> bool | None:
        return None if self.test is None else bool(_TESTS[self.test](self.value, self.bound))


@dataclass(frozen=True)
class Row:
    loader: Loader
    tuning: Tuning
    measurement: Measurement
    conversion: Conversion | None


@dataclass
class Run:
    work: Path  # keeps data, conversions and the peers' environment from one run to the next
    timing: Timing
    rows: dict[str, Row] = field(default_factory=dict)  # by the loader's key
    figures: list[Figure] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Records a failure instead of raising it, so that one broken part does not cost the whole run."""
        try:
            yield
        except Exception as error:
            self.failures[name] = str(error) if isinstance(error, Failed) else traceback.format_exc()
            print(f"FAILED {name}: {self.failures[name]}", file=sys.stderr)
