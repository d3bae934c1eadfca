"""The gRPC server: binds, routes calls, turns errors into statuses, and stops."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from riffle import RiffleError, Unavailable
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.read_call import ReadCall
from riffle_server.service.requests import MAX_REQUEST_BYTES, status_of
from riffle_server.service.state import ServerState

log = logging.getLogger(__name__)

SERVICE = "riffle.v1.Riffle"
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
]


@asynccontextmanager
async def serving(state: ServerState, listen: str) -> AsyncIterator[str]:
    """Serves until the block ends. Gives the address, with the port that was chosen if `listen` has port 0."""

    async def read(_: object, context: grpc.aio.ServicerContext[pb.Request, bytes]) -> None:
        try:
            await ReadCall(state, context).run(lambda located: None)
        except RiffleError as error:
            await context.abort(*status_of(error))
        except Exception as error:
            log.exception("A stream failed.")
            await context.abort(*status_of(RiffleError(f"the server failed: {type(error).__name__}: {error}")))

    server = grpc.aio.server(options=_OPTIONS)
    handlers = {"Read": grpc.stream_stream_rpc_method_handler(read, pb.Request.FromString)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    try:
        port = server.add_insecure_port(listen)
    except RuntimeError:
        raise Unavailable(f"cannot listen on {listen}: it is in use, or not an address of this machine.") from None
    await server.start()
    chores = asyncio.ensure_future(_do_chores(state))
    try:
        yield listen if listen.startswith("unix:") else f"{listen.rpartition(':')[0]}:{port}"
    finally:
        chores.cancel()
        await server.stop(None)


async def _do_chores(state: ServerState) -> None:
    while True:
        await asyncio.sleep(5)
        state.opener.forget_idle()
