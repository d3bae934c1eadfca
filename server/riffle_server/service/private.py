"""The private server: it serves one user's processes on one machine, and ends after the last of them.

Each client holds a lease, which is a plain connection to a Unix socket. The kernel ends it however the client dies.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from pathlib import Path

from riffle_server.service.recipes import ClientRecipes
from riffle_server.service.server import serving
from riffle_server.service.state import Resources, ServerState

_LINGER_SECONDS = 2.0  # a script that opens one stream after another keeps its server


async def serve_privately(leases: socket.socket, stem: Path, resources: Resources) -> None:
    """`leases` listens already, so clients that come during the start wait in its queue."""
    path = stem.with_name(f"{stem.name}.{os.getpid()}.grpc")
    held, changed = 0, asyncio.Event()

    async def hold(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal held
        held += 1
        changed.set()
        try:
            with contextlib.suppress(OSError):
                writer.write(f"unix:{path}\n".encode())
                await reader.read()
        finally:
            writer.close()
            held -= 1
            changed.set()

    async with serving(ServerState(ClientRecipes(), resources), f"unix:{path}"):
        listener = await asyncio.start_unix_server(hold, sock=leases)
        with contextlib.suppress(TimeoutError):
            while True:
                changed.clear()
                await asyncio.wait_for(changed.wait(), None if held else _LINGER_SECONDS)
        # While this process listens, no client replaces the socket's file, so it is still this server's own.
        stem.with_suffix(".lease").unlink(missing_ok=True)
        listener.close()
    path.unlink(missing_ok=True)
