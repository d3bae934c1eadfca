"""How scans are written to the cache: JSON and raw bytes, never a pickle."""

import hashlib
import json
from dataclasses import fields, is_dataclass
from typing import Any

from riffle_server.order.constants import ORDER_VERSION

_DIGEST_VERSION = 1  # checkpoints hold digests, so it changes only with theirs
_RECORD_VERSION = 2  # raise it when cached records no longer hold


def cache_key(*facts: Any) -> str:
    return digest_of(_RECORD_VERSION, *facts)


def digest_of(*facts: Any) -> str:
    """The same in every release. Frozen values count by their fields, and others that JSON lacks by their text."""
    return digest_of_bytes(json.dumps([_DIGEST_VERSION, ORDER_VERSION, facts], sort_keys=True, default=plain).encode())


def digest_of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def plain(value: Any) -> Any:
    if not is_dataclass(value):
        return str(value)
    # Checkpoints hold these digests. Leaving out defaults lets a later release add a setting without changing them.
    found = ((each, getattr(value, each.name)) for each in fields(value) if each.compare)
    return {each.name: setting for each, setting in found if setting != each.default}


def encode(header: Any, *parts: bytes) -> bytes:
    return b"".join([json.dumps([header, [len(part) for part in parts]]).encode(), b"\n", *parts])


def decode(record: bytes) -> tuple[Any, list[bytes]]:
    offset = record.index(b"\n") + 1
    header, sizes = json.loads(record[:offset])
    parts = []
    for size in sizes:
        parts.append(record[offset : offset + size])
        offset += size
    return header, parts
