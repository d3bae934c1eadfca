"""How a stage looks over a whole source before it prepares. catalog/index/survey.py does the work."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol


class Survey(Protocol):
    """The result for each shard is cached."""

    def summaries(
        self, summarize: Callable[..., Any], columns: tuple[str, ...], *arguments: Iterable[Any]
    ) -> list[Any]:
        """`summarize(batches, *arguments)` for each shard, where `batches` gives the Rows that reach the stage.

        As with `map`, each of `arguments` has an item for each shard.
        `summarize` must be a pure function at the top of a module, and return JSON values. The cache knows its name.
        """

    def unfiltered(self) -> Survey:
        """Of all rows, also those that earlier stages drop."""

    def contents(self) -> list[str]:
        """For each shard, a digest of its file's size and of fixed samples of its bytes, however it is read."""
