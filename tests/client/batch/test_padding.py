import random

import numpy as np
import pyarrow as pa
import pytest

import riffle
from tests.cases.streams import batches, recipe_of, write_parquet

pytestmark = pytest.mark.usefixtures("private_server")


def batches_of(folder, column, size=100, **settings):
    return batches(recipe_of(write_parquet(folder / "a.parquet", {"x": column}), shuffle=False, **settings), size)


@pytest.mark.parametrize("kind", [pa.list_(pa.uint16()), pa.large_list(pa.float32()), pa.list_(pa.bool_())], ids=str)
def test_rows_are_padded_to_the_longest_of_their_own_batch(tmp_path, kind):
    rng = random.Random(0)
    rows = [rng.choice([None, [], *(rng.choices(range(9), k=n) for n in (1, 3, 8))]) for _ in range(60)]
    column = pa.array(rows).cast(kind)
    for number, batch in enumerate(batches_of(tmp_path, column, 3)):
        own = [row or [] for row in column.to_pylist()[3 * number : 3 * number + 3]]
        values, mask = batch.padded("x", fill=1)
        longest = max(map(len, own))
        assert values.tolist() == [row + [1] * (longest - len(row)) for row in own]
        assert mask.tolist() == [[at < len(row) for at in range(longest)] for row in own]
        assert (pa.from_numpy_dtype(values.dtype), mask.dtype) == (kind.value_type, bool)


@pytest.mark.parametrize("frame", [pa.list_(pa.int8()), pa.list_(pa.int8(), 2)], ids=str)
def test_frames_of_features_are_padded_along_time(tmp_path, frame):
    first, empty = batches_of(tmp_path, pa.array([[[1, 2]], [[3, 4], [5, 6]], [], []], pa.list_(frame)), 2)
    values, mask = first.padded("x")
    assert (values.tolist(), mask.tolist()) == ([[[1, 2], [0, 0]], [[3, 4], [5, 6]]], [[True, False], [True, True]])
    assert empty.padded("x")[0].shape[:2] == empty.padded("x")[1].shape == (2, 0)


def test_rows_of_one_length_need_no_padding(tmp_path):
    _, batch = batches_of(tmp_path, pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)), 2)
    assert [each.tolist() for each in batch.padded("x")] == [[[5, 6]], [[True, True]]]


@pytest.mark.parametrize(
    ("stored", "fill", "dtype"),
    [
        ("uint16", -100, "int64"),
        ("int8", 0.5, "float64"),
        ("float16", -1e9, "float64"),
        ("float32", -np.inf, "float32"),
    ],
)
def test_a_fill_that_the_stored_type_cannot_hold_widens_it(tmp_path, stored, fill, dtype):
    [batch] = batches_of(tmp_path, pa.array([np.array([7], stored), np.array([8, 9], stored)]))
    values, _ = batch.padded("x", fill)
    assert (values.tolist(), values.dtype) == ([[7, fill], [8, 9]], dtype)


@pytest.mark.parametrize(
    ("column", "fill", "message"),
    [
        ([1, 2], 0, "needs lists or arrays of numbers, but column 'x' holds int64"),
        ([["a"], []], 0, "needs lists or arrays of numbers"),
        ([[[1], [2]], [[1, 2], [3, 4]]], 0, "differ along a later one"),
        ([[1, None], [2]], 0, "has a null among its numbers"),
        ([[1], []], None, "fill is None"),
        (pa.array([[2**63 + 1], []], pa.list_(pa.uint64())), -1, "no type holds both"),
    ],
)
def test_what_cannot_be_padded_is_refused(tmp_path, column, fill, message):
    [batch] = batches_of(tmp_path, column)
    with pytest.raises(riffle.RiffleError, match=message):
        batch.padded("x", fill)


def test_packed_sequences_are_refused_since_a_mask_would_count_their_padding(tmp_path):
    [batch] = batches_of(tmp_path, [[1, 2, 3]], pack={"length": 8, "column": "x"})
    with pytest.raises(riffle.RiffleError, match="segment_ids"):
        batch.padded("input_ids")
