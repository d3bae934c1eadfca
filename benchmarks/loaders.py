"""Every row of the comparison, and the conversions that some of them need first."""

import json
import resource
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.environment import peers_python
from benchmarks.measuring import Contender
from benchmarks.processes import Program
from benchmarks.servers import Setup
from benchmarks.workloads import WORKLOADS, data_of, made_once, recipe_for


class Tuning(NamedTuple):
    workers: int = 0
    threads: int | None = None  # PyTorch's; None leaves its default


@dataclass(frozen=True)
class Loader:
    workload: str
    name: str
    function: str = ""  # in `benchmarks.peers`
    kind: Literal["riffle", "peer", "floor"] = "peer"  # floors and hand-written loops set no target
    workers: tuple[int, ...] = (0, 2)
    converts: bool = False  # "module:text" then has "module:convert_text"
    mixes: bool = True  # whether one batch holds several sources
    tcp: bool = False
    reread: bool = True
    threads: tuple[int | None, ...] = (None,)

    @property
    def tunings(self) -> list[Tuning]:
        """Where there are several, a calibration picks the fastest."""
        return [Tuning(workers, threads) for workers in self.workers for threads in self.threads]

    @property
    def key(self) -> str:
        return f"{self.workload}/{self.name}"


def _riffle(workload: str) -> list[Loader]:
    riffle = Loader(workload, "riffle", kind="riffle", workers=(0,))
    return [
        riffle,
        replace(riffle, name="riffle-tcp", tcp=True),
        replace(riffle, name="riffle-all-cached", reread=False),
    ]


def _with_and_without_workers(loader: Loader) -> list[Loader]:
    """In the main process PyTorch copies large rows with several threads, which may help or may cost a great deal."""
    alone = replace(loader, workers=(0,), threads=(None, 1))
    return [alone, replace(loader, name=f"{loader.name}-workers", workers=(2,))]


LOADERS = (
    *_riffle("text"),
    Loader("text", "floor", "floors:text", "floor", (0,)),
    Loader("text", "datasets-streaming-batches", "huggingface:text_streaming_batches", mixes=False),
    Loader("text", "datasets-streaming-rows", "huggingface:text_streaming_rows"),
    Loader("text", "datasets-map", "huggingface:text", converts=True),
    Loader("text", "litdata", "litdata:text", converts=True),
    Loader("text", "grain", "grain:text", converts=True),
    Loader("text", "zephon", "zephon:text", workers=(0,)),
    Loader("text", "mosaic", "mosaic:text", converts=True),
    *_riffle("tokens"),
    Loader("tokens", "floor", "floors:tokens", "floor", (0,)),
    Loader("tokens", "floor-documents-shuffled", "floors:tokens_by_document", "floor", (0,)),
    Loader("tokens", "memmap-torchdata", "pytorch:tokens", "floor"),
    Loader("tokens", "datasets-map", "huggingface:tokens", converts=True),
    Loader("tokens", "litdata", "litdata:tokens", converts=True),
    Loader("tokens", "grain", "grain:tokens"),
    Loader("tokens", "megatron", "megatron:tokens"),
    *_riffle("arrays"),
    Loader("arrays", "floor", "floors:arrays", "floor", (0,)),
    *_with_and_without_workers(Loader("arrays", "datasets-map", "huggingface:arrays", converts=True)),
    *_with_and_without_workers(Loader("arrays", "litdata", "litdata:arrays", converts=True)),
    *_with_and_without_workers(Loader("arrays", "h5py-torch", "pytorch:arrays")),
)
BY_KEY = {loader.key: loader for loader in LOADERS}


@dataclass(frozen=True)
class Conversion:
    wall_seconds: float
    cpu_seconds: float


def _converted_folder(loader: Loader, work: Path) -> Path:
    return work / "converted" / loader.function.replace(":", "-")


def convert(loader: Loader, work: Path) -> Conversion:
    """Converts the workload for this loader, unless an earlier run did, and tells how long that took."""
    data = data_of(loader.workload, work)

    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def write(folder: Path) -> None:
        print(f"Converting for {loader.key}", file=sys.stderr)
        function = "benchmarks.peers." + loader.function.replace(":", ":convert_")
        call = "import pkgutil, sys; pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:])"
        (folder / "data").mkdir()
        wall, cpu = time.monotonic(), cpu_seconds()
        Program([peers_python(work), "-c", call, function, data, folder / "data"]).finish()
        (folder / "seconds.json").write_text(json.dumps([time.monotonic() - wall, cpu_seconds() - cpu]))

    return Conversion(*json.loads((made_once(_converted_folder(loader, work), write) / "seconds.json").read_text()))


def input_of(loader: Loader, work: Path) -> Path:
    """The folder that the loader reads, made if need be."""
    if not loader.converts:
        return data_of(loader.workload, work)
    convert(loader, work)
    return _converted_folder(loader, work) / "data"


def riffle_contender(workload: str, setup: Setup) -> Contender:
    return Contender(
        "benchmarks.streams:batches", {"batch_size": WORKLOADS[workload].batch_size}, workload, setup=setup
    )


def contender(loader: Loader, work: Path, workers: int = 0, threads: int | None = None) -> Contender:
    data = input_of(loader, work)
    if loader.kind == "riffle":
        setup = Setup(recipe_for(loader.workload, data), tcp=loader.tcp)
        return riffle_contender(loader.workload, setup if loader.reread else replace(setup, flags=()))
    arguments = {"data": data, "workers": workers}
    limit = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    function = f"benchmarks.peers.{loader.function}"
    return Contender(function, arguments, loader.workload, peers_python(work), environment=limit)
