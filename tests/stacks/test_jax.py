import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import riffle
import riffle.jax
from tests.project.public_surface import unpinned
from tests.stacks import corpus
from tests.stacks.corpus import PACKINGS, notes

pytestmark = pytest.mark.timeout(1200)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
KILLED_AT = 4  # within this step, so the last checkpoint comes after 3


def job(run, folder, layout, kill_at=0):
    """The exit codes of its processes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")]))
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.stacks.jax_process", json.dumps([index, port, run, folder, layout, kill_at])],
            env=os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu"},
        )
        for index in range(np.size(layout) // 2)
    ]
    try:
        return {process.wait() for process in processes}
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def sharding():
    return NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))


def test_processes_that_replicate_one_another_share_rows_and_a_killed_job_resumes_on_other_ranks():
    assert job("unbroken", "unbroken", [[0], [1]]) == {0}
    # Processes 1 and 3 hold the first half of the batch, and 0 and 2 the second.
    assert -signal.SIGKILL in job("killed", "broken", [[2, 3, 6, 7], [0, 1, 4, 5]], KILLED_AT)
    assert job("resumed", "broken", [[device] for device in range(8)]) == {0}

    with riffle.Stream("tokens.yaml", 8) as stream:
        expected = [batch["input_ids"].tolist() for _ in range(2) for batch in stream]
    assert len(expected[-1]) < 8, "an epoch ends with fillers"
    for index, start in enumerate([4, 0, 4, 0]):
        held = [step["shards"] for step in notes(f"killed.{index}")]
        assert held == [[[start, rows[start : start + 4]]] * 2 for rows in expected[: KILLED_AT - 1]]
        assert notes(f"tiled.{index}") == expected[:1]
        assert [step["rows"] for step in notes(f"resumed.{index}")] == expected[KILLED_AT - 1 :]
    assert np.load("unbroken.0.npy").any()
    np.testing.assert_allclose(np.load("resumed.0.npy"), np.load("unbroken.0.npy"), atol=1e-5)


def test_the_loss_mask_is_0_in_fillers_padding_and_banned_documents(sharding):
    loader, found = riffle.jax.DataLoader(corpus.with_ban(PACKINGS[0]), 10, sharding), []
    batches = list(loader)
    for batch in batches:
        assert {(len(each), each.sharding.spec[0]) for each in batch.values()} == {(10, "data")}
        tokens, labels = (np.asarray(batch[name])[np.asarray(batch["loss_mask"])] for name in ("input_ids", "labels"))
        found += zip(tokens.tolist(), labels.tolist(), strict=True)
    firsts = {each[0] for each in corpus.DOCUMENTS}
    assert sorted(pair for pair in found if pair[1] not in firsts) == corpus.targets_under_the_ban()
    assert (len(batches), batches[-1]["valid"].all()) == (len(loader), False)


@pytest.mark.parametrize(
    ("value", "message"),
    [(1 << 40, "do not fit the int32"), (None, "no nulls"), ("text", "not a NumPy array of numbers")],
)
def test_a_column_that_jax_would_change_or_cannot_hold_is_an_error(sharding, value, message):
    Path("rows.jsonl").write_text("".join(json.dumps({"x": x}) + "\n" for x in (value, value or 1)))
    with pytest.raises(riffle.DataError, match=f"column 'x' .*{message}"):
        next(iter(riffle.jax.DataLoader("rows.jsonl", 2, sharding)))


def test_a_transform_makes_the_arrays(sharding):
    def lengths(batch):
        return {"length": np.array([len(row) for row in batch["input_ids"]], jax.numpy.bfloat16)}

    batch = next(iter(riffle.jax.DataLoader("data", 4, sharding, lengths, evaluation=True)))
    assert batch["length"].tolist() == [len(each) for each in corpus.DOCUMENTS[:4]]
    for transform, message in (list, "Return a dict"), (lambda batch: {"valid": batch.valid}, "Rename"):
        with pytest.raises(riffle.RecipeError, match=message):
            next(iter(riffle.jax.DataLoader("data", 4, sharding, transform)))


def test_what_makes_no_global_array_is_refused(sharding):
    with pytest.raises(riffle.RecipeError, match="does not divide evenly"):
        riffle.jax.DataLoader("tokens.yaml", 3, sharding)
    with pytest.raises(riffle.RecipeError, match='last="pad"'):
        riffle.jax.DataLoader("tokens.yaml", 4, sharding, last="short")
    with pytest.raises(riffle.RecipeError, match="NamedSharding"):
        riffle.jax.DataLoader("tokens.yaml", 4, sharding.mesh)


@pytest.mark.parametrize("rows_of_processes", [[[0, 1], [2]], [[0, 1], [1, 2], [2, 0]]])
def test_processes_with_unequal_or_overlapping_parts_are_refused(rows_of_processes):
    parts = [(process, row) for process, rows in enumerate(rows_of_processes) for row in rows]
    devices = {type("Device", (), {"process_index": process})(): (slice(row, row + 1),) for process, row in parts}
    sharding = SimpleNamespace(shard_shape=lambda _: (1,), devices_indices_map=lambda _: devices)
    with pytest.raises(riffle.RecipeError, match="unequal or partly overlapping"):
        riffle.jax._data_parallel_rank(sharding, 3)


def test_the_public_names_are_pinned():
    assert unpinned("riffle.jax") == set()
