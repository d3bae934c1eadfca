"""`on_bad_sample` says what becomes of a sample that a stage cannot use."""

from __future__ import annotations

from riffle_server.recipe.node import Node
from riffle_server.recipe.settings import Scope
from riffle_server.stages.samples import SampleStage


class BadSamplesStage(SampleStage[bool]):
    """It is on for sources whose bad samples become fillers. delivery/staging.py acts on that."""

    key = "on_bad_sample"
    level = "any"
    changes_samples = False
    makes_fillers = True

    @staticmethod
    def parse(node: Node, scope: Scope) -> bool | None:
        return node.choice(("raise", "filler")) == "filler" or None
