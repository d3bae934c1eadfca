"""Files behind any other fsspec URL. fsspec has no conditional read, so the version is looked up after each one."""

from __future__ import annotations

import contextlib
import os
import ssl
import uuid
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import fsspec

from riffle import DataError, RecipeError, Unavailable
from riffle_server.storage.backends.retry import RESTORE, Fault, Kind, answered, kind_of_status, only_range, retrying
from riffle_server.storage.files import File, FileInfo, RemoteFile, whole
from riffle_server.storage.secrets import redact, redact_path

T = TypeVar("T")

# Each implementation has its own names. The first that a file has is used.
_TAGS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "sha", "Content-MD5", "Digest")
_TIMES = ("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "modify", "created")
_DEEPEST = 64  # a remote link may lead back to its own folder


class Filesystem:
    def __init__(self, protocol: str, url: str, options: Mapping[str, Any]) -> None:
        try:
            kind = fsspec.get_filesystem_class(protocol)
            self._fs = kind(**{**kind._get_kwargs_from_urls(url), **options, "use_listings_cache": False})
            return
        except (ImportError, TypeError, ValueError) as error:
            cause, fix = str(error), "Correct `path` or `storage`, or install what the protocol needs."
            failure: type[Exception] = RecipeError
        except Exception as error:  # some implementations connect at once
            cause, fix, failure = str(error), "Check the address and the `storage` options.", Unavailable
        raise failure(f"Cannot open {redact_path(url)}: {redact(cause).rstrip('.')}. {fix}")

    def stat(self, path: str, *, listing: bool = True) -> FileInfo | None:
        entry = self._call(partial(self._entry, path), "read", path, listing=listing)
        return None if entry is None or entry["type"] == "directory" else self._describe(path, entry)

    def is_folder(self, path: str) -> bool:
        entry = self._call(partial(self._entry, path), "list", path, listing=True)
        return entry is not None and entry["type"] == "directory"

    def walk(self, folder: str, depth: int | None, skip: Callable[[str], bool]) -> Iterator[FileInfo]:
        base = folder if folder.endswith("/") else folder + "/"
        depth = _DEEPEST if depth is None else depth
        for name, info in self._children(base, skip):
            if info:
                yield info
            elif depth > 1:
                yield from self.walk(base + name, depth - 1, skip)

    def file(self, info: FileInfo) -> File:
        return RemoteFile(info, self._read, self.stat)

    def read_whole(self, path: str, most: int) -> memoryview | None:
        return whole(self.file(info), most) if (info := self.stat(path, listing=False)) else None

    def _read(self, file: File, start: int, stop: int) -> bytes | None:
        def attempt() -> bytes | None:
            try:
                data = _sorting_faults(partial(self._fs.cat_file, file.info.path, start=start, end=stop))
                data = only_range(data, file.size, start, stop)
            except Fault as fault:
                if fault.kind is not Kind.UNREACHABLE:
                    file.check()  # a shorter version explains a short or refused range
                raise
            file.check()
            return data

        return retrying(attempt, "read", file.path, counted=True)

    def load(self, path: str) -> bytes | None:
        return self._call(partial(self._fs.cat_file, path), "read", path)

    def save(self, path: str, data: bytes, *, durable: bool) -> None:
        def attempt() -> bool:
            partial_path = f"{path}.{uuid.uuid4().hex}.tmp"
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._fs.pipe_file(partial_path, data)
            self._fs.mv(partial_path, path)
            return True

        if not self._call(attempt, "write", path):
            raise FileNotFoundError("its folder cannot be made")

    def remove(self, path: str) -> None:
        self._call(partial(self._fs.rm_file, path), "remove", path)

    def touch(self, path: str) -> None:
        if (data := self.load(path)) is not None:
            self.save(path, data, durable=False)

    def _children(self, base: str, skip: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo | None]]:
        """The name of each entry in a folder, with its facts if it is a file."""
        own_name = self._fs._strip_protocol(base).strip("/")
        for entry in self._call(partial(self._fs.ls, base, detail=True), "list", base, listing=True) or ():
            name = entry["name"].rstrip("/").rpartition("/")[2]
            if entry["name"].strip("/") == own_name or skip(name):
                continue
            if entry["type"] == "link":
                yield name, self.stat(base + name)
            else:
                yield name, None if entry["type"] == "directory" else self._describe(base + name, entry)

    def _entry(self, path: str) -> Any:
        return self._fs.info(path)

    def _describe(self, path: str, entry: Mapping[str, Any]) -> FileInfo:
        if (size := entry.get("size")) is None:
            raise DataError(
                f"The server does not tell the size of {redact_path(path)}. Download the file and use the copy."
            )
        modified = _seconds(next((entry[name] for name in _TIMES if entry.get(name)), 0))
        tag = str(next((entry[name] for name in _TAGS if entry.get(name)), modified))
        tag = tag.removeprefix("W/").strip('"')  # Azure quotes an ETag in a header, but not in a listing
        return FileInfo(path, int(size), f"{size}-{tag}", modified)

    def _call(self, action: Callable[[], T], verb: str, path: str, **how: bool) -> T | None:
        """None if the file is missing."""
        return retrying(partial(_sorting_faults, action), verb, path, **how)


