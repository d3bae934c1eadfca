"""What a shard's path gives it: a name that holds wherever the data is copied, and hive partition columns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from riffle_server.catalog.listing.finder import Found
from riffle_server.catalog.listing.patterns import shared_start
from riffle_server.recipe.paths import shown

Partition = dict[str, Any]  # from key=value folders an int, text or None; from a table's log an Arrow scalar

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def shard_names(shards: Sequence[Found]) -> list[str]:
    """Names below each shard's root, led by the fewest of the root's own last parts that make them all differ."""
    roots = {root: [part for part in shown(root).split("/") if part] for root in {shard.root for shard in shards}}
    names = [shard.relative for shard in shards]
    for count in range(1, max(map(len, roots.values()), default=0) + 1):
        if len(set(names)) == len(names):
            break
        names = ["/".join([*roots[shard.root][-count:], shard.relative]) for shard in shards]
    return [_as_utf8(name) for name in names]


def name_parts(shard: Found) -> list[str]:
    """Any name that the shard can get is the last few of these."""
    return [*filter(None, _as_utf8(shown(shard.root)).split("/")), *_as_utf8(shard.relative).split("/")]


def partitions(splits: Sequence[Sequence[Found]], as_released: bool = False) -> tuple[list[Partition], list[str]]:
    """The columns of each shard of each split in turn, and warnings. All get the same keys.

    They are typed as pyarrow types them, unless that makes two values one, as it does 7 and 007.
    """
    errors = "replace" if as_released else "backslashreplace"
    found = [values for shards in splits for values in _partition_texts(shards, errors)]
    keys = dict.fromkeys(key for values in found for key in values)
    integers, notes = set(), []
    for key in keys:
        texts = sorted({text for values in found if (text := values.get(key)) is not None})
        if not all(map(_is_int32, texts)):
            continue
        spelling = {int(text): text for text in texts}
        twin = next((text for text in texts if spelling[int(text)] != text), None)
        if twin:
            outcome = "This run keeps them as one, as in release 1.0" if as_released else f"So `{key}` is read as text"
            notes.append(f"The folders {key}={twin} and {key}={spelling[int(twin)]} spell one number. {outcome}.")
        if as_released or not twin:
            integers.add(key)
    columns = [
        {key: int(text) if (text := values.get(key)) is not None and key in integers else text for key in keys}
        for values in found
    ]
    logged = (shard.partition or {} for shards in splits for shard in shards)
    return [{**of_folders, **of_log} for of_folders, of_log in zip(columns, logged, strict=True)], notes


def _partition_texts(shards: Sequence[Found], errors: str) -> Iterator[dict[str, str | None]]:
    """The key=value folders below the deepest folder that holds all roots."""
    roots = {root: root.split("/") for root in {shard.root for shard in shards}}
    shared = len(shared_start(roots.values()))
    for shard in shards:
        folders = [*roots[shard.root][shared:], *shard.relative.split("/")[:-1]] if shard.partition is None else []
        pairs = (_as_utf8(folder).split("=", 1) for folder in folders if folder.find("=") > 0)
        yield {unquote(key): None if text == _HIVE_NULL else unquote(text, errors=errors) for key, text in pairs}


def _as_utf8(name: str) -> str:
    """A name read under an ASCII locale, as a UTF-8 one gives it."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")


def _is_int32(text: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,20}", text) is not None and -(2**31) <= int(text) < 2**31
