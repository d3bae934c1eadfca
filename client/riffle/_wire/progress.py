"""Shows how a scan is going: a bar on a terminal, and otherwise a line in the log now and then."""

from __future__ import annotations

import logging
import sys
import time
from typing import Any

from riffle.v1.riffle_pb2 import Progress

_LOG_SECONDS = 30
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} shards [{elapsed}{postfix}]"  # shards differ too much to tell the time by


class ScanBar:
    def __init__(self, shown: bool = True) -> None:
        self._shown = shown
        self._bar: Any = None
        self._advice = ""
        self._logged_at = time.monotonic()

    def __enter__(self) -> ScanBar:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, progress: Progress) -> None:
        if not (self._shown and progress.activity):
            return
        log, left = logging.getLogger("riffle"), _time_left(progress.seconds_left)
        if progress.advice and not self._advice:
            self._advice = progress.advice
            if self._bar is not None:
                self._bar.clear()
            log.warning("The scan has %s. %s", left, progress.advice)
        if sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = self._bar if self._bar is not None else tqdm(bar_format=_BAR, leave=False)
            self._bar.total, self._bar.n = progress.shards, progress.shards_done
            self._bar.set_postfix_str(left, refresh=False)
            self._bar.set_description(progress.activity)
        elif time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            counts = progress.activity, progress.shards_done, progress.shards
            log.warning("Still %s: %d of %d shards done%s.", *counts, left and f", {left}")


def _time_left(seconds: int) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)):
        if seconds >= 2 * length:
            return f"about {round(seconds / length):,} {unit} left"
    return ""
