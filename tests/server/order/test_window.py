import random
from itertools import islice

import numpy as np
import pytest

from riffle_server.order.constants import SORT_LIMIT
from riffle_server.order.window import ROW_BITS, ROW_MASK, SharedBlocks, source_order
from tests.promises import reference

WINDOWS = [0, 1, 2, 5, 16, 17, 33, 40, 100]
FIRST_BLOCK = 7


def shape(window):
    rng = random.Random(window)
    blocks = [rng.choice([1, 2, 30]) for _ in range(rng.randint(41, 60))]
    return rng, blocks, source_order(3, "a", np.array(blocks), window, FIRST_BLOCK)


@pytest.mark.parametrize("window", WINDOWS)
def test_draws_asked_for_in_any_order_equal_the_walk(window):
    rng, blocks, order = shape(window)
    walked = list(islice(reference.source_rows(3, reference.Source("a", blocks, window)), 3 * order.size))
    starts = np.cumsum([0, *blocks])

    for first, last in [*(sorted(rng.sample(range(len(walked)), 2)) for _ in range(8)), (0, len(walked))]:
        addresses = order.addresses(first, last)
        assert (starts[(addresses >> ROW_BITS) - FIRST_BLOCK] + (addresses & ROW_MASK)).tolist() == walked[first:last]


@pytest.mark.parametrize("window", WINDOWS)
def test_no_more_blocks_than_the_window_are_open_and_all_are_announced(window):
    _, blocks, order = shape(window)
    start = 10**12 * order.size
    addresses = order.addresses(start, start + order.size).tolist()
    assert len(set(addresses)) == order.size

    left = {}
    for draw, address in enumerate(addresses, start):
        block = address >> ROW_BITS
        left[block] = left.get(block, blocks[block - FIRST_BLOCK]) - 1
        ((number, announced),) = order.blocks_in_use(draw, draw)
        assert set(left) <= set(announced.tolist()) and len(announced) <= max(window, 1) and number == 10**12
        left = {each: count for each, count in left.items() if count}


@pytest.mark.parametrize("window", WINDOWS)
def test_a_sample_leads_back_to_its_draw(window):
    _, _, order = shape(window)
    draws = [*range(2 * order.size, 3 * order.size, 31), 3 * order.size - 1]
    assert [order.draw_of(2, int(order.addresses(draw, draw + 1)[0])) for draw in draws] == draws


def test_a_source_too_large_to_sort_gives_each_sample_once_in_a_new_order():
    order = source_order(0, "a", np.array([SORT_LIMIT // 2, 11, SORT_LIMIT // 2]), 3)
    addresses = order.addresses(0, order.size + 1000)
    first, second = addresses[: order.size], addresses[order.size :]

    unshuffled = source_order(0, "a", np.array([SORT_LIMIT // 2, 11, SORT_LIMIT // 2]), 0)
    assert (np.sort(first) == unshuffled.addresses(0, order.size)).all()
    assert (first[:1000] != second).sum() > 990
    assert order.draw_of(1, int(second[123])) == order.size + 123


def test_a_sliding_window_leaves_no_trace_of_the_order_within_blocks():
    addresses = source_order(0, "a", np.full(64, 1000), 16).addresses(0, 64_000)
    blocks, rows = addresses >> ROW_BITS, addresses & ROW_MASK

    assert (blocks[1:] == blocks[:-1]).mean() < 0.1
    assert abs(np.corrcoef(rows[1:], rows[:-1])[0, 1]) < 0.02
    assert all(abs(np.corrcoef(rows[blocks == block], np.arange(1000))[0, 1]) < 0.15 for block in range(64))


def test_seeds_and_names_each_give_another_order():
    orders = [source_order(seed, name, np.array([50]), 1).addresses(0, 100) for seed in (0, 1) for name in "ab"]
    assert len({tuple(order[first : first + 50]) for order in orders for first in (0, 50)}) == 8


@pytest.mark.parametrize("window", WINDOWS)
def test_a_member_that_many_blocks_lack_equals_the_walk_and_leads_back_to_its_draws(window):
    rng = random.Random(window)
    sizes = np.array([rng.choice([0, 0, 0, 1, 2, 9]) for _ in range(rng.randint(41, 60))])
    blocks = np.flatnonzero(sizes)
    firsts = ((blocks + FIRST_BLOCK) << ROW_BITS) + 5
    order = SharedBlocks(3, "a", len(sizes)).member_order("a/x", blocks, sizes[blocks], firsts, window)
    rows = [first + row for first, size in zip(firsts, sizes[blocks], strict=True) for row in range(size)]
    walk = reference.source_rows(3, reference.Source("a/x", sizes.tolist(), window, "a"))

    addresses = order.addresses(0, 2 * order.size).tolist()
    assert addresses == [rows[row] for row in islice(walk, 2 * order.size)]
    for draw, address in enumerate(addresses):
        ((number, announced),) = order.blocks_in_use(draw, draw)
        given = order.given(draw)
        assert order.draw_of(number, address) == draw
        assert address >> ROW_BITS in announced and len(announced) <= max(window, 1)
        assert given.at(np.arange(len(given))).tolist() == sorted(addresses[number * order.size : draw])
