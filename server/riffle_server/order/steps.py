"""Marks the order with steps and epochs. Nothing here changes which sample has which position."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from riffle_server.order.lazy import Round
from riffle_server.order.timeline import LAST_SLOT, Phase, Timeline

_MOST_PHASES_WALKED = 20_000


class OutOfReach(ValueError):
    """No such step can be laid out. The message says why."""


@dataclass(frozen=True, slots=True)
class Mark:
    """Where a stream stands between two steps."""

    phase: Phase  # the one that holds the next sample
    step: int = 0
    position: int = 0
    epoch: int = 0
    epoch_step: int = 0  # the epoch's first step
    epoch_position: int = 0
    epoch_end: int = 0  # where a short pass has cut the epoch short: the position at which it ends
    rounds: tuple[Round | None, ...] = ()  # if any source is lazy: for each of those, its round here or an earlier one


@dataclass(frozen=True, slots=True)
class Steps:
    timeline: Timeline
    global_batch: int  # unused where the timeline has widths
    drop_last: bool = False

    @property
    def single_source(self) -> bool:
        return self.timeline.rules.widths is not None

    @property
    def reach(self) -> int:
        """The most epochs that one move may work out one by one."""
        return max(4, _MOST_PHASES_WALKED // self.timeline.phases_in_lap)

    def slot(self, mark: Mark) -> int:
        return mark.step if self.single_source else mark.position

    def epoch_end(self, mark: Mark) -> int:
        """The slot at which the mark's epoch ends, or LAST_SLOT."""
        rules = self.timeline.rules
        if rules.has_laps:
            return self.timeline.end_of_lap(mark.phase, mark.epoch)
        if mark.epoch_end:
            return mark.epoch_end
        return mark.epoch_position + rules.epoch if isinstance(rules.epoch, int) else LAST_SLOT

    def left(self, mark: Mark) -> int:
        """The steps from the mark to the end of its epoch."""
        slots = max(0, self.epoch_end(mark) - self.slot(mark))
        if self.single_source:
            return slots
        return slots // self.global_batch if self.drop_last else -(-slots // self.global_batch)

    def left_in_phase(self, mark: Mark) -> int:
        """The steps that can be taken from the mark so that the next sample is still in its phase."""
        slots = self.timeline.stretch(mark.phase).end - 1 - self.slot(mark)
        return slots if self.single_source else slots // self.global_batch

    def settled(self, mark: Mark) -> Mark:
        """`mark`, moved into the next epoch if its own has no step left."""
        if self.left(mark):
            return mark
        if mark.epoch_end and mark.epoch_position == mark.position:  # cut to less than a step before it began
            return self.settled(replace(mark, epoch_end=0))
        following = replace(mark, epoch=mark.epoch + 1, epoch_step=mark.step, epoch_position=mark.position, epoch_end=0)
        if mark.epoch_position < mark.position and self.left(following):
            return following
        raise OutOfReach(
            f'an epoch is shorter than one step of {self.global_batch:,} samples, so last="drop" would yield nothing. '
            'Use last="short" or "pad", a smaller batch, or a longer `epoch`.'
        )

    def advance(self, mark: Mark, count: int) -> Mark:
        """The mark `count` steps on, which must not pass the end of the epoch."""
        step = mark.step + count
        if self.single_source:
            phase = self.timeline.phase_at(mark.phase, step)
            position = self.timeline.stretch(phase).position_at(step)
        else:
            position = min(mark.position + count * self.global_batch, self.epoch_end(mark))
            phase = self.timeline.phase_at(mark.phase, position)
        return self.settled(replace(mark, phase=phase, step=step, position=position))

    def seek(self, mark: Mark, step: int) -> Mark:
        """The mark at a later step. Epochs that are all alike are jumped over, not walked."""
        if step * max(self.timeline.rules.widths or (self.global_batch,)) >= LAST_SLOT // 2:
            raise OutOfReach(f"step {step:,} lies past the last position that Riffle can count, 2**61.")
        for _ in range(self.reach):
            if step - mark.step < self.left(mark):
                return self.advance(mark, step - mark.step)
            mark = self._jump(mark, self.advance(mark, self.left(mark)), step)
        raise OutOfReach(
            f"step {step:,} lies more than {self.reach:,} epochs ahead, and these epochs differ in length, so "
            "each must be worked out. Resume from a checkpoint, or seek in stages."
        )

    def _jump(self, before: Mark, after: Mark, step: int) -> Mark:
        """Repeats the epoch from `before` to `after`, as often as fits before `step` and it is known to repeat."""
        if before.step != before.epoch_step or before.epoch_end:
            return after
        steps, positions = after.step - before.step, after.position - before.position
        epochs = (step - after.step) // steps
        phase = after.phase
        if self.timeline.rules.has_laps:
            epochs = min(epochs, self._equal_laps(before, after))
            gains = np.subtract(after.phase.drawn, before.phase.drawn)
            drawn = tuple((after.phase.drawn + epochs * gains).tolist())
            position = after.position + epochs * positions
            start = phase.start + epochs * (self.slot(after) - self.slot(before))
            phase = Phase(start, position, phase.weighting, drawn, phase.lap + epochs, position, drawn)
        if epochs <= 0:
            return after
        step, position = after.step + epochs * steps, after.position + epochs * positions
        phase = self.timeline.phase_at(phase, step if self.single_source else position)
        return Mark(phase, step, position, after.epoch + epochs, step, position, rounds=after.rounds)

    def _equal_laps(self, before: Mark, after: Mark) -> int:
        """How many further laps take from each source just what the lap from `before` to `after` took."""
        rules, phase = self.timeline.rules, before.phase
        if rules.epoch_under(phase.weighting) != "each_once" or (self.drop_last and not self.single_source):
            return 0
        if rules.whole_steps and rules.buckets and len(set(rules.buckets)) < len(rules.buckets):
            return 0  # which of a bucket's sources give what is left over differs from lap to lap
        sources = zip(phase.weighting.weights, phase.drawn, rules.sizes, strict=True)
        whole_passes = rules.whole_steps or all(drawn % size == 0 for weight, drawn, size in sources if weight)
        if not whole_passes or phase.lap_position != before.position or phase.lap_drawn != phase.drawn:
            return 0
        return max(0, (rules.next_change(before.position) - 1 - after.position) // (after.position - before.position))
