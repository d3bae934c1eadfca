"""The keys that a source inherits from its groups and the recipe. The nearest one replaces the others whole."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from riffle import RecipeError
from riffle_server.recipe.node import Fields, Node, parse_number
from riffle_server.recipe.sizes import parse_size
from riffle_server.recipe.values import FormatChoice, Shuffle

_FLAG_OPTIONS = "header decode parse_numbers"  # 1.0 took "no" for false here
_NAMING_OPTIONS = "arrays as_json column column_names datasets field files groups ignore nulls"
_CREDENTIALS = ("key", "secret", "token", "username", "password")


class Scope(NamedTuple):
    """What the parser of a key may use besides the key's value."""

    base: str  # where relative paths start
    inherited: Any  # the parsed value that this one replaces, or None
    notes: list[str]  # warnings for the user


Parser = Callable[[Node, Scope], Any]
Level = Literal["source", "recipe", "any"]  # where a key may stand. Groups take the keys of sources


class Settings:
    def __init__(self, base: str, notes: list[str]) -> None:
        # Stages plug into the parser, which knows none of them: each brings its keys, and parses their values.
        self._stages = resolve_name("riffle_server.stages.registry:STAGES")
        self._base, self._notes = base, notes
        self._parsers: dict[str, Parser] = {"format": _format, "shuffle": _shuffle, "storage": _storage}
        self._levels = {"format": "source", "shuffle": "any", "storage": "any"}
        for stage in self._stages:
            self._parsers |= stage.parsers()
            self._levels |= dict.fromkeys(stage.parsers(), stage.level)

    def keys_of(self, level: Level) -> list[str]:
        return [key for key, own in self._levels.items() if own in (level, "any")]

    def inherit(self, inherited: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
        """The checked settings by key, with those among `fields` in place of the inherited ones."""
        settings = dict(inherited)
        for key, node in fields.items():
            if key in self._parsers and node.value is None:
                settings.pop(key, None)
            elif key in self._parsers:
                settings[key] = self._parsers[key](node, Scope(self._base, inherited.get(key), self._notes))
        return settings

    def source_arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings as fields of Source."""
        stages = {each.key: options for each in self._stages if (options := each.options_in(settings)) is not None}
        return {key: settings[key] for key in ("format", "shuffle", "storage") if key in settings} | {"stages": stages}


def _shuffle(node: Node, scope: Scope) -> Shuffle:
    forms = "true, false, {window: 1GiB} or {window: all}"
    if not node.is_mapping:
        return Shuffle(node.flag(forms))
    window = node.fields(("window",), forms)["window"]
    text = window.text("a size such as 1GiB, or all")
    if text.strip().lower() == "all":
        return Shuffle(window="all")
    try:
        size = parse_size(text)
    except RecipeError as error:
        raise window.error(str(error)) from None
    if size == 0:
        raise window.error("a window cannot be empty. To read in order, write `shuffle: false`.")
    if parse_number(text) is not None:
        scope.notes.append(
            f"{window.place}: a window counts bytes, not samples, so this one holds {size:,} bytes. "
            f"Give a size such as 1GiB, or write {size}B to end this warning."
        )
    return Shuffle(window=size)


def _option(key: str, node: Node) -> Any:
    """A format's option. A word such as `no` is a flag, unless it is in quotes or the option holds names."""
    holds_names = key in _NAMING_OPTIONS.split()
    if holds_names and node.is_mapping:
        return {name: _option(key, Node(item, node.file_name)) for name, item in node.value.items()}
    is_text = holds_names or (node.item.is_quoted and key not in _FLAG_OPTIONS.split())
    return node.value if is_text and isinstance(node.value, str) else node.plain()


def _format(node: Node, scope: Scope) -> FormatChoice:
    what = "a format such as jsonl, or one with options such as {name: tokens, dtype: uint16}"
    if not node.is_mapping:
        return FormatChoice(node.text(what).strip().lower())
    entries = node.entries(what)
    name = entries.pop("name").text("a format such as jsonl").strip().lower() if "name" in entries else None
    options = {key: _option(key, entry) for key, entry in entries.items()}
    for key, value in options.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise entries[key].expected("text, a finite number, true, false, or a list of them") from None
    return FormatChoice(name, options)


def _storage(node: Node, scope: Scope) -> dict[str, Any]:
    # These messages quote nothing, since a slip can put a secret in a key as well as in a value.
    if not node.is_mapping or not all(key.isidentifier() for key in node.value):
        raise node.error("expected fsspec options such as {anon: true}, with a space after each colon.")
    options: dict[str, Any] = node.plain()
    for key in _CREDENTIALS:
        is_flag = key == "token" and isinstance(options.get(key), bool)  # whether to use the hub's saved login
        if isinstance(options.get(key), int | float) and not is_flag:  # a key made of digits is still text
            options[key] = node.value[key].text
    return options
