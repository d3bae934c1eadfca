"""Loads YAML, JSON or Python values into a tree that remembers lines and spellings.

The tree is built from the parser's events, so no tag ever constructs an object, and limits hold before anything
expands. PyYAML's own composer would also refuse an anchor that is defined again, which YAML allows. No message here
quotes the text, since any line may hold a secret.
"""

from __future__ import annotations

import codecs
import json
import numbers
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import yaml

from riffle import RecipeError
from riffle_server.recipe.encoding import byte_order_mark, detect_encoding

MAX_BYTES = 64 << 20
MAX_DEPTH = 40
MAX_VALUES = 2_000_000  # once aliases are expanded; a long text counts as several

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_DIGITS = r"(?:0|[1-9](?:_?[0-9]){0,40})"  # no leading zeros: 007 is a code
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_DECIMAL = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_QUOTE = "Put quotes around text that starts with one of * ! & > | % @ { [ or that holds a colon and a space."
# Web pages and word processors leave these spaces, which YAML takes for text.
_ODD_SPACES = "\xa0\u2002\u2003\u2007\u2009\u200a\u200b\u202f\u3000"
_ODD_SPACE = re.compile(f"[{_ODD_SPACES}]")
_MEANT_AS_SYNTAX = re.compile(f"(?:^-?|:)[{_ODD_SPACES}]|[{_ODD_SPACES}]#")
_CURLY_QUOTES = tuple("\u2018\u201a\u201c\u201e")
_TOO_DEEP = f"it nests more than {MAX_DEPTH} levels deep. Flatten it."
_TOO_MANY = f"it holds more than {MAX_VALUES:,} values once repeats are written out. Put long lists in manifests."


@dataclass(frozen=True, slots=True)
class Item:
    value: Any  # a dict or list of items, or a scalar
    text: str = ""  # a scalar as it was spelled
    line: int = 0  # 0 where there is no file
    size: int = 1
    depth: int = 0
    is_quoted: bool = False


def decode_text(raw: bytes) -> str:
    """The text of a recipe or manifest, however an editor saved it, with lines that end in a line feed."""
    raw = raw.removeprefix(codecs.BOM_UTF8)  # an editor may have saved the rest in another encoding
    text = raw.decode(byte_order_mark(raw)[1] or detect_encoding(raw) or "cp1252", "replace")
    return re.sub(r"\r+\n?", "\n", text).lstrip("\ufeff").rstrip("\x1a")


def load_text(text: str, file_name: str) -> Item:
    if len(text) > MAX_BYTES:
        raise RecipeError(f"{file_name}: it is larger than {MAX_BYTES >> 20} MiB. Put long lists in manifests.")
    try:
        return _Composer(text, file_name).document()
    except yaml.YAMLError as error:
        problem = _syntax_error(error, text, file_name)
    try:  # YAML parsers refuse some valid JSON, such as escaped emoji
        return load_values(json.loads(text, object_pairs_hook=_without_repeats), file_name)
    except (ValueError, RecursionError):
        raise problem from None


def load_values(data: Any, name: str) -> Item:
    count = 0

    def convert(value: Any, depth: int) -> Item:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise RecipeError(f"{name}: {_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY}")
        if isinstance(value, Mapping):
            return Item({str(key): convert(inner, depth + 1) for key, inner in value.items()})
        if isinstance(value, list | tuple | set | frozenset):
            members = value if isinstance(value, list | tuple) else sorted(value, key=repr)
            return Item([convert(inner, depth + 1) for inner in members])
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
            value = int(value)
            if value.bit_length() > 256:
                raise RecipeError(f"{name}: it holds a number of {value.bit_length()} bits. Use a smaller one.")
        text = str(value).lower() if isinstance(value, bool) else str(value)
        return Item(value, text, is_quoted=isinstance(value, str))

    return convert(data, 0)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return mapping


def _syntax_error(error: yaml.YAMLError, text: str, file_name: str) -> RecipeError:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        control = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        line = text.count("\n", 0, control.start() if control else 0) + 1
        return RecipeError(f"{file_name} line {line}: it holds a control character. Save it as plain UTF-8 text.")
    line = error.problem_mark.line + 1
    if "nesting depth" in (error.problem or ""):  # newer parsers have a limit of their own, and look ahead
        return RecipeError(f"{file_name} line {line}: {_TOO_DEEP}")
    problem = re.sub(r"(?<=character) ['\"].*|, but (found|got) .*| '!.*", "", error.problem or "")
    if error.context_mark is not None and error.context_mark.line + 1 != line:
        problem += f", in what starts on line {error.context_mark.line + 1}"
    written = "".join(text.split("\n")[line - 1 : line])
    if re.match(r" *\t", written):
        fix = "Indent with spaces, not tabs."
    elif "escape" in problem or "hex" in problem:
        fix = "Write paths with /, or put text that holds backslashes in single quotes."
    elif written.startswith("```"):
        fix = "Remove the lines of ``` that were copied with it."
    elif any(each.lstrip().startswith(("//", "/*")) for each in text.split("\n")[:line]):
        fix = "Start a comment with #, not with // or /*."
    elif odd_spaces := _odd_spaces(text, 1, line):
        fix = odd_spaces[-1]  # the parser may stumble some lines later
    else:
        fix = f"Check the indentation and the brackets. {_QUOTE}"
    return RecipeError(f"{file_name} line {line}: this is not valid YAML or JSON ({problem}). {fix}")


