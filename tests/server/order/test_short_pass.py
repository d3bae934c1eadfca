import numpy as np
import pytest

from riffle_server.order.runs import Runs
from riffle_server.order.short_pass import ShortPass
from riffle_server.order.window import ROW_BITS, UNSHUFFLED, source_order

WINDOWS = [UNSHUFFLED, 1, 3, 20, 100]


def orders(window):
    """A whole order of 50 blocks, one whose pass 2 is short, and the samples of that pass."""
    rng = np.random.default_rng(window)
    whole = source_order(5, "a", rng.integers(1, 9, 50), window, first_block=7)
    samples = np.sort(whole.addresses(0, whole.size))
    kept = samples[(rng.random(len(samples)) < 0.6) & ((samples >> ROW_BITS) % 5 > 0)]
    short = ShortPass(whole, 2, Runs.of(kept), lambda _, sizes: source_order(5, "a", sizes, window))
    return whole, short, kept.tolist()


@pytest.mark.parametrize("window", WINDOWS)
def test_a_short_pass_gives_its_samples_once_and_later_passes_are_whole(window):
    whole, short, kept = orders(window)
    end = 3 * whole.size
    drawn = short.addresses(end - len(kept), end + whole.size).tolist()

    assert sorted(drawn[: len(kept)]) == kept
    assert drawn[len(kept) :] == whole.addresses(end, end + whole.size).tolist()
    for draw, address in enumerate(drawn, end - len(kept)):
        assert short.draw_of(draw // whole.size, address) == draw
        ((number, blocks),) = short.blocks_in_use(draw, draw)
        assert number == draw // whole.size and address >> ROW_BITS in blocks and len(blocks) <= (window or 1)
    assert {short.draw_of(2, address) for address in set(drawn) - set(kept)} == {None}


@pytest.mark.parametrize("window", WINDOWS)
def test_what_a_pass_has_given_is_what_its_draws_gave(window):
    whole, short, kept = orders(window)
    for order, first in ((whole, 2 * whole.size), (short, 3 * whole.size - len(kept)), (short, 3 * whole.size)):
        drawn = order.addresses(first, (first // whole.size + 1) * whole.size).tolist()
        for count in range(len(drawn)):
            given = order.given(first + count)
            assert given.at(np.arange(len(given))).tolist() == sorted(drawn[:count])
