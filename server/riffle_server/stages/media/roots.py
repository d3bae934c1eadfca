"""Where the paths in a source's rows start. None may lead outside: data never chooses what a server reads."""

from __future__ import annotations

import os
import posixpath
import re
from urllib.parse import quote, unquote

from riffle_server.recipe.paths import folder_of, is_url, is_web
from riffle_server.recipe.values import Source
from riffle_server.storage.backends.local import disk_path
from riffle_server.storage.secrets import redact_path

_WILDCARD = re.compile(r"[*?\[{]")


class Outside(Exception):
    """Says where a path leads."""


class Root:
    def __init__(self, folder: str) -> None:
        self.shown = redact_path(folder)
        self._is_remote = is_url(folder)
        self._prefix = (folder if self._is_remote else os.path.realpath(disk_path(folder))).rstrip("/") + "/"

    def resolve(self, name: str) -> str:
        """The path or URL to read, without links. It opens nothing."""
        path = self._in_store(name) if self._is_remote else self._on_disk(name)
        if not f"{path}/".startswith(self._prefix):
            raise Outside(path)
        return path

    def _on_disk(self, name: str) -> str:
        name = disk_path(name)
        if is_url(name) or "\0" in name:
            raise Outside(name)
        return os.path.realpath(posixpath.join(self._prefix, name))

    def _in_store(self, name: str) -> str:
        if name.startswith("/") or (is_url(name) and not name.startswith(self._prefix)):
            raise Outside(name)
        rest = name.removeprefix(self._prefix)
        if {".", ".."}.intersection(rest.split("/")):  # otherwise a doubled slash is part of an object's key
            rest = posixpath.normpath(rest)
        if ".." in re.split(r"[/\\;?#]", unquote(rest)):  # however a web server or a gateway might read it
            raise Outside(self._prefix + rest)
        return self._prefix + (quote(rest, errors="replace") if is_web(self._prefix) and not is_url(name) else rest)


def source_folders(source: Source, shard_paths: list[str]) -> list[str]:
    """For each shard, the folder that the source's `path` names, or else the one that holds that file or pattern."""
    named = [path.removeprefix("file://") for paths in source.paths.values() for path in paths]
    folders, files = set(named), set(named).intersection(shard_paths)
    patterns = [folder_of(_WILDCARD.split(path)[0]) for path in named if path not in files]

    def folder(shard: str) -> str:
        if shard in files:
            return folder_of(shard)
        parents = [shard[: slash.start()] for slash in re.finditer("/", shard)][::-1]
        found = (parent for known in (folders, patterns) for parent in parents if parent in known)
        return next(found, None) or (patterns or [folder_of(shard)])[0]  # a manifest may list shards anywhere

    return list(map(folder, shard_paths))
