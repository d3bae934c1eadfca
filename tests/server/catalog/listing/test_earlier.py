"""A run resumes on the files that it began with, though new files have changed their names."""

import os

import pytest

from riffle import CheckpointError
from tests.cases.streams import write, write_jsonl
from tests.server.catalog.reading import Machine


def write_shards(folder, names, first_id):
    for number, name in enumerate(names.split()):
        start = first_id + 100 * number  # all are of one size
        path = write_jsonl(folder / name, [{"id": start + row} for row in range(40)])
        os.utime(path, (first_id, first_id))


@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("jan/part-0.jsonl", "feb/part-0.jsonl"),
        ("jan/part-0.jsonl jan/part-1.jsonl", "feb/part-1.jsonl mar/part-0.jsonl"),
        ("2024/jan/0.jsonl 2024/feb/0.jsonl", "2023/jan/0.jsonl"),
        ("month=1/a.jsonl", "month=2/b.jsonl"),
        ("month=1/a.jsonl month=2/a.jsonl", "month=x/a.jsonl"),
    ],
)
def test_a_manifest_that_gains_files_resumes_with_the_same_rows_and_splits(tmp_path, machine, old, new, has_state):
    write_shards(tmp_path, old, 1000)
    write(tmp_path / "manifest.txt", "\n".join(old.split()))
    keys = {"path": "manifest.txt", "splits": {"train": 1, "test": 1}}
    before = machine.read(**keys)

    write_shards(tmp_path, new, 2000)
    write(tmp_path / "manifest.txt", "\n".join(sorted(f"{old} {new}".split())))
    assert (machine if has_state else Machine(tmp_path)).read(pin=before.pin, **keys).rows == before.rows


@pytest.mark.parametrize("has_state", [True, False])
def test_a_held_out_split_resumes_after_train_gains_a_file_of_its_name(tmp_path, machine, has_state):
    write_shards(tmp_path, "a/0.jsonl b/1.jsonl", 1000)
    keys = {"path": {"train": "a", "test": "b"}, "split": "test"}
    before = machine.read(**keys)
    write_shards(tmp_path, "a/1.jsonl", 2000)
    assert (machine if has_state else Machine(tmp_path)).read(pin=before.pin, **keys).rows == before.rows


def test_content_tells_the_old_shard_from_a_new_one_that_seems_older(tmp_path, machine):
    write_shards(tmp_path, "jan/0.jsonl", 2000)
    before = machine.read(["jan"])
    write_shards(tmp_path, "feb/0.jsonl mar/0.jsonl", 1000)
    assert machine.read(["feb", "jan", "mar"], pin=before.pin).rows == before.rows

    with pytest.raises(CheckpointError, match=r"0\.jsonl .* has changed"):
        machine.read(["feb", "mar"], pin=before.pin)
