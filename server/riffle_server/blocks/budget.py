"""How --memory is divided, and how much of it a run needs."""

from __future__ import annotations

from dataclasses import dataclass

from riffle import RecipeError
from riffle_server.recipe.sizes import format_size
from riffle_server.run.run_order import RunOrder

_LEAST_LEAD_BYTES, _MOST_LEAD_BYTES = 32 << 20, 256 << 20


@dataclass(frozen=True, slots=True)
class Budget:
    """In bytes."""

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
    def workers(self) -> int:
        """What worker processes may take. It is the blocks' while they do not."""
        return self.memory // 4

    def lead(self, run_order: RunOrder) -> int:
        """How far past its consumers a job's blocks are decoded, in bytes of samples. They count as blocks."""
        if all(snapshot.is_local for snapshot in run_order.scanned_recipe.snapshots):
            # Blocks enter a window by sixteenths, so this is two of those ahead.
            return min(self.memory // 8, max(window_bytes(run_order) // 8, _LEAST_LEAD_BYTES), _MOST_LEAD_BYTES)
        return min(self.memory // 8, _MOST_LEAD_BYTES)

    def check_fit(self, run_order: RunOrder, disk: int) -> None:
        scanned_recipe = run_order.scanned_recipe
        needed = window_bytes(run_order)
        largest = max(snapshot.largest_block for snapshot in scanned_recipe.snapshots)
        for source, snapshot in zip(scanned_recipe.sources, scanned_recipe.snapshots, strict=True):
            if snapshot.members is not None and (size := snapshot.largest_block) > self.blocks:
                raise RecipeError(
                    f'{source.place}: `partition` and `buckets` sort each block in memory, but source "{source.name}" '
                    f"has one of {format_size(size)}, and the server has {format_size(self.blocks)} of --memory for "
                    "blocks. Raise that (RIFFLE_MEMORY for a private server), or write smaller shards."
                )
        if needed > self.blocks + disk or largest > max(self.blocks, disk):
            raise RecipeError(
                f"{scanned_recipe.recipe.name}: its shuffle windows hold {format_size(needed)} at once, "
                f"in blocks of up to {format_size(largest)}, but the server has {format_size(self.blocks)} of "
                f"--memory for blocks and {format_size(disk)} of --disk. Raise one of them (RIFFLE_MEMORY or "
                "RIFFLE_DISK for a private server), or lower `shuffle: {window: ...}`."
            )


def window_bytes(run_order: RunOrder) -> int:
    """The decoded bytes that a run holds at once."""
    scanned_recipe = run_order.scanned_recipe
    held = {member.source: member.window for member in run_order.members if member.source is not None}.items()
    return sum(
        scanned_recipe.window_bytes(source, window) for source, window in held if not scanned_recipe.is_mapped(source)
    )
