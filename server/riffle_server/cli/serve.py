"""`riffle serve`"""

from __future__ import annotations

import asyncio
import logging
import os
import signal
from dataclasses import replace
from pathlib import Path

import click

from riffle_server.cli.options import with_resources
from riffle_server.service.process import tune_process
from riffle_server.service.recipes import ServedRecipes
from riffle_server.service.server import serving
from riffle_server.service.state import Resources, ServerState


@click.command()
@click.argument("recipes", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RECIPE_OR_FOLDER...")
@click.option("--listen", default="127.0.0.1:7470", show_default=True, help="HOST:PORT or unix:PATH. Port 0 picks one.")
@with_resources
@click.option("--reread", is_flag=True, help="Keep no decoded block from one pass to the next, as with large data.")
def serve(recipes: tuple[Path, ...], listen: str, resources: Resources, reread: bool) -> None:
    """Serve recipes to training jobs."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    served = ServedRecipes(recipes)
    tune_process()
    asyncio.run(_serve(served, replace(resources, reread=reread), listen))
    os._exit(0)  # threads may still be waiting for storage


async def _serve(recipes: ServedRecipes, resources: Resources, listen: str) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(ServerState(recipes, resources), listen) as address:
        click.echo(f"listening on {address}")
        await stop.wait()
