"""`riffle ray`"""

from __future__ import annotations

import click

from riffle.ray import serve as serve_on_ray
from riffle.ray import stop as stop_on_ray

_name = click.option("--name", default="riffle", show_default=True, help="Tells sets of replicas apart.")


@click.group()
def ray() -> None:
    """Start and stop replicas on a Ray cluster.

    The cluster is the one in RAY_ADDRESS, or else the one that this machine is a node of.
    """


@ray.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED, metavar="RECIPE_OR_FOLDER...")
@click.option("--replicas", type=click.IntRange(min=1), default=2, show_default=True, help="How many to start.")
@_name
@click.option("--cpus", type=click.FloatRange(min=0), default=1, show_default=True, help="Ray CPUs for each replica.")
@click.option("--timeout", type=float, default=300, show_default=True, help="Seconds to wait until all listen.")
def start(arguments: tuple[str, ...], replicas: int, name: str, cpus: float, timeout: float) -> None:
    """Start replicas, and print the address for RIFFLE_SERVER.

    Every flag of `riffle serve` may be given too.
    """
    click.echo(serve_on_ray(arguments, replicas, name=name, cpus=cpus, timeout=timeout))


@ray.command()
@_name
def stop(name: str) -> None:
    """Stop replicas."""
    count = stop_on_ray(name)
    click.echo(f"Stopped {count} replica{'s' * (count != 1)}.")
