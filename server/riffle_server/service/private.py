"""The private server: it serves one user's processes on one machine, and ends after the last of them.

Each client holds a lease, which is a plain connection to a Unix socket. The kernel ends it however the client dies.
The server writes one line to each: its gRPC address, or why it cannot start.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
from pathlib import Path

from riffle import RiffleError
from riffle_server.service.access.recipes import ClientRecipes
from riffle_server.service.server import serving
from riffle_server.service.state import Resources, ServerState

_LINGER_SECONDS = 2.0  # a script that opens one stream after another keeps its server


class _Leases:
    def __init__(self, address: str) -> None:
        self._address = address
        self._held = 0
        self._changed = asyncio.Event()

    async def hold(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._held += 1
        self._changed.set()
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            writer.write(os.fsencode(f"{self._address}\n"))
            await reader.read()
        self._held -= 1
        self._changed.set()

    async def all_ended(self) -> None:
        with contextlib.suppress(TimeoutError):
            while True:
                self._changed.clear()
                await asyncio.wait_for(self._changed.wait(), None if self._held else _LINGER_SECONDS)


async def serve_privately(listener: socket.socket, stem: Path) -> None:
    """`listener` listens already, so clients that come during the start wait in its queue."""
    try:
        state = ServerState(ClientRecipes(), Resources.of())
    except RiffleError as error:
        _withdraw(stem)
        _refuse_all(listener, error)
        return
    path = stem.with_name(f"{stem.name}.{os.getpid()}.grpc")
    leases = _Leases(f"unix:{path}")
    async with serving(state, f"unix:{path}"):
        greeter = await asyncio.start_unix_server(leases.hold, sock=listener)
        needed = asyncio.ensure_future(leases.all_ended())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, needed.cancel)
        await asyncio.wait([needed])
        _withdraw(stem)
        greeter.close()
    path.unlink(missing_ok=True)


def _withdraw(stem: Path) -> None:
    """While this process listens no client replaces these files, so they are its own. A log with warnings stays."""
    log = stem.with_suffix(".log")
    with contextlib.suppress(OSError):
        if not log.stat().st_size:
            log.unlink()
    stem.with_suffix(".lease").unlink(missing_ok=True)


def _refuse_all(listener: socket.socket, error: RiffleError) -> None:
    listener.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            with listener.accept()[0] as lease, contextlib.suppress(OSError):
                lease.sendall(f"{' '.join(str(error).split())}\n".encode(errors="replace"))
