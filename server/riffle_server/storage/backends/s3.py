"""Files in S3, or in a store that speaks its protocol. A file's version is its ETag."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from riffle import AccessDenied
from riffle_server.storage.backends.retry import Fault, Kind, only_range, retrying
from riffle_server.storage.backends.s3_session import Replaced, S3Session
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.files import File, FileInfo, MaybeMissing, RemoteFile, check_size

_BUCKET_AND_KEY = re.compile(r"\w+://(arn:[^/]*:accesspoint/[^/]+|[^/]*)/?(.*)", re.S)
_FOLDER_MARKERS = ("/", "_$folder$")


class S3:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._session = S3Session(options)
        self._unlistable: set[str] = set()  # folders

    def stat(self, path: str, *, listing: bool = True) -> FileInfo | None:
        key = _address(path)["Key"]
        if not key or key.endswith("/"):
            return None
        if not (head := retrying(partial(self._head, path, listing), "read", path, listing=listing)):
            return None
        with contextlib.suppress(MaybeMissing):
            if not head["ContentLength"] and self.is_folder(path):  # an empty object that marks a folder
                return None
        return _describe(path, head["ContentLength"], head)

    def is_folder(self, path: str) -> bool:
        try:
            page = next(self._pages(path, MaxKeys=1), None)
        except AccessDenied as denial:
            raise MaybeMissing(str(denial)) from None
        return page is not None and (bool(page.get("Contents")) or not _address(path)["Key"])

    def walk(self, folder: str, depth: int | None, skip: Callable[[str], bool]) -> Iterator[FileInfo]:
        base = folder if folder.endswith("/") else folder + "/"
        start = len(_address(base)["Key"])
        objects: dict[str, Any] = {}
        folders: set[str] = set()
        for page in self._pages(base) if depth is None else self._pages(base, Delimiter="/"):
            objects.update({entry["Key"][start:]: entry for entry in page.get("Contents", ())})
            folders.update(entry["Prefix"][start:-1] for entry in page.get("CommonPrefixes", ()))
        if depth is not None and depth > 1:
            for name in folders:
                if not skip(name):
                    yield from self.walk(f"{base}{name}/", depth - 1, skip)
        folders.update(name[: slash.start()] for name in objects for slash in re.finditer("/", name))
        for name, entry in objects.items():
            is_marker = not name or name.endswith(_FOLDER_MARKERS) or (name in folders and not entry["Size"])
            if not is_marker and not any(map(skip, name.split("/"))):
                yield _describe(base + name, entry["Size"], entry)

    def file(self, info: FileInfo) -> File:
        return RemoteFile(info, self._read, self.stat)

    def read_whole(self, path: str, most: int) -> memoryview | None:
        """In one request."""

        def check(headers: Mapping[str, str]) -> None:
            check_size(path, int(headers.get("content-length", 0)), most)

        began, address = time.perf_counter(), _address(path)
        data = address["Key"] and retrying(partial(self._session.get, check, **address), "read", path, counted=True)
        if not isinstance(data, bytes):
            return None
        COUNTERS.add(bytes_read=len(data), requests=1, read_seconds=time.perf_counter() - began)
        return memoryview(data)

    def _read(self, file: File, start: int, stop: int) -> bytes | None:
        def attempt() -> bytes | None:
            conditions = {"Range": f"bytes={start}-{stop - 1}", "IfMatch": f'"{file.info.version}"'}
            data = self._session.get(partial(_verify, file.info, start, stop), **_address(file.info.path), **conditions)
            return only_range(data, file.size, start, stop)

        with contextlib.suppress(Replaced):
            return retrying(attempt, "read", file.path, counted=True)
        return None

    def load(self, path: str) -> bytes | None:
        attempt = partial(self._session.get, **_address(path))
        return retrying(attempt, "read", path, listing=not self._session.has_answered)

    def save(self, path: str, data: bytes, *, durable: bool) -> None:
        """An object always appears whole, and is durable once the store has answered."""
        if self._change("put_object", path, Body=data) is None:
            raise FileNotFoundError(f"there is no bucket {_address(path)['Bucket']}")

    def remove(self, path: str) -> None:
        self._change("delete_object", path)

    def touch(self, path: str) -> None:
        if self.stat(path):  # stores disagree on the error for copying what is not there
            self._change("copy_object", path, CopySource=_address(path), MetadataDirective="REPLACE")

    def _change(self, operation: str, path: str, **parameters: Any) -> Any:
        attempt = partial(self._session.call, operation, **_address(path), **parameters)
        return retrying(attempt, "write", path, listing=not self._session.has_answered)

    def _head(self, path: str, listing: bool) -> Any:
        try:
            return self._session.call("head_object", **_address(path))
        except Fault as fault:
            if fault.kind not in (Kind.DENIED, Kind.LASTING):
                raise
        # An answer to HEAD has no body, so only a GET can tell an expired key from a wrong one.
        try:
            with contextlib.suppress(Replaced):
                if self._session.get(**_address(path), Range="bytes=0-0") is None:
                    return None
        except Fault as fault:
            if listing and fault.code == "AccessDenied" and not self._may_list(path.rpartition("/")[0]):
                raise MaybeMissing(
                    f"Cannot read {path}: {fault} Without s3:ListBucket, it answers so for a folder or a missing "
                    "file too. Check the path and the credentials, or set `storage: {anon: true}` for a public bucket."
                ) from None
            raise
        self._session.renew(least_age=0)  # the GET may have found newer credentials than the HEAD had
        return self._session.call("head_object", **_address(path))

    def _may_list(self, folder: str) -> bool:
        if folder not in self._unlistable:
            try:
                self.is_folder(folder)
            except MaybeMissing:
                self._unlistable.add(folder)
        return folder not in self._unlistable

    def _pages(self, folder: str, **parameters: Any) -> Iterator[Any]:
        bucket, prefix = _address(folder if folder.endswith("/") else folder + "/").values()
        request = partial(self._session.call, "list_objects_v2", Bucket=bucket, Prefix=prefix)
        while page := retrying(partial(request, **parameters), "list", folder, listing=True):
            yield page
            if not page.get("IsTruncated"):
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]


def _verify(info: FileInfo, start: int, stop: int, headers: Mapping[str, str]) -> None:
    """Some stores and proxies ignore If-Match or Range."""
    if _version(headers.get("etag") or info.version) != info.version:
        raise Replaced
    sent = headers.get("content-range")
    if sent != f"bytes {start}-{stop - 1}/{info.size}" and (sent or stop - start != info.size):
        raise Fault(Kind.PASSING, f"the answer held {sent or 'the whole file'}, not bytes {start}-{stop - 1}")


def _address(url: str) -> dict[str, Any]:
    match = _BUCKET_AND_KEY.match(url)
    assert match, "only S3 URLs come here"
    return {"Bucket": match[1], "Key": match[2]}


def _describe(path: str, size: int, entry: Mapping[str, Any]) -> FileInfo:
    # Listings give fractions of a second and HEAD does not, yet both must describe a file alike.
    return FileInfo(path, size, _version(entry.get("ETag", "")), float(int(entry["LastModified"].timestamp())))


def _version(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')
