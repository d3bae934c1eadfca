"""A value of a recipe together with its place, read as the type that its key calls for."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

from riffle import RecipeError
from riffle_server.recipe.document import Item, quoted_key

Choice = TypeVar("Choice", bound=str)

_NUMBER = re.compile(r"([-+]?(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?|[0-9]+/[0-9]+)\s*(%?)")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST = 10**30


def parse_number(text: str) -> Fraction | None:
    """The exact value of 0.6, 60%, 1e6, 1_000 or 1/3."""
    match = _NUMBER.fullmatch(text.strip()) if len(text) < 100 else None
    try:
        return Fraction(match[1]) / (100 if match[2] else 1) if match else None
    except (ValueError, ZeroDivisionError):
        return None


def normal_name(name: str) -> str:
    """A source's name seeds its shuffle, so it must not depend on how an editor composes accents."""
    return unicodedata.normalize("NFC", name.strip())


def suggestion(word: str, known: Iterable[str]) -> str:
    """The start of a fix, such as "Did you mean 'weight'? ", or nothing."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word[:200].lower(), by_lower, n=1)
    return f"Did you mean {by_lower[nearest[0]]!r}? " if nearest else ""


def some(names: Sequence[str], most: int = 1) -> str:
    """The first names for a message, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


@dataclass(frozen=True, slots=True)
class Node:
    item: Item
    file_name: str
    key: str = ""  # such as "sources[1].weight"

    @property
    def value(self) -> Any:
        return self.item.value

    @property
    def place(self) -> str:
        line = f" line {self.item.line}" if self.item.line else ""
        return f"{self.file_name}{line}, {self.key}" if self.key else f"{self.file_name}{line}"

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, dict)

    @property
    def is_list(self) -> bool:
        return isinstance(self.value, list)

    @property
    def is_off(self) -> bool:
        """Whether it is null or false, which turns off what would be inherited."""
        return self.value is None or _FLAGS.get(self.item.text.lower()) is False

    def error(self, message: str) -> RecipeError:
        return RecipeError(f"{self.place}: {message}")

    def expected(self, what: str, fix: str = "") -> RecipeError:
        if self.is_mapping or self.is_list:
            found = ("a" if self.value else "an empty") + (" mapping" if self.is_mapping else " list")
        else:
            found = "nothing" if self.value is None else repr(self.item.text[:60])
        return self.error(f"expected {what}, but found {found}. {fix}".rstrip())

    def entries(self, what: str) -> dict[str, Node]:
        """A mapping with keys of the user's choice, and at least one."""
        if not self.is_mapping or not self.value:
            raise self.expected(what)
        prefix = f"{self.key}." if self.key else ""
        return {key: Node(item, self.file_name, prefix + key[:60]) for key, item in self.value.items()}

    def fields(self, known: Collection[str], what: str, required: Collection[str] = ()) -> Fields:
        """A mapping with known keys."""
        fields = Fields(self.entries(what))
        for key, node in fields.items():
            if key not in known:
                fix = "Put a space after the colon. " if ":" in key else suggestion(key, known)
                raise Node(node.item, self.file_name, self.key).error(
                    f"unknown key {quoted_key(key)}. {fix}The keys here are: {', '.join(known)}."
                )
        for key in required:
            if key not in fields:
                raise self.error(f"`{key}` is missing. Write {what}.")
        return fields

    def members(self, what: str) -> list[Node]:
        """A list of at least one member."""
        if not self.is_list or not self.value:
            raise self.expected(what)
        return [Node(item, self.file_name, f"{self.key}[{index}]") for index, item in enumerate(self.value)]

    def one_or_more(self, what: str) -> list[Node]:
        return self.members(what) if self.is_list else [self]

    def text(self, what: str) -> str:
        """The spelling, so that a name such as `no`, `007` or `1.10` stays as it was written."""
        if self.is_mapping:
            raise self.expected(what, "Put quotes around text that starts with a brace or holds a colon.")
        if not isinstance(self.value, str | int | float) or not self.item.text or "\0" in self.item.text:
            raise self.expected(what)
        return self.item.text

    def choice(self, choices: Collection[Choice], others: str = "") -> Choice:
        word = re.sub(r"[-\s]+", "_", self.item.text.strip().lower())
        for choice in choices:
            if word == choice:
                return choice
        raise self.expected(f"one of {', '.join(choices)}{others}", suggestion(word, choices))

    def flag(self, what: str = "true or false") -> bool:
        if (word := self.item.text.strip().lower()) not in _FLAGS:
            raise self.expected(what)
        return _FLAGS[word]

    def number(self, *, positive: bool = False) -> Fraction:
        what = "a number above 0" if positive else "a number that is 0 or more"
        number = parse_number(self.item.text)
        if number is None or number < 0 or (positive and number == 0):
            raise self.expected(what, self._comma_fix())
        if number and not Fraction(1, _LARGEST) <= number <= _LARGEST:
            raise self.expected("a number between 1e-30 and 1e30")
        return number

    def integer(self, least: int = 0, most: int = 2**63 - 1) -> int:
        number = None if "%" in self.item.text else parse_number(self.item.text)
        if number is None or number.denominator != 1 or number < least:
            raise self.expected(f"a whole number that is {least} or more", self._comma_fix())
        if number > most:
            raise self.expected(f"a whole number up to {most:,}")
        return int(number)

    def plain(self) -> Any:
        """Ordinary dicts, lists and scalars, for options that another layer checks."""
        if self.is_mapping:
            return {key: Node(item, self.file_name).plain() for key, item in self.value.items()}
        if self.is_list:  # lists hold names, such as a column called `no`
            members = (Node(item, self.file_name) for item in self.value)
            return [member.value if isinstance(member.value, str) else member.plain() for member in members]
        return _FLAGS.get(self.item.text.lower(), self.value)

    def _comma_fix(self) -> str:
        grouped = re.fullmatch(r"[0-9]+(?:[,.'\s][0-9]+)+%?", self.item.text) and not parse_number(self.item.text)
        return "Write decimals as 0.5, and thousands as 1000 or 1_000." if grouped else ""


class Fields(dict[str, Node]):
    def given(self, key: str) -> Node | None:
        """The key's value, unless the key is absent or null."""
        node = self.get(key)
        return None if node is None or node.value is None else node

    def one_of(self, *keys: str) -> tuple[str, Node] | None:
        """Whichever of some keys that exclude each other is given."""
        found = [(key, node) for key in keys if (node := self.given(key))]
        if len(found) > 1:
            raise found[1][1].error(f"`{found[0][0]}` and `{found[1][0]}` cannot both be given. Keep one.")
        return found[0] if found else None
