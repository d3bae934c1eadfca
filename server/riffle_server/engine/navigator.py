"""Puts a stream on its course: at the start, at a checkpoint, at another step, or under new weights."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction

from riffle import CheckpointError, RecipeError
from riffle_server.engine.changes import Changes, accepted_changes
from riffle_server.engine.contents import Contents
from riffle_server.engine.course import Course, Geometry, Member, Standing, for_members, rules_for, shares_at
from riffle_server.engine.saved import Saved, contradiction, lap_fits, mark_at, read_checkpoint
from riffle_server.order.steps import Mark, OutOfReach
from riffle_server.order.timeline import LAST_SLOT, Phase, Rules
from riffle_server.recipe.values import ScheduleEntry


class Navigator:
    """Threads may share it. Streams that agree on everything get the same Course, and so share its work."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._members = tuple(Member.of(contents, number) for number in range(len(contents.sources)))
        self._courses: weakref.WeakValueDictionary[object, Course] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def start(self, geometry: Geometry, seed: int | None = None, members: tuple[Member, ...] = ()) -> Standing:
        """`members` are those of a run that has begun, whose recipe may since have listed them in another order."""
        members = members or self._members
        course = self._course(geometry, self.contents.recipe.seed if seed is None else seed, members)
        course.check_whole_steps(for_members(members, shares_at(self.contents, 0)[-1][1].weighting), 0)
        with _within_reach():
            return Standing(course, course.origin, course.anchor_at(course.origin, False))

    def resume(self, geometry: Geometry, saved: Saved, seed: int | None = None) -> Standing:
        message, recipe = saved.message, self.contents.recipe
        saved.check_stream(recipe, self.contents.split, self.contents.evaluation)
        if seed is None and recipe.seed != message.recipe_seed:
            seed = recipe.seed
        if seed not in (None, message.seed):
            raise CheckpointError(
                f"the checkpoint was made with seed {message.seed}, not {seed}. Use that seed, or start afresh."
            )
        saved.check_phase()
        return self._go_on(geometry, saved, accepted_changes(self.contents, self._members, saved))

    def reweight(self, geometry: Geometry, standing: Standing, weights: Mapping[str, Fraction]) -> Standing:
        if self.contents.evaluation:
            raise RecipeError("an evaluation gives every sample once, so it has no weights to change.")
        course = standing.course
        shares = self.contents.weigher.shares(ScheduleEntry(0, weights, place="reweight"))
        weighting = for_members(course.members, shares.weighting)
        saved = read_checkpoint(course.checkpoint(standing.mark, standing.anchor))
        return self._go_on(geometry, saved, Changes(list(course.members), weighting, warnings=list(standing.warnings)))

    def seek(self, standing: Standing, step: int) -> Standing:
        course = standing.course
        with _within_reach():
            if self.contents.evaluation:
                start = _start_of_evaluation(standing, step)
            else:
                start = standing.mark if step >= standing.mark.step else _earliest(standing)
            found = course.steps.seek(start, step) if step >= start.step else None
        if found is None or course.steps.slot(found) < found.phase.start:
            raise CheckpointError(
                f"step {step:,} lies before a change of weights, sources or global batch (the last one that was asked "
                f"for came at step {standing.anchor.step:,}), and the checkpoint no longer describes it. Use an "
                "earlier checkpoint."
            )
        return replace(standing, mark=found)

    def seek_epoch(self, standing: Standing, epoch: int) -> Standing:
        """From the start of the order to the start of an epoch."""
        course, mark = standing.course, standing.mark
        if epoch and (course.rules.epoch == "endless" or self.contents.evaluation):
            raise RecipeError(f"this stream has only one epoch, so there is no epoch {epoch:,}.")
        if not course.rules.has_laps:
            return self.seek(standing, epoch * course.epoch_steps(mark))
        if epoch > course.steps.reach:
            raise RecipeError(f"epoch {epoch:,} is out of reach: at most {course.steps.reach:,} can be worked out.")
        with _within_reach():
            while mark.epoch < epoch:
                mark = course.steps.seek(mark, mark.step + course.steps.left(mark))
        return replace(standing, mark=mark)

    def _course(self, geometry: Geometry, seed: int, members: tuple[Member, ...]) -> Course:
        facts = members, rules_for(self.contents, geometry, seed, members), geometry.global_batch, geometry.drop_last
        with self._lock:
            course = self._courses.get(facts)
            if course is None:
                course = self._courses[facts] = Course(self.contents, *facts)
        return course

    def _go_on(self, geometry: Geometry, saved: Saved, changes: Changes) -> Standing:
        course = self._course(geometry, saved.rules.seed, tuple(changes.members))
        mark, anchor, rules = saved.mark, saved.message.anchor, replace(course.rules, schedule=())
        course.check_whole_steps(changes.weighting, mark.position)
        only_marked = not any(each.has_laps or each.widths for each in (rules, saved.rules))
        same_phase = changes.weighting == mark.phase.weighting and (rules == saved.rules or only_marked)
        new_order = changes.new_sources or changes.new_weights or not same_phase
        if new_order:
            mark = replace(mark, phase=course.timeline.settled(_next_phase(saved, changes, rules)))
        elif course.timeline.stretch(mark.phase).end <= saved.slot:
            raise contradiction()
        same_steps = (anchor.global_batch, anchor.drop_last) == (geometry.global_batch, geometry.drop_last)
        with _within_reach():
            mark = course.steps.settled(mark)
            if self.contents.evaluation:  # it starts again in every loop, whatever has changed
                mark = course.origin if mark.epoch else mark
                anchor = course.anchor_at(course.origin, False)
            elif new_order or rules != saved.rules or not same_steps:
                anchor = course.anchor_at(mark, anchor.order_changed or new_order)
        return Standing(course, mark, anchor, (*changes.warnings, *_batch_warnings(saved, course)))


