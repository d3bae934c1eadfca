"""The state store: small records in a folder or behind a URL, shared by any number of processes and machines.

There are no locks. A record is replaced whole, and the last writer wins.
"""

from __future__ import annotations

import contextlib
import hashlib
import posixpath
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from riffle import AccessDenied, Unavailable
from riffle_server.storage.access import remote_protocol
from riffle_server.storage.backends.local import disk_path
from riffle_server.storage.backends.remote import connect
from riffle_server.storage.secrets import redact, redact_path, remember_url
from riffle_server.storage.state.folder import ABANDONED_SECONDS, TEMPORARY, Folder
from riffle_server.storage.state.framing import DamagedRecord, frame, unframe

if TYPE_CHECKING:
    from riffle_server.storage.backends.filesystem import Filesystem
    from riffle_server.storage.backends.s3 import S3

__all__ = ["DamagedRecord", "Key", "Record", "Store"]

Key = tuple[str, ...]

_SUFFIX = ".record"  # no folder's name has a dot, so a key may also be the prefix of others
_PLAIN = re.compile(r"[a-z0-9_-]{1,64}")
_STORED = re.compile(rf"((?:[a-z0-9_=-]+/)*[a-z0-9_=-]+){re.escape(_SUFFIX)}(\.\w+{re.escape(TEMPORARY)})?")


class _Encoded(str):
    """A part of a key that is already spelt as it is stored."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Record:
    key: Key  # parts of up to 64 of a-z, 0-9, _ and - are as they were given, and others are hashed
    size: int  # bytes as stored
    modified: float  # seconds since 1970


class Store:
    """Threads may share it. Every failure of the place itself is Unavailable."""

    def __init__(self, location: str) -> None:
        self._place: Folder | S3 | Filesystem
        if protocol := remote_protocol(location):
            remember_url(location)
            self._place = connect(protocol, location, {})
        else:
            location = str(Path(posixpath.expanduser(disk_path(location))).absolute())
            self._place = Folder(Path(location))
        self._root = location if location.endswith("/") else location + "/"
        self.location = redact_path(location)

    @staticmethod
    def listed_as(key: Key) -> Key:
        """The key that `list` gives for the record stored under `key`."""
        return tuple(map(_encode, key))

    def put(self, key: Key, data: bytes, *, durable: bool = True) -> None:
        """Atomic. Once a durable put has returned, the record survives a loss of power."""
        name = _name(key)
        with self._faults("write to"):
            self._place.save(self._root + name, frame(name, data), durable=durable)

    def get(self, key: Key) -> bytes | None:
        name = _name(key)
        with self._faults("read"):
            framed = self._place.load(self._root + name)
        return None if framed is None else unframe(name, framed, redact_path(self._root + name))

    def has(self, key: Key) -> bool:
        with self._faults("read"):
            return self._place.stat(self._root + _name(key)) is not None

    def delete(self, key: Key) -> None:
        with self._faults("write to"):
            self._place.remove(self._root + _name(key))

    def touch(self, key: Key) -> None:
        """Sets a record's `modified` to now, if it is there."""
        with self._faults("write to"):
            self._place.touch(self._root + _name(key))

    def list(self, prefix: Key = ()) -> list[Record]:
        """The records at any depth below `prefix`, sorted by key. Clears away what killed writers left there."""
        folder = self._root + "".join(f"{part}/" for part in self.listed_as(prefix))
        with self._faults("list"):
            files = [*self._place.walk(folder, None, lambda name: name.startswith("."))]
        records = []
        for info in files:
            stored = _STORED.fullmatch(info.path, len(self._root))
            if stored and not stored[2]:
                records.append(Record(tuple(map(_Encoded, stored[1].split("/"))), info.size, info.modified))
            elif stored and info.modified < time.time() - ABANDONED_SECONDS:
                with contextlib.suppress(OSError, Unavailable, AccessDenied):
                    self._place.remove(info.path)
        return sorted(records, key=lambda record: record.key)

    @contextlib.contextmanager
    def _faults(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, Unavailable, AccessDenied) as error:
            cause = (getattr(error, "strerror", None) or str(error)).partition(". ")[0]
            raise Unavailable(
                f"Cannot {verb} the state store {self.location} ({redact(cause)}). "
                "Check its permissions and free space, or choose another place with --state (RIFFLE_STATE)."
            ) from None


def _name(key: Key) -> str:
    if not key:
        raise ValueError("a key needs at least one part")
    return "/".join(map(_encode, key)) + _SUFFIX


def _encode(part: str) -> str:
    """A name that is safe, and differs from that of every other part, even where case is ignored."""
    if isinstance(part, _Encoded) or _PLAIN.fullmatch(part):
        return part
    hint = re.sub(r"[^a-z0-9]+", "-", part[:32].lower()).strip("-")
    return _Encoded(f"{hint}={hashlib.sha256(part.encode(errors='surrogatepass')).hexdigest()[:32]}")
