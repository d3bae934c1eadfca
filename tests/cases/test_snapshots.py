"""What a run does when its files are copied, added to, touched, changed or removed."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import riffle
from tests.cases.streams import batches, column, recipe_of, write, write_jsonl


def write_shard(folder, name, first, count=10):
    return write_jsonl(
        folder / f"{name}.jsonl", [{"id": n, "run": folder.parent.name} for n in range(first, first + count)]
    )


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate("bdfh"):
        os.utime(write_shard(tmp_path / "data", name, 100 + 10 * number), (1e9, 1e9))
    return tmp_path / "data"


def begin(recipe):
    """A checkpoint after one batch, and the IDs that follow it."""
    first, *rest = batches(recipe, 5)
    return first.checkpoint, [n for batch in rest for n in batch["id"].tolist()]


def forget_snapshots():
    shutil.rmtree(Path(os.environ["XDG_STATE_HOME"]) / "riffle" / "snapshots")


def test_a_copy_elsewhere_gives_the_same_checkpoints_and_resumes(folder, tmp_path):
    checkpoint, rest = begin(recipe_of(folder))
    copy = shutil.copytree(folder, tmp_path / "far" / "away", copy_function=shutil.copy)
    shutil.rmtree(folder)
    forget_snapshots()

    assert column("id", recipe_of(copy), 5, resume=checkpoint) == rest
    assert begin(recipe_of(copy)) == (checkpoint, rest)


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("name", ["a", "z"])
def test_a_run_resumes_on_its_own_shards_when_the_folder_has_grown(folder, name, is_stored):
    recipe = recipe_of(folder, splits="3,1")
    checkpoint, rest = begin(recipe)
    write_shard(folder, name, 900)
    write(folder / "c.jsonl", '{"id": half a line')
    if not is_stored:
        forget_snapshots()

    assert column("id", recipe, 5, resume=checkpoint) == rest
    (folder / "c.jsonl").unlink()
    assert len(column("id", recipe_of(folder))) == 50


def test_expect_on_a_resume_is_checked_only_against_the_files_that_it_describes(folder):
    checkpoint, rest = begin(recipe_of(folder, {"expect": {"rows": 40}}))
    with pytest.raises(riffle.DataError, match="has 40 rows"):
        batches(recipe_of(folder, {"expect": {"rows": 50}}), 5, resume=checkpoint)

    write_shard(folder, "z", 900)
    for expected in (40, 50):
        assert column("id", recipe_of(folder, {"expect": {"rows": expected}}), 5, resume=checkpoint) == rest
    with pytest.raises(riffle.DataError, match="has 50 rows"):
        batches(recipe_of(folder, {"expect": {"rows": 40}}))


def test_a_touched_shard_resumes(folder):
    checkpoint, rest = begin(recipe_of(folder))
    (folder / "d.jsonl").touch()
    assert column("id", recipe_of(folder), 5, resume=checkpoint) == rest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: write_shard(folder, "d", 500), r"d\.jsonl .*has changed"),
        (lambda folder: write_shard(folder, "d", 110, 9), r"d\.jsonl .*has 9 rows, but had 10"),
        (lambda folder: (folder / "d.jsonl").unlink(), r"d\.jsonl .*is gone"),
    ],
)
def test_a_changed_or_vanished_shard_is_named_at_resume(folder, change, message):
    checkpoint, _ = begin(recipe_of(folder))
    change(folder)
    with pytest.raises(riffle.CheckpointError, match=message):
        batches(recipe_of(folder), 5, resume=checkpoint)
    forget_snapshots()
    with pytest.raises(riffle.CheckpointError, match='source "data"'):
        batches(recipe_of(folder), 5, resume=checkpoint)
    assert batches(recipe_of(folder, accept_changes=["data"]), 5, resume=checkpoint)


@pytest.mark.parametrize("by_setting", [False, True])
@pytest.mark.parametrize(
    ("weights", "accepted", "needed"),
    [
        ({"data": 2, "b": 2}, [], "data"),
        ({"data": 2, "b": 1}, [], "data, weights"),
        ({"data": 1}, [], "data, sources"),
        ({"data": 2, "b": 1, "c": 1}, [], "data, sources, weights"),
        ({"data": 2, "b": 1}, ["weights"], "data, weights"),
    ],
)
def test_one_error_names_all_that_a_resume_must_accept(folder, by_setting, weights, accepted, needed):
    def recipe(weights, accepted=(), shuffle=True):
        paths = {"data": folder / "d.jsonl", "b": folder / "b.jsonl", "c": folder / "f.jsonl"}
        sources = [{"name": name, "path": paths[name], "weight": weight} for name, weight in weights.items()]
        return {"sources": sources, "accept_changes": accepted, "shuffle": shuffle}

    checkpoint, _ = begin(recipe({"data": 1, "b": 1}))
    if not by_setting:
        write_shard(folder, "d", 500)
    with pytest.raises(riffle.CheckpointError, match=rf'source "data".*`accept_changes: \[{needed}\]`'):
        batches(recipe(weights, accepted, not by_setting), 5, resume=checkpoint)
    assert batches(recipe(weights, needed.split(", "), not by_setting), 5, resume=checkpoint)


def test_a_skipped_shard_is_part_of_the_fingerprint(folder):
    write(folder / "c.jsonl", '{"id": half a line')
    recipe = recipe_of(folder, on_error="skip")
    checkpoint, rest = begin(recipe)
    assert column("id", recipe, 5, resume=checkpoint) == rest

    write_shard(folder, "c", 900)
    with pytest.raises(riffle.CheckpointError, match=r"c\.jsonl"):
        batches(recipe, 5, resume=checkpoint)


def test_a_shard_that_is_overwritten_in_mid_run_is_named(tmp_path):
    """The run is far too long for the server to have read that shard ahead."""
    for name in "ab":
        np.lib.format.open_memmap(tmp_path / f"{name}.npy", "w+", np.uint8, (4000, 1 << 18))
    with riffle.Stream(recipe_of(tmp_path, shuffle=False), 1) as stream:
        assert not next(iter(stream))["array"].any()
        np.save(tmp_path / "b.npy", np.ones((2, 1 << 18), np.uint8))
        with pytest.raises(riffle.DataError, match=r"b\.npy has changed"):
            stream.batch_at(7999)


def test_a_checkpoint_of_another_split_is_refused_where_its_job_has_the_same_snapshot_open(folder):
    recipe = recipe_of(folder, splits={"train": 1, "test": 1}, split_by="range")
    own, other = (batches(recipe, 5, split=split)[0].checkpoint for split in ("train", "test"))
    with riffle.Stream(recipe, 5, job="halves", resume=own) as stream:
        with pytest.raises(riffle.CheckpointError, match="its own checkpoint"):
            stream.restore(other)
        with pytest.raises(riffle.CheckpointError, match="its own checkpoint"):
            riffle.Stream(recipe, 5, job="halves", resume=other)