def _next_phase(saved: Saved, changes: Changes, rules: Rules) -> Phase:
    """The phase that starts at the checkpoint, in which each source goes on where it was."""
    mark, phase = saved.mark, saved.stretch.phase_from(saved.slot)
    same_lap = saved.rules.has_laps and rules.has_laps
    new = [0] * (len(changes.members) - len(phase.drawn))
    drawn, lap_drawn = [*phase.drawn, *new], [*(phase.lap_drawn if same_lap else phase.drawn), *new]
    for place in changes.new_data:
        passes_begun = -(-drawn[place] // max(saved.message.phase.sources[place].samples, 1))
        drawn[place] = lap_drawn[place] = passes_begun * rules.sizes[place]
    if max(drawn) > LAST_SLOT // 2:
        raise contradiction()
    return replace(
        phase.weighted(changes.weighting),
        start=mark.position if rules.widths is None else mark.step,
        drawn=tuple(drawn),
        lap=phase.lap if same_lap else mark.epoch,
        lap_position=phase.lap_position if same_lap else mark.epoch_position,
        lap_drawn=tuple(lap_drawn),
    )


def _earliest(standing: Standing) -> Mark:
    """The earliest mark from which steps can be counted. Its phase may start later, and then so does what is known."""
    course, mark, anchor = standing.course, standing.mark, standing.anchor
    start, has_laps = mark_at(anchor, mark.phase), course.rules.has_laps
    if not anchor.order_changed and (not has_laps or start.epoch <= course.steps.reach):
        phase = course.origin.phase
        while course.timeline.stretch(phase).end <= course.steps.slot(start) and phase.lap <= start.epoch:
            phase = course.timeline.following(phase)
        start = replace(start, phase=phase)
        if has_laps and not (lap_fits(start) and course.steps.left(start)):
            raise contradiction()
    elif has_laps and start.epoch < mark.epoch:
        return replace(mark, step=mark.epoch_step, position=mark.epoch_position)
    return start


def _start_of_evaluation(standing: Standing, step: int) -> Mark:
    """An evaluation that resumed at another batch size has steps that no whole loop has. It can only start again."""
    course, mark = standing.course, standing.mark
    length = course.epoch_steps(course.origin)
    if step and (mark.step >= length or course.steps.seek(course.origin, mark.step).position != mark.position):
        raise CheckpointError(
            f"this evaluation resumed after a change, so step {step:,} is not one place. Use seek(0), or a new stream."
        )
    if step >= length:
        raise RecipeError(f"this evaluation has {length:,} steps, so there is no step {step:,}.")
    return course.origin


def _batch_warnings(saved: Saved, course: Course) -> Iterator[str]:
    before, now, step = saved.message.anchor.global_batch, course.steps.global_batch, saved.mark.step
    widths = zip(saved.rules.widths or (), course.rules.widths or (), course.members, strict=False)
    if before and now and before != now:
        yield f"The global batch changes from {before:,} to {now:,} samples at step {step:,}."
    elif bool(before) != bool(now):
        yield (
            f"The checkpoint was made with single_source={not before}, but this stream has single_source={not now}, "
            f"so the sources come in another order from step {step:,}."
        )
    elif any(old != new for old, new, member in widths if member.source is not None):
        yield f"The global batch changes at step {step:,}, and with it the order of the sources."


@contextmanager
def _within_reach() -> Iterator[None]:
    try:
        yield
    except OutOfReach as error:
        raise RecipeError(str(error)) from None
