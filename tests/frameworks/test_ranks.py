"""Streams on the ranks of a real process group. A folder for each rank stands for its machine's disk."""

import os

import pytest
import torch.distributed as dist

import riffle
from riffle.torch import DataLoader
from tests.editing.data import write_row_set, write_source
from tests.frameworks.processes import gathered, on_ranks
from tests.frameworks.rows import ids, write_rows

pytestmark = pytest.mark.usefixtures("private_server")


def recipe_in(folder, *sizes):
    folder.mkdir(exist_ok=True)
    return write_rows(folder, *sizes)


def refusal(use):
    try:
        use()
    except riffle.DataError as error:
        return str(error)


def test_a_stream_opened_before_the_process_group_warns_once_unless_it_was_given_its_rank(rows, caplog):
    def run():
        rank = int(os.environ.pop("RANK"))
        del os.environ["WORLD_SIZE"]  # as under torch.multiprocessing.spawn
        early, meant = riffle.Stream(recipe, 5), riffle.Stream(recipe, 5, rank=0, world_size=1)
        dist.init_process_group("gloo", rank=rank, world_size=2)
        assert (len(ids(meant)), len(ids(riffle.Stream(recipe, 5)))) == (2, 1)
        assert caplog.messages == []
        assert len(ids(DataLoader(early)) + ids(early)) == 4
        [warning] = caplog.messages
        assert "before init_process_group" in warning and f"rank={rank}, world_size=2" in warning

    recipe = rows(10)
    assert on_ranks(2, run) == 0


@pytest.mark.parametrize("opened", ["before the group", "after the group"])
def test_ranks_that_see_different_files_get_an_error(tmp_path, opened):
    def run():
        recipe = recipes[int(os.environ["RANK"])]
        early = opened == "before the group" and riffle.Stream(recipe, 5)
        dist.init_process_group("gloo")
        [error] = filter(None, gathered(refusal(lambda: ids(early or riffle.Stream(recipe, 5)))))
        assert 'source "s1"' in error and "rank 0 sees 1 shards with 20" in error and "1 sees 2 shards with 25" in error
        if early:
            assert error in gathered(refusal(lambda: ids(early)))

    recipes = [recipe_in(tmp_path / "0", 10, [20]), recipe_in(tmp_path / "1", 10, [20, 5])]
    assert on_ranks(2, run) == 0


def test_ranks_with_different_bans_get_an_error(tmp_path):
    def run():
        dist.init_process_group("gloo")
        banning = recipe | {"ban": bans[dist.get_rank()]}
        [error] = filter(None, gathered(refusal(lambda: ids(riffle.Stream(banning, 5)))))
        assert "same rows in `ban`" in error

    recipe = {"sources": [write_source(tmp_path / "a", [20])]}
    bans = [write_row_set(tmp_path / f"{id}.jsonl", [id]) for id in (1000, 1001)]
    assert on_ranks(2, run) == 0


def test_copies_of_the_files_new_files_and_streams_that_only_one_rank_opens_are_no_difference(tmp_path, caplog):
    def run():
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        if rank == 0:
            assert ids(riffle.Stream(recipe_in(tmp_path / "other", 3, 4), 5))
        for shards in ([20], [20, 10]):
            with riffle.Stream(recipe_in(tmp_path / str(rank), shards), 5) as stream:
                seen = [row for steps in gathered(ids(stream)) for step in steps for row in step]
            assert sorted(seen) == list(range(sum(shards)))
        assert caplog.messages == []

    assert on_ranks(2, run) == 0
