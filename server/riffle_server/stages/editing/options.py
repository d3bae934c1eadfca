"""What `ban` and `seen` have in common: each is a key of the recipe that names a row set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from riffle_server.recipe.node import Node
from riffle_server.recipe.paths import absolute, folder_of
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Recipe, Source
from riffle_server.stages.base import Loaded, Stage
from riffle_server.stages.editing.row_set import read_row_set


@dataclass(frozen=True, slots=True)
class RowSetFile:
    path: str
    base: str = field(default="", compare=False)  # the recipe's folder
    place: str = field(default="", compare=False, repr=False)

    @property
    def folders(self) -> tuple[str, str]:
        """Where the relative path of a shard may start."""
        return self.base, folder_of(self.path)


class NamesRows(Stage[RowSetFile]):
    level = "recipe"

    @staticmethod
    def parse(node: Node, scope: Scope) -> RowSetFile | None:
        if node.is_off:
            return None
        path = node.text("the path of one Parquet or JSON Lines file")
        return RowSetFile(absolute(path, scope.base), scope.base, node.place)

    @staticmethod
    def without_paths(options: RowSetFile) -> RowSetFile:
        return RowSetFile("")

    @classmethod
    def settings(cls, options: RowSetFile, source: Source) -> object:
        return None

    @classmethod
    def load(cls, recipe: Recipe) -> Mapping[str, Loaded]:
        """It has no digest, since no scan depends on it."""
        sources = recipe.sources
        if (options := cls.of(sources[0])) is None:
            return {}
        loaded = Loaded(read_row_set(options.path, sources[0].storage, options.place), None)
        return dict.fromkeys((source.key for source in sources), loaded)
