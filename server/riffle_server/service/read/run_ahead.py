"""Decides how far the server runs ahead of each consumer, so that all of them together stay within the budget."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from riffle import RecipeError, Unavailable
from riffle_server.blocks.store import BlockStore
from riffle_server.delivery.sharing import JobSpans, Reading
from riffle_server.delivery.spans import ConsumerId
from riffle_server.order.samples import MAX_SPAN_POSITIONS
from riffle_server.recipe.sizes import format_size
from riffle_server.run.run_order import StreamState

_SPAN_BYTES = 32 << 20  # each span costs a fixed amount of Python on both sides
_MIN_SPAN_BYTES = 32 << 10
_SPAN_SAMPLES = 1 << 13
_STAGED_SAMPLES = 256  # of a span. However small they come out, each may take milliseconds to fetch and decode
_MIN_SAMPLE_BYTES = 256  # the plans of the spans ahead take memory for each sample too
_DEPTH = 3
_SPARE = 2  # a loop still holds a batch of one span when it takes the next
_KEPT_SPAN_BYTES = 4 << 20  # a smaller span is copied sooner than mapped
_LARGE_STEP_BYTES = 32 << 20
_CONSUMER_BYTES = 64 << 10  # of gRPC's and Python's objects for one call


@dataclass(frozen=True, slots=True)
class FlowWindow:
    step_bytes: int  # estimated
    span_steps: int
    spare: int = 0  # acknowledged spans that a client may go on using in shared memory
    staged: int = 0  # spans that pass the sample stages ahead of their turn

    @property
    def span_bytes(self) -> int:
        return self.step_bytes * self.span_steps

    @property
    def is_large(self) -> bool:
        return self.step_bytes > _LARGE_STEP_BYTES

    @property
    def depth(self) -> int:
        """Spans that may be unacknowledged."""
        return 2 if self.is_large else _DEPTH

    @property
    def reserved(self) -> int:
        """What the server may hold for it. Large steps are made and sent one at a time."""
        return self.span_bytes if self.is_large else self.span_bytes * (self.depth + self.spare + self.staged)

    def as_started(self, asked_steps: int, shares_memory: bool) -> FlowWindow:
        """Replicas must agree on the steps of a span, so the client has the last word."""
        steps = min(asked_steps, _SPAN_SAMPLES) or self.span_steps
        return FlowWindow(self.step_bytes, steps, self.spare if shares_memory else 0, self.staged)


class RunAhead:
    def __init__(self, blocks: BlockStore) -> None:
        self._budget, self._blocks = blocks.budget, blocks
        self.reserved = 0
        self.job_spans: dict[Reading, JobSpans] = {}
        self._offered = self._consumers = 0

    def flow_window(self, stream: StreamState, consumer_id: ConsumerId, may_share_memory: bool) -> FlowWindow:
        run_order, global_batch = stream.run_order, stream.run_order.largest_step
        batch = global_batch // consumer_id.world_size
        step_bytes = batch * max(run_order.mean_sample_bytes(stream.mark), _MIN_SAMPLE_BYTES)
        if step_bytes > self._budget.memory // 2:
            raise RecipeError(
                f"a batch of {batch:,} samples takes about {format_size(step_bytes)}, more than half of the server's "
                f"{format_size(self._budget.memory)}. Lower batch_size, or raise --memory (RIFFLE_MEMORY)."
            )
        # Each consumer takes its job's fair part, and at most a slice of what is left, so that some is always left.
        left = max(0, self._budget.run_ahead - self.reserved - self._offered)
        part = min(self._budget.run_ahead // (consumer_id.world_size * consumer_id.workers), left // 3)
        spare = _SPARE if may_share_memory else 0
        staged = int(bool(run_order.scanned_recipe.changing_stages) and step_bytes <= _LARGE_STEP_BYTES)
        fair = max(part // (_DEPTH + staged + spare), min(part // (_DEPTH + staged), _KEPT_SPAN_BYTES - 1))
        positions = global_batch * consumer_id.workers  # from one step of this consumer to its next
        most = min(_SPAN_BYTES // step_bytes, _SPAN_SAMPLES // batch, MAX_SPAN_POSITIONS // positions)
        if staged:
            most = min(most, _STAGED_SAMPLES // batch)
        steps = max(1, min(most, max(fair, _MIN_SPAN_BYTES) // step_bytes))
        can_afford_spares = _KEPT_SPAN_BYTES <= steps * step_bytes <= fair
        return FlowWindow(step_bytes, steps, spare if can_afford_spares else 0, staged)

    @contextlib.contextmanager
    def offering(self, window: FlowWindow) -> Iterator[None]:
        """Until a consumer starts, so that streams which open together are not all offered the same memory."""
        self._offered += window.reserved
        try:
            yield
        finally:
            self._offered -= window.reserved

    def reserve(self, window: FlowWindow) -> None:
        """A consumer gets at least one step, so large batches may take memory that was meant for blocks."""
        if self.reserved and self.reserved + window.reserved > self._budget.memory * 5 // 8:
            raise Unavailable(
                f"the server is full: the batches on their way to its consumers may take {format_size(self.reserved)}, "
                f"and this one needs {format_size(window.reserved)} more. Raise --memory, or add a replica."
            )
        self._add(window, 1)

    def release(self, window: FlowWindow) -> None:
        self._add(window, -1)

    def _add(self, window: FlowWindow, consumers: int) -> None:
        self.reserved += consumers * window.reserved
        self._consumers += consumers
        self._blocks.lent = max(0, self.reserved - self._budget.run_ahead) + self._consumers * _CONSUMER_BYTES
