"""What runs in a worker process: one call at a time, until the server ends."""

from __future__ import annotations

import fcntl
import logging
import logging.handlers
import os
import resource
import signal
import socket
import threading
from typing import Any, cast

import pyarrow as pa

from riffle_server import native
from riffle_server.storage.files import File, FileInfo
from riffle_server.workers.channel import Channel, Message, error_message
from riffle_server.workers.pool import POOL


class _Server:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._asking = threading.Lock()  # a library may read from threads of its own

    def ask(self, kind: str, *details: object) -> Any:
        with self._asking:
            self._channel.send(Message(kind, details))
            outcome, value = self._channel.receive()
        if outcome == "error":
            raise value
        return value

    def put_nowait(self, record: logging.LogRecord) -> None:
        """As a QueueHandler calls it."""
        self._channel.send(Message("log", record))

    def answer_call(self) -> None:
        _, (function, arguments, is_generator) = self._channel.receive(lambda *file: _ServedFile(self, *file))
        result = function(*arguments)
        for item in result if is_generator else ():
            self._channel.send(Message("item", item))
        self._channel.send(Message("result", None if is_generator else result))


class _ServedFile(File):
    """The server reads it. So workers open no connections, and the server's counters and retries cover every read."""

    def __init__(self, server: _Server, info: FileInfo, is_local: bool) -> None:
        super().__init__(info)
        self._server, self._is_local = server, is_local

    @property
    def is_local(self) -> bool:
        return self._is_local

    def check(self) -> None:
        self._server.ask("check", self.info)

    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        return self._server.ask("read", self.info, start, stop)


def main(descriptor: int) -> None:
    _end_with_server()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is reported, and should not fill the disk too
    POOL.is_in_worker = True
    native.tune_allocators()
    native.keep_arrow_from_importing_pandas()
    channel = Channel(socket.socket(fileno=descriptor))
    channel.connection.set_inheritable(False)  # or a program that a library starts would hide this one's end
    server = _Server(channel)
    handler = logging.handlers.QueueHandler(cast(Any, server))  # it needs only `put_nowait` of a queue
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[handler])
    logging.captureWarnings(True)
    try:
        channel.send(Message("ready"))
        while True:
            try:
                server.answer_call()
            except Exception as error:
                channel.send(error_message(error))
    except EOFError:
        os._exit(0)


def _end_with_server() -> None:
    """Standard input is a pipe that only the server holds open, and never writes to.

    However the server ends, Linux then sends SIGIO, which kills even a process that is stuck inside a library.
    """
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
