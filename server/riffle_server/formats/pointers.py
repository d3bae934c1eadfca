"""Recognises the small files that Git's extensions leave in place of data that was never fetched."""

from __future__ import annotations

import re

from riffle_server.formats.base import Ambiguous, ScanWarning, Shard

MAX_POINTER_BYTES = 1024
_POINTERS = {
    rb"version https://git-lfs\.github\.com/": "a Git LFS pointer, not the data. Fetch that with `git lfs pull`",
    rb"/annex/objects/\w+-[^\n]*--": "a git-annex pointer, not the data. Fetch that with `git annex get`",
}


def check_pointers(shard: Shard, as_released: bool) -> tuple[ScanWarning, ...]:
    """Refuses a shard whose files include a pointer. Release 1.0 could take one for data, so its runs get a warning."""
    for file in (shard.file, *shard.companions.values()):
        if 0 < file.size <= MAX_POINTER_BYTES:
            content = file.read(0, file.size).to_pybytes()
            if not as_released:
                refuse_pointer(file.path, content)
            elif what := _describe(content):
                return (ScanWarning(f"It is {what}, and start a new run."),)
    return ()


def refuse_pointer(path: str, content: bytes) -> None:
    if what := _describe(content):
        raise Ambiguous(f"{path} is {what}.")


def _describe(content: bytes) -> str | None:
    return next((what for pattern, what in _POINTERS.items() if re.match(pattern, content)), None)
