"""Maps a source's draws to blocks and samples.

Invariant: in a source of n samples, draws p*n to (p+1)*n - 1 give each sample exactly once, and at no draw are more
than `window` blocks begun and unfinished. Any draw can be computed alone, so resuming replays nothing.

A sample is named by one integer, its address: block << ROW_BITS | its place in the block.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from riffle_server.order.constants import MAX_STRIPES, SORT_LIMIT
from riffle_server.order.keys import Ints, hash_many, hash_one, key
from riffle_server.order.permutation import feistel, permutation
from riffle_server.order.runs import Runs

ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1
UNSHUFFLED = 0  # as a window
_PAGE = 1 << 14  # draws computed together where the order has no rounds of its own
_FEW_SAMPLES = 1 << 10  # smaller sources are shuffled for several passes at once


class SourceOrder(ABC):
    """The endless order of one source. It keeps its latest work, and is not for two threads at once."""

    def __init__(self, source_key: int, block_sizes: Ints, firsts: Ints) -> None:
        """`firsts` has the address of its first sample in each of its blocks. The others there follow that one."""
        self._key = source_key
        self._sizes = block_sizes
        self._firsts = firsts
        self.size = int(block_sizes.sum())
        self._run_start, self._run = 0, np.empty(0, np.int64)

    def addresses(self, first: int, last: int) -> Ints:
        """The samples of draws `first` to `last`."""
        parts = []
        while True:
            if not 0 <= first - self._run_start < len(self._run):
                self._run_start, self._run = self._run_around(first)
            parts.append(self._run[first - self._run_start : last - self._run_start])
            first += len(parts[-1])
            if first >= last:
                return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def blocks_in_use(self, first: int, last: int) -> Iterator[tuple[int, Ints]]:
        """For each pass that draws `first` to `last` touch: its number, and the blocks that are open during them."""
        for number in range(first // self.size, last // self.size + 1):
            start = number * self.size
            blocks = self._open_blocks(number, max(first - start, 0), min(last - start, self.size - 1))
            yield number, self._firsts[blocks] >> ROW_BITS

    @abstractmethod
    def draw_of(self, number: int, address: int) -> int:
        """The draw at which a sample comes in pass `number`."""

    def all_samples(self) -> Runs:
        return Runs.of(self._firsts, self._sizes)

    def given(self, draw: int) -> Runs:
        """The samples that have come before `draw` in its pass. Only those of open blocks are worked out one by one."""
        number, offset = divmod(draw, self.size)
        finished, since = self._finished_blocks(number, offset)
        whole = Runs.of(self._firsts[finished], self._sizes[finished])
        draws = range(draw - offset + since, draw, SORT_LIMIT)
        return Runs.union([whole, *(Runs.of(self.addresses(each, min(each + SORT_LIMIT, draw))) for each in draws)])

    @abstractmethod
    def _finished_blocks(self, number: int, offset: int) -> tuple[Ints, int]:
        """Blocks whose samples all come before `offset` in the pass, and an offset before which no others do."""

    def _search(self, address: int, first: int, last: int) -> int:
        return first + int(np.flatnonzero(self.addresses(first, last) == address)[0])

    @abstractmethod
    def _run_around(self, draw: int) -> tuple[int, Ints]:
        """A run of addresses that includes that of `draw`, and the draw with which it starts."""

    @abstractmethod
    def _open_blocks(self, number: int, first: int, last: int) -> Ints: ...

    def _block_of(self, address: int) -> int:
        return int(self._firsts.searchsorted(address, side="right")) - 1

    def _samples_of(self, blocks: Ints) -> Ints:
        sizes = self._sizes[blocks]
        offsets = self._firsts[blocks] - (np.cumsum(sizes) - sizes)
        addresses: Ints = np.repeat(offsets, sizes) + np.arange(sizes.sum(), dtype=np.int64)
        return addresses


class _InOrder(SourceOrder):
    def __init__(self, source_key: int, block_sizes: Ints, firsts: Ints) -> None:
        super().__init__(source_key, block_sizes, firsts)
        self._starts = np.cumsum(block_sizes) - block_sizes

    def draw_of(self, number: int, address: int) -> int:
        block = self._block_of(address)
        return number * self.size + int(self._starts[block]) + address - int(self._firsts[block])

    def _run_around(self, draw: int) -> tuple[int, Ints]:
        start = draw - draw % _PAGE
        return start, self._address_of(np.arange(start, start + _PAGE, dtype=np.int64) % self.size)

    def _open_blocks(self, number: int, first: int, last: int) -> Ints:
        low, high = np.searchsorted(self._starts, [first, last], side="right")
        return np.arange(low - 1, high, dtype=np.int64)

    def _finished_blocks(self, number: int, offset: int) -> tuple[Ints, int]:
        block = self._open_blocks(number, offset, offset)[0]
        return np.arange(block, dtype=np.int64), int(self._starts[block])

    def _address_of(self, samples: Ints) -> Ints:
        blocks = np.searchsorted(self._starts, samples, side="right") - 1
        addresses: Ints = self._firsts[blocks] + samples - self._starts[blocks]
        return addresses


class _Perfect(_InOrder):
    """A source that fits its window: each pass is one permutation of all its samples."""

    def draw_of(self, number: int, address: int) -> int:
        start = number * self.size
        if self.size <= SORT_LIMIT:
            return self._search(address, start, start + self.size)
        sample = np.array([super().draw_of(0, address)], np.int64)
        return start + int(feistel(hash_one(self._key, number), self.size, sample, inverse=True)[0])

    def _run_around(self, draw: int) -> tuple[int, Ints]:
        number, offset = divmod(draw, self.size)
        if self.size > SORT_LIMIT:
            start = offset - offset % _PAGE
            page = np.arange(start, min(start + _PAGE, self.size), dtype=np.int64)
            return number * self.size + start, self._address_of(feistel(hash_one(self._key, number), self.size, page))
        passes = np.arange(number, number + max(1, _FEW_SAMPLES // self.size), dtype=np.int64)
        order = permutation(hash_many(self._key, passes[:, None]), self.size).ravel()
        return number * self.size, self._samples_of(self._open_blocks(number, 0, 0))[order]

    def _open_blocks(self, number: int, first: int, last: int) -> Ints:
        return np.arange(len(self._sizes), dtype=np.int64)


class _Pass(NamedTuple):
    blocks: Ints  # in the order in which they enter the window
    cohorts: Ints  # where each cohort begins among them, and then their number
    starts: Ints  # the draw with which each round starts


class _Sliding(SourceOrder):
    """A window slides over the pass's permuted blocks, one cohort of consecutive blocks at each tick.

    A cohort's permuted samples are dealt into stripes, and cohort c gives its stripe i at tick c + i. The stripes of
    one tick are a round, which is permuted again. The ticks during which the window fills are one round, and so are
    those during which it empties, so that the ends of a pass mix well too.
    """

    def __init__(self, source_key: int, block_sizes: Ints, firsts: Ints, window: int, blocks: int) -> None:
        """`blocks` counts those that the window slides over."""
        super().__init__(source_key, block_sizes, firsts)
        self._cohort_blocks = -(-window // MAX_STRIPES)
        self._stripes = window // self._cohort_blocks
        self._cohorts = -(-blocks // self._cohort_blocks)
        self._ticks = np.r_[0, self._stripes : self._cohorts + 1, self._cohorts + self._stripes]  # edges of the rounds
        self._pass = lru_cache(2)(self._lay_out_pass)
        self._cohort = lru_cache(self._stripes + 2)(self._permute_cohort)

    def draw_of(self, number: int, address: int) -> int:
        blocks, cohorts, starts = self._pass(number)
        cohort = int(cohorts.searchsorted(np.flatnonzero(blocks == self._block_of(address))[0], side="right")) - 1
        first, last = np.searchsorted(self._ticks, [cohort, cohort + self._stripes - 1], side="right")
        edges = number * self.size + np.append(starts, self.size)
        return self._search(address, int(edges[first - 1]), int(edges[last]))

    def _run_around(self, draw: int) -> tuple[int, Ints]:
        number, offset = divmod(draw, self.size)
        index, start = self._round_at(number, offset)
        first, last = self._ticks[index : index + 2].tolist()
        stripes = []
        for cohort in range(max(0, first - self._stripes + 1), min(last, self._cohorts)):
            samples = self._cohort(number, cohort)
            low, high = max(first - cohort, 0) * len(samples), min(last - cohort, self._stripes) * len(samples)
            stripes.append(samples[low // self._stripes : high // self._stripes])
        samples = np.concatenate(stripes)
        return number * self.size + start, samples[permutation(_key_for(self._key, number, 2, first), len(samples))]

    def _open_blocks(self, number: int, first: int, last: int) -> Ints:
        first_tick = self._ticks[self._round_at(number, first)[0]]
        end_tick = self._ticks[self._round_at(number, last)[0] + 1]
        oldest = max(0, first_tick - self._stripes + 1)
        return self._blocks_of(number, oldest, min(end_tick, self._cohorts))

    def _finished_blocks(self, number: int, offset: int) -> tuple[Ints, int]:
        starts = self._pass(number).starts
        oldest = max(0, int(self._ticks[self._round_at(number, offset)[0]]) - self._stripes + 1)
        return self._blocks_of(number, 0, oldest), int(starts[self._ticks.searchsorted(oldest, "right") - 1])

    def _round_at(self, number: int, offset: int) -> tuple[int, int]:
        starts = self._pass(number).starts
        index = int(np.searchsorted(starts, offset, side="right")) - 1
        return index, int(starts[index])

    def _blocks_of(self, number: int, first_cohort: int, end_cohort: int) -> Ints:
        blocks, cohorts, _ = self._pass(number)
        return blocks[cohorts[first_cohort] : cohorts[end_cohort]]

    def _permute_blocks(self, number: int) -> tuple[Ints, Ints]:
        """Its blocks in the order of a pass, and the rank of each among all that the window slides over."""
        blocks = permutation(_key_for(self._key, number, 0, 0), len(self._sizes))
        return blocks, np.arange(len(blocks), dtype=np.int64)

    def _lay_out_pass(self, number: int) -> _Pass:
        blocks, ranks = self._permute_blocks(number)
        cohorts = ranks.searchsorted(np.arange(self._cohorts + 1) * self._cohort_blocks)
        sizes = np.diff(np.append(0, np.cumsum(self._sizes[blocks]))[cohorts])
        dealt = np.zeros(self._cohorts + self._stripes + 1, np.int64)  # at tick t, in dealt[t + 1]
        for stripe in range(self._stripes):
            stripe_sizes = (stripe + 1) * sizes // self._stripes - stripe * sizes // self._stripes
            dealt[stripe + 1 : stripe + 1 + self._cohorts] += stripe_sizes
        return _Pass(blocks, cohorts, np.cumsum(dealt)[self._ticks[:-1]])

    def _permute_cohort(self, number: int, cohort: int) -> Ints:
        blocks = self._blocks_of(number, cohort, cohort + 1)
        if not len(blocks):
            return blocks
        samples = self._samples_of(blocks)
        return samples[permutation(_key_for(self._key, number, 1, cohort), len(samples))]


class _SlidingMember(_Sliding):
    """One member of a partition. Its window slides over all blocks of its source, in an order that the members share.

    So members that go through their passes at one pace need a block at about the same time, and it is read once.
    """

    def __init__(
        self, own_key: int, sizes: Ints, firsts: Ints, window: int, shared: SharedBlocks, blocks: Ints
    ) -> None:
        super().__init__(own_key, sizes, firsts, window, shared.count)
        self._shared, self._blocks = shared, blocks

    def blocks_in_use(self, first: int, last: int) -> Iterator[tuple[int, Ints]]:
        if last - first < self.size:
            return super().blocks_in_use(first, last)
        blocks = self._firsts >> ROW_BITS  # a rare member makes many passes, and each would permute all blocks
        return ((number, blocks) for number in range(first // self.size, last // self.size + 1))

    def _permute_blocks(self, number: int) -> tuple[Ints, Ints]:
        ranks = self._shared.ranks(number)[self._blocks]
        blocks = np.argsort(ranks)
        return blocks, ranks[blocks]


class SharedBlocks:
    """The blocks of a source that is divided into members."""

    def __init__(self, seed: int, source: str, count: int) -> None:
        self._seed, self._key, self.count = seed, key(seed, "source", source), count
        self.ranks = lru_cache(2)(self._rank_blocks)

    def member_order(self, member: str, blocks: Ints, block_sizes: Ints, firsts: Ints, window: int) -> SourceOrder:
        """`blocks` are the rising numbers of those that hold any of the member's samples."""
        member_key = key(self._seed, "source", member)
        if UNSHUFFLED < window < self.count:
            return _SlidingMember(member_key, block_sizes, firsts, window, self, blocks)
        return (_InOrder if window == UNSHUFFLED else _Perfect)(member_key, block_sizes, firsts)

    def _rank_blocks(self, number: int) -> Ints:
        ranks = np.empty(self.count, np.int64)
        ranks[permutation(_key_for(self._key, number, 0, 0), self.count)] = np.arange(self.count)
        return ranks


def source_order(seed: int, source: str, block_sizes: Ints, window: int, first_block: int = 0) -> SourceOrder:
    """`window` counts blocks. Addresses number the blocks from `first_block`, which has no effect on the order."""
    source_key, firsts = key(seed, "source", source), (first_block + np.arange(len(block_sizes))) << ROW_BITS
    if UNSHUFFLED < window < len(block_sizes):
        return _Sliding(source_key, block_sizes, firsts, window, len(block_sizes))
    return (_InOrder if window == UNSHUFFLED else _Perfect)(source_key, block_sizes, firsts)


def _key_for(source_key: int, number: int, purpose: int, counter: int) -> int:
    return hash_one(hash_one(hash_one(source_key, number), purpose), counter)
