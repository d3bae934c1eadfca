"""The order of one scanned recipe under one seed, cut into steps. All ranks of a job share it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from operator import mul
from typing import Any

import numpy as np

from riffle import RecipeError
from riffle.v1 import checkpoint_pb2 as pb
from riffle_server.catalog.bucketing import leaf_numbers
from riffle_server.catalog.index import records
from riffle_server.catalog.leaves import Subset
from riffle_server.catalog.weights import Shares, Stated
from riffle_server.order.bucket_edges import samples_within
from riffle_server.order.constants import UNCOUNTED
from riffle_server.order.keys import Ints
from riffle_server.order.lazy import Entry, LazyOrder, Round
from riffle_server.order.runs import Runs
from riffle_server.order.samples import Order
from riffle_server.order.short_pass import ShortPass
from riffle_server.order.steps import Mark, OutOfReach, Steps
from riffle_server.order.timeline import LAST_SLOT, Epoch, Rules, Timeline, Weighting
from riffle_server.order.window import ROW_BITS, UNSHUFFLED, SharedBlocks, SourceOrder, source_order
from riffle_server.recipe.values import Recipe, Source
from riffle_server.run.lazy_sources import LazySource, LazySources, round_message
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seen import REPACKED
from riffle_server.run.short_passes import short_epoch_end, starting_short
from riffle_server.run.versions import NEWEST_ORDER_VERSION, order_version
from riffle_server.stages.buckets import BucketsStage
from riffle_server.stages.registry import STAGES


@dataclass(frozen=True, slots=True)
class Geometry:
    """How a job cuts the order into steps."""

    world_size: int = 1
    batch_size: int = 1
    drop_last: bool = False
    single_source: bool = False
    batch_sizes: Mapping[str, int] = field(default_factory=dict)  # by source or group, in place of `batch_size`
    widths: Mapping[str, int] = field(default_factory=dict)  # the steps that a checkpoint has, by key, in place of all


@dataclass(frozen=True, slots=True)
class Member:
    """A subset as the order knows it. Members keep the indexes that they had when the run began."""

    key: str
    source: int | None  # its number in the scanned recipe; None once removed
    fingerprint: bytes
    settings_digest: bytes
    shards: int
    samples: int
    window: int
    corrected: bool = field(default=True, compare=False)
    part_of: str = field(default="", compare=False)  # the key of its source, unless that is its own
    subset: Subset | None = field(default=None, compare=False)  # None once removed
    seen_digest: bytes = b""  # of its source's rows in `seen`, if any of its own are among them
    seen_pass: int = 0  # the short pass, which they sit out

    @classmethod
    def all_of(cls, scanned: ScannedRecipe) -> Iterator[Member]:
        for number, (source, snapshot) in enumerate(zip(scanned.sources, scanned.snapshots, strict=True)):
            settings, window = settings_digest(scanned.recipe, source), scanned.window(number)
            for subset in scanned.subsets[scanned.subsets_of(number)]:
                yield cls(
                    subset.key,
                    number,
                    snapshot.fingerprint,
                    settings,
                    snapshot.shard_count,
                    subset.samples,
                    window,
                    not source.as_released,
                    "" if subset.key == source.key else source.key,
                    subset,
                    seen_digest=scanned.seen.digests.get(subset.number, b""),
                )


@dataclass(frozen=True, slots=True)
class StreamState:
    """Where a stream is in its order, and how far back its steps still mean what they did."""

    run_order: RunOrder
    mark: Mark
    anchor: pb.Anchor
    warnings: tuple[str, ...] = ()


def settings_digest(recipe: Recipe, source: Source) -> bytes:
    """Of what in a recipe chooses and orders a source's samples."""
    stages = {each.key: each.settings(options, source) for each in STAGES if (options := each.of(source)) is not None}
    splits, where, text, pack = (stages.pop(key, None) for key in ("splits", "where", "tokenize", "pack"))
    released = source.shuffle, splits, where or (), dict(source.format.options), text, pack
    later = [(key, settings) for key, settings in stages.items() if settings is not None]
    return bytes.fromhex(records.digest_of(*released, *later))[:4]


