"""Pins the rows that keys of order version 2 choose, and their checkpoints. If one fails, fix the code.

`python -m tests.golden.test_stages` adds the entries that stages.json lacks, and never replaces one.
"""

import json
import tempfile
from pathlib import Path

import pytest

import riffle
from riffle._wire.checkpoint import decode
from tests.cases.streams import write, write_jsonl
from tests.golden.cases import digest
from tests.golden.test_digests import TOKENIZER
from tests.promises.checkers import take

pytestmark = pytest.mark.usefixtures("private_server")

RECORDED = Path(__file__).with_name("stages.json")
SHARES = {"splits": {"train": 3, "test": 1}}
WITH_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "?", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {"?": {"id": "?", "ids": [0], "tokens": ["?"]}},
}
# The keys of the source, and those of the recipe.
CASES = {
    "split_by_content": ({}, SHARES | {"split_by": "content"}),
    "split_by_column": ({}, SHARES | {"split_by": {"column": "id"}}),
    "split_by_field_of_json": ({}, SHARES | {"split_by": {"column": "meta.user"}}),
    "special_tokens": ({"columns": ["text"]}, {"special_tokens": True, "pack": {"length": 16}}),
    "limit": ({"limit": 40}, {}),
    "limit_as_share": ({"limit": "15%", "where": [["id", ">=", 20]]}, SHARES),
    "ban": ({}, {"ban": "rows.jsonl"}),
    "seen": ({"shuffle": {"window": "600KiB"}}, {"seen": "rows.jsonl"}),
    "seen_in_members": ({"partition": {"by": "id", "edges": [150]}}, {"seen": "rows.jsonl"}),
    "seen_concat": ({"columns": ["text"]}, {"seen": "rows.jsonl", "special_tokens": True, "pack": {"length": 16}}),
    "seen_best_fit": (
        {"columns": ["text"]},
        {"seen": "rows.jsonl", "special_tokens": True, "pack": {"length": 16, "method": "best_fit"}},
    ),
    "ramp": (
        {"partition": {"by": "id", "edges": [150]}},
        {"schedule": [{"at": 50, "over": 500, "weights": {"a/..150": 1, "a/150..": 9}}]},
    ),
}


def open_stream(folder, name, resume=None):
    source, settings = (dict(each) for each in CASES[name])
    if settings.pop("special_tokens", None):
        tokenizer = write(folder / "tokenizer.json", json.dumps(TOKENIZER | {"post_processor": WITH_BOS}))
        settings["tokenize"] = {"tokenizer": str(tokenizer), "special_tokens": True}
    settings |= {key: str(folder / settings[key]) for key in ("ban", "seen") if key in settings}
    entry = {"name": "a", "path": str(folder / "rows"), "columns": ["id"], **source}
    return riffle.Stream({"sources": [entry], "seed": 11, **settings}, 16, resume=resume)


def write_data(folder):
    rows = [{"id": n, "meta": json.dumps({"user": f"é{n % 37}"}), "text": "a b " * (n % 9)} for n in range(300)]
    write_jsonl(folder / "rows" / "0.jsonl", rows[:100])
    write_jsonl(folder / "rows" / "1.jsonl", [row | {"pad": "x" * 6000} for row in rows[100:]])  # large, so sampled
    named = [("0.jsonl", 10, 30), ("1.jsonl", 0, 5), *(("1.jsonl", row, 1) for row in range(20, 200, 7))]
    write_jsonl(folder / "rows.jsonl", [{"source": "a", "shard": s, "row": row, "rows": n} for s, row, n in named])
    return folder


def entry_of(folder, name):
    with open_stream(folder, name) as stream:
        return {"start": digest(take(stream, 11)), "checkpoint": stream.checkpoint(), "then": digest(take(stream, 30))}


@pytest.mark.parametrize("name", CASES)
def test_the_order_and_its_checkpoint_are_as_recorded(tmp_path, name):
    entry, found = json.loads(RECORDED.read_text())[name], entry_of(write_data(tmp_path), name)
    assert (found["start"], found["then"]) == (entry["start"], entry["then"])
    assert decode(found["checkpoint"]).order_version == 2
    with open_stream(tmp_path, name, entry["checkpoint"]) as stream:
        assert digest(take(stream, 30)) == entry["then"]


if __name__ == "__main__":
    entries = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        entries |= {name: entry_of(write_data(Path(folder)), name) for name in CASES if name not in entries}
    RECORDED.write_text(json.dumps(entries, indent=2) + "\n")
