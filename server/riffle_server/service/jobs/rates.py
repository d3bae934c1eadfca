"""Turns totals that only grow into recent rates, at no cost to whoever adds to them."""

from __future__ import annotations

import time
from collections.abc import Sequence


class Rates:
    """Rates since the last `roll` but one."""

    __slots__ = ("_newer", "_older")

    def __init__(self, totals: Sequence[float]) -> None:
        self._older = self._newer = time.monotonic(), totals

    def roll(self, totals: Sequence[float]) -> None:
        self._older, self._newer = self._newer, (time.monotonic(), totals)

    def per_second(self, totals: Sequence[float]) -> list[float]:
        then, before = self._older
        seconds = max(time.monotonic() - then, 1.0)
        return [max(0.0, now - earlier) / seconds for now, earlier in zip(totals, before, strict=True)]
