"""`limit` keeps exactly so many rows, from all over a source."""

import shutil
from itertools import pairwise

import numpy as np
import pytest

import riffle
from tests.cases.streams import column, in_order, recipe_of, unpadded, write, write_parquet
from tests.support.token_files import write_megatron


@pytest.fixture
def folder(tmp_path):
    for first in range(0, 20_000, 5000):
        write_parquet(tmp_path / "data" / f"{first}.parquet", {"id": range(first, first + 5000)})
    return tmp_path / "data"


def ids(path, limit, source=None, split="train", **settings):
    return sorted(column("id", recipe_of(path, {"limit": limit, **(source or {})}, **settings), 5000, split=split))


def test_a_limit_is_exact_and_part_of_any_larger_one(folder):
    kept = [ids(folder, limit) for limit in (1, "0.013%", "1%", 1000, 19_999, "100%", 10**9)]
    assert [len(each) for each in kept] == [1, 3, 200, 1000, 19_999, 20_000, 20_000]
    assert all({*smaller} <= {*larger} for smaller, larger in pairwise(kept))
    assert all(abs(count - 125) < 45 for count in np.bincount(np.array(kept[3]) // 2500, minlength=8))


def test_neither_the_seed_nor_the_path_chooses_the_rows(folder):
    expected = ids(folder, 50)
    (folder / "0.parquet").rename(folder / "z.parquet")
    assert ids(folder.parent, 50, seed=9) == expected


def test_it_counts_what_where_leaves_of_each_split(folder):
    source = {"where": [["id", ">=", 19_000]], "splits": {"train": 9, "test": 1}, "expect": {"rows": 20_000}}
    for split in ("train", "test"):
        left = ids(folder, None, source, split)
        some, half = ids(folder, 30, source, split), ids(folder, "50%", source, split)
        assert (len(some), len(half)) == (30, (len(left) + 1) // 2) and {*some} < {*half} < {*left}


def test_copies_of_a_shard_leave_it_exact(tmp_path):
    shutil.copy(write_parquet(tmp_path / "a.parquet", {"id": range(50)}), tmp_path / "b.parquet")
    assert len(ids(tmp_path, 7)) == 7


def test_a_shard_that_is_skipped_leaves_it_exact(folder):
    write(folder / "5000.parquet", b"PAR1 cut short")
    assert len(ids(folder, 100, on_error="skip")) == 100


def test_it_counts_documents_even_one_that_is_cut_for_packing(tmp_path):
    write_megatron(tmp_path / "a", [np.full(2_200_000, 1), *([n] for n in range(2, 6))])
    for limit in (4, "80%"):
        samples = in_order(recipe_of(tmp_path / "a", {"limit": limit}, pack={"length": 1 << 16}))
        assert len(set(unpadded(samples))) == 4


def test_a_resume_refuses_another_limit(folder):
    with riffle.Stream(recipe_of(folder, {"limit": 100}), 10) as stream:
        checkpoint = stream.checkpoint()
    with pytest.raises(riffle.CheckpointError, match="accept_changes"):
        riffle.Stream(recipe_of(folder, {"limit": 101}), 10, resume=checkpoint)


@pytest.mark.parametrize("limit", [0.5, "1/3", 0, -1, "0%", "101%", "all", True, [1]])
def test_anything_else_is_refused(folder, limit):
    with pytest.raises(riffle.RecipeError, match=r"limit: expected a whole number of rows.*Only % means a share"):
        ids(folder, limit)
