"""The cheap way to get a range from S3: repeat, for another key and range, a request that botocore has made.

botocore finds a bucket's address, region and headers once. After that a read costs one signature, and its body goes
from the socket straight into its buffer.
"""

from __future__ import annotations

import http.client
import re
import ssl
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import pyarrow as pa
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from riffle_server.storage.backends.retry import Fault, Kind
from riffle_server.storage.backends.s3_client import Login, S3Client

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=.*?/\d{8}/([^/]+)/s3/aws4_request")
_ERROR_CODE = re.compile(rb"<Code>(\w+)</Code>")
_MADE_BY_SIGNING = {"x-amz-date", "x-amz-content-sha256", "x-amz-security-token"}
_MOST_IDLE = 64


class Rerouted(Exception):
    """The bucket is no longer where the route leads."""


class Route:
    """The way to one bucket. Threads may share it."""

    @classmethod
    def learn(cls, client: S3Client, key: str) -> Route | None:
        """From this thread's last request, for `key`. None if it needed a proxy, a certificate or an odd signature."""
        request, login = client.last_request(), client.login()
        config = login.client.meta.config
        headers = {name.lower(): _text(value) for name, value in request.headers.items()}
        scope = _SCOPE.match(headers.get("authorization", ""))
        if config.proxies or config.client_cert or get_environ_proxies(request.url):
            return None
        if not request.url.endswith(_escape(key)) or ("authorization" in headers and not scope):
            return None
        kept = {name: headers[name] for name in headers.keys() - _MADE_BY_SIGNING if name.startswith("x-amz-")}
        return cls(client, login, request.url.removesuffix(_escape(key)), scope[1] if scope else None, kept)

    def __init__(self, client: S3Client, login: Login, base: str, region: str | None, headers: dict[str, str]) -> None:
        self._client = client
        self._base = base
        self._address = urlsplit(base)
        self._region = region  # None when anonymous
        self._headers = headers
        self._config = login.client.meta.config
        self._tls = _tls_context(login.verify) if self._address.scheme == "https" else None
        self._idle: deque[http.client.HTTPConnection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def get(self, key: str, conditions: Mapping[str, str], size: int, verify: Callable[[Any], None]) -> pa.Buffer:
        """One attempt. `verify` sees the answer's headers before its body is read."""
        escaped = _escape(key)
        headers = {**self._sign(self._base + escaped), **conditions}
        try:
            connection, response = self._send(self._address.path + escaped, headers)
            try:
                if response.status not in (200, 206):
                    raise self._refusal(response)
                verify(response.headers)
                data = _receive(response, size)
            except BaseException:
                response.close()
                connection.close()
                raise
        except (OSError, http.client.HTTPException) as error:
            raise Fault(Kind.PASSING, f"{type(error).__name__}: {error}") from None
        if response.isclosed() and not response.will_close and len(self._idle) < _MOST_IDLE:
            self._idle.append(connection)
        else:
            response.close()
            connection.close()
        return data

    def _sign(self, url: str) -> Mapping[str, str]:
        if self._region is None:
            return self._headers
        with self._client.faults():
            credentials = self._client.login().credentials
            request = AWSRequest("GET", url, self._headers)
            S3SigV4Auth(credentials and credentials.get_frozen_credentials(), "s3", self._region).add_auth(request)
        return dict(request.headers.items())

    def _send(self, path: str, headers: dict[str, str]) -> tuple[http.client.HTTPConnection, http.client.HTTPResponse]:
        try:
            connection = self._idle.pop()
        except IndexError:
            pass
        else:
            try:
                return connection, _ask(connection, path, headers)
            except (ConnectionError, ssl.SSLError):
                pass  # the server closed it while it was idle, which is no fault
        connection = self._connect()
        return connection, _ask(connection, path, headers)

    def _connect(self) -> http.client.HTTPConnection:
        host, timeout = self._address.netloc.rpartition("@")[2], self._config.connect_timeout
        connection = (
            http.client.HTTPSConnection(host, timeout=timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(host, timeout=timeout)
        )
        connection.connect()
        connection.sock.settimeout(self._config.read_timeout)
        return connection

    def _refusal(self, response: http.client.HTTPResponse) -> Exception:
        found = _ERROR_CODE.search(response.read(4096))
        code = found[1].decode() if found else ""
        if 300 <= response.status < 400 or code == "AuthorizationHeaderMalformed":
            return Rerouted()
        return self._client.refusal(response.status, code)


def _ask(connection: http.client.HTTPConnection, path: str, headers: dict[str, str]) -> http.client.HTTPResponse:
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse()
    except BaseException:
        connection.close()
        raise


def _receive(response: http.client.HTTPResponse, size: int) -> pa.Buffer:
    data = pa.allocate_buffer(size)
    view = memoryview(data).cast("B")
    done = 0
    while done < size:
        count = response.readinto(view[done:])
        if not count:
            raise Fault(Kind.PASSING, f"the answer ended after {done:,} of {size:,} bytes")
        done += count
    return data


def _tls_context(verify: bool | str) -> ssl.SSLContext:
    authorities = get_cert_path(verify or True)
    is_folder = Path(authorities).is_dir()
    context = ssl.create_default_context(**{"capath" if is_folder else "cafile": authorities})
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _close_all(connections: deque[http.client.HTTPConnection]) -> None:
    for connection in list(connections):
        connection.close()


def _escape(key: str) -> str:
    return quote(key, safe="/~")


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
