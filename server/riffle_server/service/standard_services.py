"""gRPC's own services: health checks, which anyone may ask for, and reflection, which needs a secret like any call."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from riffle_server.service.access.listening import Address
from riffle_server.service.handlers import SERVICE, Context, Handlers


class StandardServices:
    def __init__(self) -> None:
        self._health = health.aio.HealthServicer()

    @asynccontextmanager
    async def added_to(self, server: grpc.aio.Server, handlers: Handlers) -> AsyncIterator[None]:
        """The server counts as healthy until the block ends."""
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(_GuardedReflection(handlers), server)
        for service in ("", SERVICE):
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        try:
            yield
        finally:
            await self._health.enter_graceful_shutdown()

    @asynccontextmanager
    async def serving_health(self, listen: str) -> AsyncIterator[str]:
        """Health checks alone, in plain text, for probes that speak no TLS."""
        await self._health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        server = grpc.aio.server(options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 1 << 10)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        address = Address.parse(listen, "--health").bind(server, None)
        await server.start()
        try:
            yield str(address)
        finally:
            await server.stop(None)


class _GuardedReflection:
    def __init__(self, handlers: Handlers) -> None:
        self._handlers = handlers
        self._open = reflection.aio.ReflectionServicer([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME])

    async def ServerReflectionInfo(self, requests: AsyncIterator[Any], context: Context) -> None:
        async with self._handlers.answering("Reflection", context):
            async for reply in self._open.ServerReflectionInfo(requests, context):
                await context.write(reply)
