"""Which rows `splits` and `limit` keep, slowly and obviously. It shares only the keyed hash with the server.

A row is (path, number in its file, its values).
"""

import hashlib
import json
from fractions import Fraction

from riffle_server.order.keys import hash_one, key


def rows_in(folder):
    """Of small JSON Lines files, no two of them equal."""
    paths = sorted(folder.iterdir())
    return [(path, at, json.loads(line)) for path in paths for at, line in enumerate(path.read_text().splitlines())]


def in_split(rows, shares, split, by):
    before = sum(share for name, share in shares.items() if name < split)
    low, high = (int(Fraction(edge, sum(shares.values())) * 2**62) for edge in (before, before + shares[split]))
    return [row for row in rows if low <= _split_hash(*row, by) >> 2 < high]


def limited(rows, limit):
    count = limit if isinstance(limit, int) else max(1, (len(rows) * int(limit[:-1]) + 50) // 100)
    lowest = sorted(rows, key=lambda row: hash_one(key("limit", _content(row[0]), 0), row[1]))[:count]
    return [row for row in rows if row in lowest]


def _split_hash(path, number, values, by):
    if by == "content":
        return hash_one(key("split", _content(path)), number)
    for name in by["column"].split("."):
        values = (json.loads(values) if isinstance(values, str) else values)[name]
    text = str(values).encode()
    return hash_one(sum(hash_one(key("split by column"), at * 256 + byte) for at, byte in enumerate(text)), len(text))


def _content(path):
    data = path.read_bytes()
    return hashlib.sha256(len(data).to_bytes(8, "little") + data).hexdigest()[:32]
