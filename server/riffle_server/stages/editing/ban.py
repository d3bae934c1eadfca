"""`ban` keeps rows from being delivered, and moves nothing else."""

from __future__ import annotations

from riffle import RecipeError
from riffle_server.order.runs import Runs
from riffle_server.stages.editing.matching import match
from riffle_server.stages.editing.options import NamesRows, RowSetFile
from riffle_server.stages.editing.row_set import RowSet
from riffle_server.stages.samples import SampleContext, SampleStage
from riffle_server.storage.secrets import redact_path


class BanStage(NamesRows, SampleStage[RowSetFile]):
    key = "ban"
    changes_samples = False

    def __init__(self, context: SampleContext) -> None:
        super().__init__(context)
        options = self.of(context.sources[0])
        assert options
        row_set: RowSet = context.loaded[context.sources[0].key].value
        matched = match(row_set, context.shards, options.folders)
        for entry, problem, fix in matched.misses:
            raise RecipeError(f"{row_set.place(entry)}: {problem}. {fix}")
        self._rows = [matched.rows(source.key) for source in context.sources]
        self.makes_fillers = any(self._rows)
        self.digest = [rows.digest() for rows in self._rows]
        self.notes += row_set.notes
        if not len(row_set.table):
            self.notes.append(f"{options.place}: {redact_path(options.path)} is empty, so no row is banned.")

    def withheld(self, source: int) -> Runs:
        return self._rows[source]
