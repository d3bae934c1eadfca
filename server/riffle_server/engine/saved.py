"""Reads a checkpoint message back into the order's values, and checks it against a recipe."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from riffle import CheckpointError
from riffle.v1 import checkpoint_pb2 as pb
from riffle_server.catalog.catalog import Pin
from riffle_server.engine.course import settings_digest
from riffle_server.order.constants import CYCLE, ORDER_VERSION
from riffle_server.order.steps import Mark
from riffle_server.order.timeline import LAST_SLOT, Epoch, Phase, Rules, Weighting
from riffle_server.recipe.values import Recipe

_EPOCH_RULES = ("endless", "first_exhausted", "all_exhausted", "each_once")


@dataclass(frozen=True, slots=True)
class Saved:
    """What a checkpoint says without any recipe. Its rules have no schedule, which only later phases need."""

    message: pb.Checkpoint
    rules: Rules
    mark: Mark

    @property
    def slot(self) -> int:
        return self.mark.position if self.rules.widths is None else self.mark.step


def read_checkpoint(message: pb.Checkpoint) -> Saved:
    if message.order_version != ORDER_VERSION:
        raise CheckpointError(
            f"the checkpoint is of order version {message.order_version}, but this server computes version "
            f"{ORDER_VERSION}. Upgrade the server."
        )
    stored, sources = message.phase, message.phase.sources
    rule = stored.epoch_rule
    if not _is_sound(message):
        raise CheckpointError("the checkpoint contradicts itself, so no stream made it. Use one as it was saved.")
    widths = tuple(each.width for each in sources) if sources[0].width else None
    rules = Rules(
        message.seed,
        tuple(each.samples for each in sources),
        cast(Epoch, rule) if rule in _EPOCH_RULES else int(rule),
        widths=widths,
        whole_steps=widths is not None and message.anchor.drop_last,
        sequential=message.evaluation,
    )
    turns = tuple(each.turn for each in sources) if stored.round_robin else None
    weighting = Weighting(tuple(each.weight for each in sources), turns)
    drawn, lap_drawn = tuple(each.drawn for each in sources), tuple(each.lap_drawn for each in sources)
    phase = Phase(
        stored.start, stored.position, weighting, drawn, stored.lap, stored.lap_position, lap_drawn, stored.turn
    )
    return Saved(message, rules, mark_at(message, phase))


def mark_at(place: pb.Checkpoint | pb.Anchor, phase: Phase) -> Mark:
    return Mark(phase, place.step, place.position, place.epoch, place.epoch_step, place.epoch_position)


def _is_sound(message: pb.Checkpoint) -> bool:
    phase, sources, rule = message.phase, message.phase.sources, message.phase.epoch_rule
    if not sources or len({each.key for each in sources}) < len(sources):
        return False
    counts = [message.step, message.position, message.epoch, phase.lap, message.anchor.global_batch]
    counts += [max(each.samples, each.drawn, each.width) for each in sources]
    slot = message.step if sources[0].width else message.position
    has_laps = rule != "endless" and (rule in _EPOCH_RULES or bool(sources[0].width))
    return (
        max(counts) < LAST_SLOT // 2
        and (rule in _EPOCH_RULES or (rule.isascii() and rule.isdigit() and len(rule) < 19 and int(rule) > 0))
        and 0 < sum(each.weight for each in sources) <= CYCLE << 12
        and all(each.samples and not each.removed for each in sources if each.weight)
        and all(each.lap_drawn <= each.drawn and bool(each.width) == bool(sources[0].width) for each in sources)
        and phase.start <= slot
        and phase.lap_position <= phase.position <= message.position
        and max(message.epoch_step, message.anchor.step) <= message.step
        and max(message.epoch_position, message.anchor.position) <= message.position
        and (not has_laps or 0 <= message.epoch - phase.lap <= 2)
    )


def pins_for(recipe: Recipe, split: str, evaluation: bool, saved: Saved, *, strict: bool = False) -> dict[str, Pin]:
    """The snapshots that a resume must find. `strict` ignores `accept_changes`."""
    message = saved.message
    if (message.split, message.evaluation) != (split, evaluation):
        raise CheckpointError(
            f"the checkpoint was made with split={message.split!r} and evaluation={message.evaluation}, but this "
            f"stream has split={split!r} and evaluation={evaluation}. Give each stream its own checkpoint."
        )
    if "data" in recipe.accept_changes and not strict:
        return {}
    states = {state.key: state for state in message.phase.sources}
    for source in recipe.sources:
        if source.key in states and states[source.key].settings_digest != settings_digest(recipe, source):
            raise CheckpointError(
                f'{source.place}: the settings that choose and order the samples of source "{source.name}" (shuffle, '
                "splits, where, format, tokenize or pack) are not those of the checkpoint. Restore them, or set "
                f'`accept_changes: [data]` in the recipe to start a new pass of "{source.name}".'
            )
    return {key: Pin(state.fingerprint, state.shards) for key, state in states.items()}
