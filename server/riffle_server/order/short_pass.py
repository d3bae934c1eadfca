"""A source's order in which one pass gives only some of its samples.

That pass takes the last of its usual draws, and the source starts at the first of those. So draw d still lies in pass
d div n, and all later passes are what they would have been.
"""

from collections.abc import Callable, Iterator

import numpy as np

from riffle_server.order.keys import Ints
from riffle_server.order.runs import Runs
from riffle_server.order.window import ROW_BITS, ROW_MASK, SourceOrder


class ShortPass:
    """It answers as a SourceOrder does."""

    def __init__(
        self, whole: SourceOrder, number: int, samples: Runs, order_of: Callable[[Ints, Ints], SourceOrder]
    ) -> None:
        """Pass `number` gives the addresses in `samples`, which is not empty.

        They are shuffled as a source of just these would be. `order_of` makes its order from the numbers and sizes of
        its blocks, with addresses that count those blocks from 0.
        """
        self.size, self._whole, self._number, self._samples = whole.size, whole, number, samples
        self._blocks = np.unique(samples.starts >> ROW_BITS)
        self._sizes = samples.count(self._blocks << ROW_BITS, (self._blocks + 1) << ROW_BITS)
        self._before = np.cumsum(self._sizes) - self._sizes
        self._short = order_of(self._blocks, self._sizes)
        self._end = (number + 1) * whole.size
        self._start = self._end - len(samples)
        self._shift = number * len(samples) - self._start  # from a draw here to that of the short order

    def addresses(self, first: int, last: int) -> Ints:
        if first >= self._end:
            return self._whole.addresses(first, last)
        short = self._short.addresses(first + self._shift, min(last, self._end) + self._shift)
        found = self._in_whole(short)
        return found if last <= self._end else np.append(found, self._whole.addresses(self._end, last))

    def blocks_in_use(self, first: int, last: int) -> Iterator[tuple[int, Ints]]:
        if first < self._end:
            low, high = (min(max(each, self._start), self._end - 1) + self._shift for each in (first, last))
            yield from ((self._number, self._blocks[each]) for _, each in self._short.blocks_in_use(low, high))
        if last >= self._end:
            yield from self._whole.blocks_in_use(max(first, self._end), last)

    def draw_of(self, number: int, address: int) -> int | None:
        if number != self._number:
            return self._whole.draw_of(number, address)
        if (rank := self._samples.rank_of(address)) is None:
            return None
        block = int(self._blocks.searchsorted(address >> ROW_BITS))
        return self._short.draw_of(number, block << ROW_BITS | rank - int(self._before[block])) - self._shift

    def given(self, draw: int) -> Runs:
        if draw >= self._end:
            return self._whole.given(draw)
        short = self._short.given(draw + self._shift)
        # No run spans two blocks. What lies between its ends here is either given or not in this pass.
        return self._samples.within(self._in_whole(short.starts), self._in_whole(short.stops - 1) + 1)

    def _in_whole(self, addresses: Ints) -> Ints:
        return self._samples.at(self._before[addresses >> ROW_BITS] + (addresses & ROW_MASK))
