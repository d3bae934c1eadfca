"""A proxy on loopback that puts faults between a client and the test S3 server.

with S3Proxy(s3, seed=1) as proxy:
    proxy.rates["throttle"] = 0.3
    Storage(proxy.options)
"""

import contextlib
import http.client
import random
import re
import socket
import struct
import threading
import time
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = ("throttle", "delay", "reset", "cut")


class S3Proxy:
    """Its attributes may be changed while it runs. The Host header passes unchanged, so signatures stay valid."""

    def __init__(self, s3, *, seed=0, delay_seconds=0.05, tls=None, **rates):
        assert rates.keys() <= set(FAULTS), f"the faults are {FAULTS}"
        self.rates = rates  # each fault's share of requests; together at most 1
        self.delay_seconds = delay_seconds
        self.expired_keys = set()
        self.throttled_names = set()  # objects whose every request is refused
        self.may_list = True  # without, a missing key is 403, as in Amazon's S3
        self.refusals = {}  # by an object's name: the status, code and message that a GET of it gets
        self.on_write = lambda path, is_stored: True  # called before and after each PUT; False drops the request
        self.requests = 0
        self.bytes_sent = 0  # of bodies that came from the server
        self.faults = Counter()
        self.upstream = s3.endpoint.removeprefix("http://")
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._planned = deque()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        if tls:  # a server's SSLContext
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.closed = False
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.options = s3.options | {"endpoint_url": self.endpoint}
        self.env = s3.env | {"AWS_ENDPOINT_URL": self.endpoint}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed = True
        self._server.shutdown()
        self._server.server_close()

    def plan(self, fault):
        """Gives one of the next GETs this fault, whatever the rates. The event is set when that has happened."""
        assert fault in FAULTS, f"the faults are {FAULTS}"
        happened = threading.Event()
        self._planned.append((fault, happened))
        return happened

    def choose_fault(self, method, path, access_key):
        with self._lock:
            self.requests += 1
            rates = [self.rates.get(name, 0) for name in FAULTS]
            [fault] = self._random.choices([*FAULTS, None], [*rates, max(0, 1 - sum(rates))])
            if access_key in self.expired_keys:
                fault = "expired"
            elif path.rpartition("/")[2] in self.throttled_names:
                fault = "throttle"
            elif method == "GET" and self._planned:
                fault, happened = self._planned.popleft()
                happened.set()
            if fault:
                self.faults[fault] += 1
            return fault

    def count(self, size):
        with self._lock:
            self.bytes_sent += size


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.proxy.upstream, timeout=60)
        with contextlib.closing(self.upstream), contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def relay(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        credential = re.search(r"Credential=([^/]+)/", self.headers.get("Authorization", ""))
        fault = "reset" if proxy.closed else proxy.choose_fault(self.command, self.path, credential and credential[1])
        if fault == "expired":
            return self.refuse(400, "ExpiredToken")
        if fault == "throttle":
            return self.refuse(503, "SlowDown")
        if self.command == "GET" and (refusal := proxy.refusals.get(self.path.rpartition("/")[2])):
            return self.refuse(*refusal)
        if fault == "reset" or (self.command == "PUT" and not proxy.on_write(self.path, False)):
            return self.reset()
        if fault == "delay":
            time.sleep(proxy.delay_seconds)
        self.upstream.request(self.command, self.path, body or None, dict(self.headers))
        response = self.upstream.getresponse()
        content = response.read()
        if not proxy.may_list and (response.status == 404 or "list-type=" in self.path):
            return self.refuse(403, "AccessDenied")
        if self.command == "PUT" and not proxy.on_write(self.path, True):
            return self.reset()
        headers = {name.title(): value for name, value in response.getheaders()}
        headers.pop("Transfer-Encoding", None)
        if self.command != "HEAD":
            headers["Content-Length"] = len(content)
        if fault == "cut":
            content = content[: len(content) // 2]
            self.close_connection = True
        proxy.count(len(content))
        return self.answer(response.status, headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def refuse(self, status, code, message="From the proxy."):
        content = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        self.answer(status, {"Content-Type": "application/xml", "Content-Length": len(content)}, content)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
