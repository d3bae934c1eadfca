"""Makes the paths of recipes and manifests absolute, on disk or in a store."""

import os
import posixpath
import re
from pathlib import Path

_URL = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]*://[^/]*)(.*)", re.DOTALL)
_CHAIN = re.compile(r"\w+::")  # fsspec's, as in simplecache::s3://bucket


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def is_web(path: str) -> bool:
    """Whether the path is one whose folder cannot be listed, and which may end in a query."""
    return path.startswith(("http://", "https://"))


def absolute(path: str, base: str) -> str:
    """`path` as seen from the folder `base`, with no `.`, `..` or final slash."""
    path, base = path.removeprefix("file://"), base.removeprefix("file://")
    if path.startswith("~"):
        path = posixpath.expanduser(path)
    if not is_url(path) and not path.startswith("/"):
        path = f"{base.rstrip('/')}/{path}"
    if url := _URL.match(path):
        store, rest = url.groups()
        # A doubled slash is part of an object's key, so a URL is tidied only where it has to be.
        return store + (posixpath.normpath(rest) if re.search(r"/\.\.?(/|$)", rest) else rest).rstrip("/")
    before, up, after = f"{path}/".rpartition("/../")
    if up:  # `..` after a link leads where the system says, not where the spelling does
        path = f"{os.path.realpath(before + up)}/{after}"
    return "/" + posixpath.normpath(path).lstrip("/")


def absolute_paths(path: str, base: str) -> list[str]:
    """As `absolute`, for a text that may join several paths with `::`, as lists of WebDataset shards do."""
    whole = absolute(path, base)
    if "::" not in path or (_CHAIN.match(path) and is_url(path)) or (is_web(path) and "[" in path) or is_on_disk(whole):
        return [whole]
    return [absolute(part.strip(), base) for part in path.split("::") if part.strip()] or [whole]


def is_on_disk(path: str) -> bool:
    try:
        return not is_url(path) and Path(path).exists()
    except OSError:
        return False


def shown(path: str) -> str:
    """A path for messages and names: without a URL's password or signature."""
    path = re.sub(r"(?<=://)[^/]*@", "", path)
    return path.partition("?")[0] if is_web(path) else path


def folder_of(path: str) -> str:
    return (path.partition("?")[0] if is_web(path) else path).rpartition("/")[0] or "/"


def last_part(path: str) -> str:
    return (path.partition("?")[0] if is_web(path) else path).rpartition("/")[2]
