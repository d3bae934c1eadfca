"""Sizes in bytes, as people write and read them."""

import re

from riffle import RecipeError
from riffle_server.recipe.node import parse_number

_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"([0-9._e+]+)\s*(?:([{_PREFIXES}])(i?))?(B?)", re.IGNORECASE)


def parse_size(text: str | int) -> int:
    """Bytes in "4096", "1.5GiB" or "500 MB". GB counts in thousands; GiB, Gi and G count in 1024s."""
    match = _SIZE.fullmatch(str(text).strip())
    number = parse_number(match[1]) if match else None
    if match and number is not None:
        _, prefix, binary, byte = match.groups()
        power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
        size = number * (1000 if byte and not binary else 1024) ** power
        if size < 2**63 and (prefix or size.denominator == 1):
            return int(size)
    raise RecipeError(f"{str(text)[:60]!r} is not a size. Write a number and a unit, such as 512MiB or 1.5GiB.")


def format_size(size: int) -> str:
    """A short form such as "1.5GiB", rounded to one decimal, which `parse_size` accepts."""
    amount, unit = float(size), "B"
    for prefix in _PREFIXES:
        if round(amount, 1) < 1024:
            break
        amount, unit = amount / 1024, f"{prefix}iB"
    return f"{amount:.1f}".removesuffix(".0") + unit
