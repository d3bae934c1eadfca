"""Finds, among a source's shards of today, those that a checkpoint was made on.

A new file can lengthen the names of the others: `part-0.jsonl` becomes `jan/part-0.jsonl` once there is a
`feb/part-0.jsonl`. Names decide the order and hashed splits, so the shards get back the names that they had.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from riffle_server.catalog.listing.finder import Found
from riffle_server.catalog.listing.listing import ListedShard, Listing, in_order
from riffle_server.catalog.listing.shard_names import name_parts

Shards = tuple[ListedShard, ...]
ShardFacts = Sequence[tuple[str, int, int, str]]  # name, size, rows and digest


def guessed_shards(listing: Listing, split: str, count: int) -> Iterator[Shards]:
    """The likely sets of `count` shards, where nothing but that number is known."""
    found, tried = listing.found[split], []
    if not 0 < count <= len(found):
        return
    by_path = {shard.file.path: shard for shard in found}
    by_name = [by_path[shard.file.path] for shard in listing.splits[split]]
    by_age = sorted(by_name, key=lambda shard: shard.file.modified)
    for chosen in (by_name[:count], by_age[:count], found[:count], found[-count:]):
        shards = listing.with_only(split, chosen)
        # A held-out split's names start with its own while they clash with train's, which they may not have then.
        bare = in_order(replace(shard, name=shard.name.removeprefix(f"{split}/")) for shard in shards)
        for candidate in (shards, bare) if split != "train" else (shards,):
            if candidate not in tried:
                tried.append(candidate)
                yield candidate


def recorded_shards(listing: Listing, split: str, facts: ShardFacts, digest: Callable[[ListedShard], str]) -> Shards:
    """Those of the recorded shards that are still there, under their recorded names."""
    listed = {shard.file.path: shard for shard in listing.splits[split]}

    @cache
    def by_ending(length: int) -> dict[str, list[Found]]:
        endings = defaultdict(list)
        for shard in listing.found[split]:
            if shard.relative.count("/") < length:
                endings["/".join(name_parts(shard)[-length:])].append(shard)
        return endings

    @cache
    def digest_at(path: str) -> str:
        return digest(listed[path])

    names: dict[str, str] = {}  # by path
    for name, size, _, content in facts:
        spellings = [name] if split == "train" else dict.fromkeys([name, name.removeprefix(f"{split}/")])
        files = [shard.file for each in spellings for shard in by_ending(each.count("/") + 1).get(each, ())]
        files = [file for file in files if file.path not in names]
        files.sort(key=lambda file: (file.size != size, listed[file.path].name != name, file.modified))
        alike = [file for file in files if file.size == size]
        if len(alike) > 1:
            files = [next((file for file in alike if digest_at(file.path) == content), alike[0])]
        if files:
            names[files[0].path] = name
    shards = listing.with_only(split, [shard for shard in listing.found[split] if shard.file.path in names])
    return in_order(replace(shard, name=names[shard.file.path]) for shard in shards)
