"""What the commands that read a recipe in their own process share: flags, the scan and the output."""

from __future__ import annotations

import codecs
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any
from unicodedata import category, east_asian_width

import click

from riffle._progress import ScanBar
from riffle.v1 import riffle_pb2 as pb
from riffle_server.catalog.catalog import Catalog, Pin
from riffle_server.catalog.tasks import Progress
from riffle_server.engine.contents import Contents
from riffle_server.recipe.values import Recipe
from riffle_server.storage.secrets import redact

split_option = click.option("--split", default="train", show_default=True, help="The split to read.")
seed_option = click.option(
    "--seed", type=click.IntRange(-(1 << 63), (1 << 63) - 1), metavar="N", help="In place of the recipe's seed."
)

# What a terminal acts on, what reorders the text around it, and what cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def scan(
    catalog: Catalog, recipe: Recipe, split: str, evaluation: bool = False, pins: Mapping[str, Pin] | None = None
) -> Contents:
    """Shows progress while it lasts, and then the notes."""
    progress = Progress()
    with ThreadPoolExecutor(1) as pool, ScanBar() as bar:
        found = pool.submit(catalog.find, recipe, split, pins, evaluation=evaluation, progress=progress)
        try:
            while not wait([found], 0.25).done:
                bar.update(pb.Progress(activity=progress.activity, shards=progress.total, shards_done=progress.done))
        finally:
            progress.cancelled = not found.done()
    contents = Contents(recipe, split, found.result(), evaluation)
    print_notes(contents.notes)
    return contents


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
