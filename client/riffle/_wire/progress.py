"""Shows how a scan is going: a bar on a terminal, and otherwise a line in the log now and then."""

from __future__ import annotations

import logging
import sys
import time
from typing import Any

from riffle.v1.riffle_pb2 import Progress

_LOG_SECONDS = 30


class ScanBar:
    def __init__(self, shown: bool = True) -> None:
        self._shown = shown
        self._bar: Any = None
        self._logged_at = time.monotonic()

    def __enter__(self) -> ScanBar:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, progress: Progress) -> None:
        if not (self._shown and progress.activity):
            return
        if sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = self._bar if self._bar is not None else tqdm(unit=" shards", leave=False)
            self._bar.total, self._bar.n = progress.shards, progress.shards_done
            self._bar.set_description(progress.activity)
        elif time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            counts = progress.activity, progress.shards_done, progress.shards
            logging.getLogger("riffle").warning("Still %s: %d of %d shards done.", *counts)
