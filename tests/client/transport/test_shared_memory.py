"""Batches that lie in the server's shared memory behave as the client's own."""

import multiprocessing
import os
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import riffle

pytestmark = [
    pytest.mark.usefixtures("private_server"),
    pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux shares memory"),
]
ROWS, VALUES, BATCH = 61, 1 << 17, 8  # a batch takes 4 MiB, and a span eight batches


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("shared") / "x.npy"
    np.save(path, rows_at(np.arange(ROWS)))
    return {"epoch": "endless", "shuffle": False, "sources": [{"path": path}]}


def rows_at(positions):
    return (positions[:, None] % ROWS * VALUES + np.arange(VALUES)).astype(np.int32)


def values_of(batch):
    return next(iter(batch.values()))


def shared_maps():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [range(*(int(edge, 16) for edge in line.split()[0].split("-"))) for line in lines if "memfd:riffle" in line]


def is_shared(array):
    return any(array.ctypes.data in addresses for addresses in shared_maps())


def test_a_loop_that_keeps_nothing_never_copies(recipe):
    with riffle.Stream(recipe, BATCH) as stream:
        for batch in islice(stream, 40):
            assert is_shared(values_of(batch))
            assert np.array_equal(values_of(batch), rows_at(batch.position))


def test_kept_arrays_never_change_and_writes_reach_no_later_batch(recipe):
    chance, kept, were_shared = random.Random(1), [], set()
    with riffle.Stream(recipe, BATCH) as stream:
        for batch in islice(stream, 120):
            values = values_of(batch)
            assert np.array_equal(values, rows_at(batch.position))
            were_shared.add(is_shared(values))
            if chance.random() < 0.2:
                values[::2] += 1  # the other rows stay the server's pages
                kept.append((values, values.copy()))
            if kept and chance.random() < 0.2:
                assert np.array_equal(*kept.pop(chance.randrange(len(kept))))
    assert all(np.array_equal(*pair) for pair in kept)
    assert were_shared == {True, False}


@pytest.mark.parametrize("hung_up", [True, False])
def test_a_forked_child_has_a_batch_of_its_own(recipe, hung_up, monkeypatch):
    """A call lives through a fork if another thread has just made it, or if Ctrl-C cuts the hanging up short."""

    def child():
        values[0] = -1
        parent_went_on.wait()
        assert np.array_equal(values[1:], expected[1:])

    context = multiprocessing.get_context("fork")
    parent_went_on, process = context.Event(), context.Process(target=child)
    with riffle.Stream(recipe, BATCH) as stream:
        values = values_of(next(iter(stream)))
        expected = values.copy()
        assert is_shared(values)
        with monkeypatch.context() as patch:
            if not hung_up:
                patch.setattr("riffle._transport.connection._connections", set())
                patch.setattr("riffle._transport.connection.wait_for_grpc", lambda: None)
            process.start()
        try:
            values[1] = -2
            assert np.array_equal(values[0], expected[0])
            values = None
            assert [batch.step for batch in islice(stream, 60)] == list(range(1, 61))
        finally:
            parent_went_on.set()
            process.join()
    assert process.exitcode == 0


def test_batches_kept_across_many_seeks_hold_few_maps(recipe):
    with riffle.Stream(recipe, BATCH) as stream:
        kept = []
        for step in range(20):
            stream.seek(step)
            kept.append(next(iter(stream)))
    assert all(np.array_equal(values_of(batch), rows_at(batch.position)) for batch in kept)
    assert len(shared_maps()) <= 8
