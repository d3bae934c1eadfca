"""How commands print: safely for any terminal, locale and pipe."""

from __future__ import annotations

import codecs
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any
from unicodedata import category, east_asian_width

import click

from riffle_server.storage.secrets import redact

# What a terminal acts on, what reorders the text around it, and what cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def json_line(value: Any) -> str:
    """UTF-8 where the output takes it, and otherwise ASCII, so that it is valid in any locale."""
    is_utf8 = codecs.lookup(sys.stdout.encoding).name == "utf-8"
    return printable(json.dumps(value, ensure_ascii=not is_utf8, allow_nan=False))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        click.echo(printable(redact(note)), err=True)


def print_lines(lines: Iterable[str]) -> None:
    """Ends the command quietly if the reader has gone, as `head` does when it has enough."""
    text = "".join(f"{line}\n" for line in lines)
    try:
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more when it exits
        sys.exit(0)
    except OSError as error:
        raise click.ClickException(f"the output cannot be written ({error.strerror}).") from None


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """`align` has "<" or ">" for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, side: str, width: int) -> str:
        room = " " * (width - _width(cell))
        return cell + room if side == "<" else room + cell

    return ["  ".join(map(padded, row, align, widths)).rstrip() for row in cells]


def _width(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    return sum(1 + (east_asian_width(each) in "WF") for each in text if category(each) != "Mn")
