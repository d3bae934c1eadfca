"""One Read call to one replica. A thread receives its replies, so that data arrives while the loop trains.

Another makes the call and ends it. The loop's thread never enters gRPC, where Ctrl-C can leave a channel deadlocked.
"""

from __future__ import annotations

import logging
import mmap
import queue
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import grpc
import numpy as np
import pyarrow as pa

from riffle._transport.channel import Lost, meaning, metadata, open_channel
from riffle._transport.discovery import Endpoint
from riffle._transport.server import Server
from riffle._transport.shared_memory import SharedMemory
from riffle._wire.errors import RiffleError
from riffle._wire.frames import data_in_place
from riffle.v1 import riffle_pb2 as pb

log = logging.getLogger("riffle")

SILENCE_SECONDS = 8.0  # a server that owes an answer speaks every second
_REPORT_SECONDS = 0.5


class Received(NamedTuple):
    span: pb.Span
    data: pa.Buffer | mmap.mmap  # its tables. `next_span` gives a buffer, which the client may keep and write to


class Call:
    def __init__(self, server: Server, endpoint: Endpoint, request: pb.Open) -> None:
        self._server, self.endpoint = server, endpoint
        self.opened: pb.Opened | None = None
        self._requests: queue.SimpleQueue[pb.Request | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[pb.Reply | Received | Exception] = queue.SimpleQueue()
        self._shared: SharedMemory | None = None
        self.loop_step: list[int] = []  # holds the loop's next step, once a stream reads from this call
        self._heard = 0  # counts replies, those that are only a part of a span included
        self._requests.put(pb.Request(open=request))
        self._closing: queue.SimpleQueue[bool] = queue.SimpleQueue()  # whether politely
        self._receiver = threading.Thread(target=self._receive, name="riffle", daemon=True)
        self._keeper = threading.Thread(target=self._keep, name="riffle", daemon=True)
        try:
            self._keeper.start()
        except BaseException:
            self._closing.put(False)
            raise

    def send(self, **request: Any) -> None:
        self._requests.put(pb.Request(**request))

    def wait_until_open(self, on_progress: Callable[[pb.Progress], None] | None = None) -> pb.Opened:
        while self.opened is None:
            reply = self._next()
            assert isinstance(reply, pb.Reply)
            if reply.HasField("opened"):
                self.opened = reply.opened
            elif on_progress:
                on_progress(reply.progress)
        return self.opened

    def is_open(self) -> bool:
        """As `wait_until_open`, without the wait."""
        while self.opened is None and not self._replies.empty():
            reply = self._next()
            self.opened = reply.opened if isinstance(reply, pb.Reply) and reply.HasField("opened") else None
        return self.opened is not None

    def start(self, start: pb.Start) -> None:
        assert self.opened
        if self.opened.HasField("shared_memory") and not start.once:
            self._shared = SharedMemory.accept(self.opened.shared_memory)
        start.shared_memory = self._shared is not None
        self.send(start=start)
        _keep_batches_on_the_heap()

    def next_span(self) -> Received:
        while not isinstance(reply := self._next(), Received):
            pass
        if self._shared and isinstance(reply.data, mmap.mmap):
            return Received(reply.span, self._shared.take(reply.span.shared_offset, reply.data))
        return reply

    def acknowledge(self, step: int, waited_seconds: float) -> None:
        """For the span that was taken last."""
        kept = self._shared.kept if self._shared else ()
        if self._shared and self._shared.is_inherited:  # asked second, so that `kept` is from before any fork
            self.close()  # an Ack would let the server write over the child's batches
        else:
            self.send(ack=pb.Ack(step=step, spans=1, waited_seconds=waited_seconds, kept=kept))

    def close(self, politely: bool = False) -> None:
        """`politely` waits a moment for the server to hear the last Ack and let the consumer go."""
        self._closing.put(politely)
        if threading.current_thread() not in (self._keeper, self._receiver):  # the garbage collector may run anywhere
            self._keeper.join(3.0)

    def _next(self) -> pb.Reply | Received:
        # Counted in short waits, so that time for which this process was paused is not held against the server.
        waits, heard = 0, self._heard
        while waits < 2 * SILENCE_SECONDS:
            try:
                reply = self._replies.get(timeout=0.5)
            except queue.Empty:
                waits, heard = waits + 1 if heard == self._heard else 0, self._heard
                continue
            if isinstance(reply, Exception):
                self._replies.put(Lost("the call has ended"))
                raise reply
            return reply
        raise Lost(f"it has been silent for {SILENCE_SECONDS:g} seconds")

    def _keep(self) -> None:
        try:
            headers = metadata(self._server)
            with open_channel(self._server, self.endpoint) as channel:
                read: Any = channel.stream_stream("/riffle.v1.Riffle/Read", pb.Request.SerializeToString)
                self._call = read(iter(self._requests.get, None), metadata=headers)
                self._receiver.start()
                politely = self._report_until_closed()
                self._requests.put(None)
                if politely:
                    self._receiver.join(1.0)
                self._call.cancel()
                self._receiver.join(1.0)
        except Exception as error:
            self._replies.put(error)

    def _report_until_closed(self) -> bool:
        """Tells the server the loop's step between spans too, so that its status holds when the loop stands still."""
        reported = None
        while True:
            try:
                return self._closing.get(timeout=_REPORT_SECONDS)
            except queue.Empty:
                if self.loop_step and self.loop_step[0] != reported:
                    reported = self.loop_step[0]
                    self.send(ack=pb.Ack(step=reported))

    def _receive(self) -> None:
        try:
            while True:
                reply = pb.Reply.FromString(self._next_frame())
                if reply.HasField("span"):
                    self._replies.put(Received(reply.span, self._data(reply.span)))
                else:
                    self._pass_on(reply)
        except grpc.RpcError as error:
            # Its traceback would keep this call, and the spans that nobody took, until the next collection.
            self._replies.put(meaning(error.with_traceback(None), self.endpoint, self._server))
        except Exception as error:  # or the loop would wait for a thread that is gone
            self._replies.put(error.with_traceback(None) if isinstance(error, Lost) else error)

    def _data(self, span: pb.Span) -> pa.Buffer | mmap.mmap:
        size = sum(table.size for table in span.tables)
        if span.HasField("shared_offset") and self._shared:
            return self._shared.receive(span.shared_offset, size)
        data = pa.allocate_buffer(size)
        target, filled = np.frombuffer(data, np.uint8), 0
        while filled < size:
            frame = self._next_frame()
            part = data_in_place(frame)
            if part is None:
                reply = pb.Reply.FromString(frame)
                if reply.HasField("span"):
                    raise RiffleError(f"{self.endpoint.shown} sent less data than its span says. Check that server.")
                self._pass_on(reply)
                part = memoryview(reply.data)
            if filled + len(part) > size:
                raise RiffleError(f"{self.endpoint.shown} sent more data than its span says. Check that server.")
            target[filled : filled + len(part)] = part
            filled += len(part)
        return data

    def _next_frame(self) -> bytes:
        frame: bytes | None = next(self._call, None)
        if frame is None:
            raise Lost("it ended the call")
        self._heard += 1
        return frame

    def _pass_on(self, reply: pb.Reply) -> None:
        if reply.HasField("warning"):
            log.warning("%s", reply.warning)
        elif reply.HasField("opened") or reply.HasField("progress"):
            self._replies.put(reply)


@cache
def _keep_batches_on_the_heap() -> None:
    """Frees one large allocation, as most NumPy programs do anyway.

    Until glibc has seen that, it returns freed memory to the kernel, and each frame and batch is faulted in anew.
    """
    np.empty(24 << 20, np.uint8)
