"""What a run will take from each source, and how well it will be shuffled.

It reads no samples, but for a few blocks of each lazy source.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from riffle_server.catalog.lazy.estimates import Estimate
from riffle_server.catalog.leaves import Leaf
from riffle_server.catalog.weights import Shares
from riffle_server.order.window import UNSHUFFLED
from riffle_server.run.run_order import Geometry
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seeker import Seeker

Floats = npt.NDArray[np.float64]
_DIGITS = 12  # that floats get right: half of the samples should not read 0.49999999999999994


@dataclass(frozen=True, slots=True)
class Window:
    """What a source's shuffle holds at once."""

    blocks: int
    of_blocks: int  # in the whole source
    samples: int
    bytes: int

    @property
    def is_whole(self) -> bool:
        return self.blocks >= self.of_blocks


@dataclass(frozen=True, slots=True)
class SourceForecast:
    name: str
    shards: int
    rows: int
    tokens: int | None  # None where nothing needed them counted
    samples: int  # in one pass
    share: float  # of the run's samples, or of its tokens under `by: tokens`
    passes: float
    drawn: int  # the samples that the run takes
    window: Window | None  # None without a shuffle
    estimated_from: int | None  # blocks, for a lazy source. Its sizes, passes and window are then estimates


class Forecast:
    """Counts follow the weights exactly here. A stream's differ by the few samples that True shares allows."""

    def __init__(
        self, scanned: ScannedRecipe, seed: int | None = None, estimates: Mapping[int, Estimate] | None = None
    ) -> None:
        """`estimates` are those of the lazy sources."""
        self.scanned_recipe, self.estimates = scanned, estimates or {}
        self.leaves = list(map(self._estimated, scanned.leaves))
        self._seeker = Seeker(scanned)
        self._start = self._seeker.start(Geometry(), seed)  # each step is one sample
        self.run_order = self._start.run_order
        self.epoch_samples = self.run_order.epoch_steps(self._start.mark) or None  # of the first; None if it is endless
        self.sample_sizes = np.array([scanned.sample_size(leaf) for leaf in range(len(scanned.leaves))])

    def sources(self, budget: int) -> list[SourceForecast]:
        scanned, drawn = self.scanned_recipe, self.drawn([budget])[0]
        shares = drawn * self.sample_sizes / (drawn @ self.sample_sizes)
        return [
            SourceForecast(
                leaf.name,
                scanned.snapshots[leaf.source].shard_count,
                leaf.rows,
                leaf.tokens,
                leaf.samples,
                _rounded(shares[number]),
                _rounded(drawn[number] / max(leaf.samples, 1)),
                round(drawn[number]),
                self._window(leaf.source, leaf.samples),
                self.estimates[leaf.source].counted if leaf.source in self.estimates else None,
            )
            for number, leaf in enumerate(self.leaves)
        ]

    def drawn(self, positions: Sequence[int]) -> Floats:
        """The samples that each source has given before each of the rising `positions`, one line for each."""
        if self.run_order.rules.epoch == "each_once":  # only the order itself tells when each source drops out
            stream, lines = self._start, []
            sitting_out = self.run_order.drawn(stream.mark)  # what `seen` names counts as drawn
            for position in positions:
                stream = self._seeker.seek(stream, position)
                lines.append(self.run_order.by_leaf(self.run_order.drawn(stream.mark) - sitting_out))
            return np.array(lines, np.float64)
        starts, shares = zip((0, self.scanned_recipe.shares), *self.scanned_recipe.schedule, strict=True)
        lengths = np.diff([*starts, np.inf])
        spent = np.clip(np.array(positions, np.float64)[:, None] - starts, 0, lengths)
        drawn: Floats = spent @ np.array([self._rates(each) for each in shares])
        return drawn

    def _estimated(self, leaf: Leaf) -> Leaf:
        if (found := self.estimates.get(leaf.source)) is None:
            return leaf
        tokens = found.tokens if self.scanned_recipe.snapshots[leaf.source].token_column else None
        return replace(leaf, rows=found.rows, tokens=tokens, subsets=(replace(leaf.subsets[0], samples=found.samples),))

    def _rates(self, shares: Shares) -> Floats:
        """Each source's part of the samples."""
        asked = np.array(shares.asked, np.float64)
        rates: Floats = np.divide(asked, self.sample_sizes, out=np.zeros_like(asked), where=asked > 0)
        return rates / float(rates.sum())

    def _window(self, source: int, size: int) -> Window | None:
        snapshot, window = self.scanned_recipe.snapshots[source], self.scanned_recipe.window(source)
        if window == UNSHUFFLED:
            return None
        blocks = self.estimates[source].blocks if source in self.estimates else len(snapshot.block_samples)
        samples = size * min(window, blocks) // max(blocks, 1)
        return Window(min(window, blocks), blocks, samples, self.scanned_recipe.window_bytes(source, window))


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
