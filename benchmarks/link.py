"""A link to a store on a loopback port: `python -m benchmarks.link PORT DELAY BYTES_PER_SECOND`.

It adds a delay to each HTTP request, and caps the rate of all answers together. A rate of 0 is no cap.
It shares the cores with the loader being measured, so it parses nothing, and answers pass through the kernel alone.
A request begins with the first bytes that a client sends after an answer. It prints its port, and ends with its input.
"""

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from fcntl import F_SETPIPE_SZ, fcntl

PIPE_BYTES = 1 << 20
BURST_SECONDS = 0.05


class TokenBucket:
    """Threads may share it. They are served in the order in which they ask."""

    def __init__(self, bytes_per_second: float) -> None:
        self.portion = 1 << 16 if bytes_per_second else PIPE_BYTES  # the most to take at once
        self._rate, self._lock = bytes_per_second, threading.Lock()
        self._empty_at = 0.0

    def take(self, size: int) -> None:
        if self._rate:
            with self._lock:
                due = self._empty_at = max(self._empty_at, time.monotonic() - BURST_SECONDS) + size / self._rate
            time.sleep(max(0, due - time.monotonic()))


def _pass_requests(client: socket.socket, store: socket.socket, answered: threading.Event, delay: float) -> None:
    with suppress(OSError):
        while data := client.recv(1 << 16):
            if answered.is_set():
                answered.clear()
                time.sleep(delay)
            store.sendall(data)
    with suppress(OSError):
        store.shutdown(socket.SHUT_RDWR)


def _pass_answers(store: socket.socket, client: socket.socket, answered: threading.Event, bucket: TokenBucket) -> None:
    outlet, inlet = os.pipe()
    with suppress(OSError):
        fcntl(inlet, F_SETPIPE_SZ, PIPE_BYTES)
    with suppress(OSError):
        while waiting := os.splice(store.fileno(), inlet, bucket.portion):
            bucket.take(waiting)
            answered.set()
            while waiting:
                waiting -= os.splice(outlet, client.fileno(), waiting)
    os.close(outlet)
    os.close(inlet)
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)


def _join(client: socket.socket, port: int, delay: float, bucket: TokenBucket) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as store:
        for end in client, store:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answered = threading.Event()
        answered.set()
        answers = threading.Thread(target=_pass_answers, args=(store, client, answered, bucket), daemon=True)
        answers.start()
        _pass_requests(client, store, answered, delay)
        answers.join()


def _accept(listener: socket.socket, port: int, delay: float, bucket: TokenBucket) -> None:
    while True:
        threading.Thread(target=_join, args=(listener.accept()[0], port, delay, bucket), daemon=True).start()


def main(port: str, delay: str, bytes_per_second: str) -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    bucket = TokenBucket(float(bytes_per_second))
    threading.Thread(target=_accept, args=(listener, int(port), float(delay), bucket), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
