"""Golden cases for cards, Delta tables and loose files, where listing shapes the order.

`python -m tests.golden.folders` adds the entries that folders.json lacks. It never replaces one.
"""

import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import riffle
from tests.cases.streams import lines_of, write
from tests.golden.scanning import digest, digest_from

RECORDED = Path(__file__).with_name("folders.json")
CUT = 3
CARD = "---\nconfigs:\n- {config_name: a, data_files: 'a/*'}\n- {config_name: b, data_files: [b/*, a/1.jsonl]}\n---\n"


def card(folder):
    write(folder / "README.md", CARD)
    for number, name in enumerate(("a/0", "a/1", "b/0", "b/test")):
        write(folder / f"{name}.jsonl", lines_of({"id": 1000 * number + row} for row in range(300)))


def pictures(folder):
    """Enough for several shards."""
    for number in range(1500):
        write(folder / "abc"[number % 3] / f"{number}.bmp", str(number))


def described_pictures(folder):
    pictures(folder)
    rows = (f"{'abc'[number % 3]}/{number}.bmp,picture {number}\n" for number in reversed(range(1500)))
    write(folder / "metadata.csv", "file_name,text\n" + "".join(rows))


def delta(folder):
    """Written by hand, since the library names its files at random."""
    columns = [{"name": name, "type": "long", "nullable": True, "metadata": {}} for name in ("id", "day")]
    table = {"id": "t", "format": {"provider": "parquet", "options": {}}, "partitionColumns": ["day"]}
    table |= {"schemaString": json.dumps({"type": "struct", "fields": columns}), "configuration": {}}
    actions = [{"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}, {"metaData": table}]
    for day in range(3):
        path = write(folder / f"day={day}/part.parquet", "")
        pq.write_table(pa.table({"id": range(300 * day, 300 * day + 300)}), path)
        file = {"path": f"day={day}/part.parquet", "size": path.stat().st_size, "modificationTime": 1}
        actions.append({"add": file | {"partitionValues": {"day": str(day)}, "dataChange": True}})
    removal = {"remove": {"path": "day=1/part.parquet", "dataChange": True, "deletionTimestamp": 2}}
    for version, commit in enumerate((actions, [removal])):
        write(folder / f"_delta_log/{version:020}.json", lines_of(commit))


# What writes the files, and the keys of the source.
CASES = {
    "config": (card, {"config": "b"}),
    "class_folders": (pictures, {}),
    "class_folders_unshuffled": (pictures, {"shuffle": False}),
    "metadata": (described_pictures, {"format": "files"}),
    "delta": (delta, {}),
    "delta_version": (delta, {"format": {"name": "delta", "version": 0}}),
}
WITHOUT_CHECKPOINT = ("delta", "delta_version")  # the bytes of Parquet files change with pyarrow


def write_case(folder, name):
    write_files, keys = CASES[name]
    write_files(folder / name)
    return write(folder / f"{name}.yaml", json.dumps({"seed": 11, "sources": [{"name": name, "path": name, **keys}]}))


def entry_of(folder, name):
    recipe = write_case(folder, name)
    entry = {"start": digest_from(recipe)}
    if name not in WITHOUT_CHECKPOINT:
        with riffle.Stream(recipe, batch_size=100) as stream:
            digest(stream, CUT)
        entry |= {"checkpoint": stream.checkpoint(), "then": digest_from(recipe, stream.checkpoint())}
    return entry


if __name__ == "__main__":
    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        recorded |= {name: entry_of(Path(scratch), name) for name in CASES if name not in recorded}
    RECORDED.write_text(json.dumps(recorded, indent=1) + "\n")