class Web(Filesystem):
    """HTTP. A URL that ends in a slash is a folder, whose page links to its files."""

    def __init__(self, protocol: str, url: str, options: Mapping[str, Any]) -> None:
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=15)
        settings: dict[str, Any] = {
            "headers": {"Accept-Encoding": "identity", **options.get("headers", {})},
            # With `trust_env`, aiohttp follows HTTPS_PROXY and NO_PROXY as other tools do.
            "client_kwargs": {"timeout": timeout, "trust_env": True, **options.get("client_kwargs", {})},
        }
        if protocol == "https" and "ssl" not in options and (bundle := os.environ.get("REQUESTS_CA_BUNDLE")):
            settings["ssl"] = _trusting(bundle)
        super().__init__(protocol, url, {**options, **settings})

    def stat(self, path: str, *, listing: bool = True) -> FileInfo | None:
        return None if path.endswith("/") else super().stat(path, listing=listing)

    def is_folder(self, path: str) -> bool:
        return path.endswith("/") and self._call(partial(self._fs.info, path), "list", path, listing=True) is not None

    def _children(self, base: str, skip: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo | None]]:
        links = self._call(partial(self._fs.ls, base, detail=False), "list", base, listing=True) or ()
        for name in {link.removeprefix(base) for link in links}:
            own_name = name.removesuffix("/")
            if own_name in ("", ".", "..") or any(mark in own_name for mark in "/?#") or skip(unquote(own_name)):
                continue
            if name.endswith("/"):
                yield name, None
            elif info := self.stat(base + name):
                yield name, info


def _trusting(bundle: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    try:
        context.load_verify_locations(**{"capath" if Path(bundle).is_dir() else "cafile": bundle})
    except OSError as error:
        raise RecipeError(f"Cannot use REQUESTS_CA_BUNDLE, {bundle}: {error}. Correct or unset it.") from None
    return context


def _sorting_faults(action: Callable[[], T]) -> T | None:
    """One attempt. None if the file is missing."""
    try:
        return action()
    except Fault:
        raise
    except Exception as raised:
        # Over HTTP, fsspec reports every failure as a missing file, and gives the real one as the cause.
        hidden = isinstance(raised, FileNotFoundError) and _is_from_aiohttp(raised.__cause__)
        error = raised.__cause__ if hidden else raised
        status = _first_of(error, "status", "status_code", "code") or _first_of(
            _first_of(error, "response"), "status_code"
        )
        if isinstance(error, FileNotFoundError | NotADirectoryError) or status in (404, 410):
            return None
        if isinstance(status, int) and status >= 400:
            cause = answered("the server", status, _first_of(error, "server_message", "message"))
            if _first_of(error, "error_code") in ("BlobArchived", "BlobBeingRehydrated"):  # Azure's 409s that last
                raise Fault(Kind.REFUSED, f"{cause} {RESTORE}") from None
            raise Fault(kind_of_status(status), cause) from None
        raise Fault(_kind(error), f"{type(error).__name__}: {error}") from None


def _first_of(value: object, *names: str) -> Any:
    """Each library has its own names for the parts of an error."""
    return next(filter(lambda part: part is not None, (getattr(value, name, None) for name in names)), None)


def _is_from_aiohttp(error: BaseException | None) -> bool:
    return type(error).__module__.startswith("aiohttp") or isinstance(error, TimeoutError | ConnectionError)


def _kind(error: BaseException | None) -> Kind:
    if isinstance(error, PermissionError):
        return Kind.DENIED
    if isinstance(error, ConnectionRefusedError | TimeoutError) or hasattr(error, "os_error"):
        return Kind.UNREACHABLE
    return Kind.LASTING if isinstance(error, NotImplementedError | TypeError | ValueError) else Kind.PASSING


def _seconds(time: Any) -> float:
    if isinstance(time, datetime):
        return time.timestamp()
    with contextlib.suppress(TypeError, ValueError):
        return float(time)
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        with contextlib.suppress(ValueError):
            return parse(str(time)).timestamp()
    return 0.0
