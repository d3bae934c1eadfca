"""What users weigh and batches name: a recipe's sources, with each partition replaced by its members."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import count

from riffle import RecipeError
from riffle_server.catalog.index.snapshot import Snapshot
from riffle_server.recipe.node import some, suggestion
from riffle_server.recipe.values import Group, Mix, Source
from riffle_server.stages.buckets import BucketsStage
from riffle_server.stages.partition import MAX_MEMBERS, PartitionStage, member_names, range_names


@dataclass(frozen=True, slots=True)
class Subset:
    """What the order draws as one source: a leaf or, with `buckets`, its rows in one bucket."""

    key: str
    number: int  # among all the recipe's
    source: int
    leaf: int
    samples: int
    member: int | None = None  # its number in the snapshot's `members`, unless it is the whole source
    bucket: int = 0


@dataclass(frozen=True, slots=True)
class Leaf:
    key: str
    name: str
    source: int
    rows: int
    tokens: int | None  # None where they were not counted
    real_tokens: int
    subsets: tuple[Subset, ...]  # at least one

    @property
    def samples(self) -> int:
        return sum(subset.samples for subset in self.subsets)


def leaves_of(sources: Sequence[Source], snapshots: Sequence[Snapshot]) -> list[Leaf]:
    leaves: list[Leaf] = []
    numbers = count()
    for number, (source, snapshot) in enumerate(zip(sources, snapshots, strict=True)):
        if snapshot.members is not None and snapshot.samples:
            leaves += _members(source, snapshot, number, len(leaves), numbers)
        else:
            whole = (Subset(source.key, next(numbers), number, len(leaves), snapshot.samples),)
            counts = snapshot.rows, snapshot.tokens, snapshot.real_tokens
            leaves.append(Leaf(source.key, source.name, number, *counts, whole))
    for names in ([leaf.name for leaf in leaves], [subset.key for leaf in leaves for subset in leaf.subsets]):
        if len(set(names)) < len(names):
            name = next(name for place, name in enumerate(names) if name in names[:place])
            source = next(each for each in sources if name.startswith((f"{each.name}/", f"{each.key}/")))
            raise RecipeError(
                f'{source.place}: a member of "{source.name}" and a source are both {name!r}. Rename one.'
            )
    return leaves


def _members(
    source: Source, snapshot: Snapshot, number: int, first_leaf: int, numbers: Iterator[int]
) -> Iterator[Leaf]:
    members = snapshot.members
    assert members is not None
    suffixes = [f"/{name}" for name in member_names(members.values)] if PartitionStage.of(source) else [""]
    buckets = [f"/{name}" for name in range_names(members.edges[:-1].tolist())] if BucketsStage.of(source) else [""]
    counts = members.total(members.samples), members.total(members.entries.rows), members.tokens, members.real_tokens
    if (counts[0] > 0).sum() > MAX_MEMBERS:
        raise RecipeError(
            f'{source.place}: `partition` and `buckets` together divide source "{source.name}" into over '
            f"{MAX_MEMBERS:,} members. Ask for fewer buckets with `count`, or for fewer values with `where` or `edges`."
        )
    samples, rows, tokens, real_tokens = (each.reshape(len(suffixes), len(buckets)).tolist() for each in counts)
    for value, suffix in enumerate(suffixes):
        key, leaf = source.key + suffix, first_leaf + value
        subsets = [
            Subset(key + buckets[bucket], next(numbers), number, leaf, size, value * len(buckets) + bucket, bucket)
            for bucket, size in enumerate(samples[value])
            if size
        ]
        counted = sum(tokens[value]) if snapshot.token_column else None
        own = tuple(subsets or [Subset(key, next(numbers), number, leaf, 0, value * len(buckets))])
        yield Leaf(key, source.name + suffix, number, sum(rows[value]), counted, sum(real_tokens[value]), own)


def with_members(group: Group, sources: Sequence[Source], leaves: Sequence[Leaf], notes: list[str]) -> Group:
    """`group`, with each source that has a partition made a group of its members."""
    members: dict[str, list[Leaf]] = {}
    for leaf in leaves:
        if leaf.key != sources[leaf.source].key:
            members.setdefault(sources[leaf.source].key, []).append(leaf)

    def expanded(member: Source | Group) -> Source | Group:
        if isinstance(member, Source):
            return _as_group(member, members[member.key], notes) if member.key in members else member
        return replace(member, members=tuple(map(expanded, member.members)))

    return replace(group, members=tuple(map(expanded, group.members)))


def _as_group(source: Source, leaves: Sequence[Leaf], notes: list[str]) -> Group:
    partition, names = PartitionStage.of(source), [leaf.name[len(source.name) + 1 :] for leaf in leaves]
    assert partition
    weights, are_flags = {}, {"true", "false"}.issuperset(names)
    for name, weight in partition.weights:
        weights[name := name.lower() if are_flags else name] = weight
        if name not in names:
            raise RecipeError(
                f'{source.place}: `weights` names {name!r}, but no row of source "{source.name}" has that value in '
                f"{partition.by!r}. {suggestion(name, names)}The values are: {some(names, 40)}."
            )
    if weights and (lacking := [name for name in names if name not in weights]):
        notes.append(
            f'Source "{source.name}": left out, because `weights` does not name them: {some(lacking, 40)}. '
            "Give each a weight, which may be 0."
        )
    if source.mix.rule in ("equal", "round_robin") and not all(leaf.samples for leaf in leaves):
        weights = {
            name: Fraction(bool(leaf.samples)) for leaf, name in zip(leaves, names, strict=True)
        }  # an empty range
    members = (
        replace(source, key=leaf.key, name=leaf.name, weight=weights.get(name), scale=Fraction(1))
        for leaf, name in zip(leaves, names, strict=True)
    )
    mix = Mix("weights") if weights else source.mix
    return Group(source.key, source.name, tuple(members), mix, source.weight, source.scale, source.place)
