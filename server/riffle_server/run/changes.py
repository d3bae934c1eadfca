"""Compares a checkpoint with a scanned recipe, and lets only those differences pass that the recipe accepts."""

from __future__ import annotations

import math
import shlex
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from riffle import CheckpointError
from riffle._wire.checkpoint import encode
from riffle.v1 import checkpoint_pb2 as pb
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
_CHECKPOINT_SHOWN = 1200  # characters, since an error must fit the metadata of a call
STEPS_HEADING = "\nA new pass repeats rows. To go on without repeats"


@dataclass(slots=True)
class Changes:
    """How a stream goes on from a checkpoint. Sources are given by their indexes in `members`."""

    members: list[Member]
    weighting: Weighting
    added: list[int] = field(default_factory=list)
    removed: list[int] = field(default_factory=list)
    new_data: list[int] = field(default_factory=list)
    new_weights: bool = False  # in the recipe, up to the checkpoint's position: they may still end as they did
    drops_seen: bool = False  # the recipe no longer names rows whose short pass is over, which changes only the past
    warnings: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)

    @property
    def new_sources(self) -> bool:
        return bool(self.added or self.removed or self.new_data)


def accepted_changes(scanned: ScannedRecipe, members: Sequence[Member], saved: Saved) -> Changes:
    """`members` are those of a run that starts afresh. Raises for changes that `accept_changes` does not name."""
    message, position = saved.message, saved.mark.position
    changes = _match_sources(members, saved, scanned.seen.position >= position)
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


@contextmanager
def showing_steps(saved: Saved | None, recipe_path: str) -> Iterator[None]:
    """Adds to an error for changed data how to go on with the pass."""
    try:
        yield
    except (DataChanged, _DataRefused) as error:
        if saved is None or saved.message.evaluation or any(saved.mark.rounds):  # `seen` refuses a lazy run
            raise
        checkpoint, output = encode(saved.message), f"seen-{saved.mark.step}.parquet"
        checkpoint = checkpoint if len(checkpoint) <= _CHECKPOINT_SHOWN else "CHECKPOINT_FILE"
        raise CheckpointError(
            f"{error}{STEPS_HEADING}, put the recipe and its files back as they were, and run this in its folder:\n"
            f"  riffle seen {shlex.quote(recipe_path)} --checkpoint {checkpoint} --output {output}\n"
            "Then make the change again, add these lines to the recipe, and resume:\n"
            f"  seen: {output}\n"
            f"  accept_changes: [{', '.join(error.words if isinstance(error, _DataRefused) else ['data'])}]"
        ) from None


class _DataRefused(CheckpointError):
    def __init__(self, message: str, words: Sequence[str]) -> None:
        super().__init__(message)
        self.words = words  # all that `accept_changes` must list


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


def _match_sources(members: Sequence[Member], saved: Saved, is_covered: bool) -> Changes:
    """`is_covered`: the recipe's `seen` was written no earlier than the checkpoint."""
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
            seen_digest=state.seen_digest,
            seen_pass=state.seen_pass,
        )
        if member and was.seen_digest and not member.seen_digest and _is_past_short_pass(saved, index):
            was, changes.drops_seen = replace(was, seen_digest=b"", seen_pass=0), True
        if state.removed != (member is None):
            (changes.added if member else changes.removed).append(index)
        if member and replace(member, source=None, window=was.window, seen_pass=was.seen_pass) != was:
            changes.new_data.append(index)
            if member.seen_digest and not saved.message.evaluation:
                member = replace(member, seen_pass=_short_pass_number(state, saved.drawn[index], is_covered))
        elif member:
            # The default window follows the number of sources.
            member = replace(member, window=was.window, seen_pass=was.seen_pass)
        changes.members.append(member or was)
    changes.added += range(len(changes.members), len(changes.members) + len(fresh))
    changes.members += fresh.values()
    return changes


def _is_past_short_pass(saved: Saved, index: int) -> bool:
    state = saved.message.phase.sources[index]
    return not saved.message.evaluation and saved.drawn[index] >= (state.seen_pass + 1) * state.samples


def _short_pass_number(state: pb.SourceState, drawn: int, is_covered: bool) -> int:
    """The current pass goes on if `seen` holds all that it has given. Otherwise this is a new one."""
    passes_begun = -(-drawn // max(state.samples, 1))
    return max(passes_begun - is_covered, state.seen_pass)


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
    with_seen = {source_key(member) for member in changes.members if member.seen_digest and member.subset}
    had_seen = {source_key(state) for state in saved.message.phase.sources if state.seen_digest}

    def with_new_data(among: Container[str]) -> str:
        return ", ".join([now[key] for key in keys if key in new_data and key in among][:_NAMES_SHOWN])

    if listed := with_new_data(now):
        what = "the data or the `seen` rows" if with_new_data(with_seen | had_seen) else "the data"
        verb = "is not that" if what == "the data" else "are not those"
        changes.differences.append(("data", f"{what} of {listed} {verb} of the checkpoint"))
    if listed := with_new_data(now.keys() - with_seen):
        changes.warnings.append(f"The data of {listed} has changed, so a new pass of it starts.")
    if listed := with_new_data(with_seen):
        changes.warnings.append(f"The rows in `seen` sit out the pass of {listed} that starts here.")
        if (written := scanned.seen.position) not in (0, saved.mark.position) and not scanned.evaluation:
            effect = "come again" if written < saved.mark.position else "sit out too"
            changes.warnings.append(
                f"`seen` was written at position {written:,}, but the checkpoint is at {saved.mark.position:,}, so the "
                f"rows between the two {effect}. If that is not meant, run `riffle seen` on this checkpoint."
            )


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
        fix = f"Undo that, or set `accept_changes: [{', '.join(words)}]` in the recipe."
        message = f"{recipe.name}: {'; '.join(refused)}. {fix}"
        if "data" in words and "data" not in recipe.accept_changes:
            raise _DataRefused(message, words)
        raise CheckpointError(message)
