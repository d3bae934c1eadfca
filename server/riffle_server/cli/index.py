"""`riffle index`"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import click

from riffle_server.catalog.catalog import Catalog
from riffle_server.catalog.lazy.snapshot import LazySnapshot
from riffle_server.catalog.runners.ray import ray_runner
from riffle_server.cli.options import with_resources
from riffle_server.cli.output import json_line, print_lines, print_notes, table
from riffle_server.cli.reading import find_with_bar
from riffle_server.recipe.values import Recipe
from riffle_server.service.access.recipes import recipe_at
from riffle_server.service.state import Resources
from riffle_server.storage.access import remote_protocol
from riffle_server.storage.state.store import Store


class _Indexed(NamedTuple):
    name: str
    split: str
    shards: int
    rows: int | None  # None for a lazy source, which stays uncounted
    samples: int | None
    fingerprint: str


@click.command()
@click.argument("recipe")
@click.option("--split", "splits", multiple=True, metavar="NAME", help="Only this split.  [default: all]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--ray", "on_ray", is_flag=True, help="Do the work as tasks on a Ray cluster. Needs --state.")
@with_resources
def index(recipe: str, splits: tuple[str, ...], as_json: bool, on_ray: bool, resources: Resources) -> None:
    """Scan and tokenize ahead of time.

    Does what the first stream of RECIPE would wait for. With --state, every server that has that store finds it done.
    """
    if on_ray and resources.state is None:
        raise click.UsageError("--ray needs --state: a URL or a shared folder, where the nodes leave their results.")
    parsed = recipe_at(recipe)
    with ray_runner(_as_nodes_see_it(resources.state)) if on_ray and resources.state else nullcontext() as runner:
        sources = list(_index(resources.catalog(runner, store_only=resources.state is not None), parsed, splits))
    print_lines([json_line({"sources": [each._asdict() for each in sources]})] if as_json else _as_table(sources))


def _as_nodes_see_it(state: str) -> str:
    return state if remote_protocol(state) else Store(state).location


def _index(catalog: Catalog, recipe: Recipe, splits: tuple[str, ...]) -> Iterator[_Indexed]:
    noted: set[str] = set()
    for split in dict.fromkeys(splits or catalog.splits(recipe)):
        # As in an evaluation, a source may lack a split other than "train".
        found = find_with_bar(catalog, recipe, split, evaluation=split != "train")
        print_notes(note for note in dict.fromkeys(found.notes) if note not in noted)
        noted.update(found.notes)
        for source, each in zip(found.sources, found.snapshots, strict=True):
            if is_lazy := isinstance(each, LazySnapshot):
                print_notes([f'Source "{source.name}" has `scan: lazy`, so it is counted only as a run reads it.'])
            rows, samples = (None, None) if is_lazy else (each.rows, each.samples)
            yield _Indexed(source.name, split, each.shard_count, rows, samples, each.fingerprint.hex())


def _as_table(sources: list[_Indexed]) -> list[str]:
    rows = ([f"{cell:,}" if isinstance(cell, int) else str(cell or "-") for cell in each] for each in sources)
    return table([["source", *_Indexed._fields[1:]], *rows], "<<>>><")
