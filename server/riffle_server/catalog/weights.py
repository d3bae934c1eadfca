"""Works out each source's share from a recipe's lists, mixes and weights, and the sizes that the scan found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from riffle import RecipeError
from riffle_server.catalog.catalog import Found
from riffle_server.catalog.index import records
from riffle_server.catalog.lazy.sizes import assumed_sizes
from riffle_server.catalog.leaves import Leaf, with_members
from riffle_server.order.constants import RAMP_STEPS
from riffle_server.order.shares import integer_weights, normalised, temperature_rates, unimax_rates
from riffle_server.order.timeline import Weighting
from riffle_server.recipe.values import Group, Mix, Recipe, ScheduleEntry, Source

_HUGE = Fraction(10**300)  # weights are exact, and may be larger than any float


@dataclass(frozen=True, slots=True)
class Stated:
    """What the recipe says of a source's weight, apart from any size: a change in it is a change of weights."""

    weight: float  # the product of the weights on the way down to it
    rule: bytes  # a digest of the mixes and scales on that way


@dataclass(frozen=True, slots=True)
class Shares:
    """Each tuple has one entry for each leaf, but the weighting has one for each of their subsets."""

    asked: tuple[Fraction, ...]  # of samples or tokens, as `by` says
    weighting: Weighting
    stated: tuple[Stated, ...]
    left_out: tuple[str, ...]  # the names of empty sources


