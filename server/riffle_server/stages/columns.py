"""`columns` chooses and renames the columns that batches have."""

from __future__ import annotations

import pyarrow as pa

from riffle_server.recipe.node import Node
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Source
from riffle_server.stages.base import BlockStage, Context

_COLUMNS = "a list of columns such as [input, target], or {new: old} to rename"

Names = tuple[tuple[str, str], ...]  # (new name, old name)


class ColumnsStage(BlockStage[Names]):
    key = "columns"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Names | None:
        if node.value is False:
            return None
        columns: dict[str, str] = {}
        for member in node.one_or_more(_COLUMNS):
            renamed = member.entries(_COLUMNS) if member.is_mapping else {member.text(_COLUMNS): member}
            for new, old in renamed.items():
                if new in columns:
                    raise old.error(f"column {new!r} is given twice. Remove or rename one.")
                columns[new] = old.text("the name of the column to rename")
        return tuple(columns.items())

    @classmethod
    def settings(cls, options: Names, source: Source) -> None:
        """It changes no order."""

    def prepare(self, context: Context) -> None:
        self.renamed = dict(self.options)
        # What tokenizing made stays, even if it is not listed.
        self.renamed |= {name: name for name in context.tokenized if name not in self.renamed.values()}
        self.schema = pa.schema(self.find_column(old, context).with_name(new) for new, old in self.renamed.items())
        new_names = {old: new for new, old in reversed(self.renamed.items())}
        self.tokenized = tuple(new_names[name] for name in context.tokenized)
