"""Tells the encoding of recipes, manifests and text shards."""

from __future__ import annotations

import codecs
import math
import re

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Latin letters, and then pairs of bytes up to the next one, so that no character is cut in two.
UNMARKED_UTF16 = re.compile(rb"(?s)(?:[^\0]\0){2}(?:(?:..){,2000}.\0)?|(?:\0[^\0]){2}(?:(?:..){,2000}\0.)?")


def byte_order_mark(data: bytes) -> tuple[bytes, str | None]:
    """The mark that `data` starts with, and the encoding that it states."""
    return next((each for each in _MARKS.items() if data.startswith(each[0])), (b"", None))


def detect_encoding(data: bytes) -> str | None:
    """For text with no mark: UTF-8, UTF-16 or Windows-1252, or None if it is none of these."""
    wide = UNMARKED_UTF16.match(data)
    if not wide and data.decode(errors="ignore").encode() == data:  # valid UTF-8 is never put to a guess
        return "utf-8"
    import charset_normalizer  # slow, and most runs never need it

    # With no threshold, since a list of prices in euros scores as messier than Russian read as Windows-1252.
    sample, candidates = (wide[0], ["utf_16_le", "utf_16_be"]) if wide else (data, ["cp1252"])
    best = charset_normalizer.from_bytes(sample, threshold=math.inf, cp_isolation=candidates).best()
    return codecs.lookup(best.encoding).name if best else None
