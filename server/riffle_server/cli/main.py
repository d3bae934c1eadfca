"""The `riffle` command. It exits with 1 for a fault in a recipe, data or server, and with 2 for wrong usage."""

from __future__ import annotations

import importlib
import os
import sys

import click

from riffle import RiffleError

_COMMANDS = ("serve", "peek", "plan", "index", "explain", "seen", "status", "ray", "demo")


class _LazyGroup(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"riffle_server.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="riffle-data", prog_name="riffle")
def riffle() -> None:
    """Streams mixed and shuffled training data, and resumes it exactly."""


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its faults reach the user as errors that say more
    try:
        riffle()
    except RiffleError as error:
        from riffle_server.storage.secrets import redact

        public = next(kind for kind in type(error).__mro__ if kind.__module__ == "riffle")
        click.echo(f"{public.__name__}: {redact(str(error))}", err=True)
        sys.exit(1)
