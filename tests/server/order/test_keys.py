import numpy as np

from riffle_server.order.keys import hash_many, hash_one, key


def test_the_hash_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [hash_one(1234567, counter) for counter in range(3)] == published


def test_hashing_arrays_equals_hashing_one_by_one():
    bases, counters = [0, 1, 2**63, 2**64 - 1], [0, 1, 2**40, 2**62]
    expected = [[hash_one(base, counter) for counter in counters] for base in bases]

    assert hash_many(np.array(bases, np.uint64)[:, None], np.array(counters)).tolist() == expected
    assert [hash_many(base, np.array(counters)).tolist() for base in bases] == expected


def test_labels_that_add_or_join_alike_give_different_keys():
    labels = [(1, 2), (2, 1), (3,), (12,), ("12",), ("1", "2"), ("1", 2), (-1, 2), ("", "12"), ("\ud800",)]
    assert len({key(*each) for each in labels}) == len(labels)
