"""Keeps spans short while a loop calls `reweight` often, since each call discards what was sent ahead."""

from __future__ import annotations

from typing import NamedTuple

_SPANS_AHEAD = 3
_SPARE_STEPS = 8


class Reweighting(NamedTuple):
    """The last call, and the steps between it and the one before. A copy of a stream starts without any."""

    step: int | None = None
    interval: int = 0

    def again_at(self, step: int) -> Reweighting:
        if step == self.step:
            return self
        return Reweighting(step, 0 if self.step is None else max(0, step - self.step))

    @property
    def span_steps(self) -> int:
        """The most in one span, or 0 to leave that to the server."""
        return -(-self.interval // _SPANS_AHEAD)

    def has_stopped(self, step: int) -> bool:
        """Whether the next call is so long overdue that full spans are worth new calls to the server."""
        return bool(self.interval) and not 0 <= step - (self.step or 0) <= 4 * self.interval + _SPARE_STEPS
