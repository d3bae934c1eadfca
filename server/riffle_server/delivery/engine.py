"""What all streams of a server share: the budgets, the decoded blocks and the threads."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from riffle import RecipeError
from riffle_server.blocks.cache import BlockCache
from riffle_server.blocks.loader import Loader
from riffle_server.blocks.shelf import Shelf
from riffle_server.machine import CORES
from riffle_server.order.steps import Mark
from riffle_server.recipe.sizes import format_size
from riffle_server.run.run_order import RunOrder
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.storage.cache.cache import Cache


@dataclass(frozen=True, slots=True)
class Budget:
    """How --memory is divided, in bytes."""

    memory: int

    @property
    def blocks(self) -> int:
        return self.memory * 3 // 4

    @property
    def decoding(self) -> int:
        return self.memory // 8

    @property
    def run_ahead(self) -> int:
        """Spans on their way to all consumers together."""
        return self.memory // 8

    @property
    def prefetch(self) -> int:
        """How far past its consumers a job's blocks are decoded, in bytes of samples. They count as blocks."""
        return min(self.memory // 8, 256 << 20)


class Engine:
    def __init__(self, memory: int, disk: Cache, reread: bool = False) -> None:
        """With `reread`, no decoded block serves two passes."""
        self.budget = Budget(memory)
        self.cache = BlockCache(self.budget.blocks, disk, memory)
        self.loader = Loader(self.cache, self.budget.decoding)
        self.gatherers = ThreadPoolExecutor(min(max(2, CORES), 16), "gather")
        self._reread = reread
        self._shelves: dict[tuple[ScannedRecipe, bool, int], Shelf] = {}
        self._lock = threading.Lock()

    def shelf(self, run_order: RunOrder) -> Shelf:
        """The blocks for a course. Raises if its columns cannot be joined or its windows cannot be held."""
        self.check_fit(run_order)
        key = (
            run_order.scanned_recipe,
            run_order.steps.single_source,
            run_order.rules.seed if run_order.scanned_recipe.recipe.pack else 0,
        )
        with self._lock:
            if key not in self._shelves:
                self._shelves[key] = Shelf(*key, self._reread)
            return self._shelves[key]

    def forget(self, scanned_recipe: ScannedRecipe) -> None:
        with self._lock:
            for key in [key for key in self._shelves if key[0] is scanned_recipe]:
                self.loader.forget(self._shelves[key])
                self.cache.clear(self._shelves.pop(key))

    def check_fit(self, run_order: RunOrder) -> None:
        scanned_recipe, disk = run_order.scanned_recipe, self.cache.disk.limit
        needed = window_bytes(run_order)
        largest = max(int(snapshot.block_bytes.max(initial=0)) for snapshot in scanned_recipe.snapshots)
        if needed > self.budget.blocks + disk or largest > max(self.budget.blocks, disk):
            raise RecipeError(
                f"{scanned_recipe.recipe.name}: its shuffle windows hold {format_size(needed)} at once, "
                f"in blocks of up to {format_size(largest)}, but the server has {format_size(self.budget.blocks)} of "
                f"--memory for blocks and {format_size(disk)} of --disk. Raise one of them (RIFFLE_MEMORY or "
                "RIFFLE_DISK for a private server), or lower `shuffle: {window: ...}`."
            )


def window_bytes(run_order: RunOrder) -> int:
    """The decoded bytes that a course holds at once."""
    scanned_recipe = run_order.scanned_recipe
    held = ((member.source, member.window) for member in run_order.members if member.source is not None)
    return sum(
        scanned_recipe.window_bytes(source, window) for source, window in held if not scanned_recipe.is_mapped(source)
    )


def mean_sample_bytes(run_order: RunOrder, mark: Mark) -> int:
    weights = zip(run_order.members, run_order.timeline.stretch(mark.phase).weights, strict=True)
    sizes = [
        (run_order.scanned_recipe.sample_bytes(each.source), weight)
        for each, weight in weights
        if each.source is not None
    ]
    return max(1, sum(size * weight for size, weight in sizes) // sum(weight for _, weight in sizes))
