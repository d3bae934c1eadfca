"""Finds the step at which a stream starts: the first, a checkpoint's, one that is sought, or one with new weights."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction

from riffle import CheckpointError, RecipeError
from riffle_server.catalog.catalog import DataChanged
from riffle_server.order.constants import UNCOUNTED
from riffle_server.order.lazy import Entry, Round
from riffle_server.order.steps import Mark
from riffle_server.order.timeline import LAST_SLOT, Phase, Rules
from riffle_server.recipe.values import ScheduleEntry
from riffle_server.run.changes import Changes, accepted_changes
from riffle_server.run.run_order import (
    Geometry,
    Member,
    RunOrder,
    StreamState,
    for_members,
    rules_for,
    shares_at,
    within_reach,
)
from riffle_server.run.saved import Saved, contradiction, lap_fits, mark_at, read_checkpoint
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.short_passes import short_epoch_end, starting_short


class Seeker:
    """Threads may share it. Streams that agree on everything get the same RunOrder, and so share its work."""

    def __init__(self, scanned: ScannedRecipe) -> None:
        self.scanned_recipe = scanned
        self._members = tuple(Member.all_of(scanned))
        self._run_orders: weakref.WeakValueDictionary[object, RunOrder] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def start(self, geometry: Geometry, seed: int | None = None, members: tuple[Member, ...] = ()) -> StreamState:
        """`members` are those of a run that has begun, whose recipe may since have listed them in another order."""
        members = members or self._members
        run_order = self._run_order(geometry, self.scanned_recipe.recipe.seed if seed is None else seed, members)
        run_order.check_whole_steps(for_members(members, shares_at(self.scanned_recipe, 0)[-1][1].weighting), 0)
        with within_reach():
            return StreamState(run_order, run_order.origin, run_order.anchor_at(run_order.origin, False))

    def resume(self, geometry: Geometry, saved: Saved, seed: int | None = None, strict: bool = False) -> StreamState:
        """`strict` is for a stream that reconnects: no lazy source then starts a new pass for `accept_changes`."""
        message, recipe = saved.message, self.scanned_recipe.recipe
        saved.check_stream(recipe, self.scanned_recipe.split, self.scanned_recipe.evaluation)
        if seed is None and recipe.seed != message.recipe_seed:
            seed = recipe.seed
        if seed not in (None, message.seed):
            raise CheckpointError(
                f"the checkpoint was made with seed {message.seed}, not {seed}. Use that seed, or start afresh."
            )
        saved.check_phase()
        changes = accepted_changes(self.scanned_recipe, self._members, saved)
        stream = self._go_on(geometry, saved, changes)
        if not (changed := stream.run_order.lazy.with_other_blocks(stream.mark)):
            return stream
        for lazy in (stream.run_order.lazy.sources[index] for index in changed):
            if strict or "data" not in recipe.accept_changes:
                raise DataChanged(lazy.source, lazy.difference, "Restore its files")
            changes.warnings.append(f"The data of {lazy.source.name} has changed, so a new pass of it starts.")
        return self._go_on(geometry, saved, replace(changes, new_data=[*changes.new_data, *changed]))

    def reweight(self, geometry: Geometry, stream: StreamState, weights: Mapping[str, Fraction]) -> StreamState:
        if self.scanned_recipe.evaluation:
            raise RecipeError("an evaluation gives every sample once, so it has no weights to change.")
        run_order = stream.run_order
        shares = self.scanned_recipe.weigher.shares(ScheduleEntry(0, weights, place="reweight"))
        weighting = for_members(run_order.members, shares.weighting)
        saved = read_checkpoint(run_order.checkpoint(stream.mark, stream.anchor))
        return self._go_on(geometry, saved, Changes(list(run_order.members), weighting, warnings=list(stream.warnings)))

    def seek(self, stream: StreamState, step: int) -> StreamState:
        run_order = stream.run_order
        with within_reach():
            if self.scanned_recipe.evaluation:
                start = _start_of_evaluation(stream, step)
            else:
                start = stream.mark if step >= stream.mark.step else _earliest(stream)
            found = run_order.steps.seek(start, step) if step >= start.step else None
        is_described = found is not None and run_order.steps.slot(found) >= found.phase.start
        if found and is_described and run_order.lazy and step < stream.mark.step:
            found = _with_earlier_rounds(stream, found)
        if found is None or not is_described:
            raise CheckpointError(
                f"step {step:,} lies before a change of weights, sources or global batch (the last one that was asked "
                f"for came at step {stream.anchor.step:,}), and the checkpoint no longer describes it. Use an "
                "earlier checkpoint."
            )
        return replace(stream, mark=found)

    def seek_epoch(self, stream: StreamState, epoch: int) -> StreamState:
        """From the start of the order to the start of an epoch."""
        run_order, mark = stream.run_order, stream.mark
        if epoch and (run_order.rules.epoch == "endless" or self.scanned_recipe.evaluation):
            raise RecipeError(f"this stream has only one epoch, so there is no epoch {epoch:,}.")
        if not run_order.rules.has_laps:
            first = run_order.epoch_steps(mark)  # `seen` may have cut it short
            later = run_order.epoch_steps(run_order.steps.advance(mark, first)) if epoch > 1 else first
            return self.seek(stream, first + (epoch - 1) * later)
        if epoch > run_order.steps.reach:
            raise RecipeError(f"epoch {epoch:,} is out of reach: at most {run_order.steps.reach:,} can be worked out.")
        with within_reach():
            while mark.epoch < epoch:
                mark = run_order.steps.seek(mark, mark.step + run_order.steps.left(mark))
        return replace(stream, mark=mark)

    def _run_order(self, geometry: Geometry, seed: int, members: tuple[Member, ...]) -> RunOrder:
        rules = rules_for(self.scanned_recipe, geometry, seed, members)
        facts = (
            members,
            rules,
            0 if rules.widths else geometry.world_size * geometry.batch_size,
            geometry.drop_last,
        )
        with self._lock:
            run_order = self._run_orders.get(facts)
            if run_order is None:
                run_order = self._run_orders[facts] = RunOrder(self.scanned_recipe, *facts)
        return run_order

    def _go_on(self, geometry: Geometry, saved: Saved, changes: Changes) -> StreamState:
        run_order = self._run_order(geometry, saved.rules.seed, tuple(changes.members))
        mark, anchor, rules = saved.mark, saved.message.anchor, replace(run_order.rules, schedule=())
        run_order.check_whole_steps(changes.weighting, mark.position)
        only_marked = not any(each.has_laps or each.widths for each in (rules, saved.rules))
        same_phase = changes.weighting == mark.phase.weighting and (rules == saved.rules or only_marked)
        new_order = changes.new_sources or changes.new_weights or not same_phase
        if new_order:
            mark = _with_short_passes(run_order, saved, changes, _next_phase(saved, changes, rules))
        elif run_order.timeline.stretch(mark.phase).end <= saved.slot:
            raise contradiction()
        if rules.has_laps or (rules.epoch != saved.rules.epoch and not changes.new_sources):
            mark = replace(mark, epoch_end=0)
        mark = replace(mark, rounds=_rounds(saved, changes, run_order, mark))
        if not run_order.lazy.can_reach(mark):
            raise contradiction()
        same_steps = (anchor.global_batch, anchor.drop_last) == (run_order.steps.global_batch, geometry.drop_last)
        with within_reach():
            mark = run_order.steps.settled(mark)
            if self.scanned_recipe.evaluation:  # it starts again in every loop, whatever has changed
                mark = run_order.origin if mark.epoch else mark
                anchor = run_order.anchor_at(run_order.origin, False)
            elif new_order or changes.drops_seen or rules != saved.rules or not same_steps:
                anchor = run_order.anchor_at(mark, anchor.order_changed or new_order or changes.drops_seen)
        return StreamState(run_order, mark, anchor, (*changes.warnings, *_batch_warnings(saved, run_order)))


def _next_phase(saved: Saved, changes: Changes, rules: Rules) -> Phase:
    """The phase that starts at the checkpoint, in which each source goes on where it was."""
    mark, phase = saved.mark, saved.stretch.phase_from(saved.slot)
    same_lap = saved.rules.has_laps and rules.has_laps
    new = [0] * (len(changes.members) - len(phase.drawn))
    drawn, lap_drawn = [*phase.drawn, *new], [*(phase.lap_drawn if same_lap else phase.drawn), *new]
    for index in changes.new_data:
        passes_begun = -(-drawn[index] // max(saved.message.phase.sources[index].samples, 1))
        drawn[index] = lap_drawn[index] = passes_begun * rules.sizes[index]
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


def _with_short_passes(run_order: RunOrder, saved: Saved, changes: Changes, phase: Phase) -> Mark:
    """The checkpoint's mark in its new phase. Members that start afresh there have the rows in `seen` sit out."""
    timeline, mark, known = run_order.timeline, saved.mark, len(saved.drawn)
    passes = run_order.short_passes([*changes.new_data, *range(known, len(changes.members))])
    if passes:
        has_begun = mark.position > mark.epoch_position
        in_lap = [at for at in passes if (saved.drawn[at] > mark.phase.lap_drawn[at] if at < known else has_begun)]
        phase = starting_short(timeline, phase, passes, in_lap)
    if passes or (changes.new_sources and mark.epoch_end):
        mark = replace(mark, epoch_end=short_epoch_end(timeline, phase, passes))
    return replace(mark, phase=timeline.settled(phase))


