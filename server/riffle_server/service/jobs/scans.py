"""A scan that several calls wait for, and that stops soon after the last of them has gone."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor

from riffle_server.catalog.runners.tasks import Progress
from riffle_server.run.seeker import Seeker


class Scan:
    def __init__(self, pool: Executor, work: Callable[[Progress], Seeker]) -> None:
        self.progress = Progress()
        self._future = asyncio.get_running_loop().run_in_executor(pool, work, self.progress)
        self._future.add_done_callback(lambda future: future.cancelled() or future.exception())  # may go unawaited
        self._waiting = 0

    @property
    def failed(self) -> bool:
        future = self._future
        return self.progress.cancelled or (future.done() and (future.cancelled() or future.exception() is not None))

    def gave(self, seeker: Seeker) -> bool:
        return self._future.done() and not self.failed and self._future.result() is seeker

    async def result(self) -> Seeker:
        self._waiting += 1
        try:
            return await asyncio.shield(self._future)
        finally:
            self._waiting -= 1
            self.progress.cancelled = not self._waiting and not self._future.done()
