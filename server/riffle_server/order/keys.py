"""Keys and hashes: the only randomness in the order.

They are written here, in integers, because a library's generators may change between versions.
"""

import hashlib

import numpy as np
import numpy.typing as npt

from riffle_server.order.constants import GOLDEN, MULTIPLIERS

Ints = npt.NDArray[np.int64]
Hashes = npt.NDArray[np.uint64]

_MASK = (1 << 64) - 1
_GOLDEN, _FIRST, _SECOND = (np.uint64(number) for number in (GOLDEN, *MULTIPLIERS))
_30, _27, _31 = (np.uint64(bits) for bits in (30, 27, 31))


def key(*labels: int | str) -> int:
    """A 64-bit key for one purpose. Labels are hashed, never added: seed + pass would collide."""
    digest = hashlib.blake2b(digest_size=8)
    for label in labels:
        text = b"s" + label.encode("utf-8", "surrogatepass") if isinstance(label, str) else b"i%d" % label
        digest.update(len(text).to_bytes(4, "little") + text)
    return int.from_bytes(digest.digest(), "little")


def hash_one(base: int, counter: int) -> int:
    """Output number `counter` of the SplitMix64 sequence that starts at `base`. It also serves as a further key."""
    x = (base + (counter + 1) * GOLDEN) & _MASK
    x = ((x ^ (x >> 30)) * MULTIPLIERS[0]) & _MASK
    x = ((x ^ (x >> 27)) * MULTIPLIERS[1]) & _MASK
    return x ^ (x >> 31)


def hash_many(bases: int | Hashes, counters: Ints | Hashes) -> Hashes:
    """`hash_one` over arrays, which broadcast against each other."""
    starts = np.uint64((bases + GOLDEN) & _MASK) if isinstance(bases, int) else bases + _GOLDEN
    x: Hashes = counters.view(np.uint64) * _GOLDEN + starts
    shifted = x >> _30
    x ^= shifted
    x *= _FIRST
    x ^= np.right_shift(x, _27, out=shifted)
    x *= _SECOND
    x ^= np.right_shift(x, _31, out=shifted)
    return x