def _rounds(saved: Saved, changes: Changes, run_order: RunOrder, mark: Mark) -> tuple[Round | None, ...]:
    """A lazy source that is new, or has new data, starts a pass. One that is removed keeps its round."""
    rounds = [*saved.mark.rounds, *[None] * (len(changes.members) - len(saved.mark.rounds))]
    for index in (*changes.new_data, *range(len(saved.rules.sizes), len(rounds))):
        start, before = mark.phase.drawn[index], rounds[index]
        number = before.oldest.number + (before.start < before.stop) if before else start // UNCOUNTED
        rounds[index] = Round(Entry(number), start, start) if index in run_order.lazy.sources else None
    return tuple(rounds) if any(rounds) else ()


def _with_earlier_rounds(stream: StreamState, found: Mark) -> Mark | None:
    """Rounds only go forward. So going back past them means counting from the start, where that is known."""
    near = replace(found, rounds=stream.mark.rounds)
    if stream.run_order.lazy.can_reach(near):
        return near
    return None if stream.anchor.order_changed else replace(found, rounds=stream.run_order.origin.rounds)


def _earliest(stream: StreamState) -> Mark:
    """The earliest mark from which steps can be counted. Its phase may start later, and then so does what is known."""
    run_order, mark, anchor = stream.run_order, stream.mark, stream.anchor
    start, has_laps = mark_at(anchor, mark.phase), run_order.rules.has_laps
    if not anchor.order_changed and (not has_laps or start.epoch <= run_order.steps.reach):
        phase = run_order.origin.phase
        while run_order.timeline.stretch(phase).end <= run_order.steps.slot(start) and phase.lap <= start.epoch:
            phase = run_order.timeline.following(phase)
        start = replace(start, phase=phase)
        if has_laps and not (lap_fits(start) and run_order.steps.left(start)):
            raise contradiction()
    elif has_laps and start.epoch < mark.epoch:
        return replace(mark, step=mark.epoch_step, position=mark.epoch_position)
    return start


