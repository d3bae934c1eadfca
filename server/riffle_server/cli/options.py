"""Flags that several commands have."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from riffle_server.service.state import Resources

_FLAGS = (
    click.option("--state", metavar="DIR|URL", help="The state store.  [default: under XDG_STATE_HOME]"),
    click.option("--cache", metavar="DIR", help="The cache folder.  [default: under XDG_CACHE_HOME]"),
    click.option("--memory", metavar="SIZE", help="The memory budget.  [default: 4GiB, or half of what there is]"),
    click.option("--disk", metavar="SIZE", help="The budget of the cache folder.  [default: 50GiB]"),
)


def with_resources(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --state, --cache, --memory and --disk, and passes them on as `resources`."""

    @functools.wraps(command)
    def run(state: str | None, cache: str | None, memory: str | None, disk: str | None, **others: Any) -> None:
        command(resources=Resources.of(state, cache, memory, disk), **others)

    decorated: Callable[..., None] = run
    for flag in reversed(_FLAGS):
        decorated = flag(decorated)
    return decorated
