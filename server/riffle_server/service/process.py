"""Runs a server as the only work of its process."""

import asyncio
import contextlib
import gc
import os
import resource
from collections.abc import Awaitable
from typing import NoReturn

from riffle_server import native
from riffle_server.service.monitoring.logs import set_up_logs


def run_and_exit(server: Awaitable[None], log_level: int) -> NoReturn:
    set_up_logs(log_level)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each consumer has a connection
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    native.tune_allocators()
    native.keep_arrow_from_importing_pandas()
    gc.freeze()
    # Threads may still be waiting for storage. Both asyncio.run and a normal exit would wait for them.
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(server)
    os._exit(0)
