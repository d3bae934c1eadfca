"""Pins the orders of `scan: lazy`, and their checkpoints. If one fails, fix the code.

`python -m tests.golden.test_lazy` adds the entries that lazy.json lacks, and never replaces one.
"""

import gzip
import json
import tempfile
from pathlib import Path

import pytest

import riffle
from tests.golden.cases import digest
from tests.promises.checkers import take
from tests.support.lazy_files import rows_of, write_shard, write_tokenizer

pytestmark = pytest.mark.usefixtures("private_server")

RECORDED = Path(__file__).with_name("lazy.json")
SMALL = {"shuffle": {"window": "32KiB"}}
# The keys of the source. Where a file is compressed, its stored size has a part in the order: these only store.
CASES = {
    "ranges": {"path": "plain", **SMALL},
    "compressed": {"path": "gzip", "splits": {"train": 3, "test": 1}, **SMALL},
    "parquet": {"path": "tables", "shuffle": {"window": "12KiB"}},
    "paragraphs": {"path": "text", "format": {"by": "paragraph"}, **SMALL},
    "default_window": {"path": "large", "columns": ["id"]},
    "packed": {"path": "gzip", "tokenize": {"tokenizer": "tokenizer.json"}, "where": [["score", ">", 0]], **SMALL},
}


def write_data(folder):
    write_tokenizer(folder)
    for number, count in enumerate((200, 3, 5, 140, 90)):
        rows = rows_of(1000 * number, count)
        lines = write_shard(folder / "plain" / f"{number}.jsonl", rows).read_bytes()
        for name, data in {
            f"gzip/{number}.jsonl.gz": gzip.compress(lines, 0, mtime=0),
            f"text/{number}.txt": "\n\n".join(row["text"].replace(" ", "\n", 2) for row in rows).encode(),
        }.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
    write_shard(folder / "large" / "0.jsonl", [{"id": number, "pad": "x" * 40_000} for number in range(500)])
    (folder / "tables").symlink_to(Path(__file__).with_name("lazy_tables"))
    return folder


def open_stream(folder, name, resume=None):
    recipe = {"sources": [{"name": "a", **CASES[name]}], "seed": 11, "scan": "lazy"}
    recipe |= {"pack": {"length": 8}} if "tokenize" in CASES[name] else {}
    (folder / f"{name}.yaml").write_text(json.dumps(recipe))
    return riffle.Stream(folder / f"{name}.yaml", 16, resume=resume)


def entry_of(folder, name):
    with open_stream(folder, name) as stream:
        return {"start": digest(take(stream, 11)), "checkpoint": stream.checkpoint(), "then": digest(take(stream, 60))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("lazy"))


@pytest.mark.parametrize("name", CASES)
def test_the_order_and_its_checkpoint_are_as_recorded(folder, name):
    entry, found = json.loads(RECORDED.read_text())[name], entry_of(folder, name)
    assert (found["start"], found["then"]) == (entry["start"], entry["then"])
    with open_stream(folder, name, entry["checkpoint"]) as stream:
        assert digest(take(stream, 60)) == entry["then"]


if __name__ == "__main__":
    entries = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        data = write_data(Path(scratch))
        entries |= {name: entry_of(data, name) for name in CASES if name not in entries}
    RECORDED.write_text(json.dumps(entries, indent=2) + "\n")
