"""Keyed permutations: a sort for sizes that can be held, and a Feistel network for those that cannot."""

import numpy as np

from riffle_server.order.constants import FEISTEL_ROUNDS
from riffle_server.order.keys import Hashes, Ints, hash_many, hash_one

_RADIX_SIZES = range(1 << 10, 1 << 16)


def sort_by_hash(hashes: Hashes, values: Ints, bits: int) -> Ints:
    """Sorts `values` (under 2**bits) along the last axis by the other bits of `hashes`, which it overwrites.

    Sorting one array is several times faster than argsort, and ties fall to the values, so every sort agrees.
    """
    low = np.uint64((1 << bits) - 1)
    hashes &= ~low
    hashes |= values.view(np.uint64)
    if hashes.size == hashes.shape[-1] and hashes.size in _RADIX_SIZES:
        # NumPy's quicksort is slow on some processors. A radix sort by the top bits leaves a merge sort little to do.
        hashes = hashes.take(np.argsort((hashes >> np.uint64(48)).astype(np.uint16).ravel(), kind="stable"), axis=-1)
        hashes.sort(axis=-1, kind="stable")
    else:
        hashes.sort(axis=-1)
    hashes &= low
    return hashes.view(np.int64)


def permutation(keys: int | Hashes, size: int) -> Ints:
    """0 to size - 1 in a keyed order. A column of keys gives one line for each."""
    counters = np.arange(size, dtype=np.int64)
    return sort_by_hash(hash_many(keys, counters), counters, size.bit_length())


def feistel(key: int, size: int, indexes: Ints, *, inverse: bool = False) -> Ints:
    """Where a keyed permutation of 0 to size - 1 sends each index, in constant memory."""
    result = _network(key, size, indexes.view(np.uint64), inverse)
    # The network permutes up to a power of two. Walking on along a cycle brings strays back within `size`.
    strays = np.flatnonzero(result >= np.uint64(size))
    while len(strays):
        result[strays] = _network(key, size, result[strays], inverse)
        strays = strays[result[strays] >= np.uint64(size)]
    return result.view(np.int64)


def _network(key: int, size: int, values: Hashes, inverse: bool) -> Hashes:
    bits = max(2, (size - 1).bit_length())
    shift = np.uint64(bits // 2)
    masks = [np.uint64((1 << width) - 1) for width in (bits // 2, bits - bits // 2)]
    halves = [values & masks[0], values >> shift]
    for number in range(FEISTEL_ROUNDS)[:: -1 if inverse else 1]:
        side = number % 2
        halves[side] ^= hash_many(hash_one(key, number), halves[1 - side]) & masks[side]
    joined: Hashes = halves[0] | (halves[1] << shift)
    return joined
