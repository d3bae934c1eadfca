"""Puts a stream on its course: at the start, at a checkpoint, at another step, or under new weights."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction

from riffle import CheckpointError, RecipeError
from riffle_server.engine.contents import Contents
from riffle_server.engine.course import (
    Course,
    Geometry,
    Member,
    Standing,
    for_members,
    rules_for,
    shares_at,
    weights_digest,
)
from riffle_server.engine.saved import Saved, mark_at, read_checkpoint
from riffle_server.order.steps import MAX_EPOCHS_WALKED, OutOfReach
from riffle_server.order.timeline import Phase, Rules, Stretch, Weighting
from riffle_server.recipe.values import Change, ScheduleEntry


@dataclass(slots=True)
class _Differences:
    """Between a checkpoint and the contents. Sources stand by their places among `members`."""

    members: list[Member]
    added: list[int] = field(default_factory=list)
    removed: list[int] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)


class Navigator:
    """Threads may share it. Streams that agree on everything get the same Course, and so share its work."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._members = tuple(Member.of(contents, number) for number in range(len(contents.sources)))
        self._courses: weakref.WeakValueDictionary[object, Course] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def start(self, geometry: Geometry, seed: int | None = None) -> Standing:
        weighting = shares_at(self.contents, 0)[-1][1].weighting
        course = self._course(geometry, self.contents.recipe.seed if seed is None else seed, self._members, weighting)
        with _within_reach():
            return Standing(course, course.origin, course.anchor_at(course.origin, False))

    def resume(self, geometry: Geometry, saved: Saved, seed: int | None = None) -> Standing:
        message, recipe = saved.message, self.contents.recipe
        if seed is None and recipe.seed != message.recipe_seed:
            seed = recipe.seed
        if seed not in (None, message.seed):
            raise CheckpointError(
                f"the checkpoint was made with seed {message.seed}, not {seed}. Use that seed, or start afresh."
            )
        differences = self._compare(saved)
        warnings = self._accept(saved, differences)
        weighting = saved.mark.phase.weighting
        new_weights = self._weights_differ(saved, differences)
        if new_weights or differences.added or differences.removed or (differences and not message.reweighted):
            weighting = for_members(differences.members, shares_at(self.contents, message.position)[-1][1].weighting)
            if message.reweighted:
                warnings.append("The recipe's weights replace those that `reweight` had set.")
        elif differences:
            sizes = (member.samples for member in differences.members)
            weighting = replace(
                weighting, weights=tuple(w * bool(n) for w, n in zip(weighting.weights, sizes, strict=True))
            )
        if new_weights:
            self._require("weights", "the recipe's weights, mix or schedule are not those of the checkpoint")
            warnings.append(f"The weights change at position {message.position:,}. Each source goes on where it was.")
        return self._go_on(geometry, saved, differences, weighting, warnings)

    def reweight(self, geometry: Geometry, standing: Standing, weights: Mapping[str, Fraction]) -> Standing:
        if self.contents.evaluation:
            raise RecipeError("an evaluation gives every sample once, so it has no weights to change.")
        course = standing.course
        shares = self.contents.weigher.shares(ScheduleEntry(0, weights, place="reweight"))
        saved = read_checkpoint(course.checkpoint(standing.mark, standing.anchor))
        weighting = for_members(course.members, shares.weighting)
        return self._go_on(geometry, saved, _Differences(list(course.members)), weighting, list(standing.warnings))

    def seek(self, standing: Standing, step: int) -> Standing:
        course, mark, anchor = standing.course, standing.mark, standing.anchor
        if self.contents.evaluation and step >= course.epoch_steps(mark):
            raise RecipeError(f"this evaluation has {course.epoch_steps(mark):,} steps, so there is no step {step:,}.")
        with _within_reach():
            if step >= mark.step:
                return replace(standing, mark=course.steps.seek(mark, step))
            start = mark_at(anchor, mark.phase)
            if not anchor.order_changed:
                start = replace(start, phase=course.timeline.phase_at(course.origin.phase, course.steps.slot(start)))
            elif course.rules.has_laps and start.epoch < mark.epoch:
                start = replace(mark, step=mark.epoch_step, position=mark.epoch_position)
            if step >= start.step:
                found = course.steps.seek(start, step)
                if course.steps.slot(found) >= found.phase.start:
                    return replace(standing, mark=found)
        raise CheckpointError(
            f"step {step:,} lies before a change of weights, sources or global batch (the last one that was asked for "
            f"came at step {anchor.step:,}), and the checkpoint no longer describes it. Use an earlier checkpoint."
        )

    def seek_epoch(self, standing: Standing, epoch: int) -> Standing:
        """From the start of the order to the start of an epoch."""
        course, mark = standing.course, standing.mark
        if epoch and (course.rules.epoch == "endless" or self.contents.evaluation):
            raise RecipeError(f"this stream has only one epoch, so there is no epoch {epoch:,}.")
        if not course.rules.has_laps:
            return self.seek(standing, epoch * course.epoch_steps(mark))
        if epoch > MAX_EPOCHS_WALKED:
            raise RecipeError(f"epoch {epoch:,} is out of reach: at most {MAX_EPOCHS_WALKED:,} can be worked out.")
        with _within_reach():
            while mark.epoch < epoch:
                mark = course.steps.advance(mark, course.steps.left(mark))
        return replace(standing, mark=mark)

    def _course(self, geometry: Geometry, seed: int, members: tuple[Member, ...], now: Weighting) -> Course:
        rules = rules_for(self.contents, geometry, seed, members, now)
        facts = members, rules, geometry.global_batch, geometry.drop_last
        with self._lock:
            course = self._courses.get(facts)
            if course is None:
                course = self._courses[facts] = Course(self.contents, *facts)
        return course

    def _compare(self, saved: Saved) -> _Differences:
        fresh = {member.key: member for member in self._members}
        found = _Differences([])
        for place, state in enumerate(saved.message.phase.sources):
            member = fresh.pop(state.key, None)
            was = Member(
                state.key, None, state.fingerprint, state.settings_digest, state.shards, state.samples, state.window
            )
            if member is None:
                found.removed += [] if state.removed else [place]
            elif replace(member, source=None, window=was.window) != was:
                found.changed.append(place)
            else:
                member = replace(member, window=was.window)  # the default follows the number of sources
            found.added += [place] if member and state.removed else []
            found.members.append(member or was)
        found.added += range(len(found.members), len(found.members) + len(fresh))
        found.members += fresh.values()
        return found

    def _accept(self, saved: Saved, differences: _Differences) -> list[str]:
        def names(places: list[int]) -> str:
            members = (differences.members[place] for place in places[:20])
            return ", ".join(
                each.key if each.source is None else self.contents.sources[each.source].name for each in members
            )

        warnings = []
        for places, verb in ((differences.added, "added"), (differences.removed, "removed")):
            if places:
                self._require("sources", f"sources were {verb} since the checkpoint was made ({names(places)})")
                warnings.append(f"Sources {verb} at position {saved.mark.position:,}: {names(places)}.")
        if differences.changed:
            self._require("data", f"the data of {names(differences.changed)} is not that of the checkpoint")
            warnings.append(f"The data of {names(differences.changed)} has changed, so a new pass of it starts.")
        return warnings

    def _require(self, change: Change, difference: str) -> None:
        if change not in self.contents.recipe.accept_changes:
            raise CheckpointError(
                f"{self.contents.recipe.name}: {difference}. Undo that, or add `{change}` to the recipe's "
                f"`accept_changes`, as in `accept_changes: [{change}]`."
            )

    def _weights_differ(self, saved: Saved, differences: _Differences) -> bool:
        message = saved.message
        if not differences:
            return message.weights_digest != weights_digest(self.contents, differences.members, message.position)
        # New sources or sizes move the shares by themselves, so compare what the recipe states for the others.
        stated = shares_at(self.contents, message.position)[-1][1].stated
        pairs = [
            (state, stated[member.source])
            for state, member in zip(message.phase.sources, differences.members, strict=False)
            if member.source is not None and not state.removed
        ]
        before, after = sum(state.stated_weight for state, _ in pairs), sum(now.weight for _, now in pairs)
        return any(
            state.stated_rule != now.rule or not math.isclose(state.stated_weight * after, now.weight * before)
            for state, now in pairs
        )

    def _go_on(
        self, geometry: Geometry, saved: Saved, differences: _Differences, weighting: Weighting, warnings: list[str]
    ) -> Standing:
        if not any(weighting.weights):
            raise CheckpointError("no source that has a weight has any samples left. Change the recipe's weights.")
        course = self._course(geometry, saved.rules.seed, tuple(differences.members), weighting)
        mark, anchor = saved.mark, saved.message.anchor
        with _within_reach():
            if saved.slot >= Stretch(saved.rules, mark.phase).end or Stretch(saved.rules, mark.phase).lap_is_over(
                mark.phase.start
            ):
                raise CheckpointError(
                    "the checkpoint contradicts itself, so no stream made it. Use one as it was saved."
                )
            rules = replace(course.rules, schedule=())
            same_slots = rules == saved.rules or not (
                rules.has_laps or saved.rules.has_laps or rules.widths or saved.rules.widths
            )
            new_order = bool(differences) or weighting != mark.phase.weighting or not same_slots
            if new_order:
                mark = replace(mark, phase=course.timeline.settled(_next_phase(saved, differences, weighting, rules)))
            if (
                new_order
                or rules != saved.rules
                or course.anchor_at(mark_at(anchor, mark.phase), anchor.order_changed) != anchor
            ):
                if anchor.global_batch != geometry.global_batch or saved.rules.widths != rules.widths:
                    warnings.append(_batch_warning(saved, geometry, rules))
                mark = course.steps.settled(mark)
                anchor = course.anchor_at(mark, anchor.order_changed or new_order)
            return Standing(course, course.steps.settled(mark), anchor, tuple(filter(None, warnings)))


