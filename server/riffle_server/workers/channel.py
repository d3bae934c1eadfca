"""Messages between the server and one of its own workers, over a socket pair that no other process can reach.

    worker: ready
    server: call (function, arguments, whether it is a generator)
    worker: any number of log, item, and read or check, which the server answers with result or error
    worker: result or error, and then it waits for the next call

A message is a pickle. Large buffers travel beside it, so that no copy of them is made under Python's lock.
"""

from __future__ import annotations

import io
import pickle
import socket
import struct
import threading
import traceback
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from riffle import RiffleError
from riffle_server.storage.files import File, FileInfo

_SIZE = struct.Struct("<Q")


class Message:
    """A pickled message. Each File in it is sent as its FileInfo, and `files` keeps it to answer the reads."""

    def __init__(self, kind: str, value: object = None) -> None:
        files: dict[FileInfo, File] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> tuple[FileInfo, bool] | None:
                if not isinstance(value, File):
                    return None
                files[value.info] = value
                return value.info, value.is_local

        buffers: list[pickle.PickleBuffer] = []
        Pickler(pickled := io.BytesIO(), 5, buffer_callback=buffers.append).dump((kind, value))
        self.files, self.parts = files, [pickled.getbuffer(), *(buffer.raw() for buffer in buffers)]


class Channel:
    """Any thread may send. Raises EOFError once the other process has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        sizes = b"".join(_SIZE.pack(len(each)) for each in (message.parts, *message.parts))
        try:
            with self._sending:
                for part in (memoryview(sizes), *message.parts):
                    self.connection.sendall(part)
        except ConnectionError:
            raise EOFError from None

    def receive(self, open_file: Callable[[FileInfo, bool], File] | None = None) -> tuple[str, Any]:
        [count] = _SIZE.unpack(self._read(_SIZE.size))
        pickled, *buffers = [self._read(size) for [size] in _SIZE.iter_unpack(self._read(count * _SIZE.size))]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, file: tuple[FileInfo, bool]) -> File:
                assert open_file, "only calls carry files"
                return open_file(*file)

        kind, value = Unpickler(io.BytesIO(pickled), buffers=buffers).load()
        return kind, value

    def _read(self, size: int) -> pa.Buffer:
        data = pa.allocate_buffer(size)
        rest = memoryview(data)
        while rest:
            try:
                count = self.connection.recv_into(rest)
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            rest = rest[count:]
        return data


def error_message(error: Exception) -> Message:
    """Sends the error itself if it survives pickling. Otherwise sends its text, in its public base class."""
    if not isinstance(error, RiffleError):
        error.add_note("".join(traceback.format_tb(error.__traceback__)))
    try:
        if str(pickle.loads(pickle.dumps(error))) == str(error):
            return Message("error", error)
    except Exception:  # its constructor, or something that it holds, may raise anything
        pass
    public = next((kind for kind in type(error).__mro__ if kind.__module__ == "riffle"), None)
    return Message("error", public(str(error)) if public else RuntimeError(f"{type(error).__name__}: {error}"))
