"""Chooses the backend for a URL, and shares it among all who have equal options."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from riffle_server.storage.pool import Pool

if TYPE_CHECKING:
    from riffle_server.storage.backends.filesystem import Filesystem
    from riffle_server.storage.backends.s3 import S3

_BACKENDS = Pool(capacity=256)
_SETTING = re.compile(r"AWS_.*|REQUESTS_CA_BUNDLE|.*_PROXY", re.I)  # variables that a backend reads once


def connect(protocol: str, url: str, options: Mapping[str, Any]) -> S3 | Filesystem:
    """Sends nothing yet. fsspec and s3fs are slow to import, so each waits until it is needed."""
    plain = _plain(options)
    environment = sorted(item for item in os.environ.items() if _SETTING.fullmatch(item[0]))
    if protocol in ("s3", "s3a"):
        from riffle_server.storage.backends.s3 import S3

        return _BACKENDS.get((os.getpid(), repr(plain), *environment), lambda: S3(plain))

    from riffle_server.storage.backends.filesystem import Filesystem, Web

    kind = Web if protocol in ("http", "https") else Filesystem
    return _BACKENDS.get((os.getpid(), repr(plain), origin(url), *environment), lambda: kind(protocol, url, plain))


def origin(url: str) -> str:
    """A URL's protocol and host or bucket."""
    return "/".join(url.split("/", 3)[:3])


def _plain(value: Any) -> Any:
    """A copy in dicts with sorted keys, whatever kind of mapping the recipe froze it in."""
    return {name: _plain(value[name]) for name in sorted(value, key=str)} if isinstance(value, Mapping) else value
