"""Checks the options of formats, and spells them for the advice in messages."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from riffle import RecipeError
from riffle_server.formats.base import Format


def bad_option(format: Format, option: str, wanted: str) -> RecipeError:
    return RecipeError(f"option `{option}` of format {format.name} is {format.options[option]!r}. It must be {wanted}.")


def list_option(format: Format, option: str) -> list[str]:
    values = format.options.get(option, [])
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
        raise bad_option(format, option, "a list of strings")
    return list(values)


def flag_option(format: Format, option: str, default: bool) -> bool:
    if not isinstance(value := format.options.get(option, default), bool):
        raise bad_option(format, option, "true or false")
    return value


def choice_option(format: Format, option: str, *choices: str) -> str:
    """The first choice is the default."""
    if (value := format.options.get(option)) not in (None, *choices):
        raise bad_option(format, option, f"{', '.join(choices[:-1])} or {choices[-1]}")
    return value or choices[0]


def spelled(text: str) -> str:
    """As it can be pasted into a recipe."""
    is_plain = re.fullmatch(r"(?!(?i:true|false|null|yes|no|on|off)$)[A-Za-z_][\w.]*", text)
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def spelled_list(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(spelled, texts))}]"