def _odd_spaces(text: str, first: int, last: int) -> list[str]:
    """What to say about each of these lines that has one."""
    return [
        f"Line {number} has the {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X}), as text copied from a "
        "web page does. Replace it with a plain space."
        for number, line in enumerate(text.split("\n")[first - 1 : last], first)
        if not line.lstrip(" ").startswith("#") and (found := _ODD_SPACE.search(line))
    ]


class _Composer:
    def __init__(self, text: str, file_name: str) -> None:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        self._events: Iterator[Any] = yaml.parse(text, Loader=loader)
        self._text = text
        self._file_name = file_name
        self._anchors: dict[str, Item] = {}

    def document(self) -> Item:
        found = Item(None, line=1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                item = self._item(event, 0)
                if item.value is None:
                    continue
                if found.value is not None:
                    raise self._error(item.line, "a second document starts here. Keep one in each file.")
                found = item
        return found

    def _error(self, line: int, message: str) -> RecipeError:
        return RecipeError(f"{self._file_name} line {line}: {message}")

    def _item(self, event: Any, depth: int) -> Item:
        line = event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise self._error(line, _TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, f"an alias names no anchor that is complete by here. {_QUOTE}")
            return self._anchors[event.anchor]
        if event.tag is not None and event.tag not in _STANDARD_TAGS:
            raise self._error(line, f"YAML tags are not read. {_QUOTE}")
        if isinstance(event, yaml.ScalarEvent):
            item = _scalar(event.value if event.style else self._unquoted(event, line), event, line)
        else:
            item = self._collection(event, line, depth)
        if event.anchor is not None:
            self._anchors[event.anchor] = item
        return item

    def _unquoted(self, event: Any, line: int) -> str:
        """The text, unless it has taken in what only looks like a space or a quote."""
        text: str = event.value
        if text.isascii():
            return text
        if _MEANT_AS_SYNTAX.search(text):
            fixes = _odd_spaces(self._text, line, event.end_mark.line + 1)
            raise self._error(line, " ".join(["YAML takes only a plain space for a space.", *fixes[:1]]))
        if text.startswith(_CURLY_QUOTES):
            raise self._error(line, "a curly quote would be part of the text. Use plain quotes, instead or around it.")
        return text.rstrip(_ODD_SPACES)

    def _collection(self, start: Any, line: int, depth: int) -> Item:
        members, size = [], 1
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            members.append(self._item(event, depth + 1))
            size += members[-1].size
            if size > MAX_VALUES:
                raise self._error(line, _TOO_MANY)
        height = 1 + max((member.depth for member in members), default=0)
        if height > MAX_DEPTH:
            raise self._error(line, _TOO_DEEP)
        value = members if isinstance(start, yaml.SequenceStartEvent) else self._mapping(members)
        return Item(value, "", line, size, height)

    def _mapping(self, members: list[Item]) -> dict[str, Item]:
        own: dict[str, Item] = {}
        for key, item in zip(members[::2], members[1::2], strict=True):
            if isinstance(key.value, dict | list):
                raise self._error(key.line, f"a key must be plain text. {_QUOTE}")
            if key.text in own:
                first = own[key.text].line
                raise self._error(key.line, f"{quoted_key(key.text)} was already given on line {first}. Keep one.")
            own[key.text] = replace(item, line=key.line)
        if (merge := own.pop("<<", None)) is None:
            return own
        merged: dict[str, Item] = {}
        for parent in reversed(merge.value) if isinstance(merge.value, list) else [merge]:
            if not isinstance(parent.value, dict):
                raise self._error(merge.line, "<< must be followed by the alias of a mapping, as in `<<: *common`.")
            merged |= parent.value
        return merged | own


def quoted_key(key: str) -> str:
    """A key for a message. With the space after its colon missing, a key holds its value, which may be secret."""
    return repr(re.sub(r"(?s)([:=]).+", r"\1...", key)[:60])


def _scalar(text: str, event: Any, line: int) -> Item:
    value: Any = text
    if not event.style and not (event.tag or "").endswith(":str"):
        if text.lower() in _WORDS:
            value = _WORDS[text.lower()]
        elif _INTEGER.fullmatch(text):
            value = int(text)
        elif _DECIMAL.fullmatch(text):
            value = float(text)
    return Item(value, text, line, 1 + len(text) // 64, is_quoted=bool(event.style))
