"""A stage is one step between a file's rows and a batch: its options, columns, digests and work, in one file.

A block stage runs before the order and may drop rows. The scan counts what it gives, so it must give the same
every time. A sample stage (samples.py) runs after the order. docs/stages.md says how to add either.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import pyarrow as pa

from riffle import RecipeError
from riffle_server.recipe.node import Node, suggestion
from riffle_server.recipe.settings import Level, Parser, Scope
from riffle_server.recipe.values import Recipe, Source
from riffle_server.stages.fields import NestedField, find_field
from riffle_server.stages.rows import Mask, Rows, ShardInfo
from riffle_server.stages.survey import Survey

Options = TypeVar("Options")


class Loaded(NamedTuple):
    """What a stage has read from files other than shards, such as a tokenizer."""

    value: Any
    digest: object  # of JSON values. It joins the snapshot's fingerprint and the keys of the cache


class Context(NamedTuple):
    """What a stage may look at while it prepares. It does not keep it."""

    schema: pa.Schema  # of the rows that reach the stage
    tokenized: tuple[str, ...]  # the columns among them that tokenizing made, the tokens first
    shards: Sequence[ShardInfo]
    loaded: Mapping[str, Loaded]  # by the key of each stage that reads files of its own
    split: str | None  # the share of `splits` that is asked for, if the files hold several
    survey: Survey


class Stage(ABC, Generic[Options]):
    """Its options are a frozen value. Digests hash the names of their fields, and leave out those at their default."""

    key: ClassVar[str]
    level: ClassVar[Level] = "source"

    @staticmethod
    @abstractmethod
    def parse(node: Node, scope: Scope) -> Options | None:
        """The options that the key's value states, or None if that turns the stage off."""

    @classmethod
    def parsers(cls) -> Mapping[str, Parser]:
        """Its keys, if it has several. Each is inherited alone, and `options_in` joins their values."""
        return {cls.key: cls.parse}

    @classmethod
    def options_in(cls, settings: Mapping[str, Any]) -> Options | None:
        return settings.get(cls.key)

    @classmethod
    def of(cls, source: Source) -> Options | None:
        return source.stages.get(cls.key)

    @staticmethod
    def without_paths(options: Options) -> Options:
        """The options as they are wherever the files lie."""
        return options

    @classmethod
    def settings(cls, options: Options, source: Source) -> object:
        """What a resume must find unchanged. None if the stage never changes which samples come, or their order."""
        return cls.without_paths(options)

    @classmethod
    def load(cls, recipe: Recipe) -> Mapping[str, Loaded]:
        """Reads the files that options name, for each source by its key. It runs whenever a recipe is opened."""
        return {}


class BlockStage(Stage[Options]):
    """An instance serves one split of one source. Once it is prepared, threads share it and it may be pickled."""

    needs_worker = False  # `make` holds Python's lock or calls a library that may crash, so a worker process runs it

    def __init__(self, options: Options, source: Source, context: Context) -> None:
        self.options, self.source, self.loaded = options, source, context.loaded.get(self.key)
        self.schema, self.tokenized = context.schema, context.tokenized  # of the rows that leave the stage
        self.made_from: dict[str, tuple[str, ...]] = {}  # for each column that it makes, those that it reads
        self.renamed: dict[str, str] = {}  # old names by new
        self.nested: dict[str, NestedField] = {}  # by the dotted names that `find_column` has found
        self.notes: list[str] = []  # warnings for the user

    @staticmethod
    def applies(options: Options, source: Source, context: Context) -> bool:
        return True

    @abstractmethod
    def prepare(self, context: Context) -> None:
        """Checks the options against the columns, and declares what the stage reads and makes."""

    def make(self, rows: Rows, names: Sequence[str]) -> Mapping[str, pa.Array]:
        """Those of the columns declared with `add_column` that are wanted. `rows` has what they are made from.

        A DataError that it raises gets the shard's path in front. `rows.numbers` lets it name the row.
        """
        return {}

    def digest(self, names: Sequence[str]) -> object:
        """What the cache must tell apart: the options that bear on these columns, or on the rows that are kept."""
        return self.without_paths(self.options)

    def add_column(self, field: pa.Field, made_from: Sequence[str]) -> None:
        """It takes the place of a column of that name."""
        index = self.schema.get_field_index(field.name)
        self.schema = self.schema.append(field) if index < 0 else self.schema.set(index, field)
        self.made_from[field.name] = tuple(made_from)

    def find_column(self, name: str, context: Context, fix: str = "") -> pa.Field:
        """A column that the recipe names, or a field within one. `rows.columns` will have it under that name."""
        if context.schema.get_field_index(name) >= 0:
            return context.schema.field(name)
        if nested := find_field(name, context.schema, context.survey):
            self.nested[name] = nested
            return pa.field(name, nested.type)
        known = [each.name for field in context.schema for each in field.flatten()]
        raise self.error(
            f"{self.key} names column {name!r}, which it lacks. {suggestion(name, known)}"
            f"It has: {', '.join(known[:40])}. {fix}".rstrip()
        )

    def warn(self, message: str) -> None:
        self.notes.append(f'Source "{self.source.name}": {message}')

    def error(self, message: str) -> RecipeError:
        return RecipeError(f'{self.source.place}: source "{self.source.name}": {message}')


class Filter(BlockStage[Options]):
    """A block stage that drops rows."""

    reads: tuple[str, ...] = ()  # the columns that `keep` gets
    keeps_runs = False  # it keeps rows in long runs, so that blocks can still be views of their files

    @abstractmethod
    def keep(self, rows: Rows) -> Mask: ...

    def verdict(self, shard: ShardInfo, first: int, count: int) -> bool | None:
        """True if all of these rows are kept, False if none is, and None if that takes a look at each."""
        return None

    def shard_digest(self, shard: ShardInfo) -> object:
        """What decides the rows that a shard keeps, besides the options and the shard's own files."""
        return None
