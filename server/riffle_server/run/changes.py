"""Compares a checkpoint with a scanned recipe, and lets only those differences pass that the recipe accepts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from riffle import CheckpointError
from riffle_server.catalog.catalog import DataChanged
from riffle_server.catalog.weights import Stated, stated_weights
from riffle_server.order.timeline import Weighting
from riffle_server.recipe.values import Change, Recipe
from riffle_server.run.run_order import Member, for_members, shares_at, weights_digest
from riffle_server.run.saved import Saved, source_key
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.stages.partition import PartitionStage

Difference = tuple[Change, str]  # the word that accepts it, and what it is
_NEW_WEIGHTS: Difference = "weights", "the weights, mix, schedule or `epoch: each_once` are not as in the checkpoint"
_NAMES_SHOWN = 20


@dataclass(slots=True)
class Changes:
    """How a stream goes on from a checkpoint. Sources are given by their indexes in `members`."""

    members: list[Member]
    weighting: Weighting
    added: list[int] = field(default_factory=list)
    removed: list[int] = field(default_factory=list)
    new_data: list[int] = field(default_factory=list)
    new_weights: bool = False  # in the recipe, up to the checkpoint's position: they may still end as they did
    warnings: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)

    @property
    def new_sources(self) -> bool:
        return bool(self.added or self.removed or self.new_data)


def accepted_changes(scanned: ScannedRecipe, members: Sequence[Member], saved: Saved) -> Changes:
    """`members` are those of a run that starts afresh. Raises for changes that `accept_changes` does not name."""
    message, position = saved.message, saved.mark.position
    changes = _match_sources(members, saved)
    _describe_sources(scanned, changes, saved)
    if changes.new_sources:
        stated = shares_at(scanned, position)[-1][1].stated
        by_key = {subset.key: stated[subset.leaf] for subset in scanned.subsets}
        changes.new_weights = past_changed = _stated_weights_differ(by_key, saved)
    else:
        changes.new_weights = message.weights_digest != weights_digest(scanned, changes.members, position)
        # An entry added just at the checkpoint's position still lies ahead.
        past_changed = changes.new_weights and message.weights_digest != weights_digest(
            scanned, changes.members, position - 1
        )
    if past_changed or (_drop_out_differs(scanned.recipe, saved) and not scanned.evaluation):
        changes.differences.append(_NEW_WEIGHTS)
        changes.warnings.append(f"The weights change at position {position:,}. Each source goes on where it was.")
    _refuse_unaccepted(scanned.recipe, changes.differences)
    if changes.new_weights or changes.added or changes.removed or (changes.new_data and not message.reweighted):
        changes.weighting = for_members(changes.members, shares_at(scanned, position)[-1][1].weighting)
        if message.reweighted:
            changes.warnings.append("The recipe's weights replace those that `reweight` had set.")
    elif changes.new_data:
        pairs = zip(changes.weighting.weights, changes.members, strict=True)
        changes.weighting = replace(changes.weighting, weights=tuple(w * bool(each.samples) for w, each in pairs))
    if not any(changes.weighting.weights):
        raise CheckpointError("no source that has a weight has any samples left. Change the recipe's weights.")
    return changes


@contextmanager
def naming_every_change(recipe: Recipe, saved: Saved | None) -> Iterator[None]:
    """Changed data ends a resume before there is a scanned recipe to compare. This adds what the recipe alone shows."""
    try:
        yield
    except DataChanged as error:
        others = list(_stated_differences(recipe, saved)) if saved else []
        if (others or recipe.accept_changes) and "data" not in recipe.accept_changes:
            _refuse_unaccepted(recipe, [("data", error.difference), *others])
        raise


def _stated_differences(recipe: Recipe, saved: Saved) -> Iterator[Difference]:
    message = saved.message
    then = dict.fromkeys(source_key(state) for state in message.phase.sources if not state.removed)
    now = {source.key: source.name for source in recipe.sources}
    if removed := [key for key in then if key not in now]:
        yield _new_sources("removed", ", ".join(removed[:_NAMES_SHOWN]))
    if message.evaluation:  # it has no weights, and a source that its checkpoint lacks may only lack the split
        return
    if added := [name for key, name in now.items() if key not in then]:
        yield _new_sources("added", ", ".join(added[:_NAMES_SHOWN]))
    if any(map(PartitionStage.of, recipe.sources)):  # only a scan tells its members
        return
    entry = next((each for each in reversed(recipe.schedule) if each.at <= saved.mark.position), None)
    units = [recipe.by] if recipe.by else ["samples", "tokens"]  # the default follows the files
    stated = (dict(zip(now, stated_weights(recipe, entry, by), strict=True)) for by in units)
    if _drop_out_differs(recipe, saved) or all(_stated_weights_differ(each, saved) for each in stated):
        yield _NEW_WEIGHTS


def _new_sources(verb: str, names: str) -> Difference:
    return "sources", f"sources were {verb} since the checkpoint was made ({names})"


def _match_sources(members: Sequence[Member], saved: Saved) -> Changes:
    fresh = {member.key: member for member in members}
    changes = Changes([], saved.mark.phase.weighting)
    for index, state in enumerate(saved.message.phase.sources):
        member = fresh.pop(state.key, None)
        was = Member(
            state.key,
            None,
            state.fingerprint,
            state.settings_digest,
            state.shards,
            state.samples,
            state.window,
            state.corrected,
            state.part_of,
        )
        if state.removed != (member is None):
            (changes.added if member else changes.removed).append(index)
        if member and replace(member, source=None, window=was.window) != was:
            changes.new_data.append(index)
        elif member:
            member = replace(member, window=was.window)  # the default follows the number of sources
        changes.members.append(member or was)
    changes.added += range(len(changes.members), len(changes.members) + len(fresh))
    changes.members += fresh.values()
    return changes


def _describe_sources(scanned: ScannedRecipe, changes: Changes, saved: Saved) -> None:
    """Members and buckets that come or go within a source are a change of its data."""
    now = {source.key: source.name for source in scanned.sources}
    then = {source_key(state) for state in saved.message.phase.sources if not state.removed}
    changed = (changes.members[index] for index in (*changes.added, *changes.removed, *changes.new_data))
    keys = dict.fromkeys(map(source_key, changed))

    def names(is_then: bool, is_now: bool) -> str:
        found = [now.get(key, key) for key in keys if (key in then, key in now) == (is_then, is_now)]
        return ", ".join(found[:_NAMES_SHOWN])

    for listed, verb in ((names(False, True), "added"), (names(True, False), "removed")):
        if listed:
            changes.differences.append(_new_sources(verb, listed))
            changes.warnings.append(f"Sources {verb} at position {saved.mark.position:,}: {listed}.")
    # A source that comes back may have other data than it had.
    new_data = {source_key(changes.members[index]) for index in changes.new_data} | (then & now.keys())
    if listed := ", ".join([now[key] for key in keys if key in new_data][:_NAMES_SHOWN]):
        changes.differences.append(("data", f"the data of {listed} is not that of the checkpoint"))
        changes.warnings.append(f"The data of {listed} has changed, so a new pass of it starts.")


def _drop_out_differs(recipe: Recipe, saved: Saved) -> bool:
    return (saved.rules.epoch == "each_once") != (recipe.epoch == "each_once")


def _stated_weights_differ(by_key: Mapping[str, Stated], saved: Saved) -> bool:
    """New sources or sizes move the shares by themselves, so this compares what the recipe states for the others."""
    states = saved.message.phase.sources
    pairs = [(state, by_key[state.key]) for state in states if state.key in by_key and not state.removed]
    before, after = sum(state.stated_weight for state, _ in pairs), sum(now.weight for _, now in pairs)
    return any(
        state.stated_rule != now.rule
        or not math.isclose(state.stated_weight / (before or 1), now.weight / (after or 1))
        for state, now in pairs
    )


def _refuse_unaccepted(recipe: Recipe, differences: Sequence[Difference]) -> None:
    if refused := [text for change, text in differences if change not in recipe.accept_changes]:
        words = sorted({*recipe.accept_changes, *(change for change, _ in differences)})
        raise CheckpointError(
            f"{recipe.name}: {'; '.join(refused)}. Undo that, or set `accept_changes: [{', '.join(words)}]` in the "
            "recipe."
        )
