from fractions import Fraction

from riffle_server.order.constants import CYCLE
from riffle_server.order.shares import integer_weights, temperature_rates, unimax_rates


def fractions(*numbers):
    return [Fraction(number) for number in numbers]


def test_weights_that_follow_the_sizes_are_the_sizes():
    assert integer_weights(fractions(2, 0, 6), [10, 5, 30]) == (10, 0, 30)
    assert integer_weights(fractions(1, 0, 1), [10, 5, 30]) == (CYCLE // 2, 0, CYCLE // 2)


def test_no_weight_above_zero_rounds_to_nothing():
    assert integer_weights(fractions(1, "1e-30")) == (CYCLE, 1)


def test_the_last_digit_of_a_power_tips_no_share():
    assert integer_weights(temperature_rates(fractions(1, 9), Fraction(2), None)) == (CYCLE // 4, 3 * CYCLE // 4)


def test_extreme_temperatures_tend_to_the_largest_source_and_to_equal_shares():
    sizes = fractions(10**12, 1, 0)
    assert integer_weights(temperature_rates(sizes, Fraction(1, 10**9), None)) == (CYCLE, 0, 0)
    assert integer_weights(temperature_rates(sizes, Fraction(10**30), None)) == (CYCLE // 2, CYCLE // 2, 0)


def test_unimax_gives_small_sources_their_limit_and_the_others_equal_parts_of_the_rest():
    assert unimax_rates(fractions(1000, 10, 0, 500), Fraction(340), Fraction(4)) == [150, 40, 0, 150]
