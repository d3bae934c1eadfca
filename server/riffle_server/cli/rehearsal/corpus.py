"""A small corpus of three sources in three formats, in which no two rows are alike."""

from __future__ import annotations

import csv
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

RECIPE = """\
seed: 7
sources:
  - {name: web,  path: web/,  weight: 0.6}   # Parquet
  - {name: code, path: code/, weight: 0.3}   # JSON Lines, gzipped
  - {name: math, path: math/, weight: 0.1}   # CSV
"""


def write_corpus(folder: Path) -> Path:
    """Returns the recipe's file."""
    for name in ("web", "code", "math"):
        (folder / name).mkdir(parents=True)
    for shard in range(6):
        pages = [f"This is page {number} of the web." for number in _numbers(shard, 2000)]
        pq.write_table(pa.table({"text": pages}), folder / "web" / f"{shard}.parquet")
    for shard in range(4):
        with gzip.open(folder / "code" / f"{shard}.jsonl.gz", "wt", encoding="utf-8") as file:
            file.writelines(json.dumps({"text": f"print({number})"}) + "\n" for number in _numbers(shard, 1500))
    for shard in range(2):
        with (folder / "math" / f"{shard}.csv").open("w", encoding="utf-8", newline="") as file:
            sums = ([f"{number} + {number} = {2 * number}"] for number in _numbers(shard, 1000))
            csv.writer(file).writerows([["text"], *sums])
    recipe = folder / "mix.yaml"
    recipe.write_text(RECIPE, encoding="utf-8")
    return recipe


def _numbers(shard: int, rows: int) -> range:
    return range(shard * rows, (shard + 1) * rows)
