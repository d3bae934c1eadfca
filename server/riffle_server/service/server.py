"""The gRPC server: it listens, runs the periodic tasks, and drains when it stops."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import grpc

from riffle_server.service.access.listening import Address, Tls
from riffle_server.service.handlers import Handlers
from riffle_server.service.jobs.pruning import prune
from riffle_server.service.requests import MAX_REQUEST_BYTES, Stopping
from riffle_server.service.state import ServerState
from riffle_server.workers.pool import POOL

if TYPE_CHECKING:  # a private server has none, and starts sooner without them
    from riffle_server.service.standard_services import StandardServices

log = logging.getLogger(__name__)

_CHORE_SECONDS = 5
_FIRST_UPKEEP_SECONDS, _UPKEEP_SECONDS = 600, 6 * 3600
_CALLS_GRACE_SECONDS, _RECORDS_GRACE_SECONDS = 2, 5
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would share the port in silence
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Pings find clients whose machines have vanished. The long wait spares those that are merely paused.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # All ranks of a large job call at once. Past these numbers gRPC would cancel some of them.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 17),
    ("grpc.server_max_unrequested_time_in_server", 300),
]


@asynccontextmanager
async def serving(
    state: ServerState, listen: str, tls: Tls | None = None, standard: StandardServices | None = None
) -> AsyncIterator[str]:
    """Serves until the block ends. Gives the address, with the port that was chosen if `listen` has port 0."""
    server, handlers = grpc.aio.server(options=_OPTIONS), Handlers(state)
    server.add_generic_rpc_handlers([handlers.for_grpc()])
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(_drain, server, state)
        if standard:
            await stack.enter_async_context(standard.added_to(server, handlers))
        address = Address.parse(listen, "--listen").bind(server, tls)
        await server.start()
        for chore in (
            state.records.keep_writing(),
            _repeat(_tidy, state, _CHORE_SECONDS, _CHORE_SECONDS),
            _repeat(_keep_up_store, state, _FIRST_UPKEEP_SECONDS, _UPKEEP_SECONDS),
        ):
            stack.callback(asyncio.ensure_future(chore).cancel)
        yield str(address)


async def _drain(server: grpc.aio.Server, state: ServerState) -> None:
    """Streams end at once, so that their clients fail over. Commits that are under way get a moment to finish."""
    state.is_stopping = True
    for read in state.reads:
        read.end(Stopping())
    await server.stop(_CALLS_GRACE_SECONDS)
    try:
        await asyncio.wait_for(state.records.write_changes(), _RECORDS_GRACE_SECONDS)
    except TimeoutError:
        log.warning("The state store did not take the last job records in time. No commit is affected.")


async def _repeat(
    chore: Callable[[ServerState], Awaitable[None]], state: ServerState, first_wait: float, wait: float
) -> None:
    await asyncio.sleep(first_wait)
    while True:
        try:
            await chore(state)
        except Exception:
            log.exception("A chore failed, and will be tried again.")
        await asyncio.sleep(wait)


async def _tidy(state: ServerState) -> None:
    state.rates.roll(state.totals())
    state.jobs.roll_rates()
    state.jobs.forget_dormant()
    state.opener.forget_idle()
    POOL.end_idle()
    for read in state.reads:
        read.check_access()


async def _keep_up_store(state: ServerState) -> None:
    for snapshot in state.opener.snapshots().values():
        await asyncio.to_thread(state.catalog.remember, snapshot)
    if removed := await asyncio.to_thread(prune, state.catalog.store):
        log.info("Pruned the state store.", extra={"records": removed})
