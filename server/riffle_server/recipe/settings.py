"""The keys that a source inherits from its groups and the recipe. The nearest one replaces the others whole."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from riffle import RecipeError
from riffle_server.recipe.node import Fields, Node
from riffle_server.recipe.paths import absolute, is_on_disk, is_url
from riffle_server.recipe.rows import parse_columns, parse_templates, parse_where
from riffle_server.recipe.sizes import parse_size
from riffle_server.recipe.splits import parse_split_by, parse_splits
from riffle_server.recipe.values import FormatChoice, Shuffle, Tokenize

RECIPE_SETTINGS = ("shuffle", "splits", "split_by", "tokenize", "storage")
SOURCE_SETTINGS = ("format", "where", "template", "columns", *RECIPE_SETTINGS)

_CREDENTIALS = ("key", "secret", "token", "username", "password")


def inherit(inherited: Mapping[str, Any], fields: Fields, base: str) -> dict[str, Any]:
    """The checked settings by key, with those among `fields` in place of the inherited ones."""
    parsers: dict[str, Callable[[Node], Any]] = {
        "format": _format,
        "where": parse_where,
        "template": parse_templates,
        "columns": parse_columns,
        "shuffle": _shuffle,
        "splits": parse_splits,
        "split_by": parse_split_by,
        "tokenize": lambda node: _tokenize(node, base),
        "storage": _storage,
    }
    settings = dict(inherited)
    for key, node in fields.items():
        if key in parsers and node.value is None:
            settings.pop(key, None)
        elif key in parsers:
            settings[key] = parsers[key](node)
    return settings


def source_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as fields of Source."""
    arguments = {"templates" if key == "template" else key: value for key, value in settings.items()}
    if (split_by := arguments.pop("split_by", None)) and arguments.get("splits"):
        arguments["splits"] = replace(arguments["splits"], by=split_by)
    return arguments


def _shuffle(node: Node) -> Shuffle:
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
    return Shuffle(window=size)


def _format(node: Node) -> FormatChoice:
    what = "a format such as jsonl, or one with options such as {name: tokens, dtype: uint16}"
    if not node.is_mapping:
        return FormatChoice(node.text(what).strip().lower())
    entries = node.entries(what)
    name = entries.pop("name").text("a format such as jsonl").strip().lower() if "name" in entries else None
    options = {key: entry.plain() for key, entry in entries.items()}
    for key, value in options.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise entries[key].expected("text, a finite number, true, false, or a list of them") from None
    return FormatChoice(name, options)


def _tokenize(node: Node, base: str) -> Tokenize | None:
    if node.is_off:
        return None
    fields = node.fields(
        ("tokenizer", "column", "special_tokens"), "{tokenizer: FILE or HUB NAME, column: text}", ("tokenizer",)
    )
    tokenizer = fields["tokenizer"].text("a tokenizer.json file or a hub name")
    path = absolute(tokenizer, base)
    if tokenizer.lower().endswith(".json") or tokenizer[0] in "./~" or is_url(tokenizer) or is_on_disk(path):
        tokenizer = path
    column, special = fields.given("column"), fields.given("special_tokens")
    name = column.text("the name of a column") if column else "text"
    return Tokenize(tokenizer, name, bool(special and special.flag()), special is not None)


def _storage(node: Node) -> dict[str, Any]:
    # These messages quote nothing, since a slip can put a secret in a key as well as in a value.
    if not node.is_mapping or not all(key.isidentifier() for key in node.value):
        raise node.error("expected fsspec options such as {anon: true}, with a space after each colon.")
    options: dict[str, Any] = node.plain()
    for key in _CREDENTIALS:
        if isinstance(options.get(key), int | float):  # a key made of digits is still text
            options[key] = node.value[key].text
    return options
