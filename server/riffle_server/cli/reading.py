"""What the commands that read a recipe in their own process share: flags and the scan."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import click

from riffle._wire.progress import ScanBar
from riffle_server.catalog.catalog import Catalog, Found, Pin
from riffle_server.catalog.listing.listing import showing_notes
from riffle_server.catalog.runners.tasks import Progress
from riffle_server.cli.output import print_notes
from riffle_server.recipe.values import Recipe
from riffle_server.run.scanned_recipe import ScannedRecipe

T = TypeVar("T")
split_option = click.option("--split", default="train", show_default=True, help="The split to read.")
seed_option = click.option(
    "--seed", type=click.IntRange(-(1 << 63), (1 << 63) - 1), metavar="N", help="In place of the recipe's seed."
)


def scan(
    catalog: Catalog, recipe: Recipe, split: str, evaluation: bool = False, pins: Mapping[str, Pin] | None = None
) -> ScannedRecipe:
    """Shows progress while it lasts, and then the notes."""
    found = find_with_bar(catalog, recipe, split, evaluation, pins)
    with showing_notes(found.listing_notes):
        scanned_recipe = with_bar(lambda progress: ScannedRecipe(recipe, split, found, evaluation, progress))
    print_notes(scanned_recipe.notes)
    return scanned_recipe


def find_with_bar(
    catalog: Catalog, recipe: Recipe, split: str, evaluation: bool, pins: Mapping[str, Pin] | None = None
) -> Found:
    return with_bar(lambda progress: catalog.find(recipe, split, pins, evaluation=evaluation, progress=progress))


def with_bar(work: Callable[[Progress], T]) -> T:
    progress = Progress()
    with ThreadPoolExecutor(1) as pool, ScanBar() as bar:
        found = pool.submit(work, progress)
        try:
            while not wait([found], 0.25).done:
                bar.update(progress.message())
        finally:
            progress.cancelled = True  # after Ctrl-C, only the shards that have begun are finished
    return found.result()
