"""What worker processes do with the `lance` library.

It reads only from stores that it knows, with credentials of its own. So it is pointed at an S3 endpoint on loopback,
which answers from the Files of the present call. Every store then works, versions are checked, and a manifest cannot
lead to any other file.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote, urlsplit

import lance
import pyarrow as pa

from riffle import DataError, RiffleError
from riffle_server.formats.columnar import as_stream
from riffle_server.storage.files import File

_CACHE_BYTES = 32 << 20  # of metadata, for each open dataset
_NO_TIMEOUT = "86400s"  # the server's own storage decides how long to wait


class _Endpoint(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.secret = secrets.token_hex(16)  # starts every path, since other users can reach the port
        self.files: Mapping[str, File] = {}
        self.fault: RiffleError | None = None
        self.lock = threading.Lock()
        os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The library drops the connections of reads that it no longer needs."""


class _Handler(BaseHTTPRequestHandler):
    server: _Endpoint
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        status, headers, body = 404, {"Content-Length": "0"}, b""
        with self.server.lock:
            if file := self.server.files.get(unquote(urlsplit(self.path).path)):
                status, headers, body = self._answer(file)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, file: File) -> tuple[int, dict[str, str], Any]:
        start, stop, headers = 0, file.size, {"ETag": '"0"', "Last-Modified": "Thu, 01 Jan 1970 00:00:00 GMT"}
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            start = int(asked[1]) if asked[1] else max(stop - int(asked[2]), 0)
            stop = min(int(asked[2]) + 1, stop) if asked[1] and asked[2] else stop
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
        try:
            body = file.read(start, stop) if self.command == "GET" else b""
        except RiffleError as error:
            self.server.fault = self.server.fault or error
            return 403, {"Content-Length": "0"}, b""  # which is not tried again
        return 206 if asked else 200, headers | {"Content-Length": str(stop - start)}, body

    def log_message(self, format: str, *args: Any) -> None:
        pass


_endpoint = functools.cache(_Endpoint)


@functools.lru_cache(4)
def _dataset(url: str, version: int) -> Any:
    address = f"http://127.0.0.1:{_endpoint().server_port}"
    options = {
        **dict.fromkeys(("aws_endpoint", "aws_endpoint_url_s3"), address),
        **dict.fromkeys(("aws_access_key_id", "aws_secret_access_key", "aws_region"), "none"),
        **dict.fromkeys(("allow_http", "aws_skip_signature"), "true"),
        "aws_virtual_hosted_style_request": "false",
        "timeout": _NO_TIMEOUT,
    }
    return lance.dataset(url, version, storage_options=options, metadata_cache_size_bytes=_CACHE_BYTES)


@contextmanager
def _opened(files: Mapping[str, File], version: int, identity: str, path: str) -> Iterator[Any]:
    """`identity` differs whenever the files may, since the library keeps what it has read by URL."""
    endpoint = _endpoint()
    root = f"lance/{endpoint.secret}/{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    endpoint.files, endpoint.fault = {f"/{root}/{name}": file for name, file in files.items()}, None
    try:
        yield _dataset(f"s3://{root}", version)
    except GeneratorExit:
        raise
    except BaseException as error:  # a panic is no Exception
        if isinstance(error, RiffleError | MemoryError):
            raise
        cause = re.sub(rf"\S*{root}", "", re.sub(r",? (location: )?/\S+\.rs:\d+:\d+", "", str(error))).strip()
        raise endpoint.fault or DataError(
            f"{path} cannot be read as Lance: {cause.splitlines()[0] if cause else error!r}. Copy or write it again."
        ) from None
    finally:
        with endpoint.lock:  # no read may outlast the call
            endpoint.files = {}
    if endpoint.fault:
        raise endpoint.fault


def describe(files: Mapping[str, File], *where: Any) -> tuple[pa.Buffer, list[dict[str, Any]]]:
    """The schema and the fragments, from the manifest alone."""
    with _opened(files, *where) as dataset:
        fragments = []
        for fragment in (each.metadata for each in dataset.get_fragments()):
            data = [*fragment.files, *(each.data_file for each in getattr(fragment, "overlays", ()))]
            sizes = {f"data/{each.path}": each.file_size_bytes for each in data}
            if deletions := fragment.deletion_file:
                sizes[deletions.path(fragment.id)] = None
            is_elsewhere = any(each.base_id is not None for each in [*data, *filter(None, [deletions])])
            facts = {"id": fragment.id, "rows": fragment.num_rows, "stored_rows": fragment.physical_rows}
            fragments.append(facts | {"files": sizes, "is_elsewhere": is_elsewhere})
        return dataset.schema.serialize(), fragments


def read_rows(
    files: Mapping[str, File],
    where: Sequence[Any],
    fragment: int,
    start: int,
    rows: int,
    length: int,
    columns: list[str],
) -> Iterator[pa.Buffer]:
    """Batches of `length` rows, each as an Arrow stream."""
    with _opened(files, *where) as dataset:
        scanner = dataset.get_fragment(fragment).scanner(
            columns=columns, offset=start, limit=rows, batch_size=length, batch_readahead=1, blob_handling="all_binary"
        )
        for batch in scanner.to_batches():
            batch.validate(full=True)
            yield as_stream(batch)