def for_members(members: Sequence[Member], weighting: Weighting) -> Weighting:
    """A weighting of the scanned recipe's subsets, in the order of `members`."""

    def rearranged(values: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(values[member.subset.number] if member.subset else 0 for member in members)

    return Weighting(rearranged(weighting.weights), weighting.turns and rearranged(weighting.turns))


def shares_at(scanned: ScannedRecipe, position: int) -> list[tuple[int, Shares]]:
    """The recipe's shares from the start up to those that hold at `position`."""
    return [(0, scanned.shares), *(entry for entry in scanned.schedule if entry[0] <= position)]


def weights_digest(scanned: ScannedRecipe, members: Sequence[Member], position: int) -> bytes:
    past = [(at, for_members(members, shares.weighting)) for at, shares in shares_at(scanned, position)]
    return bytes.fromhex(records.digest_of(past))[:8]


def rules_for(scanned: ScannedRecipe, geometry: Geometry, seed: int, members: Sequence[Member]) -> Rules:
    sizes = tuple(0 if member.source is None else member.samples for member in members)
    subsets = [member.subset or scanned.subsets[0] for member in members]
    widths = _widths(scanned, geometry, subsets) if geometry.single_source or scanned.bucket_edges else None
    buckets = tuple(subset.bucket for subset in subsets) if widths and not geometry.single_source else None
    stated = "each_once" if scanned.evaluation else scanned.recipe.epoch
    epoch: Epoch = (
        sum(sizes) if stated == "total" else min(stated, LAST_SLOT // 2) if isinstance(stated, int) else stated
    )
    schedule = tuple((at, for_members(members, shares.weighting)) for at, shares in scanned.schedule)
    leaves = leaf_numbers(member.key for member in members) if scanned.recipe.bucket_edges else None
    whole_steps = bool(widths) and geometry.drop_last
    return Rules(seed, sizes, epoch, schedule, widths, whole_steps, scanned.evaluation, buckets, leaves)


def _widths(scanned: ScannedRecipe, geometry: Geometry, subsets: Sequence[Subset]) -> tuple[int, ...]:
    def with_groups(name: str) -> list[str]:
        return [name.rsplit("/", depth)[0] for depth in range(name.count("/") + 1)]

    if geometry.widths:
        return tuple(geometry.widths.get(subset.key, 1) for subset in subsets)
    names = [*(source.name for source in scanned.recipe.sources), *(leaf.name for leaf in scanned.leaves)]
    known = {each for name in names for each in with_groups(name)}
    for name in geometry.batch_sizes:
        if name not in known:
            raise RecipeError(f"batch_size names no source {name!r}. The names are: {', '.join(sorted(known)[:40])}.")
    sizes = []
    for leaf in scanned.leaves:
        named = (geometry.batch_sizes[name] for name in with_groups(leaf.name) if name in geometry.batch_sizes)
        sizes.append(next(named, 0) if geometry.batch_sizes else geometry.batch_size)
        if not sizes[-1]:
            raise RecipeError(f"batch_size has no size for source {leaf.name!r}. Give one for each source or group.")
    if buckets := BucketsStage.of(scanned.sources[0]):
        within = [samples_within(buckets.budget, edge) for edge in scanned.bucket_edges or ()]
        return tuple(geometry.world_size * min(sizes[each.leaf], within[each.bucket]) for each in subsets)
    return tuple(geometry.world_size * sizes[each.leaf] for each in subsets)


class RunOrder:
    """Threads may share it."""

    def __init__(
        self, scanned: ScannedRecipe, members: tuple[Member, ...], rules: Rules, global_batch: int, drop_last: bool
    ) -> None:
        self.scanned_recipe, self.members, self.rules = scanned, members, rules
        self.timeline = Timeline(rules)
        self.steps = Steps(self.timeline, global_batch, drop_last)
        self.source_numbers = np.array([-1 if member.source is None else member.source for member in members], np.int64)
        self.leaf_numbers = np.array([member.subset.leaf if member.subset else -1 for member in members], np.int64)
        self.sizes = np.array(rules.sizes, np.int64)
        self._last_about_sources: tuple[object, pb.Checkpoint] = None, pb.Checkpoint()
        self.lazy = LazySources(dict(self._lazy_sources()), self.timeline)

    def _lazy_sources(self) -> Iterator[tuple[int, LazySource]]:
        scanned = self.scanned_recipe
        for index, member in enumerate(self.members):
            if member.source in scanned.lazy:
                snapshot, first = scanned.lazy[member.source], int(scanned.first_blocks[member.source])
                extents = snapshot.counter.extents
                layout = len(extents), extents.at_once(member.window), member.window
                yield (
                    index,
                    LazySource(snapshot, LazyOrder(self.rules.seed, member.key, *layout, snapshot.counter), first),
                )

    def by_leaf(self, of_members: Sequence[int] | np.ndarray) -> list[int]:
        """The sum for each leaf of the scanned recipe."""
        sums = np.zeros(len(self.scanned_recipe.leaves) + 1, np.int64)  # the last is for removed members
        np.add.at(sums, self.leaf_numbers, of_members)
        return list(map(int, sums[:-1]))

    @property
    def has_own_columns(self) -> bool:
        """Whether a batch has only the columns of its one source."""
        return self.rules.widths is not None and self.rules.buckets is None

    @property
    def largest_step(self) -> int:
        """In samples, over all ranks."""
        return max(self.rules.widths or (self.steps.global_batch,))

    @cached_property
    def order(self) -> Order:
        scanned = self.scanned_recipe
        orders = [
            self._with_short_pass(member) if member.subset and member.samples else None for member in self.members
        ]
        return Order(self.timeline, orders, int(scanned.sizes.sum() // scanned.first_blocks[-1]))

    def _with_short_pass(self, member: Member) -> SourceOrder | ShortPass:
        whole, subset = self._source_order(member), member.subset
        assert subset

        def order_of(blocks: Ints, sizes: Ints) -> SourceOrder:
            if subset.member is None:
                return source_order(self.rules.seed, member.key, sizes, member.window)
            own = (blocks & ~REPACKED) - self.scanned_recipe.first_blocks[subset.source]
            firsts = np.arange(len(own), dtype=np.int64) << ROW_BITS
            return self._shared_blocks[subset.source].member_order(member.key, own, sizes, firsts, member.window)

        samples = self.scanned_recipe.seen.samples.get(subset.number)
        return ShortPass(whole, member.seen_pass, samples, order_of) if samples else whole

    def is_short(self, member: int, pass_number: int | None) -> bool:
        return bool(self.members[member].seen_digest) and pass_number == self.members[member].seen_pass

    def short_passes(self, among: Iterable[int]) -> dict[int, tuple[int, int]]:
        """The number and size of each member's short pass, if it has one."""
        members, sizes = ((at, self.members[at]) for at in among), self.scanned_recipe.seen.sizes
        return {
            at: (each.seen_pass, int(sizes[each.subset.number]))
            for at, each in members
            if each.seen_digest and each.subset
        }

    def samples_in(self, member: int, pass_number: int | None) -> Runs:
        """The addresses of all that a member gives in a pass. None stands for any usual pass."""
        subset = self.members[member].subset
        assert subset
        if self.is_short(member, pass_number):
            return self.scanned_recipe.seen.samples[subset.number]
        return self._source_order(self.members[member]).all_samples()

    def _source_order(self, member: Member) -> SourceOrder:
        scanned, subset = self.scanned_recipe, member.subset
        assert subset
        snapshot, first = scanned.snapshots[subset.source], int(scanned.first_blocks[subset.source])
        if subset.source in scanned.lazy:  # it only numbers the draws, which `lazy` then finds the samples of
            return source_order(0, "", np.array([UNCOUNTED]), UNSHUFFLED, first)
        if subset.member is None:
            return source_order(self.rules.seed, member.key, snapshot.block_samples, member.window, first)
        blocks, sizes, places = snapshot.runs_of(subset.member)
        firsts = ((first + blocks) << ROW_BITS) + places
        return self._shared_blocks[subset.source].member_order(member.key, blocks, sizes, firsts, member.window)

    @cached_property
    def _shared_blocks(self) -> list[SharedBlocks]:
        pairs = zip(self.scanned_recipe.sources, self.scanned_recipe.snapshots, strict=True)
        return [SharedBlocks(self.rules.seed, source.key, len(snapshot.block_samples)) for source, snapshot in pairs]

    @cached_property
    def origin(self) -> Mark:
        phase = self.timeline.origin(for_members(self.members, self.scanned_recipe.shares.weighting))
        if passes := self.short_passes(range(len(self.members))):
            phase = starting_short(self.timeline, phase, passes, passes)
            return self.steps.settled(Mark(phase, epoch_end=short_epoch_end(self.timeline, phase, passes)))
        firsts = (Round(Entry(0), 0, 0) if each in self.lazy.sources else None for each in range(len(self.members)))
        return self.steps.settled(Mark(phase, rounds=tuple(firsts) if self.lazy else ()))

    @cached_property
    def _order_version(self) -> int:
        return order_version(self.scanned_recipe.recipe, self.scanned_recipe.snapshots)

    def check_whole_steps(self, weighting: Weighting, position: int) -> None:
        """Refuses last="drop" if a source could fill no step of an epoch, under these weights or a later entry's."""
        rules = self.rules
        if rules.widths is None or not rules.whole_steps:
            return
        for each in (weighting, *(later for at, later in rules.schedule if at > position)):
            epoch = rules.epoch_under(each)
            mixture = self.timeline.stretch(self.timeline.origin(each).weighted(each)).mixture
            sizes = mixture.total(self.sizes)[mixture.buckets].tolist() if mixture else rules.sizes
            for number, (weight, size, width) in enumerate(zip(each.weights, sizes, rules.widths, strict=True)):
                room = size if epoch == "each_once" else epoch if isinstance(epoch, int) else LAST_SLOT
                if weight and room < width:
                    raise self._never_yielded(self.members[number].subset, width)

    def _never_yielded(self, subset: Subset | None, width: int) -> RecipeError:
        assert subset
        what, fix = f'"{self.scanned_recipe.leaves[subset.leaf].name}"', "a smaller batch"
        if edges := self.scanned_recipe.bucket_edges:
            what, fix = f"the bucket up to {edges[subset.bucket]:g} of {what}", "a smaller batch, or fewer buckets"
        return RecipeError(
            f'an epoch is shorter than one step of {what} ({width:,} samples), so last="drop" would never yield it. '
            f'Use last="short" or "pad", or {fix}.'
        )

    def advance(self, mark: Mark, count: int) -> tuple[Mark, bool]:
        """The mark `count` steps on, and whether that ends the epoch. An evaluation then starts again."""
        after = self.steps.advance(mark, count)
        ended = after.epoch != mark.epoch
        return self.origin if ended and self.scanned_recipe.evaluation else after, ended

    def epoch_steps(self, mark: Mark) -> int:
        """In the mark's whole epoch; 0 if that is endless."""
        return 0 if self.rules.epoch == "endless" else mark.step - mark.epoch_step + self.steps.left(mark)

    def mean_sample_bytes(self, mark: Mark) -> int:
        """As they are stored or, if that is more, as the sample stages leave them."""
        weights = self.timeline.stretch(mark.phase).weights
        return max(1, sum(map(mul, self._sample_bytes, weights)) // sum(weights))

    @cached_property
    def _sample_bytes(self) -> list[int]:
        scanned, sources = self.scanned_recipe, (member.source for member in self.members)
        return [0 if at is None else max(scanned.sample_bytes(at), scanned.staged_sizes[at].sent) for at in sources]

    def drawn(self, mark: Mark) -> np.ndarray:
        """The samples that each member has given."""
        return self.timeline.stretch(mark.phase).drawn_at(self.steps.slot(mark))

    def anchor_at(self, mark: Mark, order_changed: bool) -> pb.Anchor:
        return pb.Anchor(
            **_counters(mark),
            global_batch=self.steps.global_batch,
            drop_last=self.steps.drop_last,
            order_changed=order_changed,
        )

    def checkpoint(self, mark: Mark, anchor: pb.Anchor) -> pb.Checkpoint:
        phase, rounds = mark.phase, self.lazy.counted(mark).rounds
        # Where sources drop out, each begins a phase that says of all of them nothing new but what they have drawn.
        facts = phase.weighting, phase.lap_drawn, rounds, len(shares_at(self.scanned_recipe, mark.position))
        known, about_sources = self._last_about_sources
        if facts != known:
            self._last_about_sources = facts, (about_sources := self._about_sources(mark, rounds))
        checkpoint = pb.Checkpoint(
            order_version=NEWEST_ORDER_VERSION if mark.epoch_end or anchor.epoch_end else self._order_version,
            seed=self.rules.seed,
            recipe_seed=self.scanned_recipe.recipe.seed,
            split=self.scanned_recipe.split,
            evaluation=self.scanned_recipe.evaluation,
            **_counters(mark),
            anchor=anchor,
            phase=pb.Phase(
                start=phase.start,
                position=phase.position,
                epoch_rule=str(self.rules.epoch),
                lap=phase.lap,
                lap_position=phase.lap_position,
                round_robin=phase.weighting.turns is not None,
                turn=phase.turn,
            ),
            bucket_edges=self.scanned_recipe.recipe.bucket_edges,
        )
        checkpoint.MergeFrom(about_sources)
        for state, drawn in zip(checkpoint.phase.sources, phase.drawn, strict=True):
            state.drawn = drawn
        return checkpoint

    def _about_sources(self, mark: Mark, rounds: Sequence[Round | None]) -> pb.Checkpoint:
        """The part of a checkpoint that takes work for each source, without `drawn`."""
        phase, turns = mark.phase, mark.phase.weighting.turns
        shares = shares_at(self.scanned_recipe, mark.position)[-1][1]
        message = pb.Checkpoint(
            weights_digest=weights_digest(self.scanned_recipe, self.members, mark.position),
            reweighted=phase.weighting != for_members(self.members, shares.weighting),
        )
        for number, member in enumerate(self.members):
            stated = shares.stated[member.subset.leaf] if member.subset else Stated(0.0, b"")
            message.phase.sources.add(
                key=member.key,
                fingerprint=member.fingerprint,
                settings_digest=member.settings_digest,
                shards=member.shards,
                samples=member.samples,
                weight=phase.weighting.weights[number],
                lap_drawn=phase.lap_drawn[number],
                window=member.window,
                width=self.rules.widths[number] if self.rules.widths else 0,
                turn=turns[number] if turns else 0,
                removed=member.source is None,
                stated_weight=stated.weight,
                stated_rule=stated.rule,
                corrected=member.corrected,
                part_of=member.part_of,
                seen_digest=member.seen_digest,
                seen_pass=member.seen_pass,
                bucket=self.rules.buckets[number] + 1 if self.rules.buckets else 0,
                round=round_message(rounds[number]) if rounds else None,
            )
        return message


@contextmanager
def within_reach() -> Iterator[None]:
    """Turns the order's error into one for users. The order itself knows nothing of those."""
    try:
        yield
    except OutOfReach as error:
        raise RecipeError(str(error)) from None


def _counters(mark: Mark) -> dict[str, Any]:
    return {
        name: getattr(mark, name) for name in ("step", "position", "epoch", "epoch_step", "epoch_position", "epoch_end")
    }
