"""`riffle seen`"""

from __future__ import annotations

import os
from pathlib import Path

import click
import pyarrow as pa

from riffle import RecipeError
from riffle_server.cli.checkpoints import HELP, accepting_no_change, read_given, scan_as_it_was
from riffle_server.cli.options import with_resources
from riffle_server.cli.output import print_lines, print_notes, table
from riffle_server.cli.reading import with_bar
from riffle_server.inspect.given import GivenRows, SourceSummary
from riffle_server.inspect.history import geometry_of
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.run.seeker import Seeker
from riffle_server.service.access.recipes import local_path
from riffle_server.service.state import Resources
from riffle_server.stages.editing.ban import BanStage
from riffle_server.stages.editing.row_set import write_row_set


def _output(context: click.Context, parameter: click.Parameter, text: str) -> Path:
    path = local_path(text)
    if "://" in text:
        raise click.BadParameter("give a file on this machine, and copy it to the store.")
    if path.suffix.lower() not in (".parquet", ".jsonl"):
        raise click.BadParameter("give a name that ends in .parquet or .jsonl.")
    if not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}.")
    return path


@click.command()
@click.argument("recipe")
@click.option("--checkpoint", metavar="C", required=True, help=HELP)
@click.option("--output", metavar="FILE", required=True, callback=_output, help="A .parquet or .jsonl file to write.")
@with_resources
def seen(recipe: str, checkpoint: str, output: Path, resources: Resources) -> None:
    """Write the rows that each source has given in its current pass.

    RECIPE and its data must be as they were when the checkpoint was made. Then edit them, add `seen: FILE` and
    `accept_changes: [data]` to the recipe, and resume: the pass goes on without these rows.
    """
    saved = read_given(checkpoint).saved
    if lazy := next((state.key for state in saved.message.phase.sources if state.HasField("round")), None):
        raise RecipeError(
            f'`riffle seen` needs every source counted, but this run reads "{lazy}" with `scan: lazy`. Use `ban` to '
            "take rows out of it, or `accept_changes: [data]` to start a new pass."
        )
    with accepting_no_change():
        scanned = scan_as_it_was(recipe, saved, None, resources, but_for_weights=True)
        stream = Seeker(scanned).resume(geometry_of(saved), saved)
    _refuse_inputs(scanned, output)
    rows, summaries = with_bar(lambda progress: GivenRows(stream, progress).row_set())
    _write(rows, output)
    print_lines(table([["source", "pass", "rows that will sit out"], *map(_line, summaries)], "<>>"))
    print_notes([f"Name {output} as `seen` in the edited recipe, and resume with `accept_changes: [data]`."])


def _refuse_inputs(scanned: ScannedRecipe, output: Path) -> None:
    if not output.exists():
        return
    paths = {each.shard.listed.file.path for snapshot in scanned.snapshots for each in snapshot.reader.shards}
    paths |= {ban.path} if (ban := BanStage.of(scanned.sources[0])) else set()
    if any(map(output.samefile, filter(os.path.exists, paths))):
        raise click.BadParameter(f"the recipe reads {output}. Name another file.", param_hint="--output")


def _write(rows: pa.Table, path: Path) -> None:
    """A file that is cut short at a line's end would pass for a whole one, so it gets its name last."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with partial.open("wb") as file:
            write_row_set(rows, file, path.suffix.lower() == ".parquet")
        partial.replace(path)
    except OSError as error:
        raise click.ClickException(f"{path} cannot be written ({error.strerror}).") from None
    finally:
        partial.unlink(missing_ok=True)


def _line(source: SourceSummary) -> list[str]:
    first, last = source.passes[0], source.passes[-1]
    return [source.name, f"{first:,}" if first == last else f"{first:,} to {last:,}", f"{source.rows:,}"]
