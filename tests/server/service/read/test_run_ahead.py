"""Who gets a part of the memory for spans on their way, and who is refused."""

from contextlib import ExitStack

import numpy as np
import pytest

import riffle
from riffle_server.blocks.store import BlockStore
from riffle_server.service.read.run_ahead import FlowWindow, RunAhead
from tests.support.servers import write_recipe

MIB = 1 << 20


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run-ahead")
    np.save(folder / "x.npy", np.zeros((16, MIB), np.uint8))
    return write_recipe(folder / "rows.yaml", {"epoch": "endless", "sources": [{"path": folder / "x.npy"}]})


@pytest.fixture(params=["tcp", "unix"])
def listen(request, tmp_path_factory):
    return "127.0.0.1:0" if request.param == "tcp" else f"unix:{tmp_path_factory.mktemp('s')}/s"


def test_streams_that_all_open_before_any_starts_are_all_served(serve, recipe, listen):
    server = serve(recipe, "--memory", "512MiB", listen=listen)
    with ExitStack() as stack:
        streams = [stack.enter_context(riffle.Stream("rows", 1, server=server.address, seed=n)) for n in range(24)]
        assert [next(iter(stream)).step for stream in streams] == [0] * 24


def test_each_consumer_takes_from_the_memory_for_blocks_until_it_ends():
    store, window = BlockStore(1024 * MIB, disk=None), FlowWindow(step_bytes=100, span_steps=1)
    run_ahead, before = RunAhead(store), store.room
    for _ in range(4096):
        run_ahead.reserve(window)
    assert before - store.room == 256 * MIB
    for _ in range(4096):
        run_ahead.release(window)
    assert store.room == before


def test_ranks_with_large_batches_take_three_each_until_the_server_is_full(serve, recipe, listen):
    """Batches on their way may take five eighths of the memory: 160 MiB, or 13 times three of 4 MiB."""
    options = {"server": serve(recipe, "--memory", "256MiB", listen=listen).address, "world_size": 14}
    with ExitStack() as stack:
        *served, last = (stack.enter_context(riffle.Stream("rows", 4, rank=rank, **options)) for rank in range(14))
        assert [next(iter(stream)).step for stream in served] == [0] * 13
        with pytest.raises(riffle.Unavailable, match=r"the server is full.*Raise --memory"):
            next(iter(last))
