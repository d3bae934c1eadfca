"""Cuts a source into extents, by its shards' names and sizes alone.

An extent is a range of a plain text file or of a Parquet file, a whole compressed file, or several small files.
Each gets a range of block numbers, which is large enough however many blocks it turns out to hold.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from riffle import RecipeError
from riffle_server.catalog.listing.listing import ListedShard
from riffle_server.order import constants
from riffle_server.order.window import UNSHUFFLED
from riffle_server.recipe.values import Source
from riffle_server.stages.pack import PackStage
from riffle_server.stages.rows import MOST_ROWS
from riffle_server.stages.tokenize import TokenizeStage

_FORMATS = ("jsonl", "json", "text", "parquet")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


class Extent(NamedTuple):
    shards: Sequence[int]
    place: int  # among the extents of its shard
    of: int  # their number
    blocks: range  # the numbers that its blocks may have. With only one, it takes no reading to find them


def is_plain(shard: ListedShard) -> bool:
    """Whether it is text that is read by ranges. Its rows are then named by their first bytes, not by number."""
    return shard.format.name != "parquet" and not shard.name.lower().endswith(_COMPRESSED)


def obstacle(shard: ListedShard) -> str | None:
    """Why a lazy scan cannot read it, as far as the listing tells."""
    if shard.format.name not in _FORMATS:
        return f"reads JSON Lines, text and Parquet, but {shard.name} is in the format {shard.format.name}"
    if is_plain(shard) and shard.file.size > MOST_ROWS:
        return f"reads plain files of under 512 GiB, but {shard.name} is larger"
    return None


def check_shards(source: Source, shards: Sequence[ListedShard]) -> None:
    for problem in filter(None, map(obstacle, shards)):
        raise RecipeError(f'{source.place}: `scan: lazy` {problem}. Set `scan: full` in source "{source.name}".')


def block_bytes(source: Source) -> int:
    """Of text or of a table's values, before any stage."""
    pack, window = PackStage.of(source), source.shuffle.window
    usual = constants.BLOCK_BYTES
    if pack or TokenizeStage.of(source):
        usual = constants.PIECE_TOKENS * constants.TEXT_BYTES_IN_TOKEN
    if isinstance(window, int):
        usual = min(usual, max(window // constants.MIN_DEFAULT_WINDOW, constants.MIN_LAZY_BLOCK_BYTES))
    return max(usual, constants.MIN_BLOCK_SEQUENCES * constants.TEXT_BYTES_IN_TOKEN * pack.length if pack else 0)


class Extents:
    def __init__(self, source: Source, shards: Sequence[ListedShard], kept: Sequence[int]) -> None:
        """`kept` are the numbers of the shards that may give rows."""
        self.block_bytes, self._source = block_bytes(source), source
        self._runs = list(self._cut(shards, kept))  # one for each large shard, and for small ones that are joined
        self.run_bytes = [sum(shards[number].file.size for number in numbers) for numbers, _, _ in self._runs]
        self.stored_bytes = sum(self.run_bytes)
        self._first_extents = np.cumsum([0, *(extents for _, extents, _ in self._runs)])
        self._first_blocks = np.cumsum([0, *(extents * blocks for _, extents, blocks in self._runs)])
        self.block_numbers = int(self._first_blocks[-1])

    def __len__(self) -> int:
        return int(self._first_extents[-1])

    def __getitem__(self, number: int) -> Extent:
        run = int(self._first_extents.searchsorted(number, "right")) - 1
        (shards, extents, blocks), place = self._runs[run], number - int(self._first_extents[run])
        first = int(self._first_blocks[run]) + place * blocks
        return Extent(shards, place, extents, range(first, first + blocks))

    def in_run(self, run: int) -> range:
        return range(*self._first_extents[run : run + 2].tolist())

    def of_block(self, block: int) -> int:
        run = int(self._first_blocks.searchsorted(block, "right")) - 1
        return int(self._first_extents[run] + (block - self._first_blocks[run]) // self._runs[run][2])

    def at_once(self, window: int) -> int:
        """How many extents a window of so many blocks draws on: about those that are as large as it, when stored."""
        if window == UNSHUFFLED:
            return 1
        least = constants.MIN_OPEN_EXTENTS * (1 if self._source.shuffle.window else 2)
        fitting = window * self.block_bytes * len(self) // max(self.stored_bytes, 1)
        return min(max(least, fitting), constants.MAX_OPEN_EXTENTS, window)

    def _cut(self, shards: Sequence[ListedShard], kept: Sequence[int]) -> Iterator[tuple[list[int], int, int]]:
        """Shards, the extents that they are cut into, and the block numbers for each of those."""
        small, filled = list[int](), 0
        for number in kept:
            shard = shards[number]
            size = shard.file.size * (1 if is_plain(shard) else constants.ASSUMED_EXPANSION)
            if size < self.block_bytes:
                small.append(number)
                filled += size
            if small and max(size, filled) >= self.block_bytes:
                yield small, 1, 1
                small, filled = [], 0
            if size >= self.block_bytes:
                yield [number], *self._cut_large(shard)
        if small:
            yield small, 1, 1

    def _cut_large(self, shard: ListedShard) -> tuple[int, int]:
        size = shard.file.size
        if is_plain(shard):
            return size // self.block_bytes, 1
        is_table = shard.format.name == "parquet"
        extents = -(-size // (constants.TABLE_EXTENT_BLOCKS * self.block_bytes)) if is_table else 1
        return extents, constants.MAX_BLOCK_EXPANSION * (1 + size // extents // self.block_bytes)
