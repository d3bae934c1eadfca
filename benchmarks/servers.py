"""Starts `riffle serve` for a measurement."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.processes import Program
from benchmarks.workloads import RECIPE_NAME


@dataclass(frozen=True)
class Setup:
    """How to serve one recipe."""

    recipe: Mapping[str, Any]
    flags: Sequence[str] = ("--reread",)  # users' data does not fit in memory, so by default no pass helps the next
    tcp: bool = False
    home: Path | None = None  # keeps state and cache for a later server; by default both start empty and are removed


@dataclass(frozen=True)
class Server:
    address: str
    program: Program


def write_recipe(recipe: Mapping[str, Any], folder: Path) -> Path:
    path = folder / f"{RECIPE_NAME}.yaml"
    path.write_text(json.dumps(recipe))  # JSON is YAML
    return path


@contextmanager
def serve(setup: Setup) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="riffle-bench-") as scratch:
        home = setup.home or Path(scratch)
        listen = "127.0.0.1:0" if setup.tcp else f"unix:{scratch}/socket"
        places = ["--listen", listen, "--state", home / "state", "--cache", home / "cache"]
        riffle = Path(sys.executable).with_name("riffle")
        program = Program([riffle, "serve", write_recipe(setup.recipe, home), *places, *setup.flags])
        try:
            while not (line := program.listen(600) or "").startswith("listening on "):
                if not line:
                    raise program.failure("the server did not start")
            yield Server(line.removeprefix("listening on "), program)
        finally:
            program.close(terminate=True)
