"""Reads a checkpoint message back into the order's values, and checks it against a recipe."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import cast

from riffle import CheckpointError
from riffle.v1 import checkpoint_pb2 as pb
from riffle_server.catalog.bucketing import leaf_numbers
from riffle_server.catalog.catalog import DataChanged, Pin
from riffle_server.order.constants import CYCLE, ORDER_VERSION, SOURCE_BITS
from riffle_server.order.steps import Mark
from riffle_server.order.timeline import LAST_SLOT, Epoch, Phase, Rules, Stretch, Weighting
from riffle_server.recipe.node import some
from riffle_server.recipe.values import Recipe
from riffle_server.run.lazy_sources import read_round
from riffle_server.run.run_order import Member, settings_digest
from riffle_server.run.versions import NEWEST_ORDER_VERSION, read_as_released
from riffle_server.stages.buckets import MAX_BUCKETS, BucketsStage

_EPOCH_RULES = ("endless", "first_exhausted", "all_exhausted", "each_once")
_MOST_COUNT = LAST_SLOT // 2  # so that no sum of two overflows
_MOST_LAPS_BEHIND = 16  # under last="drop", what a lap leaves over opens the next epoch


@dataclass(frozen=True)
class Saved:
    """What a checkpoint says without any recipe. Its rules have no schedule, which only later phases need."""

    message: pb.Checkpoint
    rules: Rules
    mark: Mark

    @property
    def slot(self) -> int:
        return self.mark.position if self.rules.widths is None else self.mark.step

    @cached_property
    def stretch(self) -> Stretch:
        return Stretch(self.rules, self.mark.phase)

    @cached_property
    def drawn(self) -> list[int]:
        """The samples that each member has given."""
        return list(map(int, self.stretch.drawn_at(self.slot)))

    def check_stream(self, recipe: Recipe, split: str, evaluation: bool) -> None:
        """Raises if it is another stream's checkpoint. Every other difference would then only mislead."""
        message = self.message
        states, keys = message.phase.sources, {source.key for source in recipe.sources}
        if "sources" not in recipe.accept_changes and keys.isdisjoint(map(source_key, states)):
            names = list(dict.fromkeys(source_key(state) for state in states if not state.removed))
            raise CheckpointError(
                f"the checkpoint is from another recipe: {recipe.name} has none of its sources "
                f"({some(names, 20)}). Use the recipe that it was made with. "
                "If you did replace or rename every source, add `sources` to the recipe's `accept_changes`."
            )
        if (message.split, message.evaluation) != (split, evaluation):
            raise CheckpointError(
                f"the checkpoint was made with split={message.split!r} and evaluation={message.evaluation}, but this "
                f"stream has split={split!r} and evaluation={evaluation}. Give each stream its own checkpoint."
            )

    def check_phase(self) -> None:
        """Raises unless the mark lies in its phase. This computes some of the order, so reading does not do it."""
        mark, stretch = self.mark, self.stretch
        if (
            (self.rules.has_laps and not lap_fits(mark))
            or stretch.lap_is_over(mark.phase.start)
            or self.slot >= stretch.end
            or stretch.position_at(self.slot) != mark.position
        ):
            raise contradiction()


def read_checkpoint(message: pb.Checkpoint) -> Saved:
    if not ORDER_VERSION <= message.order_version <= NEWEST_ORDER_VERSION:
        raise CheckpointError(
            f"the checkpoint is of order version {message.order_version}, but this server computes up to "
            f"version {NEWEST_ORDER_VERSION}. Upgrade the server."
        )
    stored, sources = message.phase, message.phase.sources
    rule = stored.epoch_rule
    if not _is_sound(message):
        raise contradiction()
    widths = tuple(each.width for each in sources) if sources[0].width else None
    rules = Rules(
        message.seed,
        tuple(0 if each.removed else each.samples for each in sources),
        cast(Epoch, rule) if rule in _EPOCH_RULES else int(rule),
        widths=widths,
        whole_steps=widths is not None and message.anchor.drop_last,
        sequential=message.evaluation,
        buckets=tuple(each.bucket - 1 for each in sources) if sources[0].bucket else None,
        leaves=leaf_numbers(each.key for each in sources) if message.bucket_edges else None,
    )
    turns = tuple(each.turn for each in sources) if stored.round_robin else None
    weighting = Weighting(tuple(each.weight for each in sources), turns)
    drawn, lap_drawn = tuple(each.drawn for each in sources), tuple(each.lap_drawn for each in sources)
    phase = Phase(
        stored.start, stored.position, weighting, drawn, stored.lap, stored.lap_position, lap_drawn, stored.turn
    )
    rounds = tuple(map(read_round, sources))
    return Saved(message, rules, replace(mark_at(message, phase), rounds=rounds if any(rounds) else ()))


def source_key(part: pb.SourceState | Member) -> str:
    """That of the recipe's source."""
    return part.part_of or part.key


