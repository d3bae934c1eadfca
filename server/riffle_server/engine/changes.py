"""Compares a checkpoint with a recipe's contents, and lets only those differences pass that the recipe accepts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from riffle import CheckpointError
from riffle_server.engine.contents import Contents
from riffle_server.engine.course import Member, for_members, shares_at, weights_digest
from riffle_server.engine.saved import Saved
from riffle_server.order.timeline import Weighting
from riffle_server.recipe.values import Change, Recipe


@dataclass(slots=True)
class Changes:
    """How a stream goes on from a checkpoint. Sources stand by their places among `members`."""

    members: list[Member]
    weighting: Weighting
    added: list[int] = field(default_factory=list)
    removed: list[int] = field(default_factory=list)
    new_data: list[int] = field(default_factory=list)
    new_weights: bool = False  # in the recipe, up to the checkpoint's position: they may still end as they did
    warnings: list[str] = field(default_factory=list)
    differences: list[tuple[Change, str]] = field(default_factory=list)  # each with the word that accepts it

    @property
    def new_sources(self) -> bool:
        return bool(self.added or self.removed or self.new_data)


def accepted_changes(contents: Contents, members: Sequence[Member], saved: Saved) -> Changes:
    """`members` are those of a run that starts afresh. Raises for changes that `accept_changes` does not name."""
    message, position = saved.message, saved.mark.position
    changes = _match_sources(members, saved)
    _describe_sources(contents, changes, position)
    drop_out_changed = (saved.rules.epoch == "each_once") != (contents.recipe.epoch == "each_once")
    if changes.new_sources:
        changes.new_weights = past_changed = _stated_weights_differ(contents, changes.members, saved)
    else:
        changes.new_weights = message.weights_digest != weights_digest(contents, changes.members, position)
        # An entry added just at the checkpoint's position still lies ahead.
        past_changed = changes.new_weights and message.weights_digest != weights_digest(
            contents, changes.members, position - 1
        )
    if past_changed or (drop_out_changed and not contents.evaluation):
        difference = "the weights, mix, schedule or `epoch: each_once` are not as in the checkpoint"
        changes.differences.append(("weights", difference))
        changes.warnings.append(f"The weights change at position {position:,}. Each source goes on where it was.")
    _refuse_unaccepted(contents.recipe, changes.differences)
    if changes.new_weights or changes.added or changes.removed or (changes.new_data and not message.reweighted):
        changes.weighting = for_members(changes.members, shares_at(contents, position)[-1][1].weighting)
        if message.reweighted:
            changes.warnings.append("The recipe's weights replace those that `reweight` had set.")
    elif changes.new_data:
        pairs = zip(changes.weighting.weights, changes.members, strict=True)
        changes.weighting = replace(changes.weighting, weights=tuple(w * bool(each.samples) for w, each in pairs))
    if not any(changes.weighting.weights):
        raise CheckpointError("no source that has a weight has any samples left. Change the recipe's weights.")
    return changes


def _match_sources(members: Sequence[Member], saved: Saved) -> Changes:
    fresh = {member.key: member for member in members}
    changes = Changes([], saved.mark.phase.weighting)
    for place, state in enumerate(saved.message.phase.sources):
        member = fresh.pop(state.key, None)
        was = Member(
            state.key, None, state.fingerprint, state.settings_digest, state.shards, state.samples, state.window
        )
        if state.removed != (member is None):
            (changes.added if member else changes.removed).append(place)
        if member and replace(member, source=None, window=was.window) != was:
            changes.new_data.append(place)
        elif member:
            member = replace(member, window=was.window)  # the default follows the number of sources
        changes.members.append(member or was)
    changes.added += range(len(changes.members), len(changes.members) + len(fresh))
    changes.members += fresh.values()
    return changes


def _describe_sources(contents: Contents, changes: Changes, position: int) -> None:
    def names(places: list[int]) -> str:
        members = (changes.members[place] for place in places[:20])
        return ", ".join(each.key if each.source is None else contents.sources[each.source].name for each in members)

    for places, verb in ((changes.added, "added"), (changes.removed, "removed")):
        if places:
            difference = f"sources were {verb} since the checkpoint was made ({names(places)})"
            changes.differences.append(("sources", difference))
            changes.warnings.append(f"Sources {verb} at position {position:,}: {names(places)}.")
    if changes.new_data:
        changes.differences.append(("data", f"the data of {names(changes.new_data)} is not that of the checkpoint"))
        changes.warnings.append(f"The data of {names(changes.new_data)} has changed, so a new pass of it starts.")


def _stated_weights_differ(contents: Contents, members: Sequence[Member], saved: Saved) -> bool:
    """New sources or sizes move the shares by themselves, so this compares what the recipe states for the others."""
    stated = shares_at(contents, saved.mark.position)[-1][1].stated
    pairs = [
        (state, stated[member.source])
        for state, member in zip(saved.message.phase.sources, members, strict=False)
        if member.source is not None and not state.removed
    ]
    before, after = sum(state.stated_weight for state, _ in pairs), sum(now.weight for _, now in pairs)
    return any(
        state.stated_rule != now.rule
        or not math.isclose(state.stated_weight / (before or 1), now.weight / (after or 1))
        for state, now in pairs
    )


def _refuse_unaccepted(recipe: Recipe, differences: Sequence[tuple[Change, str]]) -> None:
    if refused := [text for change, text in differences if change not in recipe.accept_changes]:
        words = sorted({*recipe.accept_changes, *(change for change, _ in differences)})
        raise CheckpointError(
            f"{recipe.name}: {'; '.join(refused)}. Undo that, or set `accept_changes: [{', '.join(words)}]` in the "
            "recipe."
        )
