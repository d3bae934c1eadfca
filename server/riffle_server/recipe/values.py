"""A checked recipe. Paths are absolute, defaults are filled in, and what a group or the recipe sets is inherited."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

MixRule = Literal["weights", "proportional", "equal", "round_robin", "temperature", "unimax"]
EpochRule = Literal["total", "endless", "first_exhausted", "all_exhausted", "each_once"]
Change = Literal["weights", "sources", "data"]


@dataclass(frozen=True, slots=True)
class Mix:
    """How the members of one list share the samples. Under "weights", each member has a weight."""

    rule: MixRule = "proportional"
    temperature: Fraction = Fraction(1)
    cap: Fraction | None = None
    budget: Fraction | None = None
    max_passes: Fraction | None = None


@dataclass(frozen=True, slots=True)
class ScheduleEntry:
    """From position `at` on: either weights by the full name of a source or group, or a mix for the top list."""

    at: int
    weights: Mapping[str, Fraction] | None = None
    mix: Mix | None = None
    over: int = 0  # the positions of a ramp that leads there from the shares before
    place: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Shuffle:
    enabled: bool = True
    window: int | Literal["all"] | None = None  # bytes; None is the default


@dataclass(frozen=True, slots=True)
class Pack:
    length: int
    column: str = "input_ids"
    method: Literal["concat", "best_fit"] = "concat"
    too_long: Literal["split", "truncate", "drop", "error"] = "split"
    shift: bool = False
    eos: int | Literal[False] | None = None  # None: the tokenizer's, if any. False: none, even with a tokenizer
    pad: int = 0
    max_documents: int = 0  # in one sequence, under best_fit; 0 for no limit
    stated: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # the keys that the recipe gives


@dataclass(frozen=True, slots=True)
class FormatChoice:
    name: str | None = None  # None: tell it from each shard's name and content
    options: Mapping[str, Any] = field(default_factory=dict)  # JSON values
    as_released: bool = False  # that of the source, once its shards are listed


@dataclass(frozen=True, slots=True)
class Source:
    key: str  # seeds the shuffle and stands in checkpoints: the full name, with "#2" for each part that has none
    name: str  # shown to users, and unique: "web", or "group/leaf"
    paths: Mapping[str | None, tuple[str, ...]]  # by split, or under None alone when `path` names no splits
    weight: Fraction | None = None
    scale: Fraction = Fraction(1)
    format: FormatChoice = FormatChoice()
    shuffle: Shuffle = Shuffle()
    stages: Mapping[str, Any] = field(default_factory=dict)  # the options of each stage that is on, by its key
    mix: Mix = Mix()  # of the members of its partition
    config: str | None = None  # the one to take from a dataset's card
    expect_rows: int | None = None
    expect_tokens: int | None = None
    storage: Mapping[str, Any] = field(default_factory=dict, repr=False)  # may hold credentials
    place: str = field(default="", compare=False, repr=False)  # for messages: "mix.yaml line 4, sources[1]"
    as_released: bool = False  # its run began under release 1.0, so it is read without the corrections made since


@dataclass(frozen=True, slots=True)
class Group:
    """A list of sources and groups with a mix of its own. The top list of a recipe is a group named ""."""

    key: str
    name: str
    members: tuple[Source | Group, ...]
    mix: Mix = Mix()
    weight: Fraction | None = None
    scale: Fraction = Fraction(1)
    place: str = field(default="", compare=False, repr=False)

    def leaves(self) -> Iterator[Source]:
        for member in self.members:
            if isinstance(member, Group):
                yield from member.leaves()
            else:
                yield member


@dataclass(frozen=True, slots=True)
class Recipe:
    name: str  # for messages and status: "mix", "team/mix"
    top: Group
    seed: int = 0
    by: Literal["samples", "tokens"] | None = None  # None: tokens with `pack` or token files, else samples
    epoch: int | EpochRule = "total"
    schedule: tuple[ScheduleEntry, ...] = ()  # `at` rises strictly
    pack: Pack | None = None  # the first source's. Others may differ in `method` and `too_long` alone
    skip_damaged: bool = False
    accept_changes: frozenset[Change] = frozenset()
    notes: tuple[str, ...] = ()  # for the user, such as that proportions were normalised
    bucket_edges: tuple[float, ...] | None = None  # between the buckets, once a scan or a checkpoint has settled them

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(self.top.leaves())
