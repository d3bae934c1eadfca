"""Turns sizes into shares, and shares into integer weights. No floats: their powers differ between libraries."""

import decimal
from collections.abc import Sequence
from fractions import Fraction

from riffle_server.order.constants import CYCLE, DECIMAL_DIGITS


def normalised(rates: Sequence[Fraction]) -> list[Fraction]:
    """Shares that sum to 1, or all 0 if the rates are."""
    total = sum(rates)
    return [rate / total if total else Fraction(0) for rate in rates]


def temperature_rates(sizes: Sequence[Fraction], temperature: Fraction, cap: Fraction | None) -> list[Fraction]:
    """min(size, cap) ** (1 / temperature), up to a common factor."""
    capped = [size if cap is None else min(size, cap) for size in sizes]
    largest = max(capped)
    if temperature == 1 or not largest:
        return capped
    context = decimal.Context(prec=DECIMAL_DIGITS, Emin=-300, rounding=decimal.ROUND_HALF_EVEN, traps=[])

    def as_decimal(number: Fraction) -> decimal.Decimal:
        return context.divide(decimal.Decimal(number.numerator), decimal.Decimal(number.denominator))

    return [Fraction(context.power(as_decimal(size / largest), as_decimal(1 / temperature))) for size in capped]


def unimax_rates(sizes: Sequence[Fraction], budget: Fraction, max_passes: Fraction) -> list[Fraction]:
    """Spreads the budget as evenly as it can while no source makes more than `max_passes` passes."""
    rates = [Fraction(0)] * len(sizes)
    for served, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        rates[index] = min(budget / (len(sizes) - served), max_passes * sizes[index])
        budget -= rates[index]
    return rates


def integer_weights(rates: Sequence[Fraction], sizes: Sequence[int] | None = None) -> tuple[int, ...]:
    """Shares of CYCLE; but the sizes themselves if the rates follow them, so that a cycle holds each sample once."""
    shares = normalised(rates)
    if sizes is not None:
        drawn_sizes = [size if share else 0 for size, share in zip(sizes, shares, strict=True)]
        if shares == normalised([Fraction(size) for size in drawn_sizes]):
            return tuple(drawn_sizes)
    # To the nearest, so that the last digit of a power cannot tip a share such as 1/4.
    return tuple(max(1, round(share * CYCLE)) if share else 0 for share in shares)
