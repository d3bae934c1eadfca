"""Checks that Riffle finds the same documents and range splits as megatron-core's own reader.

`python -m benchmarks.megatron_agreement [FOLDER]` checks pairs that megatron-core writes, and those in FOLDER.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import riffle
from benchmarks.environment import default_work, install_peers, isolate, peers_python
from benchmarks.peers.reading import digest
from benchmarks.processes import Program
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME

SPLITS = ("969,30,1", "98,2,0", "949,50,1", "90,5,5", "1,1,1")


def _documents(address: str, part: str) -> dict[str, list[str]]:
    """The digests of each source's documents, in the order of its file."""
    found: dict[str, list[str]] = {}
    with riffle.Stream(RECIPE_NAME, 64, server=address, split=part, evaluation=True) as stream:
        for batch in stream:
            for source, tokens in zip(batch.source, batch["input_ids"], strict=True):
                found.setdefault(source, []).append(digest(tokens))
    return found


def agreements(work: Path, others: Sequence[Path] = ()) -> Iterator[tuple[str, bool]]:
    """For each part of each split of each pair: what it is, and whether both readers give the same documents."""
    with tempfile.TemporaryDirectory() as folder:
        reader = [peers_python(work), "-m", "benchmarks.peers.megatron_reader", folder, json.dumps(SPLITS), *others]
        for split, parts in json.loads(Program(reader).finish().splitlines()[-1]).items():
            names = {prefix: f"pair{number}" for number, prefix in enumerate(parts["train"])}
            recipe = {"sources": [{"name": name, "path": f"{prefix}.idx"} for prefix, name in names.items()]}
            with serve(Setup(recipe | ({"splits": split} if split else {}))) as server:
                for part, pairs in parts.items():
                    ours = _documents(server.address, part)
                    for prefix, theirs in pairs.items():
                        what = f"{Path(prefix).name}, {f'{part} of {split}' if split else 'whole'}"
                        yield f"{what} ({len(theirs):,} documents)", ours.get(names[prefix], []) == theirs


def scenario(run: Run) -> Iterator[Figure]:
    checked = list(agreements(run.work))
    different = [what for what, same in checked if not same]
    detail = "; ".join([f"{len(checked)} compared", *different])
    yield Figure("files and splits that differ from megatron-core's reading", len(different), "at most", 0, detail)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds .idx and .bin pairs")
    parser.add_argument("--work", type=Path, default=default_work(), help="holds the peers' environment")
    options = parser.parse_args()
    work, others = options.work.resolve(), []
    if options.folder:
        others = [index.with_suffix("") for index in sorted(options.folder.resolve().glob("*.idx"))]
        if not others:
            parser.error(f"{options.folder} holds no .idx file")
    install_peers(work)
    isolate(work)
    checked = list(agreements(work, others))
    for what, same in checked:
        print("same     " if same else "DIFFERENT", what)
    return 0 if all(same for _, same in checked) else 1


if __name__ == "__main__":
    sys.exit(main())
