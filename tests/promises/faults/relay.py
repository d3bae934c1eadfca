"""A TCP relay between one rank and one server, which can cut a connection in the middle of what it carries."""

import contextlib
import socket
import struct
import threading


class Relay:
    def __init__(self, upstream, cuts=None, listen=("127.0.0.1", 0)):
        """`upstream()` gives the server's address, or None. `cuts` is a deque of (share to let through, Event)."""
        self._upstream, self._cuts = upstream, [] if cuts is None else cuts
        self._listener = socket.create_server(listen)
        self.port = self._listener.getsockname()[1]
        self.address = f"{listen[0]}:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def _carry(self, client):
        with client, contextlib.suppress(OSError), _connect(self._upstream()) as server:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(target=_pump, args=(client, server, []), daemon=True)
            requests.start()
            _pump(server, client, self._cuts)
            requests.join()


def _connect(address):
    if address is None:
        raise ConnectionRefusedError
    if address.startswith("unix:"):
        server = socket.socket(socket.AF_UNIX)
        server.connect(address.removeprefix("unix:"))
    else:
        server = socket.create_connection(address.split(":"))
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server


def _pump(source, sink, cuts):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            try:
                share, happened = cuts.pop()
            except IndexError:
                sink.sendall(data)
                continue
            happened.set()
            sink.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sink.sendall(data[: int(len(data) * share)])
            break
    for end in (source, sink):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
