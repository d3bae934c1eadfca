"""The --metrics address: the status page, /metrics and /healthz, under the same TLS and secrets as the calls."""

from __future__ import annotations

import asyncio
import base64
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from aiohttp import web
from aiohttp.http import HttpProcessingError

from riffle_server.service.access.grants import UnknownCaller, bearer_secret
from riffle_server.service.access.listening import Address, Tls
from riffle_server.service.monitoring import page
from riffle_server.service.monitoring.metrics import exposition
from riffle_server.service.monitoring.report import Report, report_of
from riffle_server.service.monitoring.status import server_status
from riffle_server.service.state import ServerState

log = logging.getLogger(__name__)
# A request that cannot be parsed would be quoted in the log, secret and all.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

_STORED_JOBS = 10  # on the page, which reads them at each refresh
_HEADERS = {"Content-Security-Policy": page.POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


@asynccontextmanager
async def serving_http(state: ServerState, listen: str, tls: Tls | None) -> AsyncIterator[str]:
    """Serves until the block ends, and gives the URL."""
    address, context = Address.parse(listen, "--metrics"), tls.context() if tls else None
    address.check_free()
    runner = web.AppRunner(_application(state), access_log=None, logger=log, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            if address.path:
                await web.UnixSite(runner, address.path, ssl_context=context).start()
            else:
                await web.TCPSite(runner, address.host, address.port, ssl_context=context).start()
                address = replace(address, port=runner.addresses[0][1])
        except OSError:
            raise address.in_use() from None
        yield str(address) if address.path else f"{'https' if tls else 'http'}://{address}"
    finally:
        await runner.cleanup()


def _application(state: ServerState) -> web.Application:
    loop = asyncio.get_running_loop()

    async def report(request: web.Request, stored_jobs: int) -> Report:
        try:
            grant = state.access.grant(_secret_in(request.headers.get("Authorization", "")))
        except UnknownCaller:
            state.calls_ended["Http", "UNAUTHENTICATED"] += 1
            raise web.HTTPUnauthorized(
                text="Give a secret from the access file, as the password or as a bearer token.\n",
                headers={"WWW-Authenticate": 'Basic realm="Riffle"'},
            ) from None
        status = await server_status(state, grant, stored_jobs)
        return await loop.run_in_executor(state.describers, report_of, status)

    async def status_page(request: web.Request) -> web.Response:
        text = await loop.run_in_executor(state.describers, page.render, await report(request, _STORED_JOBS))
        return web.Response(text=text, content_type="text/html", headers=_HEADERS)

    async def metrics(request: web.Request) -> web.Response:
        body = exposition(state, await report(request, 0))
        return web.Response(body=body, headers=_HEADERS | {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def health(_: web.Request) -> web.Response:
        return web.Response(status=503, text="stopping\n") if state.is_stopping else web.Response(text="serving\n")

    application = web.Application()
    application.add_routes([web.get("/", status_page), web.get("/metrics", metrics), web.get("/healthz", health)])
    return application


def _secret_in(authorization: str) -> str:
    """A browser sends it as the password, with any user name."""
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() != "basic":
        return bearer_secret(authorization)
    try:
        return base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return ""
