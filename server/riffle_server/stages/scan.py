"""`scan: lazy` starts a source without counting it. catalog/lazy/ does the work; this says what may go with it."""

from __future__ import annotations

from collections.abc import Mapping
from pkgutil import resolve_name

from riffle import RecipeError
from riffle_server.recipe.node import Node
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Recipe, Source
from riffle_server.stages.base import BlockStage, Loaded, Stage

# Block stages that need no more than the rows at hand.
_LOCAL_STAGES = ("splits", "where", "filter", "template", "map", "tokenize", "load", "columns", "pack")


class ScanStage(Stage[str]):
    key = "scan"
    level = "any"

    @staticmethod
    def parse(node: Node, scope: Scope) -> str | None:
        return "lazy" if node.choice(("full", "lazy")) == "lazy" else None

    @classmethod
    def load(cls, recipe: Recipe) -> Mapping[str, Loaded]:
        for source in filter(cls.of, recipe.sources):
            if need := _needs_totals(recipe, source):
                raise RecipeError(
                    f'{source.place}: {need[0]} needs all of source "{source.name}" counted, which `scan: lazy` does '
                    f"not do. {need[1]}, or set `scan: full` in that source."
                )
        return {}


def stage_with_totals(source: Source) -> str | None:
    """The key of one that needs all of the source's rows."""
    stages = resolve_name("riffle_server.stages.registry:STAGES")
    keys = (each.key for each in stages if issubclass(each, BlockStage) or each.key == "seen")
    return next((key for key in keys if key in source.stages and key not in _LOCAL_STAGES), None)


def _needs_totals(recipe: Recipe, source: Source) -> tuple[str, str] | None:
    """What does, and what to do about it."""
    if key := stage_with_totals(source):
        return f"`{key}`", "Remove it"
    if source.shuffle.window == "all":
        return "`window: all`", "Give the window a size"
    if recipe.epoch != "endless" and not isinstance(recipe.epoch, int):
        return f"`epoch: {recipe.epoch}`", "Give `epoch` a number of samples, or leave it out for an endless one"
    if recipe.by == "tokens" and not recipe.pack:
        return "`by: tokens` without `pack`", "Leave out `by`"
    return None
