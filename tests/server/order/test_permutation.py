import math
from collections import Counter

import numpy as np
import pytest

from riffle_server.order.constants import SORT_LIMIT
from riffle_server.order.keys import hash_many, hash_one
from riffle_server.order.permutation import feistel, permutation


def is_even(counts):
    """Chi-square within five standard deviations of its mean, from above."""
    counts = np.asarray(counts).ravel()
    return ((counts - counts.mean()) ** 2 / counts.mean()).sum() < len(counts) + 5 * math.sqrt(2 * len(counts))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 17, 255, 256, 257, 5000])
def test_both_methods_permute_and_the_network_can_be_undone(size):
    indexes = np.arange(size)
    sent = feistel(7, size, indexes)

    assert sorted(permutation(7, size)) == sorted(sent) == list(range(size))
    assert feistel(7, size, sent, inverse=True).tolist() == list(range(size))


def test_the_network_stays_within_a_size_past_32_bits():
    size = 10**15 + 1
    indexes = np.arange(size - 1000, size)
    sent = feistel(3, size, indexes)

    assert len(set(sent)) == 1000 and 0 <= sent.min() < size // 50 and size * 0.98 < sent.max() < size
    assert (feistel(3, size, sent, inverse=True) == indexes).all()


def test_every_order_of_five_is_as_likely():
    orders = Counter(map(tuple, permutation(hash_many(1, np.arange(24_000)[:, None]), 5).tolist()))
    assert len(orders) == 120 and is_even(list(orders.values()))


@pytest.mark.parametrize(
    ("size", "order"),
    [
        (100_003, permutation),
        (SORT_LIMIT + 1, lambda key, size: feistel(key, size, np.arange(100_000))),
        (2**21, lambda key, size: feistel(key, size, np.arange(100_000))),
    ],
)
def test_a_place_tells_nothing_of_its_index_its_neighbour_or_the_next_pass(size, order):
    first, second = order(hash_one(5, 0), size), order(hash_one(5, 1), size)
    indexes = np.arange(len(first)) * size // len(first)

    for one, other in [(indexes, first), (first[:-1], first[1:]), (first[:-1024], first[1024:]), (first, second)]:
        assert is_even(np.bincount(one * 32 // size * 32 + other * 32 // size))
        assert is_even(np.bincount(one % 32 * 32 + other % 32))
    assert not is_even(np.bincount(indexes[:-1] * 32 // size * 32 + indexes[1:] * 32 // size))
