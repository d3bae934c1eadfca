"""The keys that say how sources share the samples: `mix`, `epoch` and `schedule`."""

from collections.abc import Collection
from fractions import Fraction

from riffle_server.recipe.node import Node, normal_name, parse_number, some, suggestion
from riffle_server.recipe.values import EpochRule, Group, Mix, MixRule, ScheduleEntry

_MIX_WORDS: tuple[MixRule, ...] = ("proportional", "equal", "round_robin")
_EPOCH_WORDS: tuple[EpochRule, ...] = ("endless", "first_exhausted", "all_exhausted", "each_once")
_TEMPERATURE = "{temperature: 2, cap: 65536}"
_UNIMAX = "{unimax: {budget: 1e9, max_passes: 4}}"
_ENTRY = "an entry such as {at: 10000, weights: {web: 1}} or {at: 10000, mix: equal}"


def parse_mix(node: Node) -> Mix:
    if not node.is_mapping:
        return Mix(node.choice(_MIX_WORDS, f", {_TEMPERATURE} or {_UNIMAX}"))
    fields = node.fields(("temperature", "cap", "unimax"), f"{_TEMPERATURE} or {_UNIMAX}")
    if "unimax" in fields:
        if len(fields) > 1:
            raise node.error("`unimax` takes no `temperature` or `cap`. Keep one rule.")
        keys = ("budget", "max_passes")
        limits = fields["unimax"].fields(keys, "{budget: 1e9, max_passes: 4}", required=keys)
        budget, max_passes = (limits[key].number(positive=True) for key in keys)
        return Mix("unimax", budget=budget, max_passes=max_passes)
    temperature = fields["temperature"].number(positive=True) if "temperature" in fields else Fraction(1)
    return Mix("temperature", temperature, cap.number(positive=True) if (cap := fields.given("cap")) else None)


def parse_epoch(node: Node) -> int | EpochRule:
    if parse_number(node.item.text) is not None or node.item.text[:1].isdigit():
        return node.integer(least=1)
    return node.choice(_EPOCH_WORDS, " or a number of samples")


def parse_schedule(node: Node, top: Group) -> tuple[ScheduleEntry, ...]:
    if node.value == []:
        return ()
    groups_above = _groups_above(top)
    partitions = [source.name for source in top.leaves() if "partition" in source.stages]
    entries: list[ScheduleEntry] = []
    for member in node.members(f"a list, each member {_ENTRY}"):
        fields = member.fields(("at", "over", "weights", "mix"), _ENTRY, required=("at",))
        at = fields["at"].integer()
        if entries and at <= entries[-1].at:
            raise fields["at"].error(
                f"position {at:,} does not come after {entries[-1].at:,}. Put the entries in rising order of `at`."
            )
        if entries and at < (end := entries[-1].at + entries[-1].over):
            raise fields["at"].error(
                f"position {at:,} lies within the ramp before it, which ends at {end:,}. Raise `at`, or lower "
                "that `over`."
            )
        over = length.integer() if (length := fields.given("over")) else 0
        if (change := fields.one_of("weights", "mix")) is None:
            raise member.error(f"it changes nothing. Write {_ENTRY}.")
        if change[0] == "mix":
            entries.append(ScheduleEntry(at, mix=parse_mix(change[1]), over=over, place=member.place))
        else:
            entries.append(
                ScheduleEntry(at, _weights(change[1], groups_above, partitions), over=over, place=member.place)
            )
        mixes = [top.mix, *(entry.mix for entry in entries)][-2:]
        if over and any(mix and mix.rule == "round_robin" for mix in mixes):
            raise fields["over"].error("a ramp cannot lead to or from `round_robin`. Use `equal`, or leave out `over`.")
    return tuple(entries)


def _groups_above(group: Group, above: tuple[str, ...] = ()) -> dict[str, tuple[str, ...]]:
    """For the full name of each source and group, the groups that hold it."""
    found: dict[str, tuple[str, ...]] = {}
    for member in group.members:
        found[member.name] = above
        if isinstance(member, Group):
            found |= _groups_above(member, (*above, member.name))
    return found


def _weights(node: Node, groups_above: dict[str, tuple[str, ...]], partitions: list[str]) -> dict[str, Fraction]:
    written = node.entries("weights by name, such as {web: 0.7, code: 0.3}")
    entries = {normal_name(name): entry for name, entry in written.items()}
    if len(entries) < len(written):
        raise node.error("a name is given twice, in two spellings. Keep one.")
    for name, entry in entries.items():
        # Only a scan tells which members a partition has.
        above = ((*groups_above[each], each) for each in partitions if name.startswith(f"{each}/"))
        if (groups := groups_above.get(name, next(above, None))) is None:
            raise entry.error(f"no source or group has this name. {_names_to_use(name, groups_above)}")
        for group in groups:
            if group in entries:
                raise entry.error(f"its group {group!r} has a weight too. Weight the group or its members, not both.")
    weights = {name: entry.number() for name, entry in entries.items()}
    if not any(weights.values()):
        raise node.error("all weights are 0. Give at least one source a weight above 0.")
    return weights


def _names_to_use(wrong: str, names: Collection[str]) -> str:
    full = next((name for name in names if name.endswith(f"/{wrong}")), None)
    fix = f"Did you mean {full!r}? " if full else suggestion(wrong, names)
    return f"{fix}The names are: {some(list(names), 20)}."
