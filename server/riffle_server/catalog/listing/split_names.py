"""Reads splits from the names of files and folders, so that held-out rows stay out of training."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection

from riffle_server.formats.registry import built_in_suffix
from riffle_server.recipe.splits import SPLIT_WORDS

_WORD = re.compile(r"[^\W\d_]+")
_HUB_SHARD = re.compile(r"(.+?)-[0-9]{5}-of-[0-9]{5}(?:-[0-9a-f]+)?\.")
_FILLERS = {"of", "part", "shard", "chunk", "set", "split", "data"}


def hub_prefix(relative: str) -> str | None:
    """The "train" of data/train-00000-of-00004.parquet."""
    match = _HUB_SHARD.match(relative.rpartition("/")[2])
    return match[1] if match else None


def splits_in(text: str) -> set[str]:
    return {SPLIT_WORDS[word] for word in _WORD.findall(text.lower()) if word in SPLIT_WORDS}


def splits_named(names: Collection[str]) -> dict[str, set[str]]:
    """For each relative name, the splits that it names: none, one, or several where it is ambiguous."""
    prefixes = {name: hub_prefix(name) for name in names}
    hub_splits = _hub_splits({prefix for prefix in prefixes.values() if prefix})
    return {
        name: {hub_splits[prefix]} if prefix in hub_splits else _splits_of(name) for name, prefix in prefixes.items()
    }


def _hub_splits(prefixes: set[str]) -> dict[str | None, str]:
    """The splits that only the hub's pattern reveals: `unsupervised` beside `train`, `train_sft` beside `train_gen`."""
    by_split: dict[str, set[str]] = defaultdict(set)
    for prefix in prefixes:
        if (word := _WORD.match(prefix.lower())) and word[0] in SPLIT_WORDS:
            by_split[SPLIT_WORDS[word[0]]].add(re.sub(r"[\d_.-]+$", "", prefix))
    crowded = {prefix for group in by_split.values() if len(group) > 1 for prefix in group}
    return {
        prefix: prefix
        for prefix in prefixes
        if by_split and prefix.lower() not in SPLIT_WORDS and (prefix in crowded or not splits_in(prefix))
    }


def _splits_of(relative: str) -> set[str]:
    """A part that is only a split's name, as `test/` and `test-01.csv` are, outweighs one such as `unit_test.csv`."""
    *folders, file_name = relative.split("/")
    stem = hub_prefix(file_name) or file_name.removesuffix(built_in_suffix(file_name))
    sure: set[str] = set()
    likely: set[str] = set()
    for folder in folders:
        key, is_partition, _ = folder.partition("=")
        if (not is_partition or key.lower() == "split") and len(named := splits_in(folder)) == 1:
            (sure if is_bare(folder) else likely).update(named)
    (sure if is_bare(stem) else likely).update(splits_in(stem))
    return sure or likely


def is_bare(part: str) -> bool:
    return all(word in SPLIT_WORDS or word in _FILLERS for word in _WORD.findall(part.lower()))
