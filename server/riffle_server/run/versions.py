"""Which order version a recipe needs, and which reading of its files a run keeps.

Order version 1 is all that release 1.0 can compute. A later key, format or format option gives checkpoints of
version 2, which such a server refuses instead of resuming another order.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass, replace

from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.formats.registry import is_built_in
from riffle_server.order.constants import ORDER_VERSION
from riffle_server.recipe.values import Group, Recipe, Source

NEWEST_ORDER_VERSION = 2

# The fields that recipes had in 1.0, by class. A field that is added later needs no entry here.
_VERSION_1_FIELDS = {
    "Recipe": "name top seed by epoch schedule pack skip_damaged accept_changes notes",
    "Group": "key name members mix weight scale place",
    "Source": "key name paths weight scale format shuffle stages expect_rows expect_tokens storage place as_released",
    "Mix": "rule temperature cap budget max_passes",
    "ScheduleEntry": "at weights mix place",
    "Shuffle": "enabled window",
    "Splits": "shares by",
    "Pack": "length column method too_long shift eos pad",
    "Tokenize": "tokenizer column",
    "Condition": "column operator value",
    "Template": "column literals fields",
    "FormatChoice": "name options",
}
_VERSION_1_STAGES = {"splits", "where", "template", "tokenize", "columns", "pack"}
_VERSION_1_CHOICES = {("Splits", "by"): ("hash", "range"), ("Pack", "too_long"): ("split", "truncate", "error")}
_TEXT_OPTIONS = "encoding max_window"
_CSV_OPTIONS = f"delimiter quote header skip_rows column_names types decimal nulls {_TEXT_OPTIONS}"
# The built-in formats of 1.0, with their options.
_VERSION_1_FORMATS = {
    **dict.fromkeys(("parquet", "arrow", "megatron", "fast_llm"), ""),
    **dict.fromkeys(("jsonl", "json"), f"ignore {_TEXT_OPTIONS}"),
    **dict.fromkeys(("csv", "tsv"), _CSV_OPTIONS),
    "text": f"by {_TEXT_OPTIONS}",
    "tokens": "dtype eos bos",
    "hdf5": "datasets strings",
    "npy": "column",
    "npz": "arrays",
    "webdataset": "decode",
    "mds": "parse_numbers",
}


def order_version(recipe: Recipe, snapshots: Iterable[Snapshot]) -> int:
    """The snapshots tell the formats, which a recipe need not name."""
    is_released = all(source.stages.keys() <= _VERSION_1_STAGES for source in recipe.sources) and _is_version_1(recipe)
    shards = (each.shard.listed for snapshot in snapshots for each in snapshot.reader.shards)
    return ORDER_VERSION if is_released and all(map(_was_readable, shards)) else NEWEST_ORDER_VERSION


def _was_readable(shard: ListedShard) -> bool:
    name, options = shard.format.name, shard.format.options
    if name not in _VERSION_1_FORMATS:
        return not is_built_in(name)  # a plug-in is the same under both
    is_newly_compressed = name not in ("webdataset", "mds") and shard.name.lower().endswith((".xz", ".bz2"))
    return options.keys() <= set(_VERSION_1_FORMATS[name].split()) and not shard.revision and not is_newly_compressed


def _is_version_1(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_version_1, value))
    if isinstance(value, Mapping):
        return all(map(_is_version_1, value.values()))
    if not is_dataclass(value):
        return True
    kind = type(value).__name__
    for field in fields(value):
        setting = getattr(value, field.name)
        if not field.compare or setting == field.default:
            continue
        is_known = field.name in _VERSION_1_FIELDS.get(kind, "").split()
        if not (is_known and setting in _VERSION_1_CHOICES.get((kind, field.name), [setting])):
            return False
        if not _is_version_1(setting):
            return False
    return kind in _VERSION_1_FIELDS


def read_as_released(recipe: Recipe, keys: Collection[str]) -> Recipe:
    """The recipe, with the sources of these keys read as release 1.0 read them."""

    def marked(group: Group) -> Group:
        members = (
            replace(member, as_released=member.key in keys) if isinstance(member, Source) else marked(member)
            for member in group.members
        )
        return replace(group, members=tuple(members))

    return replace(recipe, top=marked(recipe.top))
