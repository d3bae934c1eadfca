"""What all streams of a server share: the budgets, the decoded blocks and the threads."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from riffle import RecipeError
from riffle_server.catalog.tasks import CORES
from riffle_server.engine.block_cache import BlockCache
from riffle_server.engine.contents import Contents
from riffle_server.engine.course import Course
from riffle_server.engine.loader import Loader
from riffle_server.engine.shelf import Shelf
from riffle_server.order.steps import Mark
from riffle_server.recipe.sizes import format_size
from riffle_server.storage.cache import Cache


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
        self._shelves: dict[tuple[Contents, bool, int], Shelf] = {}
        self._lock = threading.Lock()

    def shelf(self, course: Course) -> Shelf:
        """The blocks for a course. Raises if its columns cannot be joined or its windows cannot be held."""
        self.check_fit(course)
        key = course.contents, course.steps.single_source, course.rules.seed if course.contents.recipe.pack else 0
        with self._lock:
            if key not in self._shelves:
                self._shelves[key] = Shelf(*key, self._reread)
            return self._shelves[key]

    def forget(self, contents: Contents) -> None:
        with self._lock:
            for key in [key for key in self._shelves if key[0] is contents]:
                self.loader.forget(self._shelves[key])
                self.cache.clear(self._shelves.pop(key))

    def check_fit(self, course: Course) -> None:
        contents, disk = course.contents, self.cache.disk.limit
        needed = window_bytes(course)
        largest = max(int(snapshot.block_bytes.max(initial=0)) for snapshot in contents.snapshots)
        if needed > self.budget.blocks + disk or largest > max(self.budget.blocks, disk):
            raise RecipeError(
                f"{contents.recipe.name}: its shuffle windows hold {format_size(needed)} at once, in blocks of up to "
                f"{format_size(largest)}, but the server has {format_size(self.budget.blocks)} of --memory for blocks "
                f"and {format_size(disk)} of --disk. Raise one of them (RIFFLE_MEMORY or RIFFLE_DISK for a private "
                "server), or lower `shuffle: {window: ...}`."
            )


def window_bytes(course: Course) -> int:
    """The decoded bytes that a course holds at once."""
    contents = course.contents
    held = ((member.source, member.window) for member in course.members if member.source is not None)
    return sum(contents.window_bytes(source, window) for source, window in held if not contents.is_mapped(source))


def mean_sample_bytes(course: Course, mark: Mark) -> int:
    weights = zip(course.members, course.timeline.stretch(mark.phase).weights, strict=True)
    sizes = [(course.contents.sample_bytes(each.source), weight) for each, weight in weights if each.source is not None]
    return max(1, sum(size * weight for size, weight in sizes) // sum(weight for _, weight in sizes))
