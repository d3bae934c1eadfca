"""Starts `riffle serve` for a measurement."""

import json
import sys
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import Program
from benchmarks.workloads import RECIPE_NAME

_READ_METRICS = ("read_bytes", "opens", "open_seconds", "read_seconds")


@dataclass(frozen=True)
class Setup:
    """How to serve one recipe."""

    recipe: Mapping[str, Any]
    flags: Sequence[str] = ("--reread",)  # users' data does not fit in memory, so by default no pass helps the next
    tcp: bool = False
    home: Path | None = None  # keeps state and cache for a later server; by default both start empty and are removed
    metrics: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)


class Reads(NamedTuple):
    """What a server has done with data files since its start."""

    bytes: float
    opens: float
    open_seconds: float
    seconds: float  # with opening

    def since(self, earlier: "Reads") -> "Reads":
        return Reads(*(now - then for now, then in zip(self, earlier, strict=True)))


@dataclass(frozen=True)
class Server:
    address: str
    program: Program
    metrics_url: str | None

    def reads(self) -> Reads:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.metrics_url}/metrics", timeout=60) as page:
            families = text_string_to_metric_families(page.read().decode())
        values = {sample.name: sample.value for family in families for sample in family.samples}
        return Reads(*(values[f"riffle_storage_{name}_total"] for name in _READ_METRICS))


def write_recipe(recipe: Mapping[str, Any], folder: Path) -> Path:
    path = folder / f"{RECIPE_NAME}.yaml"
    path.write_text(json.dumps(recipe))  # JSON is YAML
    return path


def _announced(program: Program, prefix: str) -> str:
    while not (line := program.listen(600) or "").startswith(prefix):
        if not line:
            raise program.failure("the server did not start")
    return line.removeprefix(prefix)


@contextmanager
def serve(setup: Setup) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="riffle-bench-") as scratch:
        home = setup.home or Path(scratch)
        listen = "127.0.0.1:0" if setup.tcp else f"unix:{scratch}/socket"
        places = ["--listen", listen, "--state", home / "state", "--cache", home / "cache"]
        places += ["--metrics", "127.0.0.1:0"] if setup.metrics else []
        riffle = Path(sys.executable).with_name("riffle")
        program = Program([riffle, "serve", write_recipe(setup.recipe, home), *places, *setup.flags], setup.environment)
        try:
            address = _announced(program, "listening on ")
            yield Server(address, program, _announced(program, "metrics on ") if setup.metrics else None)
        finally:
            program.close(terminate=True)
