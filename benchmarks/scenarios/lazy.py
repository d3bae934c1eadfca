"""Raw text under `scan: lazy`, beside a bare loop that reads and tokenizes. Each start has an empty cache."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import riffle
from benchmarks.corpora import RAW_SHARDS, corpus
from benchmarks.environment import peers_python
from benchmarks.measuring import warm_page_cache
from benchmarks.processes import Failed, Program, peak_gibibytes
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME, made_once
from riffle_server.order.constants import WINDOW_BYTES

BATCH, LENGTH = 16, 2048
PEER_SECONDS = 8
_WHERE = "import tokenizers; print(tokenizers.__path__[0])"


class _Trial(NamedTuple):
    first: float  # seconds to the first batch
    seconds: float
    tokens: int
    cpu_seconds: float = 0.0  # of the server and its workers
    gibibytes: float = 0.0  # the server's peak
    in_workers: float = 0.0  # GiB at the end


class _Text:
    def __init__(self, work: Path) -> None:
        self.work, self.folder = work, corpus("raw-text", work)
        self.facts = json.loads((self.folder / "facts.json").read_text())  # of one shard
        # The peers' version of tokenizers, for Riffle too: Transformers holds the one beside Riffle below 1.0.
        library = subprocess.check_output([peers_python(work), "-c", _WHERE], text=True).strip()
        self._library = made_once(work / "tokenizers", lambda folder: (folder / "tokenizers").symlink_to(library))

    def setup(self, shards: str, *flags: str, **keys: Any) -> Setup:
        path = os.pathsep.join(filter(None, [str(self._library), os.environ.get("PYTHONPATH")]))
        recipe = {"scan": "lazy", "tokenize": {"tokenizer": str(self.folder / "tokenizer.json")}, **keys}
        recipe |= {"pack": {"length": LENGTH}, "sources": [{"name": "text", "path": str(self.folder / shards)}]}
        return Setup(recipe, flags, environment={"PYTHONPATH": path})

    def peer(self, loader: str, shards: int, tokens: int, seconds: float) -> _Trial:
        arguments = loader, self.folder / str(shards), self.folder / "tokenizer.json", tokens, seconds
        program = Program([peers_python(self.work), "-m", "benchmarks.peers.raw_text", *arguments])
        return _Trial(**json.loads(program.finish().splitlines()[-1]))

    def checkpoint_at_90(self, shards: int) -> str:
        """From a real run up to there, which is made once."""

        def write(folder: Path) -> None:
            setup = self.setup(str(shards))
            with serve(setup) as server, riffle.Stream(RECIPE_NAME, BATCH, server=server.address) as stream:
                stream.seek(int(0.9 * shards * self.facts["tokens"] / BATCH / LENGTH))
                (folder / "checkpoint").write_text(stream.checkpoint())

        return (made_once(self.folder / f"at-90-of-{shards}", write) / "checkpoint").read_text()


def _trial(setup: Setup, tokens: int = 0, resume: str | None = None) -> _Trial:
    """From opening the stream, on a server that is listening, up to so many tokens."""
    with serve(setup) as server, server.program.watched(0.25) as usage:
        start, cpu, first, given = time.monotonic(), server.program.cpu_seconds(), 0.0, 0
        with riffle.Stream(RECIPE_NAME, BATCH, server=server.address, resume=resume) as stream:
            for batch in stream:
                if batch["input_ids"].shape != (BATCH, LENGTH):
                    raise Failed(f"a batch had the shape {batch['input_ids'].shape}")
                given += int(np.count_nonzero(batch["segment_ids"]))
                seconds = time.monotonic() - start
                first = first or seconds
                if given >= tokens:
                    break
            cpu = server.program.cpu_seconds() - cpu
            in_workers = (server.program.resident_bytes() - server.program.usage().memory) / 2**30
    return _Trial(first, seconds, given, cpu, peak_gibibytes(usage), in_workers)


def raw_text(run: Run) -> Iterator[Figure]:
    text, (few, many) = _Text(run.work), RAW_SHARDS
    checkpoints = {shards: text.checkpoint_at_90(shards) for shards in RAW_SHARDS}
    warm_page_cache(text.folder / str(few))
    window = WINDOW_BYTES * text.facts["tokens"] // text.facts["bytes"]
    bare = text.peer("bare_loop", many, window, 3600)
    if bare.tokens < window:
        raise Failed("the bare loop ended before one window")

    def start(name: str, ours: _Trial) -> Figure:
        detail = f"{ours.first:.1f} s and {bare.seconds:.1f} s"
        return Figure(
            f"{name}, over a bare loop's time for one window", ours.first / bare.seconds, "at most", 1.5, detail
        )

    whole = _trial(text.setup(str(many)), many * text.facts["tokens"])
    for shards in RAW_SHARDS:
        name = f"{shards * text.facts['bytes'] / WINDOW_BYTES:.1f} windows of raw text"
        yield start(f"{name}: first batch", whole if shards == many else _trial(text.setup(str(shards))))
        yield start(f"{name}: resume at 90%", _trial(text.setup(str(shards)), resume=checkpoints[shards]))

    ours, theirs = whole.tokens / whole.seconds, bare.tokens / bare.seconds
    detail = f"{ours / 1e6:.1f} and {theirs / 1e6:.1f} million, with the wait for the first batch"
    yield Figure(
        "raw text: tokens a second in the first pass, over a bare loop's", ours / theirs, "at least", 0.7, detail
    )
    detail = f"{whole.cpu_seconds:.0f} CPU s for {whole.tokens / 1e6:,.0f} million"
    yield Figure(
        "raw text: million tokens a second for each core", whole.tokens / whole.cpu_seconds / 1e6, detail=detail
    )
    for loader in ("datasets_streaming", "zephon"):
        with run.attempt(f"lazy/{loader}"):
            peer = text.peer(loader, many, whole.tokens, PEER_SECONDS)
            rate = peer.tokens / (peer.seconds - peer.first)
            detail = f"{rate / 1e6:.1f} million after its first batch, which took {peer.first:.1f} s"
            yield Figure(f"raw text: tokens a second, over {loader.replace('_', ' ')}", ours / rate, detail=detail)


def large_files(run: Run) -> Iterator[Figure]:
    """Two windows are given and a third is open, which is more text than the budget holds."""
    text = _Text(run.work)
    window = WINDOW_BYTES * text.facts["tokens"] // text.facts["bytes"]
    trial = _trial(text.setup("large", "--memory", "512MiB"), 2 * window)
    detail = f"--memory 512MiB; {trial.in_workers:.2f} more in workers; first batch after {trial.first:.1f} s"
    yield Figure("raw text in compressed files of 1 GB: server memory, GiB", trial.gibibytes, "at most", 0.5, detail)