class Weigher:
    def __init__(self, recipe: Recipe, found: Found, leaves: Sequence[Leaf]) -> None:
        self._recipe, self._sources, self._leaves = recipe, found.sources, leaves
        self.notes: list[str] = []
        self._found = found
        token_files = all(snapshot.is_token_files and snapshot.token_column for snapshot in found.snapshots)
        self.by = recipe.by or ("tokens" if recipe.pack or token_files else "samples")
        self._sizes = {leaf.name: leaf.real_tokens if self.by == "tokens" else leaf.samples for leaf in leaves}

    @cached_property
    def _with_members(self) -> Recipe:
        return replace(self._recipe, top=with_members(self._recipe.top, self._sources, self._leaves, self.notes))

    def shares(self, entry: ScheduleEntry | None = None) -> Shares:
        """The shares under an entry of the schedule, or else those with which the recipe starts."""
        top = _top_under(self._with_members, entry)
        found = defaultdict(Fraction, self._divide(top, Fraction(1)))
        for leaf in self._leaves:
            if found[leaf.name] and not self._sizes[leaf.name] and self._recipe.epoch != "each_once":
                source = self._sources[leaf.source]
                why = f"`where` or `splits` leaves it no {self.by}. Loosen the filter, give it weight 0, or remove it"
                if leaf.key != source.key:
                    why = f"has no {self.by}. Give it weight 0, or change the `partition`"
                raise RecipeError(f'{source.place}: source "{leaf.name}" has a share of the mix, but {why}.')
        asked = normalised([found[name] * bool(size) for name, size in self._sizes.items()])
        if not any(asked):
            raise RecipeError(
                f"{top.place or self._recipe.name}: no source has both a weight above 0 and any {self.by} left after "
                "`where` and `splits`. Give a source a weight, or loosen its filter."
            )
        return self._from_asked(asked, top, entry)

    def schedule(self) -> list[tuple[int, Shares]]:
        """The position and shares of each entry, with a ramp as its steps."""
        found: dict[int, Shares] = {}  # of a short ramp's steps at one position, the last holds
        before = self.shares() if self._recipe.schedule else None
        for entry in self._recipe.schedule:
            assert before
            after, top = self.shares(entry), _top_under(self._with_members, entry)
            for step in range(1, RAMP_STEPS if entry.over else 1):
                part = Fraction(step, RAMP_STEPS)
                asked = [old + (new - old) * part for old, new in zip(before.asked, after.asked, strict=True)]
                found[entry.at + (step - 1) * entry.over // RAMP_STEPS] = self._from_asked(asked, top, entry)
            found[entry.at + (RAMP_STEPS - 1) * entry.over // RAMP_STEPS] = before = after
        return list(found.items())

    def _from_asked(self, asked: Sequence[Fraction], top: Group, entry: ScheduleEntry | None) -> Shares:
        samples = [leaf.samples for leaf in self._leaves]
        sizes = self._sizes.values()
        rates = [share and share * count / size for share, count, size in zip(asked, samples, sizes, strict=True)]
        turns = None
        if top.mix.rule == "round_robin":
            turn_of = {leaf.name: turn for turn, member in enumerate(top.members) for leaf in _leaves(member)}
            turns = tuple(turn_of[name] for name in self._sizes)
            rates = _equal_turns(rates, turns)
            asked = normalised([rate and rate * size / n for rate, n, size in zip(rates, samples, sizes, strict=True)])
        subsets = [subset for leaf in self._leaves for subset in leaf.subsets]
        rates = [rates[each.leaf] and rates[each.leaf] * each.samples / samples[each.leaf] for each in subsets]
        turns = turns and tuple(turns[each.leaf] for each in subsets)
        return Shares(
            tuple(asked),
            Weighting(integer_weights(rates, [each.samples for each in subsets]), turns),
            stated_weights(self._with_members, entry, self.by),
            tuple(name for name, size in self._sizes.items() if not size),
        )

    def _divide(self, group: Group, share: Fraction) -> Iterator[tuple[str, Fraction]]:
        shares = normalised(self._rates(group)) if share else [Fraction(0)] * len(group.members)
        if share and not any(shares) and group.name:  # an empty group: its sources must answer for its share
            shares = [Fraction(1, len(shares))] * len(shares)
        for member, part in zip(group.members, shares, strict=True):
            if isinstance(member, Group):
                yield from self._divide(member, share * part)
            else:
                yield member.name, share * part

    def _rates(self, group: Group) -> list[Fraction]:
        mix = group.mix
        if mix.rule == "weights":
            return [member.weight or Fraction(0) for member in group.members]
        if mix.rule in ("equal", "round_robin"):
            return [Fraction(1)] * len(group.members)
        known = assumed_sizes(group, self._found, self._leaves, self.by, self.notes) or self._sizes
        sizes = [member.scale * sum(known[leaf.name] for leaf in _leaves(member)) for member in group.members]
        if mix.budget is None or mix.max_passes is None:
            return temperature_rates(sizes, mix.temperature, mix.cap)
        if mix.budget > mix.max_passes * sum(sizes):
            raise RecipeError(
                f"{group.place or self._recipe.name}: mix.unimax.budget is {int(mix.budget):,} {self.by}, but "
                f"{float(mix.max_passes):g} passes over the sources give only {int(mix.max_passes * sum(sizes)):,}. "
                "Lower `budget`, or raise `max_passes`."
            )
        return unimax_rates(sizes, mix.budget, mix.max_passes)


def stated_weights(recipe: Recipe, entry: ScheduleEntry | None, by: str) -> tuple[Stated, ...]:
    """One for each source of the recipe. It takes no scan."""
    found = dict(_stated(_top_under(recipe, entry), 1.0, by))
    return tuple(found.get(source.name, Stated(0.0, b"")) for source in recipe.sources)


def _stated(group: Group, weight: float, rule: str) -> Iterator[tuple[str, Stated]]:
    for member in group.members:
        own_weight = weight * float(min(member.weight or 0, _HUGE)) if group.mix.rule == "weights" else weight
        own_rule = records.digest_of(rule, group.mix, member.scale)
        if isinstance(member, Group):
            yield from _stated(member, own_weight, own_rule)
        else:
            yield member.name, Stated(own_weight, bytes.fromhex(own_rule)[:4])


def _top_under(recipe: Recipe, entry: ScheduleEntry | None) -> Group:
    top = recipe.top
    if entry and entry.weights is not None:
        return replace(top, mix=Mix("weights"), members=_named(top, entry.weights, entry.place), place=entry.place)
    return replace(top, mix=entry.mix, place=entry.place) if entry and entry.mix else top


def _named(top: Group, weights: Mapping[str, Fraction], place: str) -> tuple[Source | Group, ...]:
    known = {member.name: member for member in _members(top)}
    for name in weights:
        if name not in known:
            raise RecipeError(f"{place}: there is no source {name!r}. The names are: {', '.join(list(known)[:40])}.")
    members = tuple(replace(known[name], weight=weight) for name, weight in weights.items())
    leaves = [leaf.name for member in members for leaf in _leaves(member)]
    if len(set(leaves)) < len(leaves):
        raise RecipeError(f"{place}: a group and a source inside it both have a weight. Name one or the other.")
    return members


def _equal_turns(rates: list[Fraction], turns: tuple[int, ...]) -> list[Fraction]:
    """Each turn is one sample, however many tokens that holds."""
    totals: dict[int, Fraction] = defaultdict(Fraction)
    for rate, turn in zip(rates, turns, strict=True):
        totals[turn] += rate
    return [rate and rate / totals[turn] for rate, turn in zip(rates, turns, strict=True)]


def _leaves(member: Source | Group) -> Iterator[Source]:
    return member.leaves() if isinstance(member, Group) else iter([member])


def _members(group: Group) -> Iterator[Source | Group]:
    for member in group.members:
        yield member
        if isinstance(member, Group):
            yield from _members(member)
