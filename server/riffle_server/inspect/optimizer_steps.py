"""Turns the optimizer steps of a Trainer into the steps of its stream, from what trainer_state.json holds."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from riffle import CheckpointError

_MOST_ACCUMULATION = 1 << 14


@dataclass(frozen=True, slots=True)
class OptimizerSteps:
    """They count from 1, as in the Trainer's log. The last one of an epoch takes the batches that are left."""

    accumulation: int
    epoch_batches: int  # 0 if the stream is endless
    epoch_start: int  # the optimizer steps before any one epoch of the Trainer
    start_batch: int  # the stream's step there
    since: int  # the optimizer steps before these numbers held

    @staticmethod
    def of(state: Mapping[str, Any], next_batch: int) -> OptimizerSteps:
        """`next_batch` is the step of the stream's checkpoint in `state`."""
        own, step = state["stateful_callbacks"]["riffle"], int(state["global_step"])
        batches = int(own.get("epoch_steps", 0))
        if "accumulation" not in own:  # saved by release 1.0
            tried = (OptimizerSteps(each, batches, 0, 0, 0) for each in range(1, _MOST_ACCUMULATION))
            fitting = [each for each in tried if each.batches_after(step) == next_batch]
            if len(fitting) != 1:
                raise CheckpointError(
                    "this Trainer checkpoint does not tell how many batches make an optimizer step. Give --checkpoint "
                    'the text under "riffle" in trainer_state.json, and --steps the numbers of batches.'
                )
            return fitting[0]
        accumulation = max(1, int(own["accumulation"]))
        done = round(float(state["epoch"] or 0) % 1 * batches) if batches else 0
        start = step - done // accumulation
        return OptimizerSteps(accumulation, batches, start, next_batch - done, int(own["counted_since"]))

    def batches_after(self, steps: int) -> int:
        """The stream's step once the optimizer has taken so many."""
        steps -= self.epoch_start
        epochs, steps = divmod(steps, -(-self.epoch_batches // self.accumulation)) if self.epoch_batches else (0, steps)
        return self.start_batch + epochs * self.epoch_batches + steps * self.accumulation

    def batches_of(self, steps: range) -> range:
        if steps.start <= self.since:
            raise CheckpointError(
                f"this checkpoint describes optimizer steps from {self.since + 1:,} on"
                + (". Use an earlier one." if self.since else ", since they count from 1 as in the Trainer's log.")
            )
        return range(self.batches_after(steps.start - 1), self.batches_after(steps.stop - 1))

    def step_of(self, batch: int) -> int | None:
        """The optimizer step that learns a batch, if this checkpoint describes it."""
        taken = bisect_right(range(self.since, self.since + batch + 1), batch, key=self.batches_after)
        return self.since + taken if taken else None