def _start_of_evaluation(stream: StreamState, step: int) -> Mark:
    """An evaluation that resumed at another batch size has steps that no whole loop has. It can only start again."""
    run_order, mark = stream.run_order, stream.mark
    length = run_order.epoch_steps(run_order.origin)
    if step and (mark.step >= length or run_order.steps.seek(run_order.origin, mark.step).position != mark.position):
        raise CheckpointError(
            f"this evaluation resumed after a change, so step {step:,} is not one place. Use seek(0), or a new stream."
        )
    if step >= length:
        raise RecipeError(f"this evaluation has {length:,} steps, so there is no step {step:,}.")
    return run_order.origin


def _batch_warnings(saved: Saved, run_order: RunOrder) -> Iterator[str]:
    before, now, step = saved.message.anchor.global_batch, run_order.steps.global_batch, saved.mark.step
    widths = zip(saved.rules.widths or (), run_order.rules.widths or (), run_order.members, strict=False)
    if before and now and before != now:
        yield f"The global batch changes from {before:,} to {now:,} samples at step {step:,}."
    elif (was_single := not before and saved.rules.buckets is None) != run_order.has_own_columns:
        yield (
            f"The checkpoint was made with single_source={was_single}, but this stream has "
            f"single_source={not was_single}, "
            f"so the sources come in another order from step {step:,}."
        )
    elif any(old != new for old, new, member in widths if member.source is not None):
        what = "buckets" if run_order.scanned_recipe.bucket_edges else "sources"
        yield f"The global batch changes at step {step:,}, and with it the order of the {what}."
