"""`riffle serve`"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import click

from riffle_server.cli.options import with_resources
from riffle_server.service.process import run_and_exit
from riffle_server.service.shared import DEFAULT_ADDRESS, Settings, serve_shared
from riffle_server.service.state import MAX_CONSUMERS, Resources


@click.command()
@click.argument("recipes", nargs=-1, required=True, metavar="RECIPE_OR_FOLDER...")
@click.option(
    "--listen",
    metavar="ADDRESS",
    default=DEFAULT_ADDRESS,
    show_default=True,
    help="HOST:PORT or unix:PATH. Port 0 picks one.",
)
@with_resources
@click.option(
    "--max-consumers",
    type=click.IntRange(1, 1 << 30),
    metavar="N",
    default=MAX_CONSUMERS,
    help=f"The most open streams. Each rank and each worker is one.  [default: {MAX_CONSUMERS}]",
)
@click.option("--metrics", metavar="ADDRESS", help="Serve Prometheus metrics and a status page here.")
@click.option("--health", metavar="ADDRESS", help="Also answer gRPC health checks here, without TLS.")
@click.option("--tls-cert", metavar="FILE", help="The server's certificate chain, in PEM.")
@click.option("--tls-key", metavar="FILE", help="The key of that certificate.")
@click.option("--client-ca", metavar="FILE", help="Admit only clients with a certificate from this authority.")
@click.option("--access", metavar="FILE", help="Secrets, and the recipes that each may read.")
@click.option("--insecure", is_flag=True, help="Listen beyond loopback without TLS or a way to identify clients.")
@click.option("--reread", is_flag=True, help="Keep no decoded block from one pass to the next, as with large data.")
def serve(resources: Resources, reread: bool, **flags: Any) -> None:
    """Serve recipes to training jobs."""
    settings = Settings(resources=replace(resources, reread=reread), **flags)
    run_and_exit(serve_shared(settings, click.echo), logging.INFO)
