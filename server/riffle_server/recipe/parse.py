"""Turns a recipe's text or dict into checked values. Every mistake is a RecipeError that gives its place."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from riffle import RecipeError
from riffle_server.recipe.document import MAX_BYTES, decode_text, load_text, load_values
from riffle_server.recipe.mixing import parse_epoch, parse_schedule
from riffle_server.recipe.node import Node
from riffle_server.recipe.sources import LIST_KEYS, SourceParser
from riffle_server.recipe.values import Change, Group, Recipe

_KEYS = (*LIST_KEYS, "seed", "mix", "by", "epoch", "schedule", "on_error", "accept_changes")
_KEYS_OF_MIX = {"temperature": "{temperature: 2}", "cap": "{temperature: 2, cap: 65_536}"}
_CHANGES: tuple[Change, ...] = ("weights", "sources", "data")
_UNITS: tuple[Literal["samples", "tokens"], ...] = ("samples", "tokens")
_OPENS_OBJECT = re.compile(r"(?:\s|(?://|#|```).*|/\*(?s:.*?)\*/)*+\{")  # after any comments, or a Markdown fence


def parse_recipe(data: Mapping[str, Any], base: str, name: str) -> Recipe:
    """`base` is the absolute folder or URL at which relative paths start."""
    return _recipe(Node(load_values(data, name), name), base, name)


def parse_recipe_text(raw: bytes, base: str, name: str, file_name: str) -> Recipe:
    """Parses YAML or JSON. Messages name `file_name` and the line."""
    return _recipe(Node(load_text(decode_text(raw), file_name), file_name), base, name)


def recipe_for_data(path: str) -> Recipe:
    """The recipe of one unnamed source. A relative path starts at the working folder."""
    base = "/" if path.startswith("/") else str(Path.cwd())
    recipe = parse_recipe({"sources": [path]}, base, "the path")
    name = recipe.sources[0].name
    source = replace(recipe.sources[0], place=f"source {name!r}")  # there is no recipe file to point into
    return replace(recipe, name=name, top=replace(recipe.top, members=(source,), place=source.place))


def is_recipe_text(raw: bytes) -> bool:
    """Whether this is a mapping with sources, as against a manifest or data. A broken recipe still is one."""
    text = decode_text(raw[:MAX_BYTES])
    key = rf"""["']?(?:{"|".join(LIST_KEYS)})["']?[ \t]*:"""
    if not re.search(key, text) or _is_json_data(text):
        return False
    try:
        document = load_text(text, "").value
    except RecipeError:
        return re.search(key if _OPENS_OBJECT.match(text) else rf"(?m)^{key}", text) is not None
    return isinstance(document, dict) and any(key in document for key in LIST_KEYS)


def _is_json_data(text: str) -> bool:
    """Whether the text is an array, or one object after another."""
    text = text.lstrip()
    if not text.startswith("{"):
        return text.startswith("[")
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return False
    return text[end:].lstrip().startswith("{")


def _recipe(node: Node, base: str, name: str) -> Recipe:
    _refuse_keys_of_mix(node)
    parser = SourceParser(base)
    fields = node.fields((*_KEYS, *parser.settings.keys_of("recipe")), "a recipe such as `sources: [{path: data/}]`")
    top = parser.group(node, fields, {})
    schedule = parse_schedule(entries, top) if (entries := fields.given("schedule")) else ()
    on_error = fields.given("on_error")
    is_counted = not any("scan" in source.stages for source in top.leaves())
    return Recipe(
        name,
        top,
        seed=seed.integer() if (seed := fields.given("seed")) else 0,
        by=by.choice(_UNITS) if (by := fields.given("by")) else None,
        epoch=parse_epoch(epoch) if (epoch := fields.given("epoch")) else "total" if is_counted else "endless",
        schedule=schedule,
        pack=next(top.leaves()).stages.get("pack"),
        skip_damaged=on_error is not None and on_error.choice(("raise", "skip")) == "skip",
        accept_changes=_changes(changes) if (changes := fields.given("accept_changes")) else frozenset(),
        notes=(*parser.notes, *_idle_scales(top, scheduled_mix=any(entry.mix for entry in schedule))),
    )


def _refuse_keys_of_mix(node: Node) -> None:
    for key, example in _KEYS_OF_MIX.items():
        if node.is_mapping and key in node.value:
            raise Node(node.value[key], node.file_name).error(f"`{key}` belongs under `mix`, as in `mix: {example}`.")


def _changes(node: Node) -> frozenset[Change]:
    if node.is_off or node.value == []:
        return frozenset()
    return frozenset(member.choice(_CHANGES) for member in node.one_or_more("a list such as [weights]"))


def _idle_scales(group: Group, scheduled_mix: bool = False) -> Iterator[str]:
    for member in group.members:
        if member.scale != 1 and group.mix.rule in ("weights", "equal", "round_robin") and not scheduled_mix:
            yield f"{member.place}: `scale` has no effect, since the shares of its list do not follow sizes."
        if isinstance(member, Group):
            yield from _idle_scales(member)
