"""Which order version a recipe needs, and which reading of its files a run keeps.

Order version 1 is all that release 1.0 can compute. A recipe that uses a later key gives checkpoints of version 2,
which such a server refuses instead of resuming another order.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass, replace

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


def order_version(recipe: Recipe) -> int:
    is_released = all(source.stages.keys() <= _VERSION_1_STAGES for source in recipe.sources) and _is_version_1(recipe)
    return ORDER_VERSION if is_released else NEWEST_ORDER_VERSION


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