def _next_phase(saved: Saved, differences: _Differences, weighting: Weighting, rules: Rules) -> Phase:
    """The phase that starts at the checkpoint, in which each source goes on where it was."""
    mark = saved.mark
    phase = Stretch(saved.rules, mark.phase).phase_from(saved.slot)
    new = [0] * (len(differences.members) - len(phase.drawn))
    drawn, lap_drawn = [*phase.drawn, *new], [*(phase.lap_drawn if saved.rules.has_laps else phase.drawn), *new]
    for place in differences.changed:
        passes_begun = -(-drawn[place] // max(saved.rules.sizes[place], 1))
        drawn[place] = lap_drawn[place] = passes_begun * rules.sizes[place]
    same_lap = saved.rules.has_laps and rules.has_laps
    return Phase(
        start=mark.position if rules.widths is None else mark.step,
        position=mark.position,
        weighting=weighting,
        drawn=tuple(drawn),
        lap=phase.lap if same_lap else mark.epoch,
        lap_position=phase.lap_position if same_lap else mark.epoch_position,
        lap_drawn=tuple(lap_drawn),
        turn=phase.turn,
    )


def _batch_warning(saved: Saved, geometry: Geometry, rules: Rules) -> str:
    before, now = saved.message.anchor.global_batch, geometry.global_batch
    if before and now:
        return f"The global batch changes from {before:,} to {now:,} samples at step {saved.mark.step:,}."
    same = saved.rules.widths and rules.widths and saved.rules.widths == rules.widths[: len(saved.rules.widths)]
    return (
        "" if same else f"The global batch changes at step {saved.mark.step:,}, and with it the order of the sources."
    )


@contextmanager
def _within_reach() -> Iterator[None]:
    try:
        yield
    except OutOfReach as error:
        raise RecipeError(str(error)) from None