def contradiction() -> CheckpointError:
    return CheckpointError("the checkpoint contradicts itself, so no stream made it. Use one as it was saved.")


def mark_at(counters: pb.Checkpoint | pb.Anchor, phase: Phase) -> Mark:
    epoch = counters.epoch, counters.epoch_step, counters.epoch_position, counters.epoch_end
    return Mark(phase, counters.step, counters.position, *epoch)


def _is_sound(message: pb.Checkpoint) -> bool:
    """Whether its numbers are safe to compute with. A checksum shows only that nothing damaged them on the way."""
    phase, anchor, sources, rule = message.phase, message.anchor, message.phase.sources, message.phase.epoch_rule
    if not 0 < len({each.key for each in sources}) == len(sources) < (1 << SOURCE_BITS) - 1:
        return False
    widest = max(each.width for each in sources)
    counts = [(message.step + 1) * widest, message.step, message.position, message.epoch, anchor.global_batch]
    counts += [phase.lap, *(max(each.samples, each.drawn, each.round.pass_number, each.seen_pass) for each in sources)]
    is_number = rule.isascii() and rule.isdigit() and len(rule) < 20 and 0 < int(rule) <= _MOST_COUNT
    return (
        max(counts) <= _MOST_COUNT
        and (rule in _EPOCH_RULES or is_number)
        and (rule == "each_once" or not message.evaluation)
        and 0 < sum(each.weight for each in sources) <= CYCLE << 12
        and all(each.samples and not each.removed for each in sources if each.weight)
        and all(each.lap_drawn <= each.drawn and bool(each.width) == bool(widest) for each in sources)
        and (phase.start <= message.step if widest else phase.start == phase.position)
        and phase.lap_position <= phase.position <= message.position
        and all(each.seen_pass * each.samples <= each.drawn for each in sources)
        and anchor.epoch <= message.epoch
        and _has_sound_buckets(message)
        and all(_counters_are_sound(counters, message) for counters in (message, anchor))
    )


def _counters_are_sound(counters: pb.Checkpoint | pb.Anchor, now: pb.Checkpoint) -> bool:
    return (
        counters.epoch_step <= counters.step <= now.step
        and counters.epoch_position <= counters.position <= now.position
        and (not counters.epoch_end or counters.position <= counters.epoch_end <= _MOST_COUNT)
        and (counters.step == counters.epoch_step) == (counters.position == counters.epoch_position)
    )


def _has_sound_buckets(message: pb.Checkpoint) -> bool:
    edges, widths = message.bucket_edges, {(each.bucket, each.width) for each in message.phase.sources}
    if len(edges) >= MAX_BUCKETS or not all(low < high for low, high in pairwise([0, *edges, math.inf])):
        return False
    numbers = {bucket for bucket, _ in widths}
    is_numbered = all(0 < bucket <= len(edges) + 1 and width for bucket, width in widths)
    return numbers == {0} or (is_numbered and len(numbers) == len(widths))


def lap_fits(mark: Mark) -> bool:
    return 0 <= mark.epoch - mark.phase.lap <= _MOST_LAPS_BEHIND


def as_begun(recipe: Recipe, saved: Saved) -> Recipe:
    """The recipe, with each source read as its run has read it. One with new settings starts a corrected pass."""
    states = saved.message.phase.sources
    released = {state.key: state.settings_digest for state in states if not state.corrected}
    if BucketsStage.of(recipe.sources[0]):  # the edges stay, unless no source can go on with its pass
        settings = {(source_key(state), state.settings_digest) for state in states if not state.removed}
        if any((source.key, settings_digest(recipe, source)) in settings for source in recipe.sources):
            recipe = replace(recipe, bucket_edges=tuple(saved.message.bucket_edges))
    keys = {source.key for source in recipe.sources if released.get(source.key) == settings_digest(recipe, source)}
    return read_as_released(recipe, keys)


def pins_for(recipe: Recipe, split: str, evaluation: bool, saved: Saved, *, strict: bool = False) -> dict[str, Pin]:
    """The snapshots that a resume must find. `strict` ignores `accept_changes`."""
    saved.check_stream(recipe, split, evaluation)
    if "data" in recipe.accept_changes and not strict:
        return {}
    # Of a source's members, those that it still has come last and count.
    states = {source_key(each): each for each in sorted(saved.message.phase.sources, key=lambda each: not each.removed)}
    for source in recipe.sources:
        if source.key in states and states[source.key].settings_digest != settings_digest(recipe, source):
            raise DataChanged(
                source,
                f'{source.place}: the settings that choose and order the samples of source "{source.name}" (shuffle, '
                "splits, where, format, tokenize, pack, partition or buckets) are not those of the checkpoint",
                "Restore them",
            )
    return {key: Pin(state.fingerprint, state.shards) for key, state in states.items()}
